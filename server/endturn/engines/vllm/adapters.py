"""LoRA adapters. They load at start-up, since a bad path in a request would kill the engine."""

from collections.abc import Mapping
from pathlib import Path

from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM

from endturn.errors import SetupError, first_line


async def load_adapters(llm: AsyncLLM, paths: Mapping[str, Path]) -> dict[str, LoRARequest]:
    adapters = {}
    for number, (name, path) in enumerate(paths.items(), start=1):
        adapters[name] = LoRARequest(lora_name=name, lora_int_id=number, lora_path=str(path))
        try:
            await llm.add_lora(adapters[name])
        except Exception as error:  # The worker's own exception arrives as a bare one.
            raise SetupError(
                f"--lora-modules: '{name}' did not load: {first_line(error)}"
            ) from None
    return adapters
