"""Work out each model's options, from MODEL and its flags, `--also` and a config's `models:`."""

from collections.abc import Mapping, Sequence
from typing import Any

from endturn.backends.models import is_pattern, served_names
from endturn.core.errors import SetupError, UnknownFlagError
from endturn.core.options import REMOTE_ENGINES, TORCH_ENGINES, flag_of
from endturn.http.settings import KeyLimits
from endturn.http.trace_context import Endpoint
from endturn.launch.options import CHECKPOINT, MODEL_OPTIONS, ModelOptions, about_model
from endturn.model.files import Source

# These flags of vLLM's describe the machine, so every model on vLLM gets them.
_SHARED_VLLM_FLAGS = ("--enforce-eager", "--disable-log-stats")

Settings = Mapping[str, Any]


def model_options(given: Settings) -> tuple[ModelOptions, ...]:
    """Return the options of each model. `given` comes from `gather_settings`."""
    outer = {name: given[name] for name in (*MODEL_OPTIONS, "engine_flags") if name in given}
    listed, also = given.get("models", []), given.get("also", [])
    if also and not (listed or "model" in outer):
        raise SetupError("--also adds to a first model. Put MODEL right after 'serve'.")
    chosen = [_with_shared(entry, outer) for entry in (*listed, *also)]
    if "model" in outer or not chosen:
        chosen.insert(0, _first_model(outer, chosen))
    else:
        _refuse_unshared(outer)
    models = tuple(ModelOptions(**_with_collector(each, given)) for each in chosen)
    _check_names(models)
    _check_key_models(given.get("key_limits", {}), models)
    return models


def _with_collector(model: Settings, given: Settings) -> Settings:
    """Give vLLM the collector's address if its own spans are asked for. Otherwise it makes none."""
    url, flags = given.get("otlp_traces_endpoint"), model.get("engine_flags", ())
    if not url or not any(flag.startswith("--collect-d") for flag in flags):
        return model
    address = Endpoint.parse(url).address  # vLLM logs its settings, so it gets no secret.
    return {**model, "engine_flags": [*flags, f"--otlp-traces-endpoint={address}"]}


def _shared(outer: Settings) -> list[str]:
    """Return the names of the options outside any entry that hold for more than one model."""
    return [n for n, option in MODEL_OPTIONS.items() if n in outer and option.scope != "one model"]


def _with_shared(entry: Settings, outer: Settings) -> dict[str, Any]:
    """Return an entry's settings, with the shared ones that its model can use."""
    with about_model(entry["model"]):
        for name in entry.keys() - {"engine_flags"}:
            if name not in MODEL_OPTIONS or MODEL_OPTIONS[name].scope == "server":
                flag = flag_of(name)
                raise SetupError(f"{flag} is the server's, so it cannot be set for one model.")
    # An upstream or a GGUF file belongs to one model, so only the other engines carry over.
    outer_engine = outer.get("engine", "auto")
    inherits = outer_engine in TORCH_ENGINES and not Source(entry["model"]).is_gguf
    own = {"engine": outer_engine if inherits else "auto", **entry}
    own = {name: outer[name] for name in _shared(outer) if _can_use(own, name)} | own
    if "vllm" in _possible_engines(own) and own["engine"] in ("vllm", outer_engine):
        flags = [flag for flag in outer["engine_flags"] if flag in _SHARED_VLLM_FLAGS]
        own["engine_flags"] = [*flags, *entry["engine_flags"]]
    return own


def _first_model(outer: Settings, others: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the settings outside any entry, without the shared ones that only others can use."""
    for_others = [
        name
        for name in _shared(outer)
        if any(_can_use(other, name) for other in others) and not _can_use(outer, name)
    ]
    return {name: value for name, value in outer.items() if name not in for_others}


def _can_use(model: Settings, name: str) -> bool:
    option, engines = MODEL_OPTIONS[name], _possible_engines(model)
    if option.subject == CHECKPOINT and engines[0] in REMOTE_ENGINES and "tokenizer" not in model:
        return False  # It downloads no checkpoint.
    return any(engine in option.engines for engine in engines)


def _possible_engines(model: Settings) -> tuple[str, ...]:
    if (engine := model.get("engine", "auto")) != "auto":
        return (engine,)
    return ("llamacpp",) if Source(model["model"]).is_gguf else TORCH_ENGINES


def _refuse_unshared(outer: Settings) -> None:
    """Refuse the options of one model where they stand beside `models:`, outside any entry."""
    unshared = outer.keys() - {*_shared(outer), "engine_flags"}
    if outer.get("engine", "auto") not in ("auto", *TORCH_ENGINES):
        unshared.add("engine")
    for flag in map(flag_of, sorted(unshared)):
        raise SetupError(f"{flag} is set for each model. Put it under an entry of 'models'.")
    for flag in (word.partition("=")[0] for word in outer["engine_flags"]):
        if flag not in _SHARED_VLLM_FLAGS:
            raise UnknownFlagError(flag, ". Put an engine's flag under an entry of 'models'")


def _check_names(models: tuple[ModelOptions, ...]) -> None:
    taken: set[str] = set()
    for options in models:
        names = set(served_names(options.served_model_name, options.model))
        adapters = {name for name, _ in options.lora_modules}
        for name in names & adapters:
            raise SetupError(f"--lora-modules: '{name}' is already the model's name. Rename one.")
        plain = {name for name in names if not is_pattern(name)} | adapters
        for name in plain & taken:
            raise SetupError(f"Two models are named '{name}'. Give one a --served-model-name.")
        taken |= plain


def _check_key_models(limits: Mapping[str, KeyLimits], models: Sequence[ModelOptions]) -> None:
    """Refuse a name in a key's list of models that is neither a model's nor an adapter's."""
    if any(options.runtime_lora_dir for options in models):
        return  # Any name may be that of an adapter which is yet to be loaded.
    served: list[str] = []
    for options in models:
        names = served_names(options.served_model_name, options.model)
        served += [name for name in names if not is_pattern(name)]
        served += [name for name, _ in options.lora_modules]
    for key, own in limits.items():
        for name in sorted((own.models or frozenset()).difference(served)):
            known = ", ".join(f"'{each}'" for each in served)
            raise SetupError(f"The key '{key}': models: '{name}' is not served. Use {known}.")
