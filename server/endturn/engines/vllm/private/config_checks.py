"""Run the checks that vLLM makes after its parser, with no model and no GPU.

vLLM makes them while it builds the engine's config, so that code runs here on stand-ins. Each
stand-in allows whatever some model or GPU allows, so that no command is refused that could start.
The run ends before `VllmConfig`, whose checks depend on what the model and the platform change.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, replace
from types import SimpleNamespace
from typing import Any, NoReturn, get_args
from unittest.mock import patch

from vllm import config
from vllm.config.parallel import DistributedExecutorBackend
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.engine import arg_utils
from vllm.model_executor import model_loader
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.platforms.interface import UnspecifiedPlatform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.executor import ray_utils

from endturn.engines.vllm.private import expect_attributes, expect_tested_release

# vLLM checks these against the serving machine's devices, files or ranks, so they are left out.
_OF_THE_MACHINE = (
    *("kda_prefill_backend", "enable_mamba_cache_stochastic_rounding", "logging_config"),
    *("mm_encoder_fp8_scale_path", "mm_encoder_fp8_scale_save_path", "device_ids"),
)
# AWQ and GPTQ checkpoints accept this name, though vLLM does not list it as a method.
_QUANTIZATION_ALIASES = ("marlin",)


def check() -> None:
    # On another release, a stand-in might not fit and could refuse a valid command.
    expect_tested_release()
    expect_attributes(KVConnectorFactory, "_registry")


def run(values: Mapping[str, Any], *, is_headless: bool) -> None:
    """Raise vLLM's own error if it would refuse these values of its flags with any model."""
    given = {name: value for name, value in values.items() if name not in _OF_THE_MACHINE}
    # Offline, vLLM looks up any model that is not a folder. With no address, it asks the network.
    given |= {"model": ".", "tokenizer": None, "data_parallel_address": "127.0.0.1"}
    before = logging.root.manager.disable
    logging.disable()  # What vLLM logs here is about the stand-ins.
    try:
        args = arg_utils.AsyncEngineArgs.from_cli_args(SimpleNamespace(**given))
        with _stand_ins(args):
            parts = args.create_engine_config(UsageContext.OPENAI_API_SERVER, is_headless)
        _check_names(args, parts)
    finally:
        logging.disable(before)


class _NeedsModelError(Exception):
    """vLLM has come to a step that it cannot take without the model."""


class _UnreadModel:
    """A stand-in for the model's config that stops the check at its first use."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _NeedsModelError


class _LargestGpu(UnspecifiedPlatform):  # type: ignore[misc]
    """A stand-in GPU with the largest default batch size, which some limits must not exceed."""

    device_type = "cpu"

    def get_device_total_memory(self) -> int:
        return 2**40

    def get_device_name(self) -> str:
        return "any"

    def supports_eplb(self) -> bool:
        return True

    def check_and_update_eplb_config(self, parallel_config: Any) -> None:
        """Accept any transport for expert balancing, since that depends on the machine."""


@contextmanager
def _stand_ins(args: Any) -> Iterator[None]:
    def keep_model(model: str, tokenizer: None, **others: Any) -> tuple[str, None, Any]:
        return model, tokenizer, others["vllm_speculative_config"]

    gpu = _LargestGpu()
    with ExitStack() as stack:
        for replacement in (
            patch.multiple(
                arg_utils,
                current_platform=gpu,
                maybe_override_with_speculators=keep_model,
                ModelConfig=lambda **values: _any_model(args, values),
                SpeculativeConfig=_check_speculation,
                VllmConfig=SimpleNamespace,
            ),
            patch("vllm.config.parallel.current_platform", gpu),
            patch("vllm.config.lora.current_platform", SimpleNamespace(is_cuda_alike=lambda: True)),
            patch("vllm.distributed.nixl_utils.is_nixl_available", lambda: True),
            patch.object(ray_utils, "assert_ray_available", lambda: None),
            # An external launcher would set the rank. This also undoes what vLLM sets.
            patch.dict(os.environ, RANK="0"),
        ):
            stack.enter_context(replacement)
        yield


def _any_model(args: Any, values: Mapping[str, Any]) -> SimpleNamespace:
    _check_fields(config.ModelConfig, values)
    of_images = {field.name: values.get(field.name) for field in fields(config.MultiModalConfig)}
    of_images["limit_per_prompt"] = args.limit_mm_per_prompt
    config.MultiModalConfig(**{k: value for k, value in of_images.items() if value is not None})
    # Unless it is given, the context is the shortest that the other flags allow.
    shortest = max(args.long_prefill_token_threshold, 1)
    return SimpleNamespace(
        **{**values, "max_model_len": max(args.max_model_len or 0, 0) or shortest},
        runner_type="generate",
        hf_text_config=SimpleNamespace(num_hidden_layers=0),
        get_sliding_window=lambda: None,
        is_moe=True,
        is_multimodal_model=True,
        is_chunked_prefill_supported=True,
        is_prefix_caching_supported=True,
        is_attention_free=False,
        is_encoder_decoder=False,
        is_hybrid=False,
        is_mm_prefix_lm=False,
    )


def _check_speculation(**values: Any) -> None:
    if values.get("model") or values.get("subfolder"):  # vLLM would go on to fetch the draft.
        _check_fields(config.SpeculativeConfig, values)
        return
    with suppress(_NeedsModelError):
        config.SpeculativeConfig(**values | {"target_model_config": _UnreadModel()})


def _check_fields(kind: type, values: Mapping[str, Any]) -> None:
    """Let pydantic validate each field, and stop before the class acts on them."""
    with (
        patch.object(kind, "__post_init__", side_effect=_NeedsModelError),
        suppress(_NeedsModelError),
    ):
        kind(**values)


def _check_names(args: Any, parts: SimpleNamespace) -> None:
    """Check the names that vLLM's parser does not, because a plugin can add to them."""
    replace(parts.kernel_config)  # Flags were assigned to this config after its validation.
    names = {
        "--load-format": (parts.load_config.load_format, model_loader._LOAD_FORMAT_TO_MODEL_LOADER)
    }
    if args.quantization:
        methods = [*QUANTIZATION_METHODS, *_QUANTIZATION_ALIASES]
        names["--quantization"] = args.quantization.lower(), methods
    # A name with a dot is a class, which may exist only on the serving machine.
    if (executor := args.distributed_executor_backend) and "." not in executor:
        names["--distributed-executor-backend"] = executor, get_args(DistributedExecutorBackend)
    transfer = args.kv_transfer_config
    if transfer and transfer.kv_connector and not transfer.kv_connector_module_path:
        names["--kv-transfer-config"] = transfer.kv_connector, KVConnectorFactory._registry
    for flag, (name, known) in names.items():
        if name not in known:
            raise ValueError(
                f"{flag}: neither vLLM nor an installed plugin has '{name}'. "
                f"They have {', '.join(sorted(known))}."
            )
