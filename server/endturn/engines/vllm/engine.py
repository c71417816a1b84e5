"""The `Engine` protocol over vLLM's `AsyncLLM`."""

import asyncio
import itertools
from collections.abc import Awaitable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.loggers import StatLoggerBase

from endturn.core.cache import scoped_salt
from endturn.core.concurrency import gather
from endturn.core.errors import SetupError, first_line
from endturn.core.request import NO_ROUTING, Routing, Task
from endturn.engines.base import Clip, Encoded, EngineRequest, Score
from endturn.engines.handlers import Handlers, HandlerSettings
from endturn.engines.lifetime import close_step, start_step
from endturn.engines.media import DecodedMedia, unusable_media
from endturn.engines.vllm import encoders, private
from endturn.engines.vllm.adapters import Adapters
from endturn.engines.vllm.balancer import Balancer
from endturn.engines.vllm.capabilities import capabilities_of, native_bans, rank_table
from endturn.engines.vllm.handlers import VllmHandlers
from endturn.engines.vllm.media import to_multimodal_data
from endturn.engines.vllm.pause import Pause
from endturn.engines.vllm.reasoning import native_budget
from endturn.engines.vllm.sampling import blanks_special_tokens, to_sampling_params
from endturn.engines.vllm.startup.client import Client
from endturn.engines.vllm.startup.group import Member
from endturn.engines.vllm.startup.task import tasks_of
from endturn.engines.vllm.stream import PublicPath, Stream, translate_error

# Moving the weights takes seconds, so an engine that takes this long is frozen.
_SLEEP_SECONDS = 300


class Heartbeat(StatLoggerBase):  # type: ignore[misc]
    """Counts vLLM's reports of statistics, as signs of progress for the stall timeout.

    Unlike tokens, these reports also arrive during a long prefill.
    """

    def __init__(self, member: Member | None) -> None:
        self._beats = 0
        self._member = member

    def total(self) -> int:
        if self._member is None:
            return self._beats
        self._member.beats[self._member.index] = self._beats
        return sum(self._member.beats)

    def record(self, *_: Any, **__: Any) -> None:
        self._beats += 1

    def log_engine_initialized(self) -> None:
        pass


class VllmEngine:
    """Runs generation, pooling and transcription on one `AsyncLLM`. Create it with `launch`."""

    name = "vllm"

    def __init__(
        self,
        client: Client,
        args: AsyncEngineArgs,
        heartbeat: Heartbeat,
        adapters: Adapters,
        vocab_size: int,
        member: Member | None,
        tasks: tuple[Task, ...],
    ) -> None:
        self.tasks = tasks
        self.can_sleep = bool(args.enable_sleep_mode)
        self._client = client
        self._llm = llm = client.llm
        self._args = args
        self._pause = Pause(member.pause, member.index) if member else Pause()
        self._heartbeat = heartbeat
        self._adapters = adapters
        self._numbers = itertools.count()
        self._open_ids: set[str] = set()
        self._blanks = blanks_special_tokens(llm.tokenizer)
        self._traces = args.otlp_traces_endpoint is not None
        self._tasks: list[asyncio.Task[None]] = []
        fast = private.load("fast_path", "tokens take its public path, which costs more CPU")
        self._path: PublicPath = fast.FastPath(llm, vocab_size) if fast else PublicPath(llm)
        self._native_bans = native_bans(llm.vllm_config)
        self.capabilities = capabilities_of(llm, tuple(adapters.by_name))
        table = member.ranks if member else rank_table(llm.vllm_config)
        balancer = Balancer(table, member.index if member else 0) if table else None
        self._balancer = balancer
        if balancer:
            choose_rank = partial(_choose_rank, balancer)
            self.capabilities = replace(self.capabilities, choose_rank=choose_rank)

    @classmethod
    async def launch(
        cls,
        args: AsyncEngineArgs,
        vocab_size: int,
        adapters: Mapping[str, Path],
        member: Member | None = None,
    ) -> Self:
        """Start vLLM, or join the shared engine of `member`, and load the LoRA adapters."""
        link = member.join(args) if member else {}
        heartbeat = Heartbeat(member)
        client = await start_step(lambda: Client(args, heartbeat, link), Client.close)
        llm, loaded = client.llm, Adapters(client.llm)
        try:
            client.attach_to_loop()
            await client.call(llm.reset_mm_cache())
            # vLLM caches the tasks, so that no request has to wait for them before it is validated.
            tasks = tasks_of(llm.model_config, await client.call(llm.get_supported_tasks()))
            await client.call(loaded.load_at_start(adapters))
            parts = client, args, heartbeat, loaded, vocab_size, member, tasks
            engine = await start_step(lambda: cls(*parts))
        except BaseException:
            await close_step(client.close)
            raise
        if not args.disable_log_stats:
            engine._tasks.append(asyncio.create_task(_log_stats(llm)))
        return engine

    def handlers(self, settings: HandlerSettings) -> Handlers:
        shared = self._adapters, self._pause, self._balancer
        return VllmHandlers(self._llm, self._args, settings, *shared)

    async def start(self, sequence: EngineRequest) -> Stream:
        self._pause.check()
        budget = native_budget(sequence, self._llm.vllm_config.reasoning_config)
        params = to_sampling_params(sequence, blanks=self._blanks, budget=budget)
        if self._native_bans and sequence.banned_runs:
            self._native_bans.hand_over(sequence, params)
        routing = sequence.routing
        prompt = _to_prompt(sequence)
        request_id = self._unused_id(routing)
        adapter = self._adapters.hold(sequence.adapter) if sequence.adapter else None
        arguments = {
            "request_id": request_id,
            "prompt": prompt,
            "sampling_params": params,
            "lora_request": adapter.request if adapter else None,
            "priority": sequence.params.priority,
            "session_id": routing.session_id,
            "data_parallel_rank": routing.data_parallel_rank,
            "trace_headers": routing.trace_headers if self._traces else None,
        }

        def on_close() -> None:
            self._open_ids.discard(request_id)
            if adapter:
                self._adapters.release(adapter)
            if self._balancer:
                self._balancer.count(routing.data_parallel_rank, -1)

        self._open_ids.add(request_id)
        if self._balancer:
            self._balancer.count(routing.data_parallel_rank, 1)
        try:
            stream = await self._path.open(sequence, arguments)
        except BaseException:
            on_close()
            raise
        stream.on_close = on_close
        return stream

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self._adapters.load(name, folder)

    def unload_adapter(self, name: str) -> None:
        self._adapters.unload(name)

    async def release_transfer(self, transfer_params: dict[str, Any], routing: Routing) -> None:
        if transfer_params.get("do_remote_prefill") and not self._llm.errored:
            await self._llm.notify_kv_transfer_request_rejected(
                self._unused_id(routing),
                transfer_params,
                data_parallel_rank=routing.data_parallel_rank,
            )

    async def attach_media(
        self, ids: list[int], media: DecodedMedia, processor_kwargs: Mapping[str, Any]
    ) -> tuple[list[int], Any]:
        prompt = {
            "prompt_token_ids": ids,
            "multi_modal_data": to_multimodal_data(self._llm.model_config, media),
            "mm_processor_kwargs": processor_kwargs,
        }
        try:
            # vLLM's media cache would mark the items as sent, though the request may still be
            # refused.
            [rendered] = await self._llm.renderer.render_cmpl_async([prompt], skip_mm_cache=True)
        except (VLLMClientError, ValueError, TypeError, RuntimeError, AssertionError) as error:
            raise unusable_media(error, next(iter(media))) from None
        return rendered["prompt_token_ids"], rendered

    async def pool(self, inputs: list[Encoded]) -> list[list[float]]:
        self._pause.check()
        return await gather(encoders.pool(self._llm, each, self._unused_id()) for each in inputs)

    async def transcribe(self, clip: Clip) -> list[tuple[int, Score]]:
        self._pause.check()
        return await encoders.transcribe(self._llm, clip, self._unused_id())

    def check_health(self) -> None:
        if self._llm.errored:
            raise translate_error(EngineDeadError())

    def progress(self) -> int | None:
        beats = self._heartbeat.total()
        has_work = self._llm.get_num_unfinished_requests() and not self._pause.excuses_stall
        return beats if has_work else None

    async def sleep(self) -> None:
        """Sleep at level 1. An engine that the operator has paused stays as it is."""
        if self._pause.begin_idle_sleep():
            if self._balancer:
                self._balancer.forget()
            await self._change_sleep(self._llm.sleep(level=1), "go to sleep")

    async def wake(self) -> None:
        if self._pause.is_idle_asleep:
            await self._change_sleep(self._llm.wake_up(), "wake up")
            self._pause.is_idle_asleep = False

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await close_step(self._close)

    def _close(self) -> None:
        self._client.close()
        self._adapters.close()

    async def _change_sleep(self, call: Awaitable[object], verb: str) -> None:
        try:
            await asyncio.wait_for(self._client.call(call), _SLEEP_SECONDS)
        except Exception as error:  # vLLM passes on a worker's failure as a plain Exception.
            raise SetupError(f"vLLM did not {verb}: {first_line(error)}") from None

    def _unused_id(self, routing: Routing = NO_ROUTING) -> str:
        """Return the caller's request id, which some KV connectors read, made unique for aborts."""
        request_id = routing.request_id
        while not request_id or request_id in self._open_ids:
            request_id = f"{routing.request_id or 'endturn'}-{next(self._numbers)}"
        return request_id


def _choose_rank(balancer: Balancer, sequence: EngineRequest, is_opening: bool) -> int:
    media = sequence.media or {}
    images = [
        (place.offset, image_hash)
        for modality, places in media.get("mm_placeholders", {}).items()
        for place, image_hash in zip(places, media["mm_hashes"][modality], strict=True)
    ]
    return balancer.choose(
        sequence.prompt_ids,
        sequence.routing,
        is_opening=is_opening,
        namespace=(sequence.params.cache_salt, sequence.adapter),
        images=images,
    )


def _to_prompt(sequence: EngineRequest) -> dict[str, Any]:
    prompt: dict[str, Any] = dict(sequence.media or tokens_input(sequence.prompt_ids))
    # The ids may extend those that the media were attached to.
    prompt["prompt_token_ids"] = sequence.prompt_ids
    scope = sequence.routing.cache_scope
    if salt := scoped_salt(scope, sequence.params.cache_salt):
        prompt["cache_salt"] = salt
    if scope and sequence.media:
        # vLLM caches an item's encoding under its hash alone, whatever the salt.
        prompt["mm_hashes"] = {
            modality: [scoped_salt(scope, each) for each in hashes]
            for modality, hashes in prompt["mm_hashes"].items()
        }
    return prompt


async def _log_stats(llm: AsyncLLM) -> None:
    """Log vLLM's throughput line. Its logger accumulates statistics until it is called."""
    while True:
        await asyncio.sleep(envs.VLLM_LOG_STATS_INTERVAL)
        await llm.do_log_stats()
