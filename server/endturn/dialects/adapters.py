"""The bodies of vLLM's routes that load and unload a LoRA adapter."""

from pydantic import Field

from endturn.dialects.base import Body


class AdapterBody(Body):
    lora_name: str = Field(pattern=r"^[!-~]{1,256}$")  # vLLM writes it into log lines and labels.


class LoadAdapterBody(AdapterBody):
    """If several models take adapters, `model` names the base model."""

    lora_path: str = Field(min_length=1)
    load_inplace: bool = False
    is_3d_lora_weight: bool = False


class UnloadAdapterBody(AdapterBody):
    lora_int_id: int | None = None
