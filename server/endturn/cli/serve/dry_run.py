"""`serve --dry-run`: what a start would check before it needs the model, the network or a port.

People run it away from the serving machine, so a file or program that is missing here is a note.
"""
# MERGED: Where a command will not do what it does under `vllm serve`.
# MERGED: Hide the secrets in a setting's text: by the name that they go under, or their place
# in a URL.

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from endturn.backends.models import served_names
from endturn.cli.config.argv import split_options
from endturn.cli.serve.runner import ServerRunner
from endturn.core.errors import SetupError
from endturn.engines.llamacpp.command import checked_flags, find_program
from endturn.http.settings import ServerSettings
from endturn.http.transport.listening import check_tls_flags, tls_context
from endturn.launch.checkpoint import operator_defaults
from endturn.launch.engines import engine_without_probing, refuse_vllm_options
from endturn.launch.gpu_memory import check_given_shares
from endturn.launch.options import ModelOptions, about_model, flag_of
from endturn.launch.parsers import check_parser_names
from endturn.launch.upstreams import REMOTE_ENGINES, check_remote_options, refuse_upstream_options
from endturn.launch.vllm import check_vllm_flags
from endturn.model.chat.template import ChatTemplate
from endturn.model.files import refuse_url

_FLAG_OF_FIELD = {"named_api_keys": "named_api_key", "api_keys": "api_key"}
_TLS_FILES = ("ssl_certfile", "ssl_keyfile", "ssl_ca_certs")


def report(runner: ServerRunner, given: Mapping[str, Any]) -> str:
    """Raises the error that a start would."""
    models, settings = runner.models, runner.settings
    level = runner.log_settings.level.lower()
    shown: dict[str, Any] = {"api_server_count": runner.process_count, "log_level": level}
    shown |= _values(settings) | _values(settings.limits)
    sections: dict[str, list[str]] = {"Settings": _lines(shown)}
    notes: list[str] = []
    for i, options in enumerate(models, start=1):
        names = served_names(options.served_model_name, options.model)
        own = _values(options) | {"served_model_name": names}
        passed_on = list(_engine_flags(options.engine_flags))
        if len(models) == 1:
            sections = {"Settings": _lines(shown | own), "Passed to the engine": passed_on}
            notes += _check_model(runner, options)
            continue
        sections |= {f"Model {i}": _lines(own), f"Passed to the engine of model {i}": passed_on}
        with about_model(options.model):
            notes += [f"Model {i}: {note}" for note in _check_model(runner, options)]
    if len(models) > 1 and find_spec("vllm"):
        check_given_shares(m for m in models if engine_without_probing(m) in ("auto", "vllm"))
    sections["Differences from vllm serve"] = differences(given, models[0], settings)
    sections["Notes"] = [
        *notes,
        *_check_tls(settings),
        "The checkpoint was not read, so nothing that depends on it or on the GPU was checked.",
    ]
    parts = ["\n  ".join((title, *lines)) for title, lines in sections.items() if lines]
    return "\n\n".join((*parts, "The command is accepted."))


def _check_model(runner: ServerRunner, options: ModelOptions) -> Iterator[str]:
    yield from _check_engine(runner, options)
    yield from _check_parsers(options)
    yield from _check_template(options.chat_template)
    yield from _missing_folders(options)


def _check_engine(runner: ServerRunner, options: ModelOptions) -> Iterator[str]:
    operator_defaults(options)
    refuse_url(options.tokenizer or "")
    if options.engine in REMOTE_ENGINES:
        runner.check_engine(options.engine)
        check_remote_options(options)
        yield "The upstream was not contacted."
        return
    refuse_upstream_options(options)
    for name in (options.model, *(location for _, location in options.lora_modules)):
        refuse_url(name)
    engine = engine_without_probing(options)
    if engine != "auto":
        runner.check_engine(engine)
    if engine == "transformers":
        refuse_vllm_options(engine, options)
    elif engine == "llamacpp":
        checked_flags(options.engine_flags)
        try:
            find_program(options.llama_server)
        except SetupError as error:
            yield str(error)
    else:
        yield from _check_vllm(runner, options)


def _check_vllm(runner: ServerRunner, options: ModelOptions) -> Iterator[str]:
    if options.engine == "auto":
        adapters = options.lora_modules or options.runtime_lora_dir
        needs_vllm = options.engine_flags or adapters or runner.vllm_only_flag
        otherwise = "this command stops" if needs_vllm else "it is transformers"
        yield f"The engine is vLLM where there is a GPU. Elsewhere {otherwise}."
    if find_spec("vllm") is None:
        yield (
            "vLLM is not installed here. The flags passed to the engine were NOT checked, nor were "
            "parser names, and a MODEL that follows such a flag is taken for its value."
        )
    elif options.engine_flags or options.engine == "vllm":
        yield from check_vllm_flags(options, is_headless=runner.process_count == 0)


def _check_parsers(options: ModelOptions) -> Iterator[str]:
    if options.reasoning_parser_plugin:
        yield "--reasoning-parser-plugin was not run, so the parsers' names were not checked."
    else:
        check_parser_names(options)


def _check_template(argument: str | None) -> Iterator[str]:
    shipped = {file.name for file in (files("endturn.model") / "templates").iterdir()}
    if not argument or f"{argument}.jinja" in shipped:
        return
    if "{%" not in argument and "{{" not in argument:
        if not _exists(argument):
            yield _missing("--chat-template", argument)
            return
        try:
            argument = Path(argument).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise SetupError(f"--chat-template: cannot read '{argument}': {error}") from None
    ChatTemplate(argument, {})


def _check_tls(settings: ServerSettings) -> list[str]:
    check_tls_flags(settings)
    paths = {flag_of(name): getattr(settings, name) for name in _TLS_FILES}
    notes = [_missing(flag, path) for flag, path in paths.items() if path and not _exists(path)]
    if not notes:
        tls_context(settings)
    return notes


def _missing_folders(options: ModelOptions) -> Iterator[str]:
    # Any other name may be on the Hub.
    sources = [("MODEL", options.model), ("--tokenizer", options.tokenizer or "")]
    sources += [("--lora-modules", path) for _, path in options.lora_modules]
    for flag, name in sources:
        is_path = name.startswith(("/", ".", "~")) or name.lower().endswith(".gguf")
        if is_path and not _exists(name):
            yield _missing(flag, name)
    if options.runtime_lora_dir and not _exists(options.runtime_lora_dir):
        yield _missing("--runtime-lora-dir", options.runtime_lora_dir)
    folder = options.generation_config
    if folder not in ("auto", "vllm") and not _exists(f"{folder}/generation_config.json"):
        yield _missing("--generation-config", f"{folder}/generation_config.json")


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):  # Another user's folder, or another machine's user.
        return False


def _missing(flag: str, path: str) -> str:
    return f"{flag}: '{path}' does not exist on this machine."


def _values(group: Any) -> dict[str, Any]:
    rows: dict[str, Any] = {}
    for field in fields(group):
        value = getattr(group, field.name)
        if field.name == "named_api_keys":
            value = [f"{name}={HIDDEN}" for name, _ in value]
        elif value and not field.repr and field.name != "base_url":
            value = HIDDEN
        if field.name not in ("limits", "engine_flags", "separates_caches"):
            rows[_FLAG_OF_FIELD.get(field.name, field.name)] = value
    return rows


def _lines(rows: Mapping[str, Any]) -> list[str]:
    return [
        f"{flag_of(name):<32}{redact(name, value if isinstance(value, str) else json.dumps(value))}"
        for name, value in sorted(rows.items())
        if value or type(value) in (int, float)
    ]


def _engine_flags(words: Sequence[str]) -> Iterator[str]:
    for option in split_options(words)[1]:
        given = option.words if option.attached is None else [option.attached, *option.words]
        yield " ".join((option.flag, *(redact(option.flag, word) for word in given)))


def differences(
    given: Mapping[str, Any], options: ModelOptions, settings: ServerSettings
) -> list[str]:
    """`given` holds the settings that the operator made, by name."""
    found = list(given["warnings"])
    if given.keys().isdisjoint({"model", "models"}):
        found.append("No model is named, and endturn's default is not vLLM's.")
    is_headless = given.get("headless") or given.get("api_server_count") == 0
    return found if is_headless else [*found, *_of_the_api(given, options, settings)]


def _of_the_api(
    given: Mapping[str, Any], options: ModelOptions, settings: ServerSettings
) -> Iterator[str]:
    if given.keys().isdisjoint({"host", "default_host", "uds"}):
        yield "Only this machine can connect. vLLM listens on every interface: --host 0.0.0.0."
    if settings.api_keys:
        yield "The key also guards /metrics, /tokenize and /docs, so Prometheus needs it."
    if settings.named_api_keys:
        yield "A named key sees only its own usage in /metrics. Give Prometheus an --api-key."
    if settings.on_unsupported != "warn":
        which = "cannot take effect" if settings.on_unsupported == "error" else "is misspelt"
        yield f"A request field that {which} gets a 400. --on-unsupported warn serves it."
    if not options.allowed_media_domains:
        yield "No image URL is fetched until --allowed-media-domains lists its host."
    if not options.tool_call_parser or not options.reasoning_parser:
        yield "Tool calls and reasoning are split from the text even where no parser is named."
    if "store" not in given:
        yield "/v1/responses stores its requests and replies on disk. --no-store keeps none."
    if "shutdown_timeout" not in given:
        yield f"After SIGTERM, open requests get {settings.shutdown_timeout:g} s. vLLM gives none."
    if "stall_timeout" not in given:
        yield f"The server exits if a busy engine stalls for {settings.stall_timeout:g} s."
    yield "A turn also ends at tokens that only the chat template knows. See 'endturn inspect'."


HIDDEN = "<hidden>"

_NAME = (
    r"(?:(?:secret|passw|credential)[\w-]*|key|key[_-]id|token|auth|authorization|sig|signature)"
)
_SECRET_FLAG = re.compile(rf"{_NAME}\+?$", re.IGNORECASE)
_IN_JSON = re.compile(rf'({_NAME}"\s*:\s*)(?:"(?:\\.|[^"\\])*"|\[[^\]]*\]|[\w.+-]+)', re.IGNORECASE)
_IN_QUERY = re.compile(rf'({_NAME}=)[^&"\s]+', re.IGNORECASE)
_USER_AND_PASSWORD = re.compile(r'(?<=://)[^"]*@')


def redact(flag: str, text: str) -> str:
    if "." in flag and _SECRET_FLAG.search(flag):
        return HIDDEN
    text = _USER_AND_PASSWORD.sub(f"{HIDDEN}@", text)
    return _IN_QUERY.sub(rf"\1{HIDDEN}", _IN_JSON.sub(rf'\1"{HIDDEN}"', text))
