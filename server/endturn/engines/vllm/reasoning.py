"""Uses vLLM's own thinking budget, which ends reasoning in place and so saves a second request.

vLLM matches the markers' ids anywhere in a sequence, and fails the request if a grammar rejects a
forced token. So its budget is used only where neither can go wrong. Elsewhere the server ends the
reasoning itself.
"""

from array import array
from collections.abc import Sequence

from vllm.config import ReasoningConfig
from vllm.engine.arg_utils import AsyncEngineArgs

from endturn.engines.base import EngineRequest
from endturn.model.checkpoint import Checkpoint

_ID_BYTES = array("i").itemsize


def add_reasoning_markers(args: AsyncEngineArgs, checkpoint: Checkpoint) -> None:
    """Tell vLLM the model's reasoning markers, if it can match them reliably."""
    # Every rank needs the markers, and `vllm serve` may have started another node without them.
    if args.reasoning_config or args.nnodes > 1:
        return
    reasoning, header = checkpoint.format.reasoning, checkpoint.format.after_question
    added = checkpoint.tokenizer.get_added_vocab()
    # Ordinary tokens can spell a marker in many ways, and vLLM would know only one.
    if reasoning is None or reasoning.reopen or reasoning.close not in added:
        return
    # The start marker includes the turn's header, so that a quoted marker opens nothing.
    if (start := max(map(header.rfind, added))) >= 0:
        args.reasoning_config = ReasoningConfig(
            reasoning_start_str=header[start:] + reasoning.open.rstrip(),
            reasoning_end_str=reasoning.close,
        )


def native_budget(sequence: EngineRequest, config: ReasoningConfig | None) -> int | None:
    """Return the sequence's budget as vLLM counts it, or None if vLLM must not apply it."""
    span = sequence.reasoning
    if span is None or sequence.grammar or not (config and config.enabled):
        return None
    if len(config.reasoning_end_token_ids) > 1:
        return None
    prompt, start = _packed(sequence.prompt_ids), _packed(config.reasoning_start_token_ids)
    opened_at = prompt.rfind(start)
    if opened_at <= prompt.rfind(_packed(config.reasoning_end_token_ids)):
        return span.budget
    if not span.is_open:  # An earlier turn was cut off during its reasoning.
        return None
    # vLLM also counts the prompt's tokens after the marker.
    return span.budget + (len(prompt) - opened_at - len(start)) // _ID_BYTES


def _packed(ids: Sequence[int]) -> bytes:
    return array("i", ids).tobytes()
