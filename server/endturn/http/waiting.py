"""Make a request wait until its model is loaded."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, nullcontext
from dataclasses import fields
from typing import Any

from endturn.backends.pool import Turn
from endturn.core.chunk import Chunk, Usage
from endturn.core.params import GenerationParams
from endturn.core.reply import Reply, Sink
from endturn.core.request import Request
from endturn.http.admission import admitted
from endturn.http.context import RequestContext
from endturn.http.state import ServerState

_COUNTS = [each.name for each in fields(Usage)]
_ALWAYS_LOADED = nullcontext()


def holding(state: ServerState, context: RequestContext) -> AbstractContextManager[Turn | None]:
    """Keep the request's model loaded for the block, which must first await the turn, if any."""
    assert context.model
    if context.model.idle_timeout is None:
        return _ALWAYS_LOADED
    return _timed(state.pool.hold(context.model), context)


@asynccontextmanager
async def loaded(state: ServerState, context: RequestContext) -> AsyncIterator[None]:
    """Wait until the request's model is loaded, under its key's cap, and keep it for the block."""
    with holding(state, context) as turn:
        if turn:
            with admitted(context, 1):
                await turn
        yield


@contextmanager
def _timed(
    hold: AbstractContextManager[Turn | None], context: RequestContext
) -> Iterator[Turn | None]:
    began = time.perf_counter()

    def note(_: Turn) -> None:
        context.load_wait = time.perf_counter() - began

    with hold as turn:
        if turn:
            turn.add_done_callback(note)
        yield turn


class LateReply(Reply):
    """A reply that begins before its model has loaded, so that its stream can get keep-alives.

    It starts the real reply once it runs, and passes on what that one produces.
    """

    def __init__(
        self,
        request: Request,
        defaults: GenerationParams,
        start: Callable[[], Awaitable[Reply]],
        *,
        has_edits: bool,
    ) -> None:
        asked = {name: getattr(request.params, name) for name in request.params.model_fields_set}
        params = defaults.model_copy(update={k: v for k, v in asked.items() if v is not None})
        super().__init__(len(request.prompts) * params.n, params)
        self._start = start
        # The writer takes this list and `usage` now, so both are filled in place.
        self._edits: list[Mapping[str, Any]] = []
        self.applied_edits = self._edits if has_edits else None
        self.add(self._relay)

    async def _relay(self, sink: Sink) -> None:
        real = await self._start()
        self.own(real)
        self.choices = real.choices
        self._edits += real.applied_edits or ()

        def forward(chunk: Chunk) -> None:
            self._copy(real.usage)
            sink(chunk)

        try:
            await real.run(forward)
        finally:
            self._copy(real.usage)

    def _copy(self, usage: Usage) -> None:
        for name in _COUNTS:
            setattr(self.usage, name, getattr(usage, name))
