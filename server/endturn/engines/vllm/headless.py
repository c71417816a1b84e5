"""This machine's part of an engine whose API is served by another machine."""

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

from endturn.engines.vllm.config import create_config
from endturn.errors import SetupError


class _HeadlessArgs(AsyncEngineArgs):  # type: ignore[misc]
    def create_engine_config(self, usage_context: Any) -> VllmConfig:
        # Otherwise vLLM takes --data-parallel-start-rank to mean that this node balances requests.
        return super().create_engine_config(usage_context, headless=True)


def run_headless(args: AsyncEngineArgs) -> int:
    """Run until a signal, or until the engine fails. The exit code."""
    if args.data_parallel_hybrid_lb:
        raise SetupError("--data-parallel-hybrid-lb needs a front end, and --headless has none.")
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
        return 1
    # By position, since the last one's name differs between versions.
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
    return 1
