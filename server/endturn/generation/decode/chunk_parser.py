"""Move a reply's reasoning and tool calls out of its text and into the fields of its chunks."""

import bisect
import re
import secrets
import string
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from endturn.core.chunk import CallFault, Chunk, Usage
from endturn.core.conversation import Tool
from endturn.core.tool_call_stream import CallStream
from endturn.generation.decode.call_check import CallCheck
from endturn.generation.decode.parsing import Parsed, ReplyParser
from endturn.grammar.continuation import ResumePoint
from endturn.model.formats.markers import MarkerTokens
from endturn.model.formats.output import OutputFormat
from endturn.model.formats.tool_format import CallEvent

# The strictest templates accept only ids of nine letters or digits.
_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9
# Every API takes such an id, and it is too long to be a mere count that another turn would repeat.
_USABLE_ID = re.compile(r"[A-Za-z0-9_-]{9,40}")
_INSIDE_A_CHARACTER = sys.maxsize


class Fault(NamedTuple):
    """What is wrong with a call, and the place from which a grammar could put it right."""

    cause: CallFault
    point: ResumePoint | None
    is_barred: bool = False
    """Whether the request's `tool_choice` rules the call out, so that it is never passed on."""


class ChunkParser:
    """Fills chunks from a `ReplyParser`."""

    def __init__(
        self,
        format: OutputFormat,
        prompt_tail: str,
        tools: Sequence[Tool],
        tokens: MarkerTokens,
        usage: Usage,
        variables: Mapping[str, Any] | None = None,
        *,
        constrained: bool = False,
        barred: Sequence[Tool] = (),
        past_ids: Collection[str] = (),
        is_streamed: bool = True,
    ) -> None:
        """With `barred` tools, only calls to `tools` come back. `past_ids` are not given again."""
        known = [*tools, *barred]
        self._new_parser = partial(
            ReplyParser,
            format,
            prompt_tail,
            known,
            variables,
            tokens,
            shows_broken_calls=bool(tools),
        )
        self._reads_calls, self._bars = bool(known), bool(barred)
        self._past_ids = past_ids
        self._is_streamed = is_streamed
        self._schemas = {tool.name: tool.schema for tool in tools}
        self._constrained_from = 0 if constrained else sys.maxsize
        self._usage = usage
        self._random_ids: defaultdict[int, str] = defaultdict(_new_id)
        self.reasoning_tokens = 0
        self.restart()

    def restart(self) -> None:
        """Go back to the start of the reply. Calls keep their ids, which may have been sent."""
        self._usage.reasoning_tokens -= self.reasoning_tokens
        self._parser, self._calls = self._new_parser(), CallStream()
        self._parser.constrain(self._constrained_from)
        self._check: CallCheck | None = None
        self._is_faulty = self._is_barred = False
        self._ids: set[str] = set()
        self._pieces: list[str] = []
        self._length = self.reasoning_tokens = 0
        self.faults: list[Fault] = []
        """The first fault of each call that has one."""
        self.token_ends: list[int] = []
        """With tools, the offset in `text` at which each token's last character ends."""

    def constrain(self, offset: int) -> None:
        """Say that after the next restart, a grammar guides the reply from this offset on."""
        self._constrained_from = min(self._constrained_from, offset)

    @property
    def in_reasoning(self) -> bool:
        return self._parser.in_reasoning

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def settled_tokens(self) -> int | None:
        """How many tokens no correction would take back, or None if that is all of them."""
        if self._check:
            offset = None if self._is_faulty else self._check.settled
        else:
            offset = self._parser.undecided_from
        ends = self.token_ends
        if offset is None or (ends and ends[-1] <= offset):
            return None
        return bisect.bisect_right(ends, offset)

    def read_token(self, chunk: Chunk, piece: str) -> str:
        """Parse one token's text into the chunk, and return the part that belongs to the answer."""
        was_reasoning = self._parser.in_reasoning
        parsed = self._parser.feed(piece)
        if was_reasoning or self._parser.in_reasoning:
            self._usage.reasoning_tokens += 1
            self.reasoning_tokens += 1
        if self._reads_calls:
            self._record(piece)
        return (
            self._distribute(chunk, parsed) if parsed.events or parsed.reasoning else parsed.content
        )

    def finish(self, chunk: Chunk, last_piece: str) -> str:
        answer = self._distribute(chunk, self._parser.feed(last_piece))
        parsed = self._parser.finish(cut_off=chunk.finish_reason == "length")
        known = len(self.faults)
        answer += self._distribute(chunk, parsed)
        if chunk.finish_reason == "length" or chunk.stop_reason is not None:
            # The caller's own limit cut the call short, so that is no fault of the model's.
            self.faults[known:] = [f for f in self.faults[known:] if f.cause != "syntax"]
        self.stop(chunk)
        if chunk.tool_calls and chunk.finish_reason == "stop":
            chunk.finish_reason = "tool_calls"
        return answer

    def stop(self, chunk: Chunk) -> None:
        """End the choice with the calls that are complete."""
        if self._calls.is_open:
            self._calls.abandon(chunk)
        chunk.tool_calls = self._calls.whole or None
        chunk.invalid_calls = [fault.cause for fault in self.faults]

    def _record(self, piece: str) -> None:
        ends = self.token_ends
        if not piece:
            ends.append(_INSIDE_A_CHARACTER)
            return
        self._pieces.append(piece)
        self._length += len(piece)
        if ends and ends[-1] == _INSIDE_A_CHARACTER:
            first = bisect.bisect_left(ends, _INSIDE_A_CHARACTER)
            ends[first:] = [self._length] * (len(ends) - first)
        ends.append(self._length)

    def _distribute(self, chunk: Chunk, parsed: Parsed) -> str:
        if parsed.reasoning:
            chunk.reasoning += parsed.reasoning
        arguments = ""
        for event in parsed.events:
            if self._is_barred:
                self._is_barred = event.kind == "arguments"
            elif event.kind == "arguments":
                assert self._check
                arguments += self._check.feed(event.text, event.position)
            else:
                self._take_step(chunk, event, arguments)
                arguments = ""
        if arguments:
            self._calls.extend(chunk, arguments)
        if self._check and self._check.fault and not self._is_faulty:
            self._note(self._check.fault, self._check.resume_point)
        return parsed.content

    def _take_step(self, chunk: Chunk, event: CallEvent, arguments: str) -> None:
        """Begin, end or abandon a call. `arguments` are its last ones, which are not sent yet."""
        check, self._check = self._check, None
        start = event.site and ResumePoint(event.site.position, event.site)
        if event.kind == "begin" and self._bars and event.text not in self._schemas:
            self._is_barred = True
            self.faults.append(Fault("name", start, is_barred=True))
        elif event.kind == "begin":
            self._calls.begin(self._claim(event.id) or self._claim_random(), event.text)
            self._check = CallCheck(event.text, self._schemas.get(event.text), event.site)
        elif check is None:
            self.faults.append(Fault("syntax", start, is_barred=not self._schemas))
        elif event.kind == "abandon":
            self._calls.extend(chunk, arguments)
            self._calls.abandon(chunk)
            self._note(check.fault or "syntax", check.resume_point)
        else:
            self._calls.extend(chunk, arguments + check.finish())
            # A stream has sent an id by now, so one that follows the arguments is too late for it.
            self._calls.end(chunk, "" if self._is_streamed else self._claim(event.id))
            if check.fault:
                self._note(check.fault, check.resume_point)
        self._is_faulty = False

    def _claim(self, written: str) -> str:
        """Return the model's own id if it can be used, so that the next prompt repeats it."""
        if not _USABLE_ID.fullmatch(written) or written in self._ids or written in self._past_ids:
            return ""
        self._ids.add(written)
        return written

    def _claim_random(self) -> str:
        self._ids.add(drawn := self._random_ids[len(self._ids)])
        return drawn

    def _note(self, cause: CallFault, point: ResumePoint | None) -> None:
        if not self._is_faulty:
            self._is_faulty = True
            self.faults.append(Fault(cause, point))


def _new_id() -> str:
    return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
