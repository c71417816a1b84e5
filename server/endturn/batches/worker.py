"""Run the stored batches. Of a server's processes, the one that holds a lock does it."""

import asyncio
import fcntl
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, aclosing, suppress
from functools import partial
from typing import BinaryIO

from endturn.batches.job import Job
from endturn.batches.requests import Line, Requests
from endturn.batches.results import ForeignResultsError, Outcome, body_of, is_success
from endturn.errors import RequestError
from endturn.store.batches import BatchStore
from endturn.store.database import StoreError
from endturn.store.objects import Object
from endturn.tasks import cancel_all

log = logging.getLogger(__name__)

_TICK = 0.5
_RETRY_SECONDS = 10
_BATCHES_AT_ONCE = 4


class Worker:
    def __init__(
        self,
        store: BatchStore,
        send: Callable[[bytes, Line], Awaitable[Outcome]],
        concurrency: int,
        max_line_bytes: int,
    ) -> None:
        """`send` is given the batch's owner too."""
        self._store = store
        self._send = send
        self._concurrency = concurrency
        self._max_line_bytes = max_line_bytes

    async def run(self) -> None:
        """Until it is cancelled."""
        self._store.folder.mkdir(mode=0o700, exist_ok=True)
        running: dict[str, asyncio.Task[None]] = {}
        with (self._store.folder / "lock").open("wb") as lock:
            try:
                while True:
                    running = {key: task for key, task in running.items() if not task.done()}
                    with suppress(BlockingIOError, StoreError):
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        for owner, batch in await self._store.unfinished():
                            has_room = len(running) < _BATCHES_AT_ONCE or _must_end(batch)
                            if has_room and batch["id"] not in running:
                                running[batch["id"]] = asyncio.create_task(self._try(owner, batch))
                    await asyncio.sleep(_TICK)
            finally:
                await cancel_all(list(running.values()))

    async def _try(self, owner: bytes, batch: Object) -> None:
        try:
            await self._run(owner, batch)
        except (RequestError, OSError) as error:  # The server is stopping, or its disk is full.
            log.warning("Batch %s is paused: %s", batch["id"], error)
            await asyncio.sleep(_RETRY_SECONDS)
        except ForeignResultsError:
            await self._fail(owner, batch, "store_error", "Its results so far have been damaged.")
        except Exception:
            log.exception("Batch %s hit a bug.", batch["id"])
            await self._fail(owner, batch, "internal_error", "The server failed. See its log.")

    async def _run(self, owner: bytes, batch: Object) -> None:
        files, path = self._store.files, self._store.folder / batch["id"]
        if not (file := await files.table.get(owner, batch["input_file_id"])):
            await self._fail(owner, batch, "file_not_found", "Its input file is no longer stored.")
            return
        path.touch()
        with files.path(file).open("rb") as source, path.open("r+b") as output:
            requests = Requests(source, [batch["endpoint"]], self._max_line_bytes)
            async with aclosing(await Job.open(requests, output, batch["id"])) as job:
                if not job.total:
                    await self._fail(owner, batch, "empty_file", "Its input file has no requests.")
                    return
                status = await self._follow(owner, batch, job)
                if status == "expired":
                    reason = "The batch's 24 hours passed before this line's turn."
                    await job.refuse_remaining(RequestError(None, reason, code="batch_expired"))
                usage, outputs = await job.on_disk(self._split, batch, job)
        fields = {"request_counts": _counts(job), "usage": usage}
        await self._store.end(owner, batch["id"], status, fields, outputs)
        path.unlink()

    async def _follow(self, owner: bytes, batch: Object, job: Job) -> str:
        """Run it and keep its counts current. Gives the status that it ends in."""
        running: list[asyncio.Task[None]] = []
        try:
            while not (status := _must_end(batch)):
                running = running or [
                    asyncio.create_task(job.run(partial(self._send, owner), self._concurrency))
                ]
                batch = await self._store.advance(owner, batch["id"], _counts(job)) or batch
                if (await asyncio.wait(running, timeout=_TICK))[0]:
                    running[0].result()
                    return "completed"
            return status
        finally:
            await cancel_all(running)

    def _split(self, batch: Object, job: Job) -> tuple[Object, dict[str, Object]]:
        """The usage, and a file each for the successes and the failures, if there are any."""
        files, tokens = self._store.files, Counter[str]()
        lifetime = batch.get("output_expires_after", {}).get("seconds")
        outputs: dict[str, Object] = {}
        opened: dict[str, BinaryIO] = {}
        with ExitStack() as stack:
            for raw in job.results.in_order():
                kind = "output" if is_success(raw) else "error"
                if kind not in opened:
                    file = files.describe(f"{batch['id']}_{kind}.jsonl", "batch_output", lifetime)
                    outputs[f"{kind}_file_id"] = file
                    opened[kind] = stack.enter_context(files.writing(file))
                opened[kind].write(raw)
                tokens.update(_tokens(body_of(raw).get("usage") or {}))
        usage = {
            "input_tokens": tokens["input"],
            "input_tokens_details": {"cached_tokens": tokens["cached"]},
            "output_tokens": tokens["output"],
            "output_tokens_details": {"reasoning_tokens": tokens["reasoning"]},
            "total_tokens": tokens["input"] + tokens["output"],
        }
        return usage, outputs

    async def _fail(self, owner: bytes, batch: Object, code: str, message: str) -> None:
        errors = {"object": "list", "data": [{"code": code, "message": message}]}
        await self._store.end(owner, batch["id"], "failed", {"errors": errors}, {})
        (self._store.folder / batch["id"]).unlink(missing_ok=True)


def _must_end(batch: Object) -> str | None:
    if batch["status"] == "cancelling":
        return "cancelled"
    return "expired" if time.time() >= batch["expires_at"] else None


def _counts(job: Job) -> Object:
    return {"total": job.total, "completed": job.results.completed, "failed": job.results.failed}


def _tokens(usage: Object) -> dict[str, int]:
    """From the usage of any dialect."""
    read = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    written = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
    apart = usage.get("cache_read_input_tokens") or 0
    return {
        "input": apart + (usage.get("prompt_tokens") or usage.get("input_tokens") or 0),
        "cached": apart + (read.get("cached_tokens") or 0),
        "output": usage.get("completion_tokens") or usage.get("output_tokens") or 0,
        "reasoning": written.get("reasoning_tokens") or 0,
    }
