"""Move a reply's reasoning and tool calls out of its text and into the fields of its chunks."""

import re
import secrets
import string
from collections.abc import Mapping, Sequence
from typing import Any

from endturn.core.chunk import Chunk, Usage
from endturn.core.conversation import Tool
from endturn.core.tool_call_stream import CallStream
from endturn.generation.decode.parsing import Parsed, ReplyParser
from endturn.model.formats.output import OutputFormat

# The strictest templates accept only ids of nine letters or digits.
_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9


class ChunkParser:
    """Fills chunks from a `ReplyParser`. Special tokens may be markers, so it hides them last."""

    def __init__(
        self,
        format: OutputFormat,
        prompt_tail: str,
        tools: Sequence[Tool],
        hidden: re.Pattern[str] | None,
        usage: Usage,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self._parser = ReplyParser(format, prompt_tail, tools, variables)
        self._hidden = hidden
        self._usage = usage
        self._calls = CallStream()

    def read_token(self, chunk: Chunk, piece: str) -> str:
        """Parse one token's text into the chunk, and return the part that belongs to the answer."""
        was_reasoning = self._parser.in_reasoning
        parsed = self._parser.feed(piece)
        self._usage.reasoning_tokens += was_reasoning or self._parser.in_reasoning
        return self._distribute(chunk, parsed)

    def finish(self, chunk: Chunk, last_piece: str) -> str:
        answer = self._distribute(chunk, self._parser.feed(last_piece))
        parsed = self._parser.finish(cut_off=chunk.finish_reason == "length")
        answer += self._distribute(chunk, parsed)
        self.stop(chunk)
        if chunk.tool_calls and chunk.finish_reason == "stop":
            chunk.finish_reason = "tool_calls"
        return answer

    def stop(self, chunk: Chunk) -> None:
        """End the choice with the calls that are complete."""
        if self._calls.is_open:
            self._calls.abandon(chunk)
        chunk.tool_calls = self._calls.whole or None

    def _distribute(self, chunk: Chunk, parsed: Parsed) -> str:
        if parsed.reasoning:
            chunk.reasoning += self._visible(parsed.reasoning)
        for event in parsed.events:
            match event.kind:
                case "begin":
                    self._calls.begin(_new_id(), event.text)
                case "arguments":
                    self._calls.extend(chunk, event.text)
                case "end":
                    self._calls.end(chunk)
                case "abandon" if self._calls.is_open:
                    self._calls.abandon(chunk)
        return self._visible(parsed.content)

    def _visible(self, text: str) -> str:
        return self._hidden.sub("", text) if self._hidden and text else text


def _new_id() -> str:
    return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
