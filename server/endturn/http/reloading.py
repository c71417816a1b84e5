"""Change a running front end's keys and limits, one reload at a time."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar
from weakref import WeakSet

from endturn.core.concurrency import cancel_all
from endturn.core.errors import SetupError
from endturn.core.options import declared
from endturn.http.auth import Access
from endturn.http.context import RequestContext
from endturn.http.settings import Limits, ServerSettings
from endturn.http.state import ServerState
from endturn.store.database import Database

log = logging.getLogger(__name__)

SettingsT = TypeVar("SettingsT", ServerSettings, Limits)

_TICK = 0.05
# A reload waits this long for stored data to move to a key's name. The move then goes on alone.
_MOVE_SECONDS = 2
_RETRY_SECONDS = 30


@dataclass(frozen=True, slots=True)
class ReloadReport:
    """What a reload did, or why it did nothing. It holds names, and never a setting's value."""

    error: str | None = None
    changed: list[str] = field(default_factory=list)
    """The server's flags that have a new value."""
    keys: Mapping[str, list[str]] = field(default_factory=dict)
    """The names of the keys that were added, changed and removed."""
    models: Mapping[str, list[str]] = field(default_factory=dict)
    """The names of the models that were added, replaced and removed."""
    needs_restart: list[str] = field(default_factory=list)
    """The flags whose value in the config is not the one in force."""
    overridden: list[str] = field(default_factory=list)
    """The flags whose value in the config yields to the command line or the environment."""
    warnings: list[str] = field(default_factory=list)


class Reloader:
    """Runs a front end's reloads in turn, and puts new settings in force."""

    def __init__(
        self, state: ServerState, reload: Callable[["Reloader"], Awaitable[ReloadReport]]
    ) -> None:
        """`reload` reads the config, has `apply` called, and reports a failure without raising."""
        self._state = state
        self._reload = reload
        self._is_asked = asyncio.Event()
        self._next: asyncio.Future[ReloadReport] = asyncio.Future()
        self._callers: WeakSet[RequestContext] = WeakSet()
        self._moves: set[asyncio.Task[None]] = set()

    def ask(self, caller: RequestContext | None = None) -> Awaitable[ReloadReport]:
        """Ask for a reload, which goes on whether or not its report is awaited.

        A reload that is running may have read the file too early. So all who ask meanwhile share
        the next one.
        """
        if caller:
            self._callers.add(caller)
        self._is_asked.set()
        return asyncio.shield(self._next)

    async def run(self) -> None:
        """Run the reloads that are asked for, until this task is cancelled."""
        try:
            while await self._is_asked.wait():
                self._is_asked.clear()
                report, self._next = self._next, asyncio.Future()
                report.set_result(await self._reload(self))
        finally:
            await cancel_all(list(self._moves))

    async def apply(self, wanted: ServerSettings | None) -> None:
        """Put a reload's settings in force, or with None, record that the reload failed."""
        state = self._state
        state.metrics.last_reload.set(wanted is not None)
        if wanted is None:
            return
        limits = _live_part(wanted.limits, state.settings.limits)
        settings, before = replace(_live_part(wanted, state.settings), limits=limits), state.access
        state.settings, state.access = settings, Access(settings, before)
        state.sequences.size = limits.max_concurrent_requests
        state.body_bytes.size = limits.max_body_bytes_in_flight
        if not state.responses:
            return
        database = state.responses.database
        database.owner_count = len(state.access.owners)
        if state.access.named_digests != before.named_digests:
            move = asyncio.create_task(self._move_to_names(database))
            self._moves.add(move)
            move.add_done_callback(self._moves.discard)
            # A secret that was no plain key until now has no data to wait for.
            if state.access.named_digests.keys() & before.owners.keys():
                await asyncio.wait([move], timeout=_MOVE_SECONDS)

    async def _move_to_names(self, database: Database) -> None:
        """Give each name what its secrets stored as plain keys, as a start does."""
        while True:
            named = self._state.access.named_digests
            # A request that began under the plain key stores its result there, so it ends first.
            if any(c.owner in named and c not in self._callers for c in self._state.contexts):
                await asyncio.sleep(_TICK)
                continue
            try:
                return await asyncio.to_thread(database.adopt, named)
            except SetupError as error:
                log.error("Stored data has not moved to the keys' names yet. %s", error)
                await asyncio.sleep(_RETRY_SECONDS)


def _live_part(wanted: SettingsT, running: SettingsT) -> SettingsT:
    """Return the wanted settings, with the running value of each option that needs a restart."""
    fixed = [name for name, option in declared(type(wanted)).items() if not option.reloads]
    return replace(wanted, **{name: getattr(running, name) for name in fixed})
