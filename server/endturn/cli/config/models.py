"""The options of each model, from MODEL and its flags, `--also` and a config's `models:`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from endturn.backends.models import is_pattern, served_names
from endturn.core.errors import SetupError
from endturn.launch.options import ModelOptions, about_model, flag_of
from endturn.launch.upstreams import REMOTE_ENGINES
from endturn.model.files import Source

_OF_A_MODEL = {field.name for field in fields(ModelOptions)}
# Given outside any model's entry, these are about the server, and so hold for all its models.
_LIMITS = ("max_images", "max_image_bytes", "max_image_pixels")
_FOR_ALL = (*_LIMITS, "max_audio_seconds", "allowed_media_domains", "image_cache_bytes")
_FOR_LOCAL = ("download_dir", "hf_token", "grammar_timeout", "token_cache_bytes")
_FOR_TORCH = ("engine", "dtype", "devices")
_FOR_VLLM = ("--enforce-eager", "--disable-log-stats")


def model_options(given: Mapping[str, Any]) -> tuple[ModelOptions, ...]:
    """`given` is as `gather_settings` leaves it."""
    outer = {name: given[name] for name in _OF_A_MODEL & given.keys()}
    listed, also = given.get("models", []), given.get("also", [])
    if also and not (listed or "model" in outer):
        raise SetupError("--also adds to a first model. Put MODEL right after 'serve'.")
    entries = [*listed, *also]
    for entry in entries:
        _check_entry(entry)
    if "model" in outer or not entries:
        chosen = [outer, *(_with_shared(entry, outer) for entry in entries)]
    else:
        chosen = [_with_shared(entry, outer) for entry in entries]
        _refuse_unshared(outer)
    models = tuple(ModelOptions(**each) for each in chosen)
    _check_names(models)
    return models


def _check_entry(entry: Mapping[str, Any]) -> None:
    with about_model(entry["model"]):
        for name in entry.keys() - _OF_A_MODEL | entry.keys() & _LIMITS:
            raise SetupError(f"{flag_of(name)} is the server's, so it cannot be set for one model.")


def _with_shared(entry: Mapping[str, Any], outer: Mapping[str, Any]) -> dict[str, Any]:
    names, flags = [*_FOR_ALL], []
    engine = entry.get("engine", outer.get("engine", "auto"))
    if entry.get("engine") not in REMOTE_ENGINES:
        names += _FOR_LOCAL
        if engine != "llamacpp" and not Source(entry["model"]).is_gguf:
            names += _FOR_TORCH
            if engine == outer.get("engine", "auto") or engine == "vllm":
                flags = [flag for flag in outer.get("engine_flags", ()) if flag in _FOR_VLLM]
    shared = {name: outer[name] for name in names if name in outer}
    if shared.get("engine") in REMOTE_ENGINES:  # That is one model's upstream, not the machine's.
        del shared["engine"]
    return {**shared, **entry, "engine_flags": [*flags, *entry["engine_flags"]]}


def _refuse_unshared(outer: Mapping[str, Any]) -> None:
    unshared = outer.keys() - {*_FOR_ALL, *_FOR_LOCAL, *_FOR_TORCH, "engine_flags"}
    if outer.get("engine", "auto") not in ("auto", "vllm", "transformers"):
        unshared.add("engine")
    passed_on = [word.partition("=")[0] for word in outer.get("engine_flags", ())]
    for flag in (*map(flag_of, sorted(unshared)), *(w for w in passed_on if w not in _FOR_VLLM)):
        raise SetupError(f"{flag} is no flag of the server's. Put it in its entry of 'models'.")


def _check_names(models: tuple[ModelOptions, ...]) -> None:
    taken: set[str] = set()
    for options in models:
        names = set(served_names(options.served_model_name, options.model))
        adapters = {name for name, _ in options.lora_modules}
        for name in names & adapters:
            raise SetupError(f"--lora-modules: '{name}' is already the model's name.")
        plain = {name for name in names if not is_pattern(name)} | adapters
        for name in plain & taken:
            raise SetupError(f"Two models are named '{name}'. Give one a --served-model-name.")
        taken |= plain
