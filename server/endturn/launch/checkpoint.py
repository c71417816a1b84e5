"""Open a checkpoint and work out its sampling defaults, with the operator's overrides."""

from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from endturn.core.errors import SetupError, did_you_mean
from endturn.core.params import ALIASES, PARAM_INFO, GenerationParams
from endturn.core.validation_errors import explain
from endturn.launch.options import ModelOptions
from endturn.launch.parsers import with_named_parsers
from endturn.launch.tokenizer_mode import fallback_template, open_tokenizer_mode
from endturn.model.checkpoint import Checkpoint, Overrides, load_checkpoint, sampling_defaults
from endturn.model.files import Source, fetch_small_files, read_json

_MAY_HAVE_DEFAULTS = [name for name, about in PARAM_INFO.items() if about.default]


def open_checkpoint(options: ModelOptions, *, allow_partial: bool = False) -> Checkpoint:
    """Read a model's small files. With `allow_partial`, untrusted code is skipped, not refused."""

    def source(name: str, revision: str | None) -> Source:
        return Source(
            name, revision, options.trust_remote_code, options.download_dir, options.hf_token
        )

    model, mode = source(options.model, options.revision), options.tokenizer_mode.lower()
    if model.is_gguf and mode not in ("auto", "hf"):
        raise SetupError(f"--tokenizer-mode {mode} does not apply to a GGUF model.")
    tokenizer = None
    if options.tokenizer or options.tokenizer_revision:
        tokenizer = source(options.tokenizer or options.model, options.tokenizer_revision)
    overrides = Overrides(
        tokenizer=tokenizer,
        chat_template=options.chat_template,
        add_stop_tokens=tuple(options.add_stop_token),
        remove_stop_tokens=tuple(options.remove_stop_token),
        tool_call_parser=options.tool_call_parser,
        reasoning_parser=options.reasoning_parser,
        content_format=options.chat_template_content_format,
        open_mode=partial(open_tokenizer_mode, mode, options.engine, model, tokenizer or model),
        fallback_template=partial(fallback_template, options.engine, tokenizer or model),
        allow_partial=allow_partial,
        any_task=options.engine == "vllm",
    )
    return with_named_parsers(load_checkpoint(model, overrides), options)


def adapter_folders(options: ModelOptions) -> dict[str, Path]:
    """Fetch the LoRA adapters, and return each one's folder by its name."""
    folders: dict[str, Path] = {}
    for name, location in options.lora_modules:
        if name in folders:
            raise SetupError(f"--lora-modules: two adapters are named '{name}'. Rename one.")
        source = Source(location, cache_dir=options.download_dir, token=options.hf_token)
        folders[name] = fetch_small_files(source, ["adapter_model.*"], ["adapter_*"]).resolve()
        if not (folders[name] / "adapter_config.json").is_file():
            raise SetupError(f"--lora-modules: '{location}' has no adapter_config.json.")
    return folders


def checkpoint_defaults(checkpoint: Checkpoint, options: ModelOptions) -> dict[str, Any]:
    """Return the sampling defaults that --generation-config picks, as `vllm serve` does."""
    if options.generation_config == "auto":
        return dict(checkpoint.sampling_defaults)
    if options.generation_config == "vllm":
        return {}
    path = Path(options.generation_config).expanduser() / "generation_config.json"
    if not path.is_file():
        raise SetupError(f"--generation-config: {path} does not exist.")
    return sampling_defaults(read_json(path))


def operator_defaults(options: ModelOptions) -> dict[str, Any]:
    """Return --sampling-defaults, validated and under the parameters' main names."""
    for name in options.sampling_defaults:
        if ALIASES.get(name, name) not in _MAY_HAVE_DEFAULTS:
            hint = did_you_mean(name, _MAY_HAVE_DEFAULTS)
            raise SetupError(
                f"--sampling-defaults: '{name}' is not a parameter that can have a default."
                + (hint or f" Those are {', '.join(_MAY_HAVE_DEFAULTS)}.")
            )
    try:
        params = GenerationParams.model_validate(dict(options.sampling_defaults))
    except ValidationError as error:
        raise explain(error, "--sampling-defaults: ") from None
    return params.model_dump(exclude_unset=True)
