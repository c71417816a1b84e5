"""The `Engine` protocol over vLLM's `AsyncLLM`."""

import asyncio
import itertools
from collections.abc import Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self

from PIL.Image import Image
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.logprobs import Logprob
from vllm.lora.request import LoRARequest
from vllm.pooling_params import PoolingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.engine.output_processor import RequestOutputCollector
from vllm.v1.metrics.loggers import StatLoggerBase

from endturn.engines.base import Capabilities, Delta, Score, Sequence, dead_end
from endturn.engines.vllm.adapters import load_adapters
from endturn.engines.vllm.config import USAGE, create_config, runs_our_processor
from endturn.engines.vllm.group import Member
from endturn.engines.vllm.sampling import to_sampling_params
from endturn.engines.vllm.support import ALWAYS, WITHOUT_SPECULATION
from endturn.errors import EngineError, RequestError, SetupError, UnavailableError, first_line
from endturn.tasks import gather


class _Pulse(StatLoggerBase):  # type: ignore[misc]
    """Counts signs of life. Statistics also come from steps of a long prefill, tokens do not."""

    def __init__(self, member: Member | None) -> None:
        self.beats = 0
        self._member = member

    def total(self) -> int:
        if self._member is None:
            return self.beats
        self._member.beats[self._member.index] = self.beats
        return sum(self._member.beats)

    def record(self, *_: Any, **__: Any) -> None:
        self.beats += 1

    def log_engine_initialized(self) -> None:
        pass


class VllmEngine:
    name = "vllm"

    def __init__(self, llm: AsyncLLM, pulse: _Pulse, adapters: Mapping[str, LoRARequest]) -> None:
        self._llm = llm
        self._pulse = pulse
        self._adapters = adapters
        self._request_ids = map(str, itertools.count())
        self._has_processor = runs_our_processor(llm.vllm_config)
        self.capabilities = Capabilities(
            params=frozenset(ALWAYS | (WITHOUT_SPECULATION if self._has_processor else set())),
            context_length=llm.model_config.max_model_len,
            images=llm.model_config.is_multimodal_model,
            adapters=tuple(adapters),
        )

    @classmethod
    async def launch(
        cls, args: AsyncEngineArgs, adapters: Mapping[str, Path], member: Member | None = None
    ) -> Self:
        link = member.join(args) if member else {}
        config = create_config(args)
        pulse = _Pulse(member)
        try:
            llm = AsyncLLM.from_vllm_config(
                vllm_config=config,
                usage_context=USAGE,
                enable_log_requests=args.enable_log_requests,
                aggregate_engine_logging=args.aggregate_engine_logging,
                disable_log_stats=args.disable_log_stats,
                # Any logger would switch the statistics back on.
                stat_loggers=None if args.disable_log_stats else [lambda *_: pulse],
                **link,
            )
        except RuntimeError as error:
            raise SetupError(f"vLLM did not start: {first_line(error)}") from None
        await llm.reset_mm_cache()
        return cls(llm, pulse, await load_adapters(llm, adapters))

    async def start(self, sequence: Sequence) -> "_Stream":
        params = to_sampling_params(sequence)
        if params.extra_args and not self._has_processor:
            raise RequestError(
                "temperature", "under speculative decoding it must be 0, or at least 0.01."
            )
        prompt = dict(sequence.media or tokens_input(sequence.prompt_ids))
        if sequence.params.cache_salt:
            prompt["cache_salt"] = sequence.params.cache_salt
        adapter = self._adapters[sequence.adapter] if sequence.adapter else None
        request_id = next(self._request_ids)
        try:
            # Unlike generate(), this raises a refusal now, before any header has gone out.
            outputs = await self._llm.add_request(request_id, prompt, params, lora_request=adapter)
        except asyncio.CancelledError:
            await self._llm.abort(request_id)
            raise
        except Exception as error:
            raise _translate(error) from error
        return _Stream(self._llm, outputs, sequence, self._pulse)

    async def attach_images(self, ids: list[int], images: list[Image]) -> tuple[list[int], Any]:
        prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": images}}
        try:
            # The cache would note the images as sent, though the request may yet be refused.
            [rendered] = await self._llm.renderer.render_cmpl_async([prompt], skip_mm_cache=True)
        except (VLLMClientError, ValueError) as error:
            reason = f"the model cannot take these images: {first_line(error)}"
            raise RequestError("messages", reason, code="invalid_image") from None
        return rendered["prompt_token_ids"], rendered

    async def embed(self, inputs: list[list[int]]) -> list[list[float]]:
        async def one(ids: list[int]) -> list[float]:
            outputs = self._llm.encode(
                tokens_input(ids), PoolingParams(task="embed"), next(self._request_ids)
            )
            try:
                async with aclosing(outputs):
                    [output] = [output async for output in outputs]
            except Exception as error:
                raise _translate(error) from error
            self._pulse.beats += 1
            vector: list[float] = output.outputs.data.tolist()
            return vector

        return await gather(map(one, inputs))

    def check_health(self) -> None:
        if self._llm.errored:
            raise _translate(EngineDeadError())

    def progress(self) -> int | None:
        beats = self._pulse.total()
        return beats if self._llm.get_num_unfinished_requests() else None

    async def aclose(self) -> None:
        self._llm.shutdown()


class _Stream:
    __slots__ = ("_llm", "_open", "_outputs", "_pulse", "_sequence")

    def __init__(
        self, llm: AsyncLLM, outputs: RequestOutputCollector, sequence: Sequence, pulse: _Pulse
    ) -> None:
        self._llm = llm
        self._pulse = pulse
        self._outputs = outputs
        self._sequence = sequence
        self._open = True

    async def next(self) -> Delta:
        try:
            output = await self._outputs.get()
        except Exception as error:
            raise _translate(error) from error
        self._pulse.beats += 1
        completion = output.outputs[0]
        ids, finish, sequence = completion.token_ids, completion.finish_reason, self._sequence
        if finish is not None:
            self._open = False
            # A failure arrives as an ordinary output, and must not pass for an answer.
            if finish == "error" and sequence.grammar and sequence.bias:
                raise dead_end()
            if finish not in ("stop", "length"):
                raise EngineError(f"vLLM ended the request with the reason '{finish}'.")
        delta = Delta(ids, finish, None, None, output.num_cached_tokens or 0)
        if sequence.logprobs is not None:
            delta.scores = _scores(ids, completion.logprobs, sequence.logprobs)
        if sequence.prompt_logprobs is not None and output.prompt_logprobs:
            delta.prompt_scores = _scores(
                sequence.prompt_ids[1:], output.prompt_logprobs[1:], sequence.prompt_logprobs
            )
        return delta

    async def aclose(self) -> None:
        if self._open and not self._llm.errored:
            self._open = False
            await self._llm.abort(self._outputs.request_id, internal=True)


def _scores(ids: list[int], places: list[Mapping[int, Logprob]], count: int) -> list[Score]:
    scores = []
    for token_id, place in zip(ids, places, strict=True):
        # vLLM lists the chosen token first, whether or not it is among the likeliest.
        ranked = sorted(place.items(), key=lambda item: item[1].rank)[:count]
        top = [(other_id, other.logprob) for other_id, other in ranked]
        scores.append(Score(place[token_id].logprob, place[token_id].rank, top))
    return scores


def _translate(error: Exception) -> RequestError:
    if isinstance(error, VLLMClientError):
        return RequestError(getattr(error, "parameter", None), first_line(error))
    if isinstance(error, GracefulHTTPError):
        return UnavailableError(first_line(error))
    if isinstance(error, EngineDeadError):
        return UnavailableError("The vLLM engine has died. The server's log has the cause.")
    return EngineError(f"vLLM failed: {first_line(error)}")
