"""OpenAI's stream, chat or completions, as chunks."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from endturn.chunk import Chunk, FinishReason, ScoredToken, Usage
from endturn.params import GenerationParams
from endturn.upstreams.calls import Call, CallQueue
from endturn.upstreams.openai.logprobs import scored_tokens
from endturn.upstreams.openai.usage import Tally
from endturn.upstreams.transport import Json, UpstreamError, text_in

_FINISHES: Mapping[str, FinishReason] = {
    "stop": "stop",
    "length": "length",
    "repetition": "length",  # vLLM's, whose stop_reason says more.
    "tool_calls": "tool_calls",
    "content_filter": "content_filter",
    **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("function_call", "tool_use"), "tool_calls"),
    **dict.fromkeys(("max_tokens", "model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("safety", "recitation", "refusal", "sensitive"), "content_filter"),
}
# As in vLLM's "abort" and "error", and DeepSeek's "insufficient_system_resource".
_GAVE_UP = re.compile("abort|error|fail|cancel|timeout|insufficient|malformed")


@dataclass(slots=True)
class _Choice:
    """What a choice has gathered and not yet passed on."""

    queue: CallQueue = field(default_factory=CallQueue)
    calls: dict[tuple[int | None, str], Call] = field(default_factory=dict)
    """By index and id. With no id it is that index's latest, and with neither the very latest."""
    prompt_token_ids: list[int] | None = None
    offset: int = 0
    refused: bool = False


class OpenAIReader:
    def __init__(
        self,
        params: GenerationParams,
        end_tokens: Mapping[int, str],
        usage: Usage,
        on_reasoning_key: Callable[[str], None],
    ) -> None:
        """`end_tokens` are the stop ids that the caller did not ask for, and must not see."""
        self._params = params
        self._end_tokens = end_tokens
        self._on_reasoning_key = on_reasoning_key
        self._tally = Tally(usage, params.n)
        self._last_finished: int | None = None
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)

    def feed(self, event: Json) -> list[Chunk]:
        chunks = [self._read(piece, event) for piece in event.get("choices") or ()]
        if report := event.get("usage"):
            self._tally.add(report, self._last_finished)
        return [chunk for chunk in chunks if chunk]

    def _read(self, piece: Json, event: Json) -> Chunk | None:
        index, delta = piece.get("index", 0), piece.get("delta") or {}
        choice = self._choices[index]
        choice.refused |= bool(delta.get("refusal"))
        if prompt_ids := piece.get("prompt_token_ids") or event.get("prompt_token_ids"):
            choice.prompt_token_ids = prompt_ids
        for fragment in delta.get("tool_calls") or ():
            _extend_call(choice, fragment)
        if function := delta.get("function_call"):  # What a call once was.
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
                self._on_reasoning_key(key)
        if self._params.logprobs:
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
        for token, top in scored_tokens(logprobs):
            scored.append(ScoredToken(token, top[: self._params.top_logprobs], choice.offset))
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
        if stop is None or stop not in self._end_tokens:
            chunk.stop_reason = stop
        elif self._params.include_stop_str_in_output:
            chunk.text = chunk.text.removesuffix(self._end_tokens[stop])


def _texts_of(parts: list[Json]) -> tuple[str, str]:
    """The answer and the thought in content that is a list, as Mistral's reasoning models send."""
    text = thought = ""
    for part in parts:
        if part["type"] == "text":
            text += part["text"]
        elif part["type"] == "thinking":
            inner = part["thinking"]
            thought += inner if isinstance(inner, str) else _texts_of(inner)[0]
        else:
            raise UpstreamError("The upstream answered with content that is not text.")
    return text, thought


def _extend_call(choice: _Choice, fragment: Json) -> None:
    """Servers omit the index, give every call the same one, or repeat the id and the name."""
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
