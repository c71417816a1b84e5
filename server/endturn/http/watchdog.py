"""Watch the engines, and the draining of open requests."""

import asyncio
import logging
import time

from endturn.backends.models import ServedModel
from endturn.errors import UnavailableError
from endturn.http.state import ServerState

log = logging.getLogger(__name__)

_DRAINING_TICK = 0.05
_TICK = 0.25
# Of the stall timeout, until the first token: a first request may have to compile kernels.
_COLD_FACTOR = 5


async def watch(state: ServerState, serving: asyncio.Task[None]) -> None:
    """Return when draining is over, or raise when the last engine is dead or stalled."""
    settings = state.settings
    watchdogs = [_Watchdog(state, model) for model in state.models]
    drain_until = None
    while not serving.done():
        await asyncio.sleep(_DRAINING_TICK if state.draining else _TICK)
        now = time.monotonic()
        state.check_health()
        for watchdog in watchdogs:
            watchdog.check(now)
        if state.draining:
            if drain_until is None:
                log.info("Draining %d open requests.", len(state.contexts))
                drain_until = now + settings.shutdown_timeout
            if not state.contexts or now > drain_until:
                return


class _Watchdog:
    def __init__(self, state: ServerState, model: ServedModel) -> None:
        self._state = state
        self._model = model
        self._progress: int | None = None
        self._progressed_at = time.monotonic()

    def check(self, now: float) -> None:
        state, model = self._state, self._model
        latest = None if model.failure else model.backend.engine.progress()
        timeout = state.settings.stall_timeout * (1 if model.is_warm else _COLD_FACTOR)
        if latest is None or latest != self._progress:
            self._progress, self._progressed_at = latest, now
        elif now - self._progressed_at > timeout:
            reason = f"The engine made no progress for {timeout:g} s (--stall-timeout)."
            state.fail(model, UnavailableError(reason))
