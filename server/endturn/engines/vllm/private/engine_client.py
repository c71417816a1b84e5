"""Tie an `AsyncLLM` that started in another thread to the event loop, and end its threads."""

import threading

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import BackgroundResources

from endturn.engines.vllm.private import expect_attributes, expect_parameters

_WAIT_SECONDS = 1


def check() -> None:
    expect_parameters(AsyncLLM._run_output_handler, "self")
    expect_attributes(AsyncLLM, "engine_core", "output_handler")
    expect_attributes(BackgroundResources, "ctx")


def read_outputs(llm: AsyncLLM) -> None:
    """Start vLLM's output loop, which would otherwise keep the first request's context for good."""
    llm._run_output_handler()


def end_socket_threads(llm: AsyncLLM) -> None:
    """End the threads that `shutdown` leaves to the garbage collector. Call this off the loop."""
    if llm.output_handler is not None and (loop := llm.output_handler.get_loop()).is_running():
        # `shutdown` has asked the loop to close the sockets. If their context ended first, the
        # loop would log an error for each.
        closed = threading.Event()
        loop.call_soon_threadsafe(closed.set)
        closed.wait(_WAIT_SECONDS)
    # This waits for every socket to close, and a loop that has stopped closes none.
    ending = threading.Thread(target=llm.engine_core.resources.ctx.term, daemon=True)
    ending.start()
    ending.join(_WAIT_SECONDS)
