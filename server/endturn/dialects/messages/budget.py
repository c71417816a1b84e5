"""Anthropic's `thinking.budget_tokens`, as `thinking_token_budget`."""

from endturn.errors import RequestError
from endturn.objections import Objections
from endturn.params import GenerationParams

_OURS, _THEIRS = "thinking_token_budget", "thinking.budget_tokens"


def with_budget(
    params: GenerationParams, budget: int | None, objections: Objections
) -> GenerationParams:
    if budget is None:
        return params
    limit = None if budget < 0 else budget
    if _OURS in params.model_fields_set and params.thinking_token_budget != limit:
        raise RequestError(_THEIRS, f"disagrees with '{_OURS}'. Send one of them.")
    objections.spelling[_OURS] = _THEIRS
    objections.optional.add(_OURS)  # Anthropic requires it, so a refusal would bar thinking.
    return params.model_copy(update={_OURS: limit})
