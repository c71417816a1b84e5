"""Start and stop one `AsyncLLM`. Both block, so they run off the event loop."""

import asyncio
from collections.abc import Awaitable
from contextlib import ExitStack
from typing import Any, TypeVar

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.loggers import StatLoggerBase

from endturn.core.concurrency import cancel_all
from endturn.core.errors import SetupError, first_line
from endturn.engines.vllm import private
from endturn.engines.vllm.startup.config import USAGE, create_config
from endturn.engines.vllm.startup.footprint import Footprint, forget_checkpoints

T = TypeVar("T")

_POLL_SECONDS = 0.25


class Client:
    """An `AsyncLLM`, with all that must be given back when it closes."""

    def __init__(self, args: AsyncEngineArgs, logger: StatLoggerBase, link: dict[str, Any]) -> None:
        """Start the engine, or with a `link`, join one that runs. A failure leaves nothing."""
        self._internals = private.load("engine_client", "a closed engine's threads end later")
        metrics = private.load("shared_metrics", "/metrics has only the last engine's series")
        forget_checkpoints(with_media=False)  # The folder may have changed since it was last read.
        footprint = Footprint()
        with ExitStack() as undo:
            undo.callback(footprint.erase)
            with footprint.starting(), ExitStack() as starting:
                config = create_config(args)
                undo.callback(
                    forget_checkpoints, with_media=config.model_config.is_multimodal_model
                )
                # At each change of size, an elastic engine replaces its series itself.
                if metrics and not config.parallel_config.enable_elastic_ep:
                    undo.callback(starting.enter_context(metrics.own_series()))
                try:
                    self.llm: AsyncLLM = AsyncLLM.from_vllm_config(
                        vllm_config=config,
                        usage_context=USAGE,
                        enable_log_requests=args.enable_log_requests,
                        aggregate_engine_logging=args.aggregate_engine_logging,
                        disable_log_stats=args.disable_log_stats,
                        stat_loggers=[lambda *_: logger],  # Any logger turns statistics on.
                        **link,
                    )
                except (RuntimeError, TimeoutError) as error:
                    raise SetupError(f"vLLM did not start: {first_line(error)}") from None
            if self._internals:
                undo.callback(self._internals.end_socket_threads, self.llm)
            undo.callback(self.llm.shutdown)
            undo.callback(footprint.release)
            self._undo = undo.pop_all()

    def attach_to_loop(self) -> None:
        if self._internals:
            self._internals.read_outputs(self.llm)

    async def call(self, call: Awaitable[T]) -> T:
        """Await a call into the engine. vLLM's own wait would never end if the core died."""
        task = asyncio.ensure_future(call)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                if self.llm.errored:
                    raise EngineDeadError
            return task.result()
        finally:
            await cancel_all([task])

    def close(self) -> None:
        self._undo.close()
