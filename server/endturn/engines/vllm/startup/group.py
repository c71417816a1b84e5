"""Runs several front-end processes on one shared engine."""

import logging
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs

from endturn.core.errors import SetupError, first_line
from endturn.engines.base import FAIL_SIGNAL, HURRY_SIGNAL, STOP_SIGNALS
from endturn.engines.vllm import private
from endturn.engines.vllm.balancer import RankTable

log = logging.getLogger(__name__)

_SHUTDOWN_GRACE_SECONDS = 6
_POLL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class Member:
    """One front end's link to the shared engine."""

    index: int
    beats: MutableSequence[int]
    """Each member's heartbeat count, in shared memory. The engine may be busy with the others."""
    pause: MutableSequence[int]
    """The shared state of `Pause`."""
    ranks: RankTable | None
    """Where each conversation is cached and how busy each rank is, if there are several."""
    join: Callable[[AsyncEngineArgs], dict[str, Any]]
    """Sets this member's rank in the engine's arguments, and returns those for `AsyncLLM`."""


FrontEnd = Callable[[socket.socket, Member], None]


def group_size(args: AsyncEngineArgs, wanted: int | None) -> int:
    size = wanted or _default_size(args)
    return size if size > 1 and _shared_engine() else 1


def run_group(
    args: AsyncEngineArgs, size: int, listener: socket.socket, front_end: FrontEnd
) -> int:
    """Run the engine and `size` front ends until they drain or one fails. Return the exit code."""
    with tempfile.TemporaryDirectory(prefix="endturn-metrics-") as metrics_folder:
        # prometheus-client reads this variable when each spawned process imports it.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_folder
        try:
            engine = _shared_engine().SharedEngine(args, size, listener, front_end)
        except RuntimeError as error:
            raise SetupError(f"vLLM did not start: {first_line(error)}") from None
        listener.close()  # Left open, it would accept clients after the front ends had exited.
        if not _supervise(engine.front_ends, engine.is_alive, engine.is_coordinated):
            return 1
        engine.shutdown()
        return 0


def _shared_engine() -> Any:
    return private.load("shared_engine", "one front-end process serves every request")


def _default_size(args: AsyncEngineArgs) -> int:
    """Return one front end per data-parallel rank that this node balances, as `vllm serve` does."""
    if args.data_parallel_external_lb or args.data_parallel_rank is not None:
        return 1
    if args.data_parallel_hybrid_lb or args.data_parallel_start_rank is not None:
        return int(args.data_parallel_size_local or 1)
    return int(args.data_parallel_size)


def _supervise(
    members: Sequence[BaseProcess],
    engine_is_alive: Callable[[], bool],
    is_coordinated: Callable[[], bool],
) -> bool:
    """Pass signals on to the members and wait for them. Return whether all exited cleanly."""
    draining = signalled = False

    def drain() -> None:
        nonlocal draining
        draining = True
        _signal_all(members, signal.SIGTERM)

    def on_signal(*_: object) -> None:
        nonlocal signalled
        if signalled:  # A second signal ends the wait.
            _signal_all(members, HURRY_SIGNAL)
        signalled = True
        drain()

    for signum in STOP_SIGNALS:
        signal.signal(signum, on_signal)
    while running := [member for member in members if member.is_alive()]:
        if any(map(_has_failed, members)) or not engine_is_alive():
            break
        # The coordinator loads no plugin, so a signal to the process group ends it. Sequences
        # that are running do not need it.
        if not is_coordinated() and not draining:
            break
        if len(running) < len(members) and not draining:  # One was told to stop, so all do.
            drain()
        wait([member.sentinel for member in running], timeout=_POLL_SECONDS)
    if not running and not any(map(_has_failed, members)):
        return True

    log.error("A process of the group has failed. Exiting.")
    _signal_all(members, FAIL_SIGNAL)
    deadline = time.monotonic() + _SHUTDOWN_GRACE_SECONDS
    for member in members:
        member.join(max(deadline - time.monotonic(), 0))
    return False


def _has_failed(member: BaseProcess) -> bool:
    # A stop signal kills only a member that is still starting, and that one has no requests.
    return bool(member.exitcode and -member.exitcode not in STOP_SIGNALS)


def _signal_all(members: Sequence[BaseProcess], signum: int) -> None:
    for member in members:
        if member.pid and member.is_alive():
            os.kill(member.pid, signum)
