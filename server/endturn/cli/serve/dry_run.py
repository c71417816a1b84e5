"""`serve --dry-run`: print the settings, and make the checks that need no model, network or port.

People run it away from the serving machine, so a missing file or program is a note, not an error.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from endturn.backends.models import served_names
from endturn.cli.config.argv import split_flags
from endturn.cli.config.key_limits import describe_limits
from endturn.cli.serve.runner import ServerRunner
from endturn.core.errors import SetupError
from endturn.core.options import REMOTE_ENGINES, declared, flag_of
from endturn.core.options.values import FILE
from endturn.core.store_url import StoreUrl
from endturn.engines.llamacpp.command import find_program
from endturn.http.settings import ServerSettings
from endturn.http.transport.listening import check_tls_flags, tls_context
from endturn.launch.checks import check_options
from endturn.launch.engines import engine_without_probing
from endturn.launch.gpu_memory import check_given_shares
from endturn.launch.options import ModelOptions, about_model
from endturn.launch.parsers import check_parser_names
from endturn.launch.vllm import check_vllm_flags
from endturn.model.chat.template import ChatTemplate

_HIDDEN = "<hidden>"
_NAME = (
    r"(?:(?:secret|passw|credential)[\w-]*|key|key[_-]id|token|auth|authorization|sig|signature)"
)
_SECRET_FLAG = re.compile(rf"{_NAME}\+?$", re.IGNORECASE)
_IN_JSON = re.compile(rf'({_NAME}"\s*:\s*)(?:"(?:\\.|[^"\\])*"|\[[^\]]*\]|[\w.+-]+)', re.IGNORECASE)
_IN_QUERY = re.compile(rf'({_NAME}=)[^&"\s]+', re.IGNORECASE)
_USER_AND_PASSWORD = re.compile(r'(?<=://)[^"]*@')


def report(runner: ServerRunner, given: Mapping[str, Any]) -> str:
    """Return the report, or raise the error that a start would raise."""
    models, settings = runner.models, runner.settings
    level = runner.log_settings.level.lower()
    shown: dict[str, Any] = {"api_server_count": runner.process_count, "log_level": level}
    shown["api_key"] = given.get("api_key") and _HIDDEN
    shown["named_api_key"] = [f"{name}={_HIDDEN}" for name, _ in settings.named_api_keys]
    shown |= _values(settings) | _values(settings.limits)
    shown["key_limits"] = describe_limits(settings.key_limits or {})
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
    sections["Differences from vllm serve"] = list(_differences(runner, given))
    sections["Notes"] = [
        *notes,
        *_check_tls(settings),
        *_check_store(settings),
        "The checkpoint was not read, so nothing that depends on it or on the GPU was checked.",
    ]
    parts = ["\n  ".join((title, *lines)) for title, lines in sections.items() if lines]
    return "\n\n".join((*parts, "The command is accepted."))


def _check_model(runner: ServerRunner, options: ModelOptions) -> Iterator[str]:
    """Yield notes on one model: after `check_options`, on what a start finds out by loading it."""
    engine = check_options(options)
    if engine != "auto":
        runner.check_engine(engine)
    if engine in REMOTE_ENGINES:
        yield "The upstream was not contacted."
    elif engine == "llamacpp":
        try:
            find_program(options.llama_server)
        except SetupError as error:
            yield str(error)
    elif engine != "transformers":
        yield from _check_vllm(runner, options)
    if options.reasoning_parser_plugin:
        yield "--reasoning-parser-plugin was not run, so the parsers' names were not checked."
    else:
        check_parser_names(options)
    yield from _check_template(options.chat_template)
    yield from _missing_folders(options)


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
    names = [name for name, option in declared(ServerSettings).items() if option.type is FILE]
    paths = {flag_of(name): getattr(settings, name) for name in names}
    notes = [_missing(flag, path) for flag, path in paths.items() if path and not _exists(path)]
    if not notes:
        tls_context(settings)
    return notes


def _check_store(settings: ServerSettings) -> Iterator[str]:
    if isinstance(settings.store, StoreUrl):
        yield "The store's database was not contacted."
        if find_spec("psycopg") is None:
            yield "Its driver is not installed here: pip install 'endturn[postgres]'."


def _missing_folders(options: ModelOptions) -> Iterator[str]:
    sources = [("MODEL", options.model), ("--tokenizer", options.tokenizer or "")]
    sources += [("--lora-modules", path) for _, path in options.lora_modules]
    for flag, name in sources:
        is_path = name.startswith(("/", ".", "~")) or name.lower().endswith(".gguf")
        if is_path and not _exists(name):  # Any other name may be on the Hub.
            yield _missing(flag, name)
    if options.runtime_lora_dir and not _exists(options.runtime_lora_dir):
        yield _missing("--runtime-lora-dir", options.runtime_lora_dir)
    folder = options.generation_config
    if folder not in ("auto", "vllm") and not _exists(f"{folder}/generation_config.json"):
        yield _missing("--generation-config", f"{folder}/generation_config.json")


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):  # The folder is unreadable, or ~user is unknown here.
        return False


def _missing(flag: str, path: str) -> str:
    return f"{flag}: '{path}' does not exist on this machine."


def _values(group: Any) -> dict[str, Any]:
    """Return a dataclass's options by name. A secret URL is shown, since `_redact` cleans it."""
    rows = {}
    for name, option in declared(type(group)).items():
        value = getattr(group, name)
        value = str(value) if isinstance(value, StoreUrl) else value
        rows[name] = _HIDDEN if value and option.secret and option.type.metavar != "URL" else value
    return rows


def _lines(rows: Mapping[str, Any]) -> list[str]:
    shown = {name: value for name, value in rows.items() if value or type(value) in (int, float)}
    texts = {name: v if isinstance(v, str) else json.dumps(v) for name, v in shown.items()}
    return [f"{flag_of(name):<32}{_redact(name, text)}" for name, text in sorted(texts.items())]


def _engine_flags(words: Sequence[str]) -> Iterator[str]:
    for typed in split_flags(words)[1]:
        given = typed.words if typed.attached is None else [typed.attached, *typed.words]
        yield " ".join((typed.flag, *(_redact(typed.flag, word) for word in given)))


def _differences(runner: ServerRunner, given: Mapping[str, Any]) -> Iterator[str]:
    """Yield the ways in which this command will not do what it does under `vllm serve`."""
    options, settings = runner.models[0], runner.settings
    yield from given["warnings"]
    if given.keys().isdisjoint({"model", "models"}):
        yield "No model is named, and endturn's default is not vLLM's."
    if runner.process_count == 0:  # The rest is about the API, which a headless engine lacks.
        return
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


def _redact(flag: str, text: str) -> str:
    """Hide the secrets in a setting's text, found by their names or their place in a URL."""
    if "." in flag and _SECRET_FLAG.search(flag):
        return _HIDDEN
    text = _USER_AND_PASSWORD.sub(f"{_HIDDEN}@", text)
    return _IN_QUERY.sub(rf"\1{_HIDDEN}", _IN_JSON.sub(rf'\1"{_HIDDEN}"', text))
