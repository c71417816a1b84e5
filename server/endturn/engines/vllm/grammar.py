"""A sequence's grammar, in the form that vLLM takes."""

from vllm.sampling_params import StructuredOutputsParams

from endturn.engines.base import Sequence


def to_structured_outputs(sequence: Sequence) -> StructuredOutputsParams | None:
    return StructuredOutputsParams(grammar=sequence.grammar) if sequence.grammar else None
