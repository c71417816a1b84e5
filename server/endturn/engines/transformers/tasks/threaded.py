"""A model on a thread of its own, at which requests take turns."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from endturn.engines.base import Capabilities
from endturn.engines.transformers.loading import Settings, context_length, load_for_task
from endturn.errors import EngineError, first_line
from endturn.model.checkpoint import Checkpoint

T = TypeVar("T")


class ThreadedModel:
    name = "transformers"

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.capabilities = Capabilities(frozenset(), context_length(checkpoint, settings))
        self._model = load_for_task(checkpoint, settings)
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")
        self._waiting = 0
        self._steps = 0

    def check_health(self) -> None:
        """A failure belongs to the request that met it, so there is no dead state."""

    def progress(self) -> int | None:
        return self._steps if self._waiting else None

    async def aclose(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _step(self, work: Callable[..., T], *arguments: object) -> T:
        self._waiting += 1
        try:
            return await asyncio.wrap_future(
                self._thread.submit(torch.inference_mode()(work), *arguments)
            )
        except RuntimeError as error:  # Out of memory, above all.
            raise EngineError(f"The model failed: {first_line(error)}") from None
        finally:
            self._waiting -= 1
            self._steps += 1
