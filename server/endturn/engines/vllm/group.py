"""Several front-end processes on one engine. Every use of vLLM's internals for that is here."""

import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Callable, MutableSequence, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.v1.engine.utils import bind_engine_zmq_listeners, launch_core_engines
from vllm.v1.executor import Executor
from vllm.v1.utils import APIServerProcessManager

from endturn.engines.base import FAIL_SIGNAL
from endturn.engines.vllm.config import create_config
from endturn.errors import SetupError, first_line

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 6
_TICK = 0.1


@dataclass(frozen=True, slots=True)
class Member:
    """One front end's link to the shared engine."""

    index: int
    addresses: dict[str, Any]
    beats: MutableSequence[int]
    """Shared. The engine may be busy for the others while this one hears nothing from it."""

    def join(self, args: AsyncEngineArgs) -> dict[str, Any]:
        """Mark the engine's settings, and give the extra arguments of `AsyncLLM`."""
        args._api_process_count, args._api_process_rank = len(self.beats), self.index
        return {
            "client_addresses": self.addresses,
            "client_count": len(self.beats),
            "client_index": self.index,
        }


FrontEnd = Callable[[socket.socket, Member], None]


def default_size(args: AsyncEngineArgs) -> int:
    """One front end for each data-parallel rank that this node balances, as in `vllm serve`."""
    if args.data_parallel_external_lb or args.data_parallel_rank is not None:
        return 1
    if args.data_parallel_hybrid_lb or args.data_parallel_start_rank is not None:
        return int(args.data_parallel_size_local or 1)
    return int(args.data_parallel_size)


def run_group(
    args: AsyncEngineArgs, size: int, listener: socket.socket, front_end: FrontEnd
) -> int:
    """Run the engine and `size` front ends until they have drained or one fails. The exit code."""
    args._api_process_count, args._api_process_rank = size, -1
    config = create_config(args)
    sockets = bind_engine_zmq_listeners(config, size)
    shared = Namespace(
        front_end=front_end,
        beats=multiprocessing.get_context("spawn").RawArray("q", size),
        max_num_queued_reqs=args.max_num_queued_reqs,
    )
    collects_stats = not args.disable_log_stats or bool(args.otlp_traces_endpoint)
    with tempfile.TemporaryDirectory(prefix="endturn-metrics-") as metrics_folder:
        # prometheus-client reads this at import, which in the spawned processes is still to come.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics_folder
        try:
            # By position, since the third parameter's name differs between versions.
            with launch_core_engines(
                config, Executor.get_class(config), collects_stats, sockets.addresses
            ) as launch:
                coordinator = launch.coordinator
                manager = APIServerProcessManager(
                    listen_address="",
                    sock=listener,
                    args=shared,
                    num_servers=size,
                    input_listeners=sockets.inputs,
                    output_listeners=sockets.outputs,
                    target_server_fn=_run_member,
                    stats_update_address=coordinator and coordinator.get_stats_publish_address(),
                    tensor_queue=launch.tensor_queue,
                )
                launch.watched_frontend_processes = manager.processes
        except RuntimeError as error:
            raise SetupError(f"vLLM did not start: {first_line(error)}") from None
        listener.close()  # Or clients would still connect after the front ends had gone.

        if not _supervise(manager.processes, _watch_engine(launch)):
            return 1
        for part in filter(None, (launch.engine_manager, coordinator)):
            part.shutdown(timeout=0)
        return 0


def _run_member(_: str, listener: socket.socket, shared: Namespace, link: dict[str, Any]) -> None:
    shared.front_end(listener, Member(link["client_index"], link, shared.beats))


def _watch_engine(launch: Any) -> Callable[[], bool]:
    """Gives a test of whether all of the engine's local processes are alive."""
    monitor = None
    if launch.engine_manager:
        monitor = threading.Thread(
            target=launch.engine_manager.monitor_engine_liveness, daemon=True
        )
        monitor.start()
    parts = [part for part in (monitor, launch.coordinator and launch.coordinator.proc) if part]
    return lambda: all(part.is_alive() for part in parts)


def _supervise(members: Sequence[BaseProcess], engine_is_alive: Callable[[], bool]) -> bool:
    """Whether the group ended well."""
    draining = False

    def drain(*_: object) -> None:
        nonlocal draining
        draining = True
        _signal_all(members, signal.SIGTERM)

    for signum in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signum, drain)
    while running := [member for member in members if member.is_alive()]:
        if any(member.exitcode for member in members) or not engine_is_alive():
            break
        if len(running) < len(members) and not draining:  # One was told to stop, so all do.
            drain()
        wait([member.sentinel for member in running], timeout=_TICK)
    if not running and not any(member.exitcode for member in members):
        return True

    log.error("A process of the group has failed. Exiting.")
    _signal_all(members, FAIL_SIGNAL)
    deadline = time.monotonic() + _FAREWELL_SECONDS
    for member in members:
        member.join(max(deadline - time.monotonic(), 0))
    return False


def _signal_all(members: Sequence[BaseProcess], signum: int) -> None:
    for member in members:
        if member.pid and member.is_alive():
            os.kill(member.pid, signum)
