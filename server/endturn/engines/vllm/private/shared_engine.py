"""Start an engine that several front-end processes share, the way `vllm serve` does."""

import multiprocessing
import socket
import threading
from argparse import Namespace
from multiprocessing.process import BaseProcess
from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.v1.engine.coordinator import DPCoordinator
from vllm.v1.engine.utils import (
    CoreEngineLaunch,
    CoreEngineProcManager,
    EngineZmqListeners,
    bind_engine_zmq_listeners,
    launch_core_engines,
)
from vllm.v1.executor import Executor
from vllm.v1.utils import APIServerProcessManager

from endturn.engines.vllm.capabilities import rank_table
from endturn.engines.vllm.private import expect_attributes, expect_parameters
from endturn.engines.vllm.startup.config import create_config
from endturn.engines.vllm.startup.group import FrontEnd, Member


def check() -> None:
    expect_parameters(bind_engine_zmq_listeners, "vllm_config", "num_api_servers")
    # The third parameter's name differs between versions.
    expect_parameters(launch_core_engines, "vllm_config", "executor_class", None, "addresses")
    expect_parameters(
        APIServerProcessManager.__init__,
        *("self", "listen_address", "sock", "args", "num_servers"),
        *("input_listeners", "output_listeners"),
        target_server_fn=None,
        stats_update_address=None,
        tensor_queue=None,
    )
    expect_attributes(AsyncEngineArgs, "_api_process_count", "_api_process_rank")
    expect_attributes(APIServerProcessManager, "processes")
    expect_attributes(CoreEngineLaunch, "engine_manager", "coordinator", "tensor_queue")
    expect_attributes(CoreEngineProcManager, "monitor_engine_liveness", "shutdown")
    expect_attributes(EngineZmqListeners, "addresses", "inputs", "outputs", "cleanup")
    expect_attributes(DPCoordinator, "proc", "get_stats_publish_address", "shutdown")


class SharedEngine:
    """Starts vLLM's engine cores and `size` front-end processes that connect to them."""

    def __init__(
        self, args: AsyncEngineArgs, size: int, listener: socket.socket, front_end: FrontEnd
    ) -> None:
        args._api_process_count, args._api_process_rank = size, -1
        config = create_config(args)
        # vLLM unlinks the socket files when this object is collected. The engine needs them for
        # as long as it runs, since it reconnects to a front end that was slow to start.
        self._sockets = sockets = bind_engine_zmq_listeners(config, size)
        # The shared memory is freed for reuse when this object is collected, so it is kept too.
        self._shared = shared = Namespace(
            front_end=front_end,
            beats=multiprocessing.get_context("spawn").RawArray("q", size),
            pause=multiprocessing.get_context("spawn").RawArray("q", 1 + size),
            ranks=rank_table(config, size),
            max_num_queued_reqs=args.max_num_queued_reqs,
        )
        # `Heartbeat` counts the statistics.
        executor, collects_stats = Executor.get_class(config), True
        with launch_core_engines(config, executor, collects_stats, sockets.addresses) as launch:
            coordinator = launch.coordinator
            # The manager ends its processes when it is garbage-collected, so it is kept.
            self._manager = APIServerProcessManager(
                *("", listener, shared, size, sockets.inputs, sockets.outputs),
                target_server_fn=_run_member,
                stats_update_address=coordinator and coordinator.get_stats_publish_address(),
                tensor_queue=launch.tensor_queue,
            )
            launch.watched_frontend_processes = self._manager.processes
        self.front_ends: list[BaseProcess] = self._manager.processes
        self._parts = [part for part in (launch.engine_manager, coordinator) if part]
        self._coordinator = coordinator
        self._monitor: threading.Thread | None = None
        if manager := launch.engine_manager:
            self._monitor = threading.Thread(target=manager.monitor_engine_liveness, daemon=True)
            self._monitor.start()

    def is_alive(self) -> bool:
        """Return whether all of the engine's local cores are alive."""
        return self._monitor is None or self._monitor.is_alive()

    def is_coordinated(self) -> bool:
        """Return whether the coordinator of data-parallel ranks, if there is one, is alive."""
        return self._coordinator is None or bool(self._coordinator.proc.is_alive())

    def shutdown(self) -> None:
        for part in self._parts:
            part.shutdown(timeout=0)
        self._sockets.cleanup()


def _run_member(_: str, listener: socket.socket, shared: Namespace, link: dict[str, Any]) -> None:
    index, count = link["client_index"], len(shared.beats)

    def join(args: AsyncEngineArgs) -> dict[str, Any]:
        args._api_process_count, args._api_process_rank = count, index
        return {"client_addresses": link, "client_count": count, "client_index": index}

    shared.front_end(listener, Member(index, shared.beats, shared.pause, shared.ranks, join))
