"""Turn one sequence's tokens into chunks. All local engines share this, so they stop alike."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from endturn.core.chunk import LOOP, Chunk, ScoredToken, Usage
from endturn.core.params import GenerationParams
from endturn.core.reply import Sink
from endturn.engines.base import Delta, DeltaStream, Score
from endturn.generation.decode.chunk_parser import ChunkParser
from endturn.generation.decode.detokenizer import Detokenizer
from endturn.generation.decode.logprobs import TokenLabels
from endturn.generation.decode.stop_strings import StopStrings
from endturn.generation.prepare.prompts import Prompt
from endturn.model.tokenizer.codec import Codec


@dataclass(frozen=True, slots=True)
class ChoiceContext:
    """What the choices of one prompt share."""

    codec: Codec
    labels: TokenLabels
    params: GenerationParams
    prompt: Prompt
    end_ids: frozenset[int]
    usage: Usage
    started: float
    new_parser: Callable[[], ChunkParser] | None
    """None if the reply can hold neither reasoning nor tool calls."""
    end_strings: tuple[str, ...] = ()
    """The template's own stop strings. They end the turn as an end token does."""

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (*self.params.stop, *self.end_strings)


class ChoiceDecoder:
    """Converts an engine's deltas for one choice into the chunks of the reply.

    Each token is detokenized, parsed for reasoning and tool calls, and then checked for stop
    strings. The decoder also counts usage, and adds logprobs and the echoed prompt if asked.
    """

    def __init__(self, context: ChoiceContext, index: int, *, counts_prompt: bool) -> None:
        self._context = context
        self._params = context.params
        self._index = index
        self._counts_prompt = counts_prompt
        self._usage = context.usage
        self._first_token_at = 0.0
        self.parser = context.new_parser() if context.new_parser else None
        hides = context.params.skip_special_tokens and not self.parser
        self._hidden = context.codec.special_ids if hides else frozenset()
        self._reset()

    def restart(self) -> None:
        """Forget every token so far, and take them out of the usage."""
        self._usage.completion_tokens -= self._produced
        if self.parser:
            self.parser.restart()
        self._reset()

    def _reset(self) -> None:
        context, params, codec = self._context, self._params, self._context.codec
        self._detokenizer = Detokenizer(
            codec, context.prompt.ids, self._hidden, spaced=params.spaces_between_special_tokens
        )
        stops, kept = context.stop_strings, params.stop if params.include_stop_str_in_output else ()
        self._stops = StopStrings(stops, kept=kept) if stops else None
        self._is_plain = params.detokenize and not (self._stops or params.logprobs)
        self._produced = 0
        self._offset = 0
        self.total_logprob = 0.0
        self.has_begun = self.is_finished = False

    async def run(self, stream: DeltaStream, sink: Sink) -> None:
        """Send every chunk of the choice to the sink."""
        finished: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        def receive(output: Delta | Exception) -> None:
            if finished.done():
                return
            try:
                if isinstance(output, Exception):
                    raise output
                chunk = self.take(output)
                sink(chunk)
                if chunk.finish_reason:
                    finished.set_result(None)
            except Exception as error:
                finished.set_exception(error)

        stream.listen(receive)
        await finished
        await stream.aclose()  # After a stop string, the engine is still generating.

    def ends_turn(self, delta: Delta) -> bool:
        """Whether the delta's last token is one with which the model ends its turn."""
        return delta.finish == "stop" and delta.token_ids[-1] in self._context.end_ids

    def _begin(self, delta: Delta) -> Chunk:
        """Decode the first delta as `take` does, and add the prompt's echo, ids and logprobs."""
        params, prompt = self._params, self._context.prompt
        if self._counts_prompt and not self._first_token_at:
            self._usage.cached_tokens += delta.cached_tokens
        self._first_token_at, self.has_begun = self._first_token_at or time.perf_counter(), True
        echo, offsets = self._decode_prompt() if params.echo else ("", [])
        self._offset = len(echo)
        chunk = self.take(Delta([], "length") if params.max_tokens == 0 else delta)

        scores = [None, *(delta.prompt_scores or ())]
        if params.echo and params.detokenize:
            chunk.text = echo + chunk.text
        if params.echo and chunk.logprobs is not None:
            chunk.logprobs[:0] = self._label(scores, params.top_logprobs, offsets)
        if params.prompt_logprobs is not None:
            chunk.prompt_logprobs = self._label(scores, params.prompt_logprobs, [0] * len(scores))
        if params.return_token_ids or not params.detokenize:
            chunk.prompt_token_ids = prompt.ids
        if params.return_prompt_text:
            chunk.prompt_text = self._context.codec.decode(prompt.ids)
        return chunk

    def take(self, delta: Delta) -> Chunk:
        """Decode a delta token by token, so that the engine's grouping cannot change the result."""
        if not self.has_begun:
            return self._begin(delta)
        ids = delta.token_ids
        if self._is_plain and len(ids) == 1 and not (delta.finish or delta.scores):
            self._produced += 1  # Nearly every token takes this path.
            self._usage.completion_tokens += 1
            chunk = Chunk(self._index, self._detokenizer.step(ids[0]), ids)
            if self.parser:
                chunk.text = self.parser.read_token(chunk, chunk.text)
            return chunk

        params, stops = self._params, self._stops
        chunk = Chunk(self._index, "", ids, transfer_params=delta.transfer_params)
        if delta.finish == "repetition":  # "length" is OpenAI's only reason that means "cut short".
            chunk.finish_reason, chunk.stop_reason = "length", LOOP
        else:
            chunk.finish_reason = delta.finish
        if params.logprobs:
            chunk.logprobs = []
        stop_position = len(ids) - 1 if delta.finish == "stop" else -1

        for position, token_id in enumerate(ids):
            self._produced += 1
            if delta.scores:
                score = delta.scores[position]
                self.total_logprob += score.logprob
                if chunk.logprobs is not None:
                    count = None if params.logprob_token_ids else params.top_logprobs
                    chunk.logprobs.append(self._scored(token_id, score, count, self._offset))
            if position == stop_position and not self._record_stop_token(chunk, token_id):
                break
            piece = self._detokenizer.step(token_id)
            self._offset += len(piece)
            if self.parser:
                piece = self.parser.read_token(chunk, piece)
            chunk.text += self._apply_stops(piece) if stops else piece
            if stops and stops.match:
                chunk.token_ids = ids[: position + 1]
                break

        self._usage.completion_tokens += len(chunk.token_ids)
        if chunk.finish_reason or (stops and stops.match):
            self._finish(chunk)
        if not params.detokenize:
            chunk.text = ""
        return chunk

    def _apply_stops(self, piece: str) -> str:
        """Return the part of a piece of the answer that cannot belong to a stop string."""
        if self._stops is None:
            return piece
        return self._stops.feed(piece, armed=self._produced > self._params.min_tokens)

    def _record_stop_token(self, chunk: Chunk, token_id: int) -> bool:
        """Set the stop reason, and return whether the final token belongs in the text."""
        if token_id not in self._params.stop_token_ids:
            return False
        chunk.stop_reason = token_id
        return self._params.include_stop_str_in_output and token_id not in self._context.end_ids

    def _finish(self, chunk: Chunk) -> None:
        stops, self.is_finished = self._stops, True
        if not (stops and stops.match):
            rest = self._detokenizer.flush()
            chunk.text += self._apply_stops(
                self.parser.finish(chunk, rest) if self.parser else rest
            )
        elif self.parser:
            self.parser.stop(chunk)
        if stops and stops.match:
            chunk.finish_reason = "stop"
            chunk.stop_reason = stops.match if stops.match in self._params.stop else None
        elif stops:
            chunk.text += stops.flush()
        if self._params.return_perf_metrics:
            chunk.perf_metrics = self._timings()

    def _scored(
        self, token_id: int, score: Score | None, count: int | None, offset: int
    ) -> ScoredToken:
        scored = self._context.labels.scored(token_id, score, count, offset)
        if not self._params.return_tokens_as_token_ids:
            return scored
        token, *alternatives = (
            each._replace(text=f"token_id:{each.id}")
            for each in (scored.token, *scored.alternatives)
        )
        return ScoredToken(token, alternatives, offset)

    def _label(
        self, scores: list[Score | None], alternatives: int, offsets: list[int]
    ) -> list[ScoredToken]:
        places = zip(self._context.prompt.ids, scores, offsets, strict=True)
        return [self._scored(token_id, score, alternatives, at) for token_id, score, at in places]

    def _decode_prompt(self) -> tuple[str, list[int]]:
        """Return the prompt's text, and the offset at which each of its tokens starts."""
        codec, prompt = self._context.codec, self._context.prompt
        hidden: frozenset[int] = frozenset()
        if prompt.text is not None:  # Hide only the special tokens that the tokenizer added.
            specials = codec.special_ids.intersection(prompt.ids)
            hidden = frozenset(i for i in specials if codec.decode([i]) not in prompt.text)
        detokenizer = Detokenizer(codec, [], hidden)
        text, offsets = "", []
        for token_id in prompt.ids:
            offsets.append(len(text))
            text += detokenizer.step(token_id)
        return prompt.text or text + detokenizer.flush(), offsets

    def _timings(self) -> dict[str, float]:
        now, started = time.perf_counter(), self._context.started
        return {
            "time_to_first_token_s": self._first_token_at - started,
            "time_per_output_token_s": (now - self._first_token_at) / max(self._produced - 1, 1),
            "total_time_s": now - started,
        }
