"""Enforce the limit on a grammar's cost inside vLLM's core, where the masks are computed.

vLLM passes the core's grammar manager only to the scheduler. So `install` sets the scheduler's
class to a function, which wraps the manager's grammars and then creates the original scheduler.
"""

import functools
import logging
import weakref
from typing import Any

from vllm.config import SchedulerConfig, VllmConfig
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from endturn.engines.vllm.private import expect_attributes, expect_parameters
from endturn.engines.vllm.sampling import COST_KEY
from endturn.grammar.cost import CostMeter, trim_heap

# vLLM would warn about a custom scheduler, although the scheduler is unchanged.
logging.getLogger(SchedulerConfig.__module__).addFilter(
    lambda record: _create_scheduler.__name__ not in record.getMessage()
)


def check() -> None:
    expect_attributes(SchedulerConfig, "scheduler_cls", "get_scheduler_cls")
    expect_attributes(StructuredOutputManager, "_create_grammar")
    expect_attributes(Request, "stop_reason", "structured_output_request", "sampling_params")
    expect_parameters(StructuredOutputGrammar.fill_bitmask, "self", None, None)
    expect_parameters(StructuredOutputGrammar.accept_tokens, "self", "request_id", "tokens")


def install(config: VllmConfig) -> None:
    scheduler = config.scheduler_config
    scheduler.scheduler_cls = functools.partial(_create_scheduler, scheduler.scheduler_cls)


def _create_scheduler(original: object, **arguments: Any) -> Any:
    manager = arguments["structured_output_manager"]
    create = manager._create_grammar

    def create_metered(request: Request, *more: Any) -> Any:
        grammar = create(request, *more)
        trim_heap()
        # A shared engine can have other front ends, whose requests bring no limit.
        limit = (request.sampling_params.extra_args or {}).get(COST_KEY)
        return _MeteredGrammar(grammar, request, limit) if limit else grammar

    manager._create_grammar = create_metered
    config = arguments["vllm_config"].scheduler_config
    config.scheduler_cls = original
    return config.get_scheduler_cls()(**arguments)


class _MeteredGrammar:
    """Wraps a vLLM grammar. Past the cost limit it rejects any token, so vLLM ends the request."""

    def __init__(self, grammar: StructuredOutputGrammar, request: Request, limit: float) -> None:
        self._grammar = grammar
        self._meter = CostMeter(request.structured_output_request.structured_output_key[1], limit)
        self._request: Any = weakref.proxy(request)  # The request holds this object.

    def fill_bitmask(self, bitmask: Any, index: int) -> None:
        if self._meter.is_spent():
            bitmask[index] = -1
            return
        self._meter.earn()
        with self._meter.charging():
            self._grammar.fill_bitmask(bitmask, index)

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self._meter.is_spent():
            self._request.stop_reason = COST_KEY
            return False
        with self._meter.charging():
            return bool(self._grammar.accept_tokens(request_id, tokens))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grammar, name)


StructuredOutputGrammar.register(_MeteredGrammar)
