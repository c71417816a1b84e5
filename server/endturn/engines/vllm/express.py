"""A short way through vLLM's output processor, for the outputs that are just more tokens."""

from typing import Any

from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.output_processor import OutputProcessor, RequestState
from vllm.v1.metrics.stats import IterationStats

from endturn.engines.base import Delta
from endturn.engines.mailbox import Mailbox
from endturn.engines.vllm.pulse import Pulse


class Express:
    """vLLM wraps each token in two large objects, of which we would read one field.

    Between a request's first output and its last, this keeps vLLM's statistics and skips the rest.
    """

    def __init__(self, processor: OutputProcessor, pulse: Pulse) -> None:
        self._processor = processor
        self._pulse = pulse
        self._riders: dict[str, tuple[RequestState, Mailbox]] = {}
        self._process_in_full = processor.process_outputs
        processor.process_outputs = self._process

    def board(self, request_id: str, mailbox: Mailbox) -> None:
        """For a request that has had its first output, and wants no logprobs."""
        state = self._processor.request_states.get(request_id)
        if state and state.stream_interval == 1:  # --stream-interval acts on the long way.
            self._riders[request_id] = state, mailbox

    def leave(self, request_id: str) -> None:
        self._riders.pop(request_id, None)

    def _process(
        self, outputs: list[EngineCoreOutput], at: float, stats: IterationStats | None, **rest: Any
    ) -> Any:
        self._pulse.beats += 1
        riders, adapters, others = self._riders, self._processor.lora_states, []
        for output in outputs:
            rider = riders.get(output.request_id)
            if rider is None or output.finish_reason is not None or not output.new_token_ids:
                others.append(output)
                continue
            state, mailbox = rider
            if stats:
                stats.update_from_output(output, at, False, state.stats, adapters, state.lora_name)
            mailbox.put(Delta(output.new_token_ids))
        return self._process_in_full(others, at, stats, **rest)
