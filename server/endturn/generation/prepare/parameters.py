"""Decide which of a request's parameters can take effect, and object to the rest by name."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from endturn.core.conversation import Chat
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.core.params import MAX_LOGPROBS, NEUTRAL, NOT_WITH, PARAM_INFO, GenerationParams
from endturn.core.request import Request
from endturn.engines.base import Conflict, no_conflict

_UNSTREAMABLE = "the best sequence is known only at the end, so it cannot be streamed."
_COUNTS_OF_ALTERNATIVES = {"top_logprobs", "prompt_logprobs"}


@dataclass(frozen=True, slots=True)
class Support:
    """The parameters that one backend supports, with its defaults and conflicts."""

    engine: str
    supported: Collection[str]
    defaults: GenerationParams
    conflict_in: Callable[[GenerationParams], Conflict | None] = no_conflict
    obstacles: Mapping[str, str] = field(default_factory=dict)
    """The reason why a parameter is not supported, if the engine is not the cause."""
    max_logprobs: int = MAX_LOGPROBS
    """The most alternatives at one position, or -1 for the whole vocabulary."""
    vocab_size: int | None = None
    """None for an upstream, whose vocabulary is unknown."""

    def resolve(self, request: Request, objections: Objections) -> GenerationParams:
        """Merge the request's parameters over the defaults. A default never causes an objection."""
        given = request.params
        values = {
            name: getattr(given, name) for name in given.model_fields_set if name in PARAM_INFO
        }
        asked = {name: value for name, value in sorted(values.items()) if value != NEUTRAL[name]}
        # Each objection may remove a parameter, which later rules then see as absent.
        for name, reason in self._objections(request, asked):
            if PARAM_INFO[name].matters:
                objections.reject_unless_warn(name, reason)
            else:
                objections.reject_if_strict(name, reason)
            del values[name], asked[name]
        for name in asked.keys() & _COUNTS_OF_ALTERNATIVES:
            values[name] = self._alternatives(name, values[name])
        is_chat = isinstance(request.prompts[0], Chat)
        # A completion turns logprobs on by giving this count, so only a chat's is reported.
        if is_chat and "logprob_token_ids" in asked and "top_logprobs" in asked:
            objections.ignore("top_logprobs")
        params = self._over_defaults(values, request.default_max_tokens)
        while conflict := self.conflict_in(params):
            # A default gives way to what the caller asked for.
            name = next((n for n in conflict.names if n not in asked), conflict.names[0])
            if name in asked:
                objections.reject_unless_warn(name, conflict.reason)
            params = params.model_copy(update={name: conflict.nearest.get(name, NEUTRAL[name])})
        if request.response_format and params.structured_outputs:
            reason = "cannot be combined with a JSON format. Send one of them."
            raise RequestError("structured_outputs", reason)
        _check_counts(params)
        return params

    def _alternatives(self, name: str, count: int) -> int:
        """Check a number of likeliest tokens against --max-logprobs, and resolve -1."""
        size, limit = self.vocab_size, self.max_logprobs
        if count == -1:
            if size is None:
                raise RequestError(name, "the upstream's vocabulary is unknown, so give a number.")
            count = size
        if 0 <= limit < count:
            reason = f"that is {count} tokens a position; the limit is {limit} (--max-logprobs)."
            raise RequestError(name, reason)
        if size is not None and count > size:
            raise RequestError(name, f"{count} is more than the vocabulary's {size} tokens.")
        return count

    def _over_defaults(self, values: dict[str, Any], route_limit: int | None) -> GenerationParams:
        defaults = self.defaults
        for name in defaults.model_fields_set & values.keys():
            if PARAM_INFO[name].default == "added to":
                ours, theirs = getattr(defaults, name), values[name]
                is_map = isinstance(ours, dict)
                values[name] = ours | theirs if is_map else tuple(dict.fromkeys((*theirs, *ours)))
        limit = defaults.max_tokens if "max_tokens" in defaults.model_fields_set else route_limit
        if "max_tokens" not in values and limit is not None:
            values["max_tokens"] = max(limit, values.get("min_tokens", 0))
        return defaults.model_copy(update=values)

    def _objections(self, request: Request, asked: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for name in list(asked):
            info = PARAM_INFO[name]
            if info.instead:
                yield name, f"cannot work over HTTP. {info.meaning} {info.instead}"
            elif name not in self.supported and info.flag:
                yield name, f"it needs the vllm engine, started with {info.flag}."
            elif name not in self.supported and name in self.obstacles:
                yield name, self.obstacles[name]
            elif name not in self.supported:
                yield name, f"the {self.engine} engine cannot apply it."

        first = request.prompts[0]
        if isinstance(first, Chat):
            if first.media:
                reason = "it cannot be used with images, audio or video."
                yield from _among(asked, NOT_WITH["images"], reason)
        elif not isinstance(first, str) and asked.get("add_special_tokens"):
            yield "add_special_tokens", "a prompt of token ids is used as it is."
        if asked.get("max_tokens") == 0:
            yield from _among(asked, ("logprob_token_ids",), "it scores only new tokens.")
        if "suffix" in asked and not isinstance(first, str):
            yield "suffix", "it needs /v1/completions, and a prompt of text."
        if "suffix" in asked:
            yield from _among(asked, ("echo",), "with a suffix, the prompt is in two parts.")
            yield from _among(asked, ("truncation_side",), "with a suffix, both ends are cut.")
        if "ignore_eos" in asked:
            yield from _among(asked, ("end_id",), "ignore_eos switches every end token off.")
        if request.stream:
            yield from _among(asked, NOT_WITH["stream"], _UNSTREAMABLE)
            if asked.get("best_of", 0) > asked.get("n", 1):
                yield "best_of", _UNSTREAMABLE

        beams = "use_beam_search" in asked or "beam_width" in asked
        if beams:  # Beams are ranked by raw logprobs, so temperature 0 changes nothing.
            names = [n for n in NOT_WITH["beams"] if (n, asked.get(n)) != ("temperature", 0)]
            yield from _among(asked, names, "beam search cannot apply it.")
        for name in list(asked):
            needed = PARAM_INFO[name].needs
            if needed and needed not in asked and not (needed == "use_beam_search" and beams):
                yield name, f"it does nothing without {needed}."


def as_defaults(values: Mapping[str, Any]) -> GenerationParams:
    """Build the defaults from validated values. A None came from -1, so it counts as set."""
    lifted = {name: value for name, value in values.items() if value is None}
    return GenerationParams(**values).model_copy(update=lifted)


def beam_width(params: GenerationParams) -> int:
    return params.beam_width if params.beam_width > 1 else params.best_of or params.n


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
    for name in ("logprobs", "top_logprobs", "logprob_token_ids", "return_token_ids"):
        if request.params.asks_for(name):
            objections.reject_if_strict(
                name, "it would reveal what include_reasoning false leaves out."
            )
    if params.logprobs:
        off = {"logprobs": False, "top_logprobs": 0, "logprob_token_ids": ()}
        params = params.model_copy(update=off)
    return params


def _among(asked: Mapping[str, Any], names: Collection[str], reason: str) -> list[tuple[str, str]]:
    return [(name, reason) for name in names if name in asked]


def _check_counts(params: GenerationParams) -> None:
    if params.best_of is not None and params.best_of < params.n:
        raise RequestError("best_of", f"{params.best_of} is less than n, which is {params.n}.")
    if not params.searches_beams:
        return
    width = beam_width(params)
    if params.best_of not in (None, width):
        raise RequestError("best_of", f"must equal the beam width, which is {width}.")
    if params.n > width:
        raise RequestError("n", f"{params.n} is more than the beam width, which is {width}.")
    if width > MAX_LOGPROBS // 2:
        name = "best_of" if params.best_of else "n"
        raise RequestError(name, f"beam search is at most {MAX_LOGPROBS // 2} wide, not {width}.")
