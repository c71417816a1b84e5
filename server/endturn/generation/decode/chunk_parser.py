"""Take a reply's reasoning and tool calls out of its text, and put them in its chunks."""

import re
import secrets
import string
from collections.abc import Mapping, Sequence
from typing import Any

from endturn.chunk import Chunk, ToolCall, Usage
from endturn.generation.decode.parsing import Parsed, ReplyParser
from endturn.model.formats import OutputFormat

# The strictest templates take back only ids of nine letters or digits.
_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9


class ChunkParser:
    def __init__(
        self,
        format: OutputFormat,
        prompt_tail: str,
        tools: Sequence[Mapping[str, Any]],
        hidden: re.Pattern[str] | None,
        usage: Usage,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """Markers may be special tokens, so those are `hidden` only after parsing."""
        self._parser = ReplyParser(format, prompt_tail, tools, variables)
        self._hidden = hidden
        self._usage = usage

    def read_token(self, chunk: Chunk, piece: str) -> str:
        """The part of one token's text that belongs to the answer."""
        was_reasoning = self._parser.in_reasoning
        parsed = self._parser.feed(piece)
        self._usage.reasoning_tokens += was_reasoning or self._parser.in_reasoning
        return self._sort(chunk, parsed)

    def finish(self, chunk: Chunk, last_piece: str) -> str:
        answer = self._sort(chunk, self._parser.feed(last_piece))
        parsed = self._parser.finish(cut_off=chunk.finish_reason == "length")
        answer += self._sort(chunk, parsed)
        if chunk.tool_calls and chunk.finish_reason == "stop":
            chunk.finish_reason = "tool_calls"
        return answer

    def _sort(self, chunk: Chunk, parsed: Parsed) -> str:
        chunk.reasoning += self._visible(parsed.reasoning)
        if parsed.calls:
            calls = [ToolCall(_new_id(), call.name, call.arguments) for call in parsed.calls]
            chunk.tool_calls = [*(chunk.tool_calls or ()), *calls]
        return self._visible(parsed.content)

    def _visible(self, text: str) -> str:
        return self._hidden.sub("", text) if self._hidden and text else text


def _new_id() -> str:
    return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
