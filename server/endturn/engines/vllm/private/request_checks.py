"""Ask the running engine whether it would take a request, without sending one."""

from vllm.exceptions import VLLMClientError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

from endturn.engines.vllm.private import expect_parameters


def check() -> None:
    expect_parameters(
        SamplingParams.verify,
        *("self", "model_config", "speculative_config", "structured_outputs_config", "tokenizer"),
    )


def would_refuse(llm: AsyncLLM, params: SamplingParams) -> bool:
    config = llm.vllm_config
    try:
        params.verify(
            config.model_config,
            config.speculative_config,
            config.structured_outputs_config,
            llm.tokenizer,
        )
    except (VLLMClientError, ValueError):
        return True
    return False
