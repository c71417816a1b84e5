"""Enforce `thinking_token_budget` on any local engine.

The first reasoning token over the budget is dropped, and its sequence is ended. The closing marker
is appended for the model, and a second sequence continues from there with the answer.
"""

import asyncio
import re
from contextlib import aclosing
from dataclasses import dataclass, replace

from endturn.core.concurrency import cancel_all
from endturn.core.conversation import Chat
from endturn.core.params import GenerationParams
from endturn.engines.base import Delta, DeltaStream, EngineRequest, ReasoningSpan, Score
from endturn.engines.mailbox import Mailbox
from endturn.generation.decode.detokenizer import Detokenizer
from endturn.generation.prepare.engine_requests import continued
from endturn.generation.prepare.prompts import Prompt
from endturn.generation.run.pacing import Starter
from endturn.grammar.builder import GrammarBuilder
from endturn.grammar.constraint import Constraint
from endturn.model.formats.output import OutputFormat, ReasoningFormat
from endturn.model.formats.reading.reply import OPENING_BACKTICKS
from endturn.model.tokenizer.codec import Codec

# For a prompt given as ids, this many tokens are decoded to see if reasoning is open.
_TAIL_TOKENS = 64
# This noncharacter stands before each marker token, which tells it from the same text spelt out.
_TOKEN_SIGN = "\ufdd0"


class ReasoningMeter:
    """Counts reasoning tokens against a budget. It reads text, so markers may be split anywhere."""

    def __init__(
        self,
        format: ReasoningFormat,
        budget: int,
        *,
        is_open: bool,
        tokens: re.Pattern[str] | None = None,
    ) -> None:
        """`tokens` matches the model's marker tokens. Without it, no marker is a quotation."""
        self._tokens = tokens
        open, close, reopen = map(self._signed, (format.open, format.close, format.reopen))
        self._format = format = replace(format, open=open, close=close, reopen=reopen)
        self._opening = format.reopen + format.open.strip()
        self._left = budget
        self._is_open = is_open
        self._recent = "" if is_open else format.reopen
        """The end of the text, as far as it could be the start of the next marker."""
        self._before = ""
        """The last characters of the reasoning."""
        self._may_be_code = False
        """Whether the closing marker has just come, right after an opening backtick."""
        self.is_done = False
        """Whether no more reasoning can follow."""

    def admits(self, piece: str) -> bool:
        """Count one token's text. Return False if it would be reasoning beyond the budget."""
        if self._may_be_code:
            self._may_be_code, self._is_open = False, piece.startswith("`")
            self.is_done = not (self._is_open or self._format.reopen)
        text = self._recent + self._signed(piece)
        if self._is_open:
            return self._count(text)
        if not self.is_done:
            self._look_for_opening(text)
        return True

    def _signed(self, text: str) -> str:
        tokens = self._tokens
        return tokens.sub(rf"{_TOKEN_SIGN}\g<0>", text) if tokens and tokens.search(text) else text

    def _count(self, text: str) -> bool:
        close = self._format.close
        if close in text:
            before, _, self._recent = text.partition(close)
            is_ticked = self._tokens and OPENING_BACKTICKS.search(self._before + before)
            self._may_be_code = bool(is_ticked) and not self._recent
            self._is_open, self.is_done = False, not (self._format.reopen or self._may_be_code)
            self._before = ""
            return True
        begun = _unfinished(close, text)
        # A closing marker that has begun may finish, or half of it would stay in the reasoning.
        if self._left <= 0 and not 0 < len(self._recent) < len(begun):
            return False
        self._left -= 1
        self._recent = begun
        self._before = (self._before + text.removesuffix(begun))[-len("x ``") :]
        return True

    def _look_for_opening(self, text: str) -> None:
        """Look for the opening marker at the start of a message. Anywhere else it is just text."""
        opening = self._opening
        if self._format.reopen:
            self._is_open, self._recent = opening in text, text[-len(opening) :]
        else:
            self._recent = text = text.lstrip()
            self._is_open = text.startswith(opening)
            self.is_done = not (self._is_open or opening.startswith(text))
        if self._is_open:
            self._recent = ""
            if self._format.close in (rest := text.partition(opening)[2]):
                self._count(rest)


def obstacles_in(format: OutputFormat) -> dict[str, str]:
    """Map `thinking_token_budget` to the reason why this model cannot apply it, if there is one."""
    if format.end_of_reasoning():
        return {}
    return {"thinking_token_budget": "no marker is known that ends this model's reasoning."}


@dataclass(frozen=True, slots=True)
class ReasoningLimiter:
    """Makes a `ReasoningLimit` for each prompt that needs one."""

    codec: Codec
    format: OutputFormat
    tokens: re.Pattern[str]
    """Matches the markers that the model has tokens for."""
    grammars: GrammarBuilder
    ending: str
    """The engine's `reasoning_ending`."""

    def limit_for(
        self,
        engine: Starter,
        sequence: EngineRequest,
        prompt: Prompt,
        chat: Chat | None,
        after: Constraint | None,
    ) -> "ReasoningLimit | None":
        """Return the limit for a prompt, or None if its reasoning cannot exceed the budget."""
        budget, reasoning = sequence.params.thinking_token_budget, self.format.reasoning
        if budget is None or reasoning is None or budget >= sequence.max_tokens:
            return None
        tail = prompt.tail or self.codec.decode(prompt.ids[-_TAIL_TOKENS:])
        if (state := self.format.reasoning_after(tail)) == "over":
            return None

        ending = self.ending
        last_words = (
            ending.removesuffix(reasoning.close) if ending.endswith(reasoning.close) else ""
        )
        # If a reply consists of messages, the next could be more reasoning. Opening the answer
        # prevents that, but also prevents a call, so with tools it is done only the second time.
        to_answer = bool(reasoning.reopen and not after)
        first, later = (
            last_words + (self.format.end_of_reasoning(to_answer=opens) or "")
            for opens in (to_answer and not (chat and chat.tools), to_answer)
        )
        span = ReasoningSpan(budget, is_open=state == "open")
        tokens = None if sequence.grammar else self.tokens  # To a grammar, a spelt marker counts.
        return ReasoningLimit(
            engine, self.codec, self.grammars, reasoning, tokens, span, (first, later), after
        )


@dataclass(frozen=True, slots=True)
class ReasoningLimit:
    """Wraps the engine for one prompt, and starts sequences whose reasoning is limited."""

    engine: Starter
    codec: Codec
    grammars: GrammarBuilder
    format: ReasoningFormat
    tokens: re.Pattern[str] | None
    span: ReasoningSpan
    closings: tuple[str, str]
    """The text that ends the first reasoning block, and the text that ends any later one."""
    constraint: Constraint | None
    """The part of the request's constraint that applies after the reasoning."""

    async def start(self, sequence: EngineRequest) -> DeltaStream:
        stream = await self.engine.start(replace(sequence, reasoning=self.span))
        return _LimitedStream(self, sequence, stream)

    def after(self, spent: int) -> "ReasoningLimit":
        """Return the limit for a sequence that goes on inside reasoning of this many tokens."""
        return replace(self, span=ReasoningSpan(max(self.span.budget - spent, 0), is_open=True))


def _unfinished(marker: str, text: str) -> str:
    """Return the longest suffix of the text that is a prefix of the marker."""
    if marker[0] not in text:
        return ""
    starts = (marker[:length] for length in range(len(marker) - 1, 0, -1))
    return next((start for start in starts if text.endswith(start)), "")


class _LimitedStream(Mailbox):
    """Relays a sequence until its reasoning exceeds the budget, then relays its continuation."""

    def __init__(self, limit: ReasoningLimit, sequence: EngineRequest, stream: DeltaStream) -> None:
        super().__init__()
        self._limit = limit
        self._sequence = sequence
        budget, is_open = limit.span
        self._meter = ReasoningMeter(limit.format, budget, is_open=is_open, tokens=limit.tokens)
        self._answer: list[int] = []
        self._closing = limit.closings[0]
        self._tasks: list[asyncio.Task[None]] = []
        self._follow(stream, sequence.prompt_ids)

    async def aclose(self) -> None:
        await super().aclose()
        await cancel_all(self._tasks)
        await self._stream.aclose()

    def _follow(self, stream: DeltaStream, prompt_ids: list[int]) -> None:
        self._stream = stream
        self._detokenizer = Detokenizer(self._limit.codec, prompt_ids, frozenset())
        stream.listen(self._receive)

    def _receive(self, output: Delta | Exception) -> None:
        if isinstance(output, Delta) and not self._meter.is_done:
            for count, token_id in enumerate(output.token_ids):
                if not self._meter.admits(self._detokenizer.step(token_id)):
                    self._stream.listen(lambda _: None)
                    self._tasks = [asyncio.create_task(self._cut(output, count))]
                    return
                self._answer.append(token_id)
        self.put(output)

    async def _cut(self, delta: Delta, kept: int) -> None:
        try:
            await self._stream.aclose()
            delta = await self._closed(delta, kept)
            self.put(delta)
            if not delta.finish:
                rest = await self._rest()
                self._follow(await self._limit.engine.start(rest), rest.prompt_ids)
        except Exception as error:
            self.put(error)

    async def _closed(self, delta: Delta, kept: int) -> Delta:
        """Return the delta's first `kept` tokens, followed by the closing text."""
        sequence = self._sequence
        closing, self._closing = self._closing, self._limit.closings[1]
        self._meter.admits(closing)
        delta = delta.first(kept)
        for token_id in self._limit.codec.encode(closing):
            if delta.scores is not None:
                delta.scores += await self._score(token_id)
            delta.token_ids.append(token_id)
            self._answer.append(token_id)
            if token_id in sequence.stop_ids:
                return replace(delta, finish="stop")
            if len(self._answer) == sequence.max_tokens:
                return replace(delta, finish="length")
        return delta

    async def _score(self, token_id: int) -> list[Score]:
        """Get the real logprob of an inserted token, by forcing the engine to generate it."""
        params = self._sequence.params
        forced = GenerationParams(
            temperature=0,
            allowed_token_ids=[token_id],
            cache_salt=params.cache_salt,
            priority=params.priority,
        )
        step = continued(self._sequence, self._answer)
        step = replace(step, params=forced, max_tokens=1, bias={}, banned_runs=())
        async with aclosing(await self._limit.engine.start(step)) as stream:
            return (await stream.next()).scores or []

    async def _rest(self) -> EngineRequest:
        constraint = self._limit.constraint
        grammar = await self._limit.grammars.build(constraint) if constraint else None
        return replace(continued(self._sequence, self._answer), grammar=grammar)
