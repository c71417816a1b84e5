"""Withhold the fields that would reveal reasoning which the caller asked to leave out."""

from endturn.core.objections import Objections
from endturn.core.params import GenerationParams
from endturn.core.request import Request


def withhold_tokens(
    request: Request, params: GenerationParams, objections: Objections
) -> GenerationParams:
    """Object to the parameters that return the reply's tokens, and turn logprobs off.

    As in vLLM, the answer's tokens are withheld too. One token can hold the end of the reasoning
    and the start of the answer, and an upstream does not say which tokens are which.
    """
    if not params.detokenize:
        reason = (
            "with include_reasoning false the token ids are withheld, so nothing would be left."
        )
        objections.reject_unless_warn("detokenize", reason)
        params = params.model_copy(update={"detokenize": True})
    for name in ("logprobs", "top_logprobs", "return_token_ids"):
        if request.params.asks_for(name):
            objections.reject_if_strict(
                name, "it would reveal what include_reasoning false leaves out."
            )
    if params.logprobs:
        params = params.model_copy(update={"logprobs": False, "top_logprobs": 0})
    return params
