"""One request's outputs and errors, in our terms."""

from collections.abc import Mapping

from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.logprobs import Logprob
from vllm.outputs import RequestOutput
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.output_processor import RequestOutputCollector

from endturn.engines.base import Delta, Score, Sequence, dead_end
from endturn.engines.mailbox import Mailbox
from endturn.engines.vllm.express import Express
from endturn.errors import EngineError, RequestError, UnavailableError, first_line


class Stream(Mailbox):
    def __init__(
        self, llm: AsyncLLM, collector: RequestOutputCollector, sequence: Sequence, express: Express
    ) -> None:
        super().__init__()
        self._llm = llm
        self._express = express
        self._sequence = sequence
        self._request_id: str = collector.request_id
        self._is_running = True
        # vLLM now hands each output straight to us, instead of waking a task to fetch it.
        collector.put = self._receive
        if collector.output is not None:
            self._receive(collector.output)

    async def aclose(self) -> None:
        await super().aclose()
        self._express.leave(self._request_id)
        was_running, self._is_running = self._is_running, False
        if was_running and not self._llm.errored:
            await self._llm.abort(self._request_id, internal=True)

    def _receive(self, output: RequestOutput | Exception) -> None:
        """An exception from here would end vLLM's output loop for every request."""
        try:
            if isinstance(output, Exception):
                raise output
            self.put(self._delta(output))
        except Exception as error:
            self.put(translate(error))

    def _delta(self, output: RequestOutput) -> Delta:
        completion, sequence = output.outputs[0], self._sequence
        ids, finish = completion.token_ids, completion.finish_reason
        if finish is not None:
            self._is_running = False
            # A failure arrives as an ordinary output, and must not pass for an answer.
            if finish == "error" and sequence.grammar and sequence.bias:
                raise dead_end()
            if finish not in ("stop", "length"):
                raise EngineError(f"vLLM ended the request with the reason '{finish}'.")
        delta = Delta(ids, finish, None, None, output.num_cached_tokens or 0)
        if sequence.logprobs is not None:
            delta.scores = _scores(ids, completion.logprobs, sequence.logprobs)
        elif self._is_running:
            self._express.board(self._request_id, self)
        if sequence.prompt_logprobs is not None and output.prompt_logprobs:
            delta.prompt_scores = _scores(
                sequence.prompt_ids[1:], output.prompt_logprobs[1:], sequence.prompt_logprobs
            )
        return delta


def _scores(ids: list[int], places: list[Mapping[int, Logprob]], count: int) -> list[Score]:
    scores = []
    for token_id, place in zip(ids, places, strict=True):
        # vLLM lists the chosen token first, whether or not it is among the likeliest.
        ranked = sorted(place.items(), key=lambda item: item[1].rank)[:count]
        top = [(other_id, other.logprob) for other_id, other in ranked]
        scores.append(Score(place[token_id].logprob, place[token_id].rank, top))
    return scores


def translate(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, VLLMClientError):
        return RequestError(getattr(error, "parameter", None), first_line(error))
    if isinstance(error, GracefulHTTPError):
        return UnavailableError(first_line(error))
    if isinstance(error, EngineDeadError):
        return UnavailableError("The vLLM engine has died. The server's log has the cause.")
    return EngineError(f"vLLM failed: {first_line(error)}")
