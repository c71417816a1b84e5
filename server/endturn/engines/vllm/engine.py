"""The `Engine` protocol over vLLM's `AsyncLLM`."""

import asyncio
import functools
import itertools
from collections.abc import Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any, Self

from PIL.Image import Image
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.envs import enable_envs_cache
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.pooling_params import PoolingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from endturn.engines.base import Capabilities, Sequence
from endturn.engines.vllm.adapters import load_adapters
from endturn.engines.vllm.config import USAGE, create_config, runs_our_processor
from endturn.engines.vllm.express import Express
from endturn.engines.vllm.group import Member
from endturn.engines.vllm.pulse import Pulse
from endturn.engines.vllm.sampling import to_sampling_params
from endturn.engines.vllm.stream import Stream, translate
from endturn.engines.vllm.support import ALWAYS, WITHOUT_SPECULATION
from endturn.errors import RequestError, SetupError, first_line
from endturn.tasks import gather


class VllmEngine:
    name = "vllm"

    def __init__(self, llm: AsyncLLM, pulse: Pulse, adapters: Mapping[str, LoRARequest]) -> None:
        self._llm = llm
        self._pulse = pulse
        self._express = Express(llm.output_processor, pulse)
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
        pulse = Pulse(member)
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
        # Or vLLM reads the environment anew at every step, and its tokenizer for every request.
        enable_envs_cache()
        llm.renderer.get_eos_token_id = functools.cache(llm.renderer.get_eos_token_id)
        return cls(llm, pulse, await load_adapters(llm, adapters))

    async def start(self, sequence: Sequence) -> Stream:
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
            collector = await self._llm.add_request(
                request_id, prompt, params, lora_request=adapter
            )
        except asyncio.CancelledError:
            await self._llm.abort(request_id)
            raise
        except Exception as error:
            raise translate(error) from error
        return Stream(self._llm, collector, sequence, self._express)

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
                raise translate(error) from error
            vector: list[float] = output.outputs.data.tolist()
            return vector

        return await gather(map(one, inputs))

    def check_health(self) -> None:
        if self._llm.errored:
            raise translate(EngineDeadError())

    def progress(self) -> int | None:
        beats = self._pulse.total()
        return beats if self._llm.get_num_unfinished_requests() else None

    async def aclose(self) -> None:
        self._llm.shutdown()
