"""A model's output in pieces, which every dialect translates into its own reply format."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]
CallStep = Literal["begin", "arguments", "end", "abandon"]
CallFault = Literal["name", "arguments", "syntax"]
"""Why a call cannot be run: no tool has its name, it breaks its schema, or it cannot be read."""
LOOP = "repetition_detected"
"""vLLM's `stop_reason` for a choice that `repetition_detection` ended."""
PAUSED = "pause_turn"
"""The `stop_reason` of a turn that an upstream paused. Sending the turn back resumes it."""


class Token(NamedTuple):
    id: int
    text: str
    bytes: bytes
    logprob: float | None
    """None only for a prompt's first token, which nothing predicts."""
    rank: int


class ScoredToken(NamedTuple):
    """A token with its logprob, and the likeliest tokens at its position."""

    token: Token
    alternatives: list[Token]
    offset: int
    """Where the token's text starts in the choice's text."""


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str


@dataclass(slots=True)  # One is made for each token, and a frozen one takes three times as long.
class CallDelta:
    """One step of a streamed tool call: `begin`, any `arguments`, then `end` or `abandon`.

    After `end`, the fragments add up to the arguments of the call with this id in `tool_calls`.
    After `abandon` there is no such call: it was malformed or cut off, and its text is content.
    """

    kind: CallStep
    index: int
    """The call's position among the choice's calls that have begun."""
    id: str
    name: str
    arguments: str = ""
    """The next fragment of the JSON text."""


@dataclass(slots=True)
class Chunk:
    """The new output of one choice. `join_chunks` adds a choice's chunks up to the whole."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    """The caller's stop string or stop token id that ended the choice, or `LOOP`."""
    reasoning: str = ""
    tool_calls: list[ToolCall] | None = None
    logprobs: list[ScoredToken] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[ScoredToken] | None = None
    perf_metrics: dict[str, float] | None = None
    transfer_params: dict[str, Any] | None = None
    """`kv_transfer_params` and the like, by name, for the next server of a disaggregated pair."""
    call_deltas: list[CallDelta] | None = None
    """Tool calls as the model writes them. The last chunk's `tool_calls` has them whole."""
    signed_thoughts: list[dict[str, Any]] | None = None
    """Anthropic's finished thinking blocks. Their text has already come in `reasoning`."""
    corrected_calls: Sequence[CallFault] = ()
    """In the last chunk, the fault behind each time that the model had to correct a call."""
    invalid_calls: Sequence[CallFault] = ()
    """In the last chunk, the fault of each call that was passed on as it was written."""
    prompt_text: str | None = None

    @property
    def has_looped(self) -> bool:
        return self.finish_reason == "length" and self.stop_reason == LOOP


def join_chunks(chunks: list[Chunk]) -> Chunk:
    """Merge one choice's chunks into a single chunk."""
    first, last = chunks[0], chunks[-1]
    if first is last:
        return first
    scored = [chunk.logprobs for chunk in chunks if chunk.logprobs is not None]
    return Chunk(
        index=first.index,
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token_id for chunk in chunks for token_id in chunk.token_ids],
        finish_reason=last.finish_reason,
        stop_reason=last.stop_reason,
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=[call for chunk in chunks for call in chunk.tool_calls or ()] or None,
        logprobs=[token for tokens in scored for token in tokens] if scored else None,
        prompt_token_ids=first.prompt_token_ids,
        prompt_logprobs=first.prompt_logprobs,
        perf_metrics=last.perf_metrics,
        transfer_params=last.transfer_params,
        call_deltas=[delta for chunk in chunks for delta in chunk.call_deltas or ()] or None,
        signed_thoughts=[each for chunk in chunks for each in chunk.signed_thoughts or ()] or None,
        corrected_calls=last.corrected_calls,
        invalid_calls=last.invalid_calls,
        prompt_text=first.prompt_text,
    )


@dataclass(slots=True)
class Usage:
    """A request's token counts so far."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cache_write_tokens: int = 0
    """The prompt tokens that an upstream charged for writing to its cache."""
    computed_tokens: int = 0
    """The prompt tokens that a local engine computed, over every choice, beam and continuation."""
    rank: int | None = None
    """The data-parallel rank that ran the first prompt, if endturn balances several."""
    audio_seconds: float = 0
    """The length of the recording, or of a chat's audio clips."""

    def add(self, other: "Usage") -> None:
        """Count the tokens of another part of the same request."""
        for name in (each.name for each in fields(self) if each.name != "rank"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        if self.rank is None:
            self.rank = other.rank
