"""This machine's part of an engine whose API is served by another machine."""

import math

from vllm.engine.arg_utils import AsyncEngineArgs

from endturn.core.errors import SetupError
from endturn.engines.vllm import private


def run_headless(args: AsyncEngineArgs, shutdown_timeout: float) -> int:
    """Run until a signal arrives or the engine fails. Return the exit code."""
    if args.data_parallel_hybrid_lb:
        raise SetupError("--data-parallel-hybrid-lb needs a front end, and --headless has none.")
    engine = private.load("headless_engine", "--headless cannot run")
    if engine is None:
        raise SetupError("On this node, run 'vllm serve --headless' instead.")
    # This node cannot see the head node's requests, so the engine does the draining.
    args.shutdown_timeout = math.ceil(shutdown_timeout)
    engine.run(args)
    return 1
