"""Tie an `AsyncLLM` that started in another thread to the event loop, and end its threads."""

import threading

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import BackgroundResources

from endturn.engines.vllm.private import expect_attributes, expect_parameters

_WAIT_SECONDS = 1


def check() -> None:
    expect_parameters(AsyncLLM._run_output_handler, "self")
    expect_attributes(AsyncLLM, "engine_core")
    expect_attributes(BackgroundResources, "ctx")


def read_outputs(llm: AsyncLLM) -> None:
    """Start vLLM's output loop, which would otherwise keep the first request's context for good."""
    llm._run_output_handler()


def end_socket_threads(llm: AsyncLLM) -> None:
    """Call this after `shutdown`, which leaves these threads to the garbage collector."""
    # This waits until the event loop has closed the sockets, and that loop may have stopped.
    ending = threading.Thread(target=llm.engine_core.resources.ctx.term, daemon=True)
    ending.start()
    ending.join(_WAIT_SECONDS)
