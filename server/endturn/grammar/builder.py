"""Turn constraints into grammars that are known to compile in time, by way of `worker.py`."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachetools import LRUCache

from endturn.core.cache import scoped_salt
from endturn.core.concurrency import cancel_all
from endturn.core.errors import EngineError, RequestError
from endturn.grammar.constraint import Constraint, Grammar
from endturn.grammar.cost import default_ms_per_token

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_MAX_COMPILING = 4
_CACHE_BYTES = 16 << 20
_ENTRY_BYTES = 512
_START_TIMEOUT_S = 300
# The worker forks, which is only safe in a process with one thread.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "0"}

_Running = tuple[asyncio.subprocess.Process, socket.socket]


@dataclass(frozen=True, slots=True)
class _Outcome:
    """The worker's reply: the texts of a `Grammar`, or why the constraint is refused."""

    guarded: str = ""
    plain: str | None = None
    error: str = ""

    def size(self) -> int:
        return sum(map(sys.getsizeof, (self.guarded, self.plain, self.error))) + _ENTRY_BYTES


@dataclass(slots=True)
class _Job:
    task: asyncio.Task[_Outcome]
    callers: int = 0


class GrammarBuilder:
    """Builds one model's grammars in the worker process, and caches the outcomes."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocab_size: int,
        *,
        deadline_s: float = 10.0,
        ms_per_token: float | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._deadline_s = deadline_s
        self._ms_per_token = ms_per_token or default_ms_per_token(vocab_size)
        self._cache: LRUCache[bytes, _Outcome] = LRUCache(_CACHE_BYTES, _Outcome.size)
        self._jobs: dict[bytes, _Job] = {}
        self._slots = asyncio.Semaphore(_MAX_COMPILING)
        self._worker = _Worker(self._settings, deadline_s)

    async def build(self, constraint: Constraint) -> Grammar:
        """Return the grammar, or raise `RequestError` if the constraint is invalid or slow."""
        text = json.dumps([constraint.kind, constraint.value]).encode()
        salt = scoped_salt(constraint.cache_scope)
        key = hashlib.sha256(salt.encode() + text).digest()
        outcome = self._cache.get(key) or await self._compile_once(key, text)
        if outcome.error:
            raise RequestError(
                constraint.param,
                f"cannot be enforced: {outcome.error.rstrip('.')}.",
                code="invalid_schema" if constraint.kind == "json" else None,
            )
        # Engines key compiled grammars and their cost on the text, so a comment with the salt
        # is enough to keep cache scopes apart.
        comment = salt and f"# {salt}\n"
        plain = outcome.plain and comment + outcome.plain
        return Grammar(comment + outcome.guarded, plain, self._ms_per_token)

    async def aclose(self) -> None:
        await cancel_all([job.task for job in self._jobs.values()])
        await self._worker.aclose()

    async def _compile_once(self, key: bytes, text: bytes) -> _Outcome:
        """Share one job among callers with the same constraint, until the last of them leaves."""
        if key not in self._jobs:
            self._jobs[key] = _Job(asyncio.create_task(self._compile(key, text)))
        job = self._jobs[key]
        job.callers += 1
        try:
            return await asyncio.shield(job.task)
        finally:
            job.callers -= 1
            if not job.callers:
                self._jobs.pop(key).task.cancel()

    async def _compile(self, key: bytes, text: bytes) -> _Outcome:
        # A busy machine can cause a timeout or a crash, so neither is cached.
        try:
            async with self._slots:
                reply = await self._worker.run(text)
        except TimeoutError:
            limit = f"{self._deadline_s:g} s to compile (--grammar-timeout)"
            return _Outcome(error=f"it took over {limit}. Simplify it")
        if not reply.endswith(b"\n"):
            return _Outcome(error="it crashed the grammar compiler. Simplify it")
        outcome = _Outcome(**json.loads(reply))
        if outcome.size() <= _CACHE_BYTES:
            self._cache[key] = outcome
        return outcome

    def _settings(self) -> bytes:
        settings = {
            "tokenizer": self._tokenizer.backend_tokenizer.to_str(),
            "eos_token_id": self._tokenizer.eos_token_id or 0,
            "vocab_size": self._vocab_size,
            "ms_per_token": self._ms_per_token,
        }
        return json.dumps(settings).encode()


class _Worker:
    """The worker process. It starts at the first job, and is replaced if it dies or hangs."""

    def __init__(self, settings: Callable[[], bytes], deadline_s: float) -> None:
        self._settings = settings
        self._deadline_s = deadline_s
        self._starting: asyncio.Task[_Running] | None = None

    async def run(self, job: bytes) -> bytes:
        """Return the reply, which is empty after a crash. A timeout or a cancel kills the job."""
        child, reader, writer = await self._child()
        try:
            async with asyncio.timeout(self._deadline_s):
                writer.write(job)
                writer.write_eof()
                return await reader.read()
        except ConnectionError:
            return b""
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
            raise
        finally:
            writer.transport.abort()

    async def aclose(self) -> None:
        if starting := self._starting:
            await self._stop(starting)

    async def _child(self) -> tuple[int, asyncio.StreamReader, asyncio.StreamWriter]:
        for _ in range(2):
            starting = self._starting = self._starting or asyncio.create_task(self._start())
            try:
                _, control = await asyncio.shield(starting)
                async with asyncio.timeout(self._deadline_s):
                    return await _fork(control)
            except (OSError, EOFError):
                log.warning("The grammar worker does not answer. Starting a new one.")
                await self._stop(starting)
        raise EngineError("The grammar compiler failed to start. The server's log says why.")

    async def _start(self) -> _Running:
        settings = await asyncio.to_thread(self._settings)
        control, theirs = socket.socketpair()
        control.setblocking(False)
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **_ONE_THREAD},
                start_new_session=True,
            )
        try:
            assert process.stdin is not None
            process.stdin.write(settings)
            process.stdin.close()
            async with asyncio.timeout(_START_TIMEOUT_S):
                await asyncio.get_running_loop().sock_recv(control, 1)
        except BaseException:
            await _kill(process, control)
            raise
        return process, control

    async def _stop(self, starting: asyncio.Task[_Running]) -> None:
        if self._starting is starting:  # Otherwise another job has already replaced it.
            self._starting = None
            if not starting.done():
                await cancel_all([starting])
            elif not starting.exception():
                await _kill(*starting.result())


async def _fork(control: socket.socket) -> tuple[int, asyncio.StreamReader, asyncio.StreamWriter]:
    """Have the worker fork a child for one job. Return its process id and a connection to it."""
    ours, theirs = socket.socketpair()
    with theirs:
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            socket.send_fds(control, [b"!"], [theirs.fileno()])
            theirs.close()
            return int(await reader.readuntil()), reader, writer
        except BaseException:
            writer.transport.abort()
            raise


async def _kill(process: asyncio.subprocess.Process, control: socket.socket) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    control.close()
    await process.wait()
