"""Have the model correct a tool call that could not be run, within the same reply.

The model generates freely, and each call is checked as it arrives. Tokens are held back from the
last place at which a grammar could complete the call. At a fault, the held tokens are dropped, and
a second sequence completes the call from there under the tool's grammar. A third one goes on freely
after it. Both find the reply so far in the engine's prefix cache.

A call that `tool_choice` rules out is such a fault. If no tool may be called, the second sequence
writes the rest of the turn as text.
"""

import asyncio
import bisect
import logging
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from endturn.core.chunk import CallFault, Chunk
from endturn.core.concurrency import in_thread, yield_to_loop
from endturn.core.conversation import Tool
from endturn.core.errors import RequestError
from endturn.core.reply import Reply, Sink
from endturn.engines.base import Delta, DeltaStream, EngineRequest
from endturn.generation.decode.choice import ChoiceDecoder
from endturn.generation.prepare.constraints import ToolLimits, narrowed_tools
from endturn.generation.prepare.engine_requests import continued
from endturn.generation.run.pacing import Starter, paced
from endturn.generation.run.reasoning_budget import ReasoningLimit
from endturn.grammar import tags
from endturn.grammar.builder import GrammarBuilder
from endturn.grammar.constraint import Constraint, Grammar
from endturn.grammar.continuation import ResumePoint, answer_instead, rest_of_call
from endturn.model.formats.output import OutputFormat
from endturn.model.formats.tool_format import ToolFormat

log = logging.getLogger(__name__)

# A grammar cannot enforce every keyword, so a corrected call may be wrong again.
MAX_FOR_A_CALL = 3
MAX_FOR_A_CHOICE = 12
_REPLAYED_AT_ONCE = 128
_SEED_STEP = 1_000_003


class _Correction(NamedTuple):
    grammar: Grammar
    ends_turn: bool


@dataclass(frozen=True, slots=True)
class CallGrammars:
    """Builds the grammars that complete one request's calls."""

    builder: GrammarBuilder
    format: OutputFormat
    end_texts: Sequence[str]
    limits: ToolLimits
    only_barred: bool
    """Whether the operator wants every call that `tool_choice` allows left as it is."""
    tools: Sequence[Tool] = ()
    cache_scope: str = ""

    async def build(
        self, point: ResumePoint, reply: str, kept: int, *, in_reasoning: bool
    ) -> _Correction | None:
        """Return the grammar for what follows `reply[:kept]`, or None if there can be none."""
        narrowed = partial(narrowed_tools, scope=self.cache_scope, limits=self.limits)
        calls, closing = self.format.tools, ""
        assert isinstance(calls, ToolFormat)
        try:
            if self.tools:
                rest = await in_thread(
                    rest_of_call, point, reply, calls, self.tools, narrowed, self.end_texts
                )
            else:
                rest = answer_instead(calls, self.format.framing)
                if in_reasoning:  # Otherwise the answer would be read as more reasoning.
                    closing = (self.format.end_of_reasoning() or "").lstrip()
            # A token that straddles the point is dropped, so its first part is written again.
            tag = tags.sequence(reply[kept : point.position], closing, rest.tag)
            value = {"type": "structural_tag", "format": tag}
            constraint = Constraint("structural_tag", value, "tools", self.cache_scope)
            return _Correction(await self.builder.build(constraint), rest.ends_turn)
        except RequestError as error:
            # Only the code is logged, since the message could quote the schema.
            log.warning("A tool call stays as it is, as it has no grammar (%s).", error.code)
            return None


class CorrectingChoice:
    """Runs one choice as `ChoiceDecoder` does, and corrects its calls on the way."""

    def __init__(
        self,
        decoder: ChoiceDecoder,
        sequence: EngineRequest,
        engine: Starter,
        limit: ReasoningLimit | None,
        grammars: CallGrammars,
        reply: Reply,
    ) -> None:
        assert decoder.parser
        self._decoder, self._parser = decoder, decoder.parser
        self._sequence = sequence
        self._engine, self._limit = engine, limit
        self._grammars = grammars
        self._reply = reply
        self._sent: list[Delta] = []
        self._held: deque[tuple[Delta, Chunk, int]] = deque()
        """Each with the number of tokens that the choice has up to its end."""
        self._handled = 0
        """How many of the parser's faults have been passed on."""
        self._attempts: Counter[int] = Counter()
        self._corrected: list[CallFault] = []

    @property
    def total_logprob(self) -> float:
        return self._decoder.total_logprob

    async def run(self, stream: DeltaStream, sink: Sink) -> None:
        """Send every chunk of the choice to the sink."""
        await self._relay(stream, sink, None)
        while True:
            correction = await self._go_back(sink)
            if not correction and self._decoder.is_finished:
                self._release(sink, None)
                return
            try:
                await self._relay(await self._start(correction), sink, correction)
            except RequestError as error:
                # Without its grammar, the call may still end in a way that an agent can answer.
                if not correction or error.status >= 500:
                    raise

    async def _relay(self, stream: DeltaStream, sink: Sink, correction: _Correction | None) -> None:
        """Decode a sequence until the choice finishes, a call has a fault or a correction ends."""
        paused: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        decoder, parser, held = self._decoder, self._parser, self._held
        goes_on = correction is not None and not correction.ends_turn

        def receive(output: Delta | Exception) -> None:
            if paused.done():
                return
            try:
                if isinstance(output, Exception):
                    raise output
                # The grammar forces an end token, but the model may have more to say.
                if is_corrected := goes_on and decoder.ends_turn(output):
                    output = output.first(len(output.token_ids) - 1)
                chunk = decoder.take(output)
                is_unusual = held or parser.faults or chunk.finish_reason or is_corrected
                if not is_unusual and parser.settled_tokens is None:  # This is nearly every token.
                    self._sent.append(output)
                    sink(chunk)
                    return
                held.append((output, chunk, len(parser.token_ends)))
                if self._next_point() or decoder.is_finished or is_corrected:
                    paused.set_result(None)
                else:
                    self._release(sink, parser.settled_tokens)
            except Exception as error:
                paused.set_exception(error)

        stream.listen(receive)
        try:
            await paused
        finally:
            await stream.aclose()

    def _next_point(self) -> ResumePoint | None:
        """Return where to correct the next fault, passing on those that have had their attempts."""
        faults = self._parser.faults
        while self._handled < len(faults):
            _, point, is_barred = faults[self._handled]
            if self._grammars.only_barred and not is_barred:
                point = None
            is_spent = self._attempts.total() >= MAX_FOR_A_CHOICE
            if point and not is_spent and self._attempts[point.site.position] < MAX_FOR_A_CALL:
                return point
            self._handled += 1
        return None

    def _release(self, sink: Sink, settled: int | None) -> None:
        """Send the chunks within the first `settled` tokens, or all of them if it is None."""
        held = self._held
        while held and (settled is None or held[0][2] <= settled):
            delta, chunk, _ = held.popleft()
            self._sent.append(delta)
            if chunk.finish_reason:
                chunk.corrected_calls = self._corrected
            sink(chunk)

    async def _go_back(self, sink: Sink) -> _Correction | None:
        """Drop the tokens after the next fault's resume point, and return its grammar, if any."""
        while point := self._next_point():
            self._attempts[point.site.position] += 1
            ends = self._parser.token_ends
            count = max(bisect.bisect_right(ends, point.position), _length(self._sent))
            kept = min(ends[count - 1], point.position) if count else 0
            text, in_reasoning = self._parser.text, self._parser.in_reasoning
            correction = await self._grammars.build(point, text, kept, in_reasoning=in_reasoning)
            if correction:
                self._corrected.append(self._parser.faults[self._handled].cause)
                self._parser.constrain(kept)
                await self._keep_only(count, sink)
                return correction
            self._handled += 1
        return None

    async def _keep_only(self, count: int, sink: Sink) -> None:
        """Decode the first `count` tokens again, since a parser cannot be taken backwards."""
        decoder = self._decoder
        decoder.restart()
        for i, delta in enumerate(self._sent, start=1):
            decoder.take(delta)
            if i % _REPLAYED_AT_ONCE == 0:
                await yield_to_loop()
        left, held, self._held = count - _length(self._sent), self._held, deque()
        for delta, _, _ in held:
            # The first delta has the prompt's logprobs, which are needed even if no token stays.
            if left > 0 or not decoder.has_begun:
                delta = delta.first(left)
                left -= len(delta.token_ids)
                self._held.append((delta, decoder.take(delta), count))
        self._handled = len(self._parser.faults)
        self._release(sink, None)

    async def _start(self, correction: _Correction | None) -> DeltaStream:
        deltas = (*self._sent, *(delta for delta, _, _ in self._held))
        sequence = continued(self._sequence, [i for delta in deltas for i in delta.token_ids])
        # With the same seed, a second attempt would repeat the first.
        if sequence.seed is not None:
            seed = (sequence.seed + _SEED_STEP * self._attempts.total()) % 2**63
            sequence = replace(sequence, seed=seed)
        engine, grammar = self._engine, correction and correction.grammar
        # After a call inside reasoning that was never closed, the model may reason on.
        if self._limit and self._parser.in_reasoning and not correction:
            engine = self._limit.after(self._parser.reasoning_tokens)
        stream = await paced(engine).start(replace(sequence, grammar=grammar))
        self._reply.own(stream)
        return stream


def _length(deltas: Sequence[Delta]) -> int:
    return sum(len(delta.token_ids) for delta in deltas)
