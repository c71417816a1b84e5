"""Tells every front end of an engine that the operator has paused it, or that it sleeps."""

from collections.abc import AsyncIterator, MutableSequence
from contextlib import asynccontextmanager, suppress

from vllm.v1.engine.async_llm import AsyncLLM

from endturn.core.errors import UnavailableError
from endturn.engines.handlers import Route


class Pause:
    """Refuses requests while the engine is paused or asleep, where vLLM might queue them."""

    def __init__(self, shared: MutableSequence[int] | None = None, front_end: int = 0) -> None:
        """`shared` has a flag for the pause, then each front end's number of open control calls."""
        self._state = [0, 0] if shared is None else shared
        self._own = 1 + front_end
        self.is_idle_asleep = False
        """Whether endturn put the engine to sleep. It wakes the engine from no other sleep."""

    @property
    def excuses_stall(self) -> bool:
        """Whether the engine is paused, or may be busy with a call such as a weight update."""
        return any(self._state)

    def begin_idle_sleep(self) -> bool:
        """Claim the engine for a sleep of endturn's own, unless the operator is in control."""
        if self.is_idle_asleep or any(self._state):
            return False
        self.is_idle_asleep = True
        return True

    def check(self) -> None:
        if self._state[0]:
            error = UnavailableError(
                "The operator has paused the engine or put it to sleep. "
                "Retry after /resume or /wake_up."
            )
            error.code = "engine_paused"
            raise error
        if self.is_idle_asleep:
            raise UnavailableError("The model is asleep. Retry.")

    @asynccontextmanager
    async def during(self, route: Route, llm: AsyncLLM) -> AsyncIterator[None]:
        """Follow a control call. It may fail or wake the engine in part, so vLLM is then asked."""
        self._state[self._own] += 1
        if route.pauses:  # From now on, only the operator may wake the engine.
            self._state[0], self.is_idle_asleep = 1, False
        try:
            yield
        finally:
            self._state[self._own] -= 1
            if route.pauses or route.resumes:
                with suppress(Exception):  # The watchdog reports a dead engine.
                    is_sleeping = await llm.is_sleeping()  # A pause counts as sleep.
                    self.is_idle_asleep &= is_sleeping
                    self._state[0] = int(is_sleeping and not self.is_idle_asleep)
