"""The requests that vLLM answers in one piece: embeddings, scores and transcriptions."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm.inputs import tokens_input
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from endturn.core.errors import EngineError
from endturn.core.objections import unsupported_error
from endturn.core.queue_time import QueueWait
from endturn.engines.base import Clip, Encoded, Score
from endturn.engines.vllm import private
from endturn.engines.vllm.sampling import to_sampling_params
from endturn.engines.vllm.stream import report_wait, scores_of, translate_error


async def pool(llm: AsyncLLM, source: Encoded, request_id: str) -> list[float]:
    if source.unpooled:
        reason = (
            "This model leaves its prompt out of the pooling (include_prompt), which vLLM cannot "
            "do. Start the server with --engine transformers."
        )
        raise unsupported_error(None, reason)
    params = PoolingParams(task="embed", use_activation=source.normalize)
    if "embed" not in await llm.get_supported_tasks():
        params = PoolingParams(task="classify", use_activation=False)
    if source.types and any(source.types):
        if not (types := private.load("token_types", "this cross-encoder cannot be run")):
            raise EngineError("This vLLM cannot be given token types. Use --engine transformers.")
        params.extra_kwargs = types.as_arguments(source.types)
    prompt = tokens_input(source.ids, cache_salt=source.cache_salt or None)
    output = await _last(llm.encode(prompt, params, request_id, priority=source.priority))
    vector: list[float] = output.outputs.data.flatten().tolist()
    return vector


async def transcribe(llm: AsyncLLM, clip: Clip, request_id: str) -> list[tuple[int, Score]]:
    prompt = {
        "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": clip.samples}},
        "decoder_prompt": {"prompt_token_ids": clip.sequence.prompt_ids},
    }
    params = to_sampling_params(clip.sequence, blanks=False)
    params.output_kind = RequestOutputKind.FINAL_ONLY
    # vLLM's media cache would mark the clip as sent, though the request may still be abandoned.
    [rendered] = await llm.renderer.render_cmpl_async([prompt], skip_mm_cache=True)
    output = await _last(llm.generate(rendered, params, request_id))
    report_wait(QueueWait(), output)
    [completion] = output.outputs
    if completion.finish_reason not in ("stop", "length"):
        raise EngineError(f"vLLM ended the request with the reason '{completion.finish_reason}'.")
    ids = list(completion.token_ids)
    scores = scores_of(ids, completion.logprobs, clip.sequence.logprobs or 0)
    return list(zip(ids, scores, strict=True))


async def _last(outputs: AsyncGenerator[Any]) -> Any:
    try:
        async with aclosing(outputs):
            return [output async for output in outputs][-1]
    except Exception as error:
        raise translate_error(error) from error
