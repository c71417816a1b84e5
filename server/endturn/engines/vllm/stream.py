"""Turns one request's vLLM outputs into deltas, and vLLM's exceptions into ours."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any

from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.logprobs import Logprob
from vllm.outputs import RequestOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from endturn.core.concurrency import cancel_all, yield_to_loop
from endturn.core.errors import EngineError, RequestError, UnavailableError, first_line
from endturn.core.queue_time import QueueWait
from endturn.engines.base import Delta, EngineRequest, Score, dead_end
from endturn.engines.mailbox import Mailbox
from endturn.engines.vllm.sampling import COST_KEY, TRANSFERS
from endturn.grammar.cost import too_slow_error


class Stream(Mailbox):
    """The mailbox of one vLLM request. Its subclasses differ in how they get the outputs."""

    def __init__(self, sequence: EngineRequest) -> None:
        super().__init__()
        self._sequence = sequence
        self._wait: QueueWait | None = QueueWait()
        self.is_running = True
        self.on_close: Callable[[], None] | None = None

    async def aclose(self) -> None:
        await super().aclose()
        if on_close := self.on_close:
            self.on_close = None
            on_close()

    def receive(self, output: RequestOutput | Exception) -> None:
        """Deliver an output. This never raises, which could end vLLM's loop for every request."""
        try:
            if isinstance(output, Exception):
                raise output
            self.put(self._delta(output))
        except Exception as error:
            self.put(translate_error(error))

    def _delta(self, output: RequestOutput) -> Delta:
        completion, sequence = output.outputs[0], self._sequence
        ids, finish = completion.token_ids, completion.finish_reason
        delta = Delta(ids, finish, None, None, output.num_cached_tokens or 0)
        if self._wait:
            report_wait(self._wait, output)
            self._wait = None
        if finish is not None:
            self.is_running = False
            # vLLM reports a failure as an ordinary output, which must not look like an answer.
            if sequence.grammar and completion.stop_reason == COST_KEY:
                raise too_slow_error(sequence.grammar.ms_per_token)
            if finish == "error" and sequence.grammar and (sequence.bias or sequence.banned_runs):
                raise dead_end()
            if finish not in ("stop", "length", "repetition"):
                raise EngineError(f"vLLM ended the request with the reason '{finish}'.")
            delta.transfer_params = {
                name: value for name in TRANSFERS if (value := getattr(output, name, None))
            }
        if sequence.logprobs is not None:
            count = None if sequence.scored_ids else sequence.logprobs
            delta.scores = scores_of(ids, completion.logprobs, count)
        if sequence.prompt_logprobs is not None and output.prompt_logprobs:
            delta.prompt_scores = scores_of(
                sequence.prompt_ids[1:], output.prompt_logprobs[1:], sequence.prompt_logprobs
            )
        return delta


class PublicPath:
    """Reads each request through `AsyncLLM.generate`, at the price of a task woken per token."""

    def __init__(self, llm: AsyncLLM) -> None:
        self._llm = llm

    async def open(self, sequence: EngineRequest, arguments: dict[str, Any]) -> Stream:
        stream = _PulledStream(sequence, self._llm.generate(**arguments))
        try:
            await yield_to_loop()  # vLLM validates a request before its first await.
            if stream.failure:
                raise translate_error(stream.failure)
        except BaseException:
            await stream.aclose()
            raise
        return stream


class _PulledStream(Stream):
    def __init__(self, sequence: EngineRequest, outputs: AsyncGenerator[RequestOutput]) -> None:
        super().__init__(sequence)
        self.failure: Exception | None = None
        self._task = asyncio.create_task(self._pull(outputs))

    async def aclose(self) -> None:
        await super().aclose()
        await cancel_all([self._task])  # Cancelling the reader makes vLLM abort the request.

    async def _pull(self, outputs: AsyncGenerator[RequestOutput]) -> None:
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    self.receive(output)
        except Exception as error:
            self.failure = error
            self.receive(error)


def report_wait(wait: QueueWait, output: Any) -> None:
    """Report the time that vLLM's scheduler kept a request waiting. A pooling output lacks it."""
    stats = getattr(output, "metrics", None)
    if stats and stats.queued_ts and stats.scheduled_ts:
        running = max(stats.last_token_ts - stats.scheduled_ts, 0)
        wait.report(stats.scheduled_ts - stats.queued_ts, seconds_ago=running)


def scores_of(
    ids: list[int], positions: list[Mapping[int, Logprob]], count: int | None
) -> list[Score]:
    """Convert vLLM's logprobs, keeping the `count` likeliest tokens of each position, or all."""
    scores = []
    for token_id, position in zip(ids, positions, strict=True):
        # vLLM lists the chosen token first, whether or not it is among the likeliest.
        ranked = sorted(position.items(), key=lambda item: item[1].rank)[:count]
        top = [(other_id, other.logprob) for other_id, other in ranked]
        scores.append(Score(position[token_id].logprob, position[token_id].rank, top))
    return scores


def translate_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, VLLMClientError):
        return RequestError(getattr(error, "parameter", None), first_line(error))
    if isinstance(error, GracefulHTTPError):
        return UnavailableError(first_line(error))
    if isinstance(error, EngineDeadError):
        return UnavailableError("The vLLM engine has died. The server's log has the cause.")
    return EngineError(f"vLLM failed: {first_line(error.__cause__ or error)}")
