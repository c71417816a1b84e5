"""Serve until a signal comes or the engines fail, and end every open request either way."""

import asyncio
import logging
import socket
import sqlite3
import ssl
import sys
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import uvicorn

from endturn.backends.models import ServedModel
from endturn.core.concurrency import cancel_all
from endturn.core.errors import UnavailableError
from endturn.core.heap import HEAP
from endturn.engines.base import FAIL_SIGNAL, HURRY_SIGNAL, STOP_SIGNALS
from endturn.http.app import create_app
from endturn.http.batch_client import run_batches
from endturn.http.errors import shutting_down
from endturn.http.reloading import Reloader
from endturn.http.state import ServerState
from endturn.http.transport.connection import Connection
from endturn.http.transport.listening import open_port
from endturn.store.database import StoreError

log = logging.getLogger(__name__)

_DRAINING_TICK = 0.05
_WATCH_TICK = 0.25
# This multiplies the stall timeout until the first token, since kernels may have to compile.
_COLD_FACTOR = 5
# Common load balancers close idle connections sooner, so they are the ones to close.
_KEEP_ALIVE = 75
# The last errors get this many seconds to reach their clients.
_SHUTDOWN_GRACE = 2
# Together these keep the promise that what has expired or was deleted is gone within a minute.
_TRIM_SECONDS = 30
_CHECKPOINT_SECONDS = 5


async def serve(
    state: ServerState,
    reloader: Reloader,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    on_ready: Callable[[], None],
    *,
    is_supervised: bool = False,
    runs_batches: bool = True,
) -> int:
    """Serve, and return the exit code. `is_supervised` is for one of several front ends."""
    app = create_app(state, reloader)
    config = uvicorn.Config(
        app,
        http=partial(Connection, lambda: state.settings.limits),  # type: ignore[arg-type]
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=socket.SOMAXCONN,
        timeout_keep_alive=_KEEP_ALIVE,
        timeout_graceful_shutdown=_SHUTDOWN_GRACE,
    )
    config.load()
    config.ssl = tls
    server, loop = _Server(config), asyncio.get_running_loop()

    def hurry() -> None:
        state.draining = True
        state.interrupt_all(shutting_down())

    def on_signal() -> None:
        # A second signal ends the wait. But a supervised front end gets a signal to the process
        # group twice, since its supervisor passes it on, so there the supervisor counts them.
        if state.draining and not is_supervised:
            hurry()
        state.draining = True

    for signum in STOP_SIGNALS:
        loop.add_signal_handler(signum, on_signal)
    loop.add_signal_handler(HURRY_SIGNAL, hurry)

    def on_group_failure() -> None:
        state.failure = UnavailableError("Another of the server's processes has failed.")

    loop.add_signal_handler(FAIL_SIGNAL, on_group_failure)
    # Objects from start-up live until exit, so the collector need not scan them.
    HEAP.freeze()
    # The event loop waits this long for the GIL whenever a worker thread has it.
    sys.setswitchinterval(0.001)

    open_port(listener)
    serving = asyncio.create_task(server.serve([listener]))
    jobs = _trim_store(state), _checkpoint_store(state)
    chores = [asyncio.create_task(job) for job in (*jobs, reloader.run())]
    if runs_batches:
        chores.append(asyncio.create_task(run_batches(app, state)))
    on_ready()
    try:
        await watch(state, serving)
    except UnavailableError as error:
        log.error("%s Exiting.", error)
        state.failure = error
    state.interrupt_all(state.failure or shutting_down())
    with suppress(TimeoutError):
        async with asyncio.timeout(_SHUTDOWN_GRACE):
            while state.contexts:  # noqa: ASYNC110
                await asyncio.sleep(_DRAINING_TICK)
    if state.failure:  # This lets a probe see the reason, rather than a closed port.
        await asyncio.sleep(1)
    server.should_exit = True
    await serving
    await cancel_all(chores)
    if state.tracer:
        state.tracer.close()
    HEAP.unfreeze()  # Otherwise some extension modules report leaks at exit.
    if state.responses:
        state.responses.database.close()
    return 1 if state.failure else 0


async def watch(state: ServerState, serving: asyncio.Task[None]) -> None:
    """Return when draining is over, or raise when the last engine is dead or stalled."""
    watchdogs: dict[ServedModel, _Watchdog] = {}
    drain_until = None
    while not serving.done():
        await asyncio.sleep(_DRAINING_TICK if state.draining else _WATCH_TICK)
        now = time.monotonic()
        state.check_health()
        watchdogs = {model: watchdogs.get(model) or _Watchdog(model) for model in state.pool}
        for watchdog in watchdogs.values():
            watchdog.check(state, now)
        state.pool.tick()
        if state.draining:
            if drain_until is None:
                log.info("Draining %d open requests.", len(state.contexts))
                drain_until = now + state.settings.shutdown_timeout
            if not state.contexts or now > drain_until:
                return


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        yield  # uvicorn's handlers would stop listening at once, and then die by the signal.


@dataclass(slots=True)
class _Watchdog:
    """Fails a model whose engine has work and makes no progress."""

    model: ServedModel
    progress: int | None = None
    progressed_at: float = 0

    def check(self, state: ServerState, now: float) -> None:
        model = self.model
        latest = None if model.failure else model.backend.engine.progress()
        timeout = state.settings.stall_timeout * (1 if model.is_warm else _COLD_FACTOR)
        if latest is None or latest != self.progress:
            self.progress, self.progressed_at = latest, now
        elif now - self.progressed_at > timeout:
            reason = f"The engine made no progress for {timeout:g} s (--stall-timeout)."
            state.fail(model, UnavailableError(reason))


async def _trim_store(state: ServerState) -> None:
    """Delete expired records regularly, even while the server is idle."""
    while state.responses and state.batches and state.conversations:
        with suppress(StoreError):  # The store has logged the error.
            await state.responses.trim()
            await state.batches.trim()
            await state.conversations.trim()
        await asyncio.sleep(_TRIM_SECONDS)


async def _checkpoint_store(state: ServerState) -> None:
    """Empty the store's write-ahead log regularly, and warn once if that fails for a minute."""
    failures = 0
    while state.responses:
        await asyncio.sleep(_CHECKPOINT_SECONDS)
        try:
            emptied = await state.responses.database.checkpoint()
            reason = "another connection keeps a transaction open"
        except sqlite3.Error as error:
            emptied, reason = False, str(error)
        failures = 0 if emptied else failures + 1
        if failures == 60 // _CHECKPOINT_SECONDS:
            log.warning("Deleted data cannot be cleared from the store's log yet: %s.", reason)
