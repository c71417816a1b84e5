"""Reads OpenAI's chat and completions streams into chunks."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from endturn.core.chunk import Chunk, FinishReason, ScoredToken, Token, Usage
from endturn.core.params import GenerationParams
from endturn.upstreams.tool_calls import CallQueue, UpstreamCall
from endturn.upstreams.transport import Json, UpstreamError, text_in

_FINISHES: Mapping[str, FinishReason] = {
    "stop": "stop",
    "length": "length",
    "repetition": "length",  # vLLM sends this, with details in stop_reason.
    "tool_calls": "tool_calls",
    "content_filter": "content_filter",
    **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("function_call", "tool_use"), "tool_calls"),
    **dict.fromkeys(("max_tokens", "model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("safety", "recitation", "refusal", "sensitive"), "content_filter"),
}
# These mark a failure, as in vLLM's "abort" and DeepSeek's "insufficient_system_resource".
_GAVE_UP = re.compile("abort|error|fail|cancel|timeout|insufficient|malformed")


@dataclass(slots=True)
class _Choice:
    """What a choice has gathered and not yet passed on."""

    queue: CallQueue = field(default_factory=CallQueue)
    calls: dict[tuple[int | None, str], UpstreamCall] = field(default_factory=dict)
    """Keyed by index and id. An empty id or index finds the latest call that fits the rest."""
    prompt_token_ids: list[int] | None = None
    offset: int = 0
    refused: bool = False


@dataclass
class OpenAIReader:
    """Turns one response's events into chunks, in the many variants that servers send."""

    params: GenerationParams
    end_tokens: Mapping[int, str]
    """The stop ids that the caller did not ask for, and must not see."""
    usage: Usage
    on_reasoning_key: Callable[[str], None]
    _choices: defaultdict[int, _Choice] = field(default_factory=lambda: defaultdict(_Choice))
    _last_finished: int | None = None
    _usage_reports: dict[int, Json] = field(default_factory=dict)
    _is_running_total: bool = False

    def feed(self, event: Json) -> list[Chunk]:
        chunks = [self._read(piece, event) for piece in event.get("choices") or ()]
        if report := event.get("usage"):
            self._count(report)
        return [chunk for chunk in chunks if chunk]

    def _read(self, piece: Json, event: Json) -> Chunk | None:
        index, delta = piece.get("index", 0), piece.get("delta") or {}
        choice = self._choices[index]
        choice.refused |= bool(delta.get("refusal"))
        if prompt_ids := piece.get("prompt_token_ids") or event.get("prompt_token_ids"):
            choice.prompt_token_ids = prompt_ids
        for fragment in delta.get("tool_calls") or ():
            _extend_call(choice, fragment)
        if function := delta.get("function_call"):  # The deprecated form of a tool call.
            _extend_call(choice, {"function": function})

        chunk = Chunk(index, "", piece.get("token_ids") or [])
        if isinstance(parts := delta.get("content"), list):
            chunk.text, chunk.reasoning = _texts_of(parts)
        else:
            chunk.text = text_in(piece, "text") or text_in(delta, "content")
        chunk.text = chunk.text or text_in(delta, "refusal")
        for key in ("reasoning", "reasoning_content"):
            if not chunk.reasoning and delta.get(key):
                chunk.reasoning = text_in(delta, key)
                self.on_reasoning_key(key)
        if self.params.logprobs:
            chunk.logprobs = self._score(choice, piece.get("logprobs") or {})
        if piece.get("finish_reason"):
            self._finish(chunk, choice, piece)
        else:
            choice.queue.pass_on(chunk)
            if not any(
                (chunk.text, chunk.reasoning, chunk.call_deltas, chunk.token_ids, chunk.logprobs)
            ):
                return None
        chunk.prompt_token_ids, choice.prompt_token_ids = choice.prompt_token_ids, None
        return chunk

    def _score(self, choice: _Choice, logprobs: Json) -> list[ScoredToken]:
        scored = []
        for token, top in _scored_tokens(logprobs):
            scored.append(ScoredToken(token, top[: self.params.top_logprobs], choice.offset))
            choice.offset += len(token.text)
        return scored

    def _finish(self, chunk: Chunk, choice: _Choice, piece: Json) -> None:
        said = piece["finish_reason"].lower()
        if _GAVE_UP.search(said):
            raise UpstreamError("The upstream gave up on the answer.")
        chunk.finish_reason = "content_filter" if choice.refused else _FINISHES.get(said, "stop")
        choice.queue.finish(chunk)
        self._last_finished = chunk.index

        stop = piece.get("stop_reason") if said in _FINISHES else said
        if stop is None or stop not in self.end_tokens:
            chunk.stop_reason = stop
        elif self.params.include_stop_str_in_output:
            chunk.text = chunk.text.removesuffix(self.end_tokens[stop])

    def _count(self, report: Json) -> None:
        """Add up usage reports. OpenAI sends one for all choices, and llama-server one for each."""
        reports, usage = self._usage_reports, self.usage
        self._is_running_total |= self._last_finished is None
        reports[0 if self._is_running_total else self._last_finished or 0] = report
        choices = reports.values()
        prompts = {index // self.params.n: each for index, each in reports.items()}.values()
        usage.prompt_tokens = sum(r.get("prompt_tokens") or 0 for r in prompts)
        usage.cached_tokens = sum(_detail(r, "prompt", "cached_tokens") for r in prompts)
        usage.completion_tokens = sum(r.get("completion_tokens") or 0 for r in choices)
        usage.reasoning_tokens = sum(_detail(r, "completion", "reasoning_tokens") for r in choices)


def _detail(report: Json, side: str, name: str) -> int:
    return (report.get(f"{side}_tokens_details") or {}).get(name) or 0


def _scored_tokens(logprobs: Json) -> Iterator[tuple[Token, list[Token]]]:
    """Yield each token with its alternatives, best first, from either shape of logprobs."""
    # The shape does not follow from the route: llama-server uses the chat one on both.
    for entry in logprobs.get("content") or ():
        yield _from_entry(entry), _ranked(list(map(_from_entry, entry.get("top_logprobs") or ())))
    for i, text in enumerate(logprobs.get("tokens") or ()):
        top = logprobs["top_logprobs"][i] if logprobs.get("top_logprobs") else None
        alternatives = [_token(*pair) for pair in (top or {}).items()]
        yield _token(text, logprobs["token_logprobs"][i]), _ranked(alternatives)


def _from_entry(entry: Json) -> Token:
    return _token(entry["token"], entry["logprob"], entry.get("bytes"))


def _token(text: str, logprob: float | None, raw: list[int] | None = None) -> Token:
    # The wire has no ids or ranks, and only prompt_logprobs would show them.
    return Token(id=-1, text=text, bytes=bytes(raw or text.encode()), logprob=logprob, rank=0)


def _ranked(tokens: list[Token]) -> list[Token]:
    possible = [token for token in tokens if token.logprob is not None]
    return sorted(possible, key=lambda token: -(token.logprob or 0))


def _texts_of(parts: list[Json]) -> tuple[str, str]:
    """Split a list of content parts, as Mistral's models send, into answer and reasoning."""
    text = reasoning = ""
    for part in parts:
        if part["type"] == "text":
            text += part["text"]
        elif part["type"] == "thinking":
            inner = part["thinking"]
            reasoning += inner if isinstance(inner, str) else _texts_of(inner)[0]
        else:
            raise UpstreamError("The upstream answered with content that is not text.")
    return text, reasoning


def _extend_call(choice: _Choice, fragment: Json) -> None:
    """Add a fragment to its call, or start a new call.

    Some servers omit the index, give every call the same one, or repeat the id and the name.
    """
    function, index = fragment.get("function") or {}, fragment.get("index")
    id, name = text_in(fragment, "id"), text_in(function, "name")
    arguments = function.get("arguments")
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
    call = choice.calls.get((index, id))
    if call is None and not name:
        call = choice.calls.get((index, ""))
    if call is None or (name and (arguments.strip() or name != call.name) and call.is_whole):
        call = choice.queue.add(id, name)
    elif name != call.name and not call.sent:
        call.name += name
    call.id = call.id or id
    call.extend(arguments)
    for key in ((index, id), (index, ""), (None, id), (None, "")):
        choice.calls[key] = call
