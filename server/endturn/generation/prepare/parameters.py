"""Decide which of a request's parameters can take effect, and object to the rest by name."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from endturn.errors import RequestError
from endturn.params import ABOUT, MAX_LOGPROBS, NEUTRAL, GenerationParams
from endturn.request import Chat, Objections, Request

# Beams are ranked by the model's raw logprobs, which none of these would reach.
_NOT_WITH_BEAMS = {
    *("min_p", "top_k", "top_p", "top_p_decay", "temperature"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "no_repeat_ngram_size"),
    *("logit_bias", "embedding_bias", "bad", "bad_token_ids", "allowed_token_ids"),
    *("structured_outputs", "vllm_xargs", "kv_transfer_params", "ec_transfer_params"),
}


def resolve_params(
    request: Request,
    defaults: GenerationParams,
    engine: str,
    supported: Collection[str],
    objections: Objections,
) -> GenerationParams:
    """The defaults, overridden by what the caller set. Only the latter is ever objected to."""
    given = request.params
    values = {name: getattr(given, name) for name in given.model_fields_set if name in ABOUT}
    asked = {name: value for name, value in sorted(values.items()) if value != NEUTRAL[name]}
    # Each objection may remove a parameter, which later rules then see as absent.
    for name, reason in _objections(request, asked, engine, supported):
        objections.unsupported(name, reason)
        del values[name], asked[name]
    if request.default_max_tokens and values.get("max_tokens", defaults.max_tokens) is None:
        values["max_tokens"] = max(request.default_max_tokens, values.get("min_tokens", 0))
    params = defaults.model_copy(update=values)
    if request.response_format and params.structured_outputs:
        reason = "cannot be combined with a JSON format. Send one of them."
        raise RequestError("structured_outputs", reason)
    _check_counts(params)
    return params


def _objections(
    request: Request, asked: Mapping[str, Any], engine: str, supported: Collection[str]
) -> Iterator[tuple[str, str]]:
    for name in list(asked):
        about = ABOUT[name]
        if about.instead:
            yield name, f"cannot work over HTTP. {about.meaning} {about.instead}"
        elif name not in supported and about.flag:
            yield name, f"it needs the vllm engine, started with {about.flag}."
        elif name not in supported:
            yield name, f"the {engine} engine cannot apply it."

    if isinstance(request.prompts[0], Chat):
        yield from _among(asked, ("echo", "exclude_input_from_output"), "needs /v1/completions.")
    elif not isinstance(request.prompts[0], str) and asked.get("add_special_tokens"):
        yield "add_special_tokens", "a prompt of token ids is used as it is."
    if "ignore_eos" in asked:
        yield from _among(asked, ("end_id",), "ignore_eos switches every end token off.")
    if request.stream:
        reason = "the best sequence is known only at the end, so it cannot be streamed."
        yield from _among(asked, ("use_beam_search", "beam_width"), reason)
        if asked.get("best_of", 0) > asked.get("n", 1):
            yield "best_of", reason

    beams = "use_beam_search" in asked or "beam_width" in asked
    if beams:
        names = _NOT_WITH_BEAMS - ({"temperature"} if asked.get("temperature") == 0 else set())
        yield from _among(asked, sorted(names), "beam search cannot apply it.")
    for name in list(asked):
        needed = ABOUT[name].needs
        if needed and needed not in asked and not (needed == "use_beam_search" and beams):
            yield name, f"it does nothing without {needed}."


def _among(asked: Mapping[str, Any], names: Collection[str], reason: str) -> list[tuple[str, str]]:
    return [(name, reason) for name in names if name in asked]


def beam_width(params: GenerationParams) -> int:
    return params.beam_width if params.beam_width > 1 else params.best_of or params.n


def _check_counts(params: GenerationParams) -> None:
    if params.best_of is not None and params.best_of < params.n:
        raise RequestError("best_of", f"{params.best_of} is less than n, which is {params.n}.")
    if not params.searches_beams:
        return
    width = beam_width(params)
    if params.best_of not in (None, width):
        raise RequestError("best_of", "under beam search it is the width, so it must equal it.")
    if params.n > width:
        raise RequestError("n", f"{params.n} is more than the beam width, which is {width}.")
    if width > MAX_LOGPROBS // 2:
        name = "best_of" if params.best_of else "n"
        raise RequestError(name, f"beam search is at most {MAX_LOGPROBS // 2} wide, not {width}.")
