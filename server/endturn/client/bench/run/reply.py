"""Follow one reply, streamed or whole: when its text came, how it ended and what it counted."""

from array import array
from typing import Any

from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict


class FailedError(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


# Typed dicts, since building a model for each token would double the cost of reading it.
class _Delta(TypedDict, total=False):
    content: Any
    reasoning: Any
    reasoning_content: Any
    refusal: Any
    tool_calls: Any


class _Choice(TypedDict, total=False):
    index: int
    delta: _Delta | None
    text: str | None
    token_ids: Any
    finish_reason: str | None


class _PromptDetails(TypedDict, total=False):
    cached_tokens: int | None


class Usage(TypedDict, total=False):
    prompt_tokens: int | None
    completion_tokens: int | None
    prompt_tokens_details: _PromptDetails | None


class _Event(TypedDict, total=False):
    choices: list[_Choice] | None
    usage: Usage | None
    error: Any
    object: str | None


_parse = TypeAdapter(_Event).validator.validate_json


class Reply:
    __slots__ = ("_failing", "_rest", "finishes", "first", "gaps", "last", "usage")

    def __init__(self) -> None:
        self.first: dict[int, float] = {}
        """By choice, when its first text came."""
        self.last: dict[int, float] = {}
        self.finishes: dict[int, str] = {}
        self.gaps = array("f")
        self.usage: Usage = {}
        self._rest = b""
        self._failing = False

    def feed(self, data: bytes, now: float) -> None:
        """Take a piece of an event stream, cut anywhere."""
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                if (payload := line[5:].strip()) and payload != b"[DONE]":
                    self._take(payload, now)
            elif line.startswith(b"event:"):
                self._failing = line[6:].strip() == b"error"
            elif line.startswith(b"error:"):  # llama.cpp's way
                raise FailedError("stream_error", line[6:].decode(errors="replace"))

    def feed_whole(self, body: bytes) -> None:
        self._take(body, None)

    def check(self, choices: int) -> None:
        """Raise unless every choice that was asked for came to a proper end."""
        if not self.finishes or self.first.keys() - self.finishes.keys():
            raise FailedError("cut_short", "the reply ended without a finish_reason")
        if bad := {"error", "abort"}.intersection(self.finishes.values()):
            raise FailedError("aborted", f"the finish_reason is '{min(bad)}'")
        if len(self.finishes) != choices:
            raise FailedError("wrong_choices", f"{len(self.finishes)} came where n is {choices}")

    def seconds_per_token(self) -> float | None:
        """The mean time of the tokens after each choice's first, however events group them."""
        later_tokens = (self.usage.get("completion_tokens") or 0) - len(self.finishes)
        spent = sum(self.last[index] - first for index, first in self.first.items())
        return spent / later_tokens if spent and later_tokens > 0 else None

    def _take(self, payload: bytes, now: float | None) -> None:
        try:
            event: _Event = _parse(payload)
        except ValidationError:
            kind = "stream_error" if self._failing else "malformed"
            raise FailedError(kind, payload.decode(errors="replace")) from None
        if self._failing or event.get("error") or event.get("object") == "error":
            raise FailedError("stream_error", payload.decode(errors="replace"))
        if usage := event.get("usage"):
            self.usage = usage
        for choice in event.get("choices") or ():
            index, delta = choice.get("index", 0), choice.get("delta")
            has_text = any(delta.values()) if delta else choice.get("text")
            if now is not None and (has_text or choice.get("token_ids")):
                if index not in self.first:
                    self.first[index] = now
                elif now > self.last[index]:  # Events that come together are one delivery.
                    self.gaps.append(now - self.last[index])
                self.last[index] = now
            if reason := choice.get("finish_reason"):
                self.finishes[index] = reason
                if now is not None:  # The end token has no text, but usage counts it.
                    self.last[index] = now
