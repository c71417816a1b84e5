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
        riders, loras, others = self._riders, self._processor.lora_states, []
        for core_output in outputs:
            rider, ids = riders.get(core_output.request_id), core_output.new_token_ids
            if rider is None or not ids or core_output.finish_reason is not None:
                others.append(core_output)
                continue
            state, mailbox = rider
            if stats:  # The False says that the request is past its prefill.
                stats.update_from_output(
                    core_output, at, False, state.stats, loras, state.lora_name
                )
            mailbox.put(Delta(ids))
        return self._process_in_full(others, at, stats, **rest)
