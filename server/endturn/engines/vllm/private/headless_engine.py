"""Start an engine's processes with no front end, the way `vllm serve --headless` does."""

import signal
import sys
import threading

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.network_utils import get_tcp_uri
from vllm.v1.engine.utils import CoreEngineProcManager
from vllm.v1.executor import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from endturn.core.errors import SetupError
from endturn.engines.base import STOP_SIGNALS
from endturn.engines.vllm.private import expect_attributes, expect_parameters
from endturn.engines.vllm.signals import release_engines
from endturn.engines.vllm.startup.config import create_config


def check() -> None:
    expect_parameters(AsyncEngineArgs.create_engine_config, "self", "usage_context", "headless")
    # The last parameter's name differs between versions.
    expect_parameters(
        CoreEngineProcManager.__init__,
        *("self", "local_engine_count", "start_index", "local_start_index", "vllm_config"),
        *("local_client", "handshake_address", "executor_class", None),
        client_handshake_address=None,
        tensor_queue=None,
    )
    expect_attributes(CoreEngineProcManager, "monitor_engine_liveness", "shutdown")
    expect_parameters(MultiprocExecutor.__init__, "self", "vllm_config", "monitor_workers")
    expect_parameters(MultiprocExecutor.start_worker_monitor, "self", "inline")
    expect_attributes(MultiprocExecutor, "register_failure_callback", "shutdown")


def run(args: AsyncEngineArgs) -> None:
    """Run the engine, and return if it fails. One signal drains and exits, a second exits now."""
    # Without `headless`, --data-parallel-start-rank would make this node balance requests.
    config = create_config(args, headless=True)
    parallel = config.parallel_config
    if parallel.data_parallel_size_local < 1:
        raise SetupError("--headless needs a --data-parallel-size-local of 1 or more.")
    for signum in STOP_SIGNALS:
        signal.signal(signum, lambda *_: sys.exit(0))

    # This node has only workers. Their scheduler is on another node.
    if parallel.node_rank_within_dp > 0:
        _run_workers(config)
        return
    engines = CoreEngineProcManager(
        parallel.data_parallel_size_local,
        parallel.data_parallel_rank,
        0,
        config,
        False,
        get_tcp_uri(parallel.data_parallel_master_ip, parallel.data_parallel_rpc_port),
        Executor.get_class(config),
        True,  # Collect statistics, from which the head node detects progress.
    )
    try:
        engines.monitor_engine_liveness()
    except SystemExit:
        release_engines()
        engines.shutdown(timeout=config.shutdown_timeout)  # A core exits once it has no work.
        raise


def _run_workers(config: VllmConfig) -> None:
    executor, ended = MultiprocExecutor(config, monitor_workers=False), threading.Event()
    executor.register_failure_callback(ended.set)
    executor.start_worker_monitor()
    try:
        ended.wait()
    except SystemExit:
        # Workers cannot tell whether requests are open, so they wait out the shutdown timeout.
        ended.wait(config.shutdown_timeout)
        executor.shutdown()
        raise
