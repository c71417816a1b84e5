"""vLLM's own thinking budget, which closes a thought in place and so spares a second request.

It matches token ids anywhere in a sequence, and a forced token that a grammar rejects is fatal to
the request. So it is used only where neither can go wrong. The server closes any other thought.
"""

from array import array
from collections.abc import Sequence

from vllm.config import ReasoningConfig
from vllm.engine.arg_utils import AsyncEngineArgs

from endturn.engines.base import EngineRequest
from endturn.model.checkpoint import Checkpoint

_ID_BYTES = array("i").itemsize


def add_reasoning_markers(args: AsyncEngineArgs, checkpoint: Checkpoint) -> None:
    # Every rank samples, and another node's may have been started by vLLM's own command.
    if args.reasoning_config or args.nnodes > 1:
        return
    reasoning, header = checkpoint.format.reasoning, checkpoint.format.after_question
    added = checkpoint.tokenizer.get_added_vocab()
    # Ordinary tokens can spell a marker in many ways, and vLLM would know only one.
    if reasoning is None or reasoning.reopen or reasoning.close not in added:
        return
    # With the turn's header before it, a marker that the answer merely quotes opens nothing.
    if (start := max(map(header.rfind, added))) >= 0:
        args.reasoning_config = ReasoningConfig(
            reasoning_start_str=header[start:] + reasoning.open.rstrip(),
            reasoning_end_str=reasoning.close,
        )


def native_budget(sequence: EngineRequest, config: ReasoningConfig | None) -> int | None:
    """The sequence's budget as vLLM counts it, or None if vLLM is not to apply it."""
    thought = sequence.thought
    if thought is None or sequence.grammar or not (config and config.enabled):
        return None
    if len(config.reasoning_end_token_ids) > 1:
        return None
    prompt, start = _packed(sequence.prompt_ids), _packed(config.reasoning_start_token_ids)
    opened_at = prompt.rfind(start)
    if opened_at <= prompt.rfind(_packed(config.reasoning_end_token_ids)):
        return thought.budget
    if not thought.is_open:  # An earlier turn was cut off while it thought.
        return None
    # It also counts what the prompt has after the marker.
    return thought.budget + (len(prompt) - opened_at - len(start)) // _ID_BYTES


def _packed(ids: Sequence[int]) -> bytes:
    return array("i", ids).tobytes()
