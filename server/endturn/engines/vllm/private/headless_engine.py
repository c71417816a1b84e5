"""Start an engine's processes with no front end, the way `vllm serve --headless` does."""

import copy
import signal
import sys
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.network_utils import get_tcp_uri
from vllm.v1.engine.utils import CoreEngineProcManager
from vllm.v1.executor import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from endturn.engines.vllm.private import expect_attributes, expect_parameters
from endturn.engines.vllm.startup.config import create_config
from endturn.errors import SetupError


def check() -> None:
    expect_parameters(AsyncEngineArgs.create_engine_config, "self", "usage_context", "headless")
    # The last parameter's name differs between versions.
    expect_parameters(
        CoreEngineProcManager.__init__,
        *("self", "local_engine_count", "start_index", "local_start_index", "vllm_config"),
        *("local_client", "handshake_address", "executor_class", None),
    )
    expect_attributes(CoreEngineProcManager, "monitor_engine_liveness", "shutdown")
    expect_parameters(MultiprocExecutor.__init__, "self", "vllm_config", "monitor_workers")
    expect_parameters(MultiprocExecutor.start_worker_monitor, "self", "inline")


class _HeadlessArgs(AsyncEngineArgs):  # type: ignore[misc]
    def create_engine_config(self, usage_context: Any) -> VllmConfig:
        # Otherwise vLLM takes --data-parallel-start-rank to mean that this node balances requests.
        return super().create_engine_config(usage_context, headless=True)


def run(args: AsyncEngineArgs) -> None:
    """Returns only when the engine has failed."""
    args = copy.copy(args)
    args.__class__ = _HeadlessArgs
    config = create_config(args)
    parallel = config.parallel_config
    if parallel.data_parallel_size_local < 1:
        raise SetupError("--headless needs a --data-parallel-size-local of 1 or more.")
    for signum in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signum, lambda *_: sys.exit(0))

    if parallel.node_rank_within_dp > 0:  # Only workers: their scheduler is on another node.
        MultiprocExecutor(config, monitor_workers=False).start_worker_monitor(inline=True)
        return
    engines = CoreEngineProcManager(
        parallel.data_parallel_size_local,
        parallel.data_parallel_rank,
        0,
        config,
        False,
        get_tcp_uri(parallel.data_parallel_master_ip, parallel.data_parallel_rpc_port),
        Executor.get_class(config),
        True,  # The head tells progress from the statistics.
    )
    try:
        engines.monitor_engine_liveness()
    finally:
        engines.shutdown(timeout=0)
