"""The life of the served models: loading on demand, taking turns, and changing the table."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Literal, NamedTuple

from endturn.backends.base import Backend
from endturn.backends.borrowed import Borrowed
from endturn.backends.models import TASKS, Models, ServedModel
from endturn.backends.turns import Seat, decide
from endturn.core.errors import SetupError, UnavailableError, first_line
from endturn.engines.base import Sleeps

log = logging.getLogger(__name__)

# A load that fails is not tried again for twice as long each time, within these bounds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2, 300
# A failed engine might never answer a request to close or to sleep.
_CLOSE_SECONDS, _SLEEP_SECONDS = 60, 300

Prepare = Callable[
    [Sequence[Any], Models, Sequence[ServedModel], int | None], Awaitable[list[ServedModel]]
]
"""Returns a model for each of the wanted options: one of the table, or a new one, not yet loaded.

It is also given every model that holds memory, and the limit on the number of loaded ones.
"""
Turn = asyncio.Future[None]
"""Is done once a request may use its model."""
Status = Literal["ok", "loading", "unloaded", "asleep", "failed"]


class Changes(NamedTuple):
    """The names that a change touched. `removed` includes the runtime adapters that were lost."""

    added: list[str]
    replaced: list[str]
    removed: list[str]


@dataclass(eq=False, slots=True, kw_only=True)
class _Slot(Seat):
    model: ServedModel
    waiters: dict[Turn, float] = field(default_factory=dict)
    """When each waiting request came, with the oldest first."""
    asleep: tuple[Backend, Borrowed | None] | None = None
    error: str | None = None
    """Why the model failed, until it next loads."""
    failures: int = 0
    retry_at: float = 0
    moving: asyncio.Task[None] | None = None
    """The latest load or unload."""


class ModelPool:
    """Owns every model of a server, including those that only finish their open requests."""

    def __init__(
        self,
        models: Models,
        prepare: Prepare | None,
        *,
        most_loaded: Callable[[], int | None],
        load_timeout: Callable[[], float],
        is_used: Callable[[ServedModel], bool],
        on_change: Callable[[Models], None],
    ) -> None:
        """`is_used` says whether an open request has resolved to the model."""
        self._table = models
        self._prepare = prepare
        self._most_loaded, self._is_used, self._on_change = most_loaded, is_used, on_change
        self._load_timeout = load_timeout
        self._slots = {model: _slot_for(model) for model in models}
        self._changing = asyncio.Lock()
        self._is_closed = False

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._slots)

    def status(self, model: ServedModel) -> Status:
        slot = self._slots[model]
        if slot.phase == "loading":
            return "loading"
        if model.failure or slot.error:
            return "failed"
        return "ok" if slot.phase == "in" else "asleep" if slot.asleep else "unloaded"

    @contextmanager
    def hold(self, model: ServedModel) -> Iterator[Turn | None]:
        """Keep the model loaded for the block, which must first await the turn, if it gets one."""
        slot, turn = self._slots[model], None
        if slot.phase == "in" and not slot.is_draining:
            slot.running += 1
        elif monotonic() < slot.retry_at:
            raise _unavailable(slot)
        else:
            turn = asyncio.get_running_loop().create_future()
            slot.waiters[turn] = monotonic()
            self._step()
        try:
            yield turn
        finally:
            if turn and slot.waiters.pop(turn, None) is not None:
                turn.cancel()
                self._step()
            elif not (turn and (turn.cancelled() or turn.exception())):
                slot.running -= 1
                slot.used_at = monotonic()
                if slot.is_draining and not slot.running:
                    self._step()

    @contextmanager
    def probing(self, model: ServedModel) -> Iterator[bool]:
        """Say whether the model can be used now, and keep it so. This does not count as a use."""
        slot = self._slots.get(model)
        if not slot or slot.phase != "in" or slot.is_draining:
            yield False
            return
        slot.running += 1
        try:
            yield True
        finally:
            slot.running -= 1

    async def change(self, wanted: Sequence[Any], most_loaded: int | None) -> Changes:
        """Serve the models of these options. After a `SetupError`, the table is as it was."""
        if not self._prepare:
            raise SetupError("This server's models cannot change while it runs. Restart it.")
        async with self._changing:
            async with self._in_time():
                models = await self._prepare(wanted, self._table, [*self], most_loaded)
            _check_adapter_names(models)
            for model, slot in self._slots.items():
                slot.room = model.room
                if model.failure:  # A stalled engine still has its memory.
                    slot.idle_timeout = 0
            new = {model: _slot_for(model) for model in models if model not in self._slots}
            self._slots = self._slots | new
            try:
                await self._start(list(new.values()), models)
                before, self._table = self._table, Models(*models)
                self._on_change(self._table)
            finally:
                for model, slot in self._slots.items():
                    slot.is_retired = model not in self._table
                self.tick()
            return _changes(before, self._table)

    def fail(self, model: ServedModel, error: UnavailableError) -> None:
        """Close the dead engine of a model that loads on demand. A later request loads it again."""
        slot = self._slots[model]
        self._note_failure(slot, error.reason)
        slot.phase = "leaving"
        self._move(slot, self._unload(slot, model.unload(), may_sleep=False))

    def tick(self) -> None:
        """Make the moves that time has made due. Call this several times a second."""
        for model, slot in self._slots.items():
            if not slot.is_retired or slot.waiters or self._is_used(model):
                continue
            slot.idle_timeout = 0
            if slot.phase == "out" and slot.asleep:
                slot.phase = "leaving"
                self._move(slot, self._unload(slot, slot.asleep, may_sleep=False))
            elif slot.phase == "out":
                self._slots = {m: each for m, each in self._slots.items() if m is not model}
        self._step()

    async def aclose(self) -> None:
        """Close every model that has not failed. A failed engine might never answer."""
        self._is_closed = True
        for model, slot in self._slots.items():
            if slot.moving:
                if slot.phase == "loading":
                    slot.moving.cancel()
                await asyncio.wait([slot.moving])
            if not model.failure:
                await (slot.asleep[0] if slot.asleep else model.backend).aclose()

    async def _start(self, new: Sequence[_Slot], models: Sequence[ServedModel]) -> None:
        """Load the new models that have no idle timeout, and check that all still work."""
        for slot in new:
            if slot.idle_timeout is None:
                try:
                    with self.hold(slot.model) as turn:
                        assert turn
                        await turn
                except UnavailableError:
                    raise SetupError(f"Model '{slot.model.name}': {slot.error}") from None
        for model in models:
            if model.failure:
                raise SetupError(model.failure.reason)

    def _step(self) -> None:
        if self._is_closed:
            return
        slots = self._slots.values()
        for slot in slots:
            slot.waiting_since = next(iter(slot.waiters.values()), None)
        moves = decide(slots, monotonic(), self._most_loaded())
        for slot in moves.unload:
            may_sleep = slot.idle_timeout != 0
            self._move(slot, self._unload(slot, slot.model.unload(), may_sleep=may_sleep))
        for slot in moves.load:
            self._move(slot, self._load(slot))
        for slot in slots:  # Whoever it was draining for may have left.
            if slot.phase == "in" and not slot.is_draining:
                _admit(slot)

    def _move(self, slot: _Slot, move: Coroutine[Any, Any, None]) -> None:
        slot.moving = asyncio.create_task(move)
        slot.moving.add_done_callback(lambda _: self._step())

    async def _load(self, slot: _Slot) -> None:
        model, began = slot.model, monotonic()
        log.info("Loading '%s'.", model.name)
        try:
            if not await self._wake(slot):
                async with self._in_time():
                    await self._open(slot)
        except Exception as error:
            reason = str(error) if isinstance(error, SetupError) else first_line(error)
            is_bug = not isinstance(error, SetupError)
            log.error("'%s' did not load: %s", model.name, reason, exc_info=is_bug)
            slot.phase = "out"
            self._note_failure(slot, reason)
            _refuse(slot, lambda: _unavailable(slot))
            return
        slot.phase, slot.error, slot.failures = "in", None, 0
        slot.loaded_at = slot.used_at = monotonic()
        slot.load_seconds = slot.loaded_at - began
        model.loads += 1
        log.info("Loaded '%s' in %.1f s.", model.name, slot.load_seconds)
        _admit(slot)

    async def _wake(self, slot: _Slot) -> bool:
        """Wake the model if it is asleep, and return whether that has made it ready."""
        if not slot.asleep:
            return False
        backend, borrowed = slot.asleep
        assert isinstance(backend.engine, Sleeps)
        try:
            async with asyncio.timeout(_SLEEP_SECONDS):
                await backend.engine.wake()
        except Exception as error:
            log.warning("'%s' did not wake: %s", slot.model.name, first_line(error))
            slot.asleep = None
            await _close(slot.model, backend)
            return False
        slot.asleep = None
        slot.model.use(backend, borrowed)
        return True

    @asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        """Give up on a load that hangs, since other loads and every reload may wait for it."""
        seconds = self._load_timeout()
        try:
            async with asyncio.timeout(seconds) as limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            raise SetupError(f"Loading took more than {seconds:g} s (--load-timeout).") from None

    async def _open(self, slot: _Slot) -> None:
        model = slot.model
        assert model.open
        try:
            opened = await model.open()
        except SetupError:
            # An engine that sleeps keeps a little memory, which no estimate counts.
            beside = (s for s in self._slots.values() if s.room.keys() & slot.room.keys())
            if not (sleepers := [s for s in beside if s.phase == "out" and s.asleep]):
                raise
            for other in sleepers:
                if other.phase == "out" and (asleep := other.asleep):
                    other.asleep = None
                    await _close(other.model, asleep[0])
            opened = await model.open()
        expected = model.backend.task
        try:
            await model.take_over(opened)
        except BaseException:
            await _close(model, opened.backend)
            raise
        if model.idle_timeout is not None and (task := opened.backend.task) != expected:
            reason = f"'{model.name}' has loaded as a model that can {TASKS[task].verb}."
            _refuse(slot, lambda: UnavailableError(f"{reason} Send the request again."))

    async def _unload(
        self, slot: _Slot, loaded: tuple[Backend, Borrowed | None], *, may_sleep: bool
    ) -> None:
        model, engine, slot.asleep = slot.model, loaded[0].engine, None
        if may_sleep and isinstance(engine, Sleeps) and engine.can_sleep:
            try:
                async with asyncio.timeout(_SLEEP_SECONDS):
                    await engine.sleep()
                slot.asleep = loaded
            except Exception as error:
                log.warning("'%s' did not go to sleep: %s", model.name, first_line(error))
        if not slot.asleep:
            await _close(model, loaded[0])
        log.info("'%s' is %s.", model.name, "asleep" if slot.asleep else "unloaded")
        slot.phase = "out"

    def _note_failure(self, slot: _Slot, reason: str) -> None:
        pause = min(_SHORTEST_PAUSE * 2**slot.failures, _LONGEST_PAUSE)
        slot.error, slot.failures, slot.retry_at = reason, slot.failures + 1, monotonic() + pause


def _slot_for(model: ServedModel) -> _Slot:
    phase: Literal["in", "out"] = "in" if model.is_loaded else "out"
    return _Slot(model=model, room=model.room, idle_timeout=model.idle_timeout, phase=phase)


def _take_waiters(slot: _Slot) -> list[Turn]:
    waiters, slot.waiters, slot.waiting_since = slot.waiters, {}, None
    return [turn for turn in waiters if not turn.cancelled()]


def _admit(slot: _Slot) -> None:
    for turn in _take_waiters(slot):
        slot.running += 1
        turn.set_result(None)


def _refuse(slot: _Slot, error: Callable[[], UnavailableError]) -> None:
    for turn in _take_waiters(slot):
        turn.set_exception(error())


def _unavailable(slot: _Slot) -> UnavailableError:
    error = UnavailableError(f"The model '{slot.model.name}' is not available. {slot.error}")
    error.retry_after = max(math.ceil(slot.retry_at - monotonic()), 1)
    return error


async def _close(model: ServedModel, backend: Backend) -> None:
    try:
        async with asyncio.timeout(_CLOSE_SECONDS):
            await backend.aclose()
    except Exception as error:
        log.error("'%s' did not close, and may still hold memory: %r", model.name, error)


def _check_adapter_names(models: Sequence[ServedModel]) -> None:
    """Refuse a name that an adapter took at run time, which no config shows."""
    owners = {name: model for model in models for name in _runtime_adapters(model)}
    for model in models:
        for name in (*model.names, *model.backend.adapters):
            if owners.get(name, model) is not model:
                raise SetupError(f"'{name}' is a loaded adapter's name. Unload that one first.")


def _runtime_adapters(model: ServedModel) -> list[str]:
    return list(model.adapter_folder.loaded) if model.adapter_folder else []


def _changes(before: Models, after: Models) -> Changes:
    old, new = ({model.name: model for model in table} for table in (before, after))
    lost = [name for model in before if model not in after for name in _runtime_adapters(model)]
    for name in lost:
        log.warning("The adapter '%s' went with its model. Load it again if it is needed.", name)
    return Changes(
        [name for name in new if name not in old],
        [name for name, model in new.items() if old.get(name, model) is not model],
        [*(name for name in old if name not in new), *lost],
    )
