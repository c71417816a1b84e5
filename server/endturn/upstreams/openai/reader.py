"""OpenAI's stream, chat or completions, as chunks."""

import secrets
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from endturn.chunk import Chunk, FinishReason, ScoredToken, ToolCall, Usage
from endturn.params import GenerationParams
from endturn.upstreams.base import whole_calls
from endturn.upstreams.openai.logprobs import scored_tokens
from endturn.upstreams.openai.usage import Tally
from endturn.upstreams.transport import Json, UpstreamError

_FINISHES: Mapping[str, FinishReason] = {
    "stop": "stop",
    "length": "length",
    "repetition": "length",  # vLLM's, whose stop_reason says more.
    "tool_calls": "tool_calls",
    "content_filter": "content_filter",
}


@dataclass(slots=True)
class _Choice:
    """What a choice has gathered and not yet passed on."""

    calls: dict[int, ToolCall] = field(default_factory=dict)
    prompt_token_ids: list[int] | None = None
    offset: int = 0
    refused: bool = False


class OpenAIReader:
    def __init__(
        self, params: GenerationParams, end_tokens: Mapping[int, str], usage: Usage
    ) -> None:
        """`end_tokens` are the stop ids that the caller did not ask for, and must not see."""
        self._params = params
        self._end_tokens = end_tokens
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
            _extend_call(choice.calls, fragment)

        text = piece.get("text") or delta.get("content") or delta.get("refusal") or ""
        chunk = Chunk(index, text, piece.get("token_ids") or [])
        chunk.reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
        if self._params.logprobs:
            chunk.logprobs = self._score(choice, piece.get("logprobs") or {})
        if piece.get("finish_reason"):
            self._finish(chunk, choice, piece)
        elif not (text or chunk.reasoning or chunk.token_ids or chunk.logprobs):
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
        finish = _FINISHES.get(piece["finish_reason"])
        if finish is None:  # Such as vLLM's "abort" and "error".
            raise UpstreamError("The upstream gave up on the answer.")
        calls = whole_calls(list(choice.calls.values()), cut_off=finish == "length")
        if choice.refused:
            finish = "content_filter"
        elif calls and finish == "stop":  # As OpenAI says after a call to a named tool.
            finish = "tool_calls"
        chunk.finish_reason, chunk.tool_calls = finish, calls or None
        self._last_finished = chunk.index

        stop = piece.get("stop_reason")
        if stop is None or stop not in self._end_tokens:
            chunk.stop_reason = stop
        elif self._params.include_stop_str_in_output:
            chunk.text = chunk.text.removesuffix(self._end_tokens[stop])


def _extend_call(calls: dict[int, ToolCall], fragment: Json) -> None:
    position = fragment.get("index", len(calls))  # Servers that send calls whole may omit it.
    function = fragment.get("function") or {}
    call = calls.get(position) or ToolCall(f"call_{secrets.token_hex(12)}", "", "")
    calls[position] = ToolCall(
        fragment.get("id") or call.id,
        function.get("name") or call.name,
        call.arguments + (function.get("arguments") or ""),
    )
