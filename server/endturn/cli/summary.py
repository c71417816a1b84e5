"""Format the tables that `serve` and `inspect` print about a model."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from endturn.backends.examples import example_for
from endturn.backends.models import Models, ServedModel
from endturn.http.settings import ServerSettings
from endturn.model.end_tokens import EndToken
from endturn.model.formats.output import OutputFormat
from endturn.model.formats.tool_format import ToolFormat

_SOURCES = {
    "template": "from the chat template, checked by a round trip",
    "template text": "from markers in the chat template's text",
    "prompt": "from the instructions in the prompt",
    "vocabulary": "from the tokenizer's added tokens",
    "response_template": "from the tokenizer's response_template",
    "flag": "from the flag",
    "vLLM": "from vLLM",
}


def table(rows: Mapping[str, str | list[str]]) -> str:
    lines = []
    for label, value in rows.items():
        for i, line in enumerate([value] if isinstance(value, str) else value):
            lines.append(f"{'' if i else label:<19}{line}")
    return "\n".join(lines)


def stop_token_lines(tokens: Iterable[EndToken]) -> list[str]:
    lines = [f"{_printable(t.text)} (id {t.id}) from {', '.join(t.sources)}" for t in tokens]
    return lines or ["none"]


def defaults_line(defaults: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={json.dumps(value)}" for name, value in defaults.items()) or "none"


def format_rows(format: OutputFormat) -> dict[str, str | list[str]]:
    tools, reasoning, framing = format.tools, format.reasoning, format.framing
    calls = [
        f"{tools.name}, {_SOURCES[tools.source]}" if tools else f"none: {format.tools_refusal}"
    ]
    if isinstance(tools, ToolFormat):
        calls.append(_printable(tools.syntax.sketch()))
    reasoning_lines = [f"{reasoning.name}, {_SOURCES[reasoning.source]}" if reasoning else "none"]
    if reasoning and reasoning.close:
        reasoning_lines.append(_printable(f"{reasoning.open}...{reasoning.close}"))
    rows: dict[str, str | list[str]] = {"Tool calls": calls, "Reasoning": reasoning_lines}
    if framing.answer_open or framing.answer_close or framing.turn_close:
        closing = framing.answer_close + framing.turn_close
        rows["Answer"] = _printable(f"{framing.answer_open}...{closing}")
    return rows


def describe_server(models: Models, settings: ServerSettings, url: str) -> str:
    """Return the start-up summary: a table for each model, and a curl command that calls it."""
    flags = f" --unix-socket {shlex.quote(settings.uds)}" if settings.uds else ""
    if settings.api_keys:
        owner = "VLLM" if os.environ.get("VLLM_API_KEY") in settings.api_keys else "ENDTURN"
        flags += f' -H "Authorization: Bearer ${owner}_API_KEY"'
    tables, commands = [], []
    for model in models:
        rows, (route, fields, file) = _describe_model(model), example_for(model.backend)
        if len(models) > 1:
            rows["Task"] = model.backend.task
            fields = {"model": model.name, **fields}
        words = ["-d", json.dumps(fields)]
        if file:
            words = ["-F", f"file=@{file}", *(f"-F{k}={v}" for k, v in fields.items())]
        tables.append(table(rows))
        commands.append(f"  curl {url}{route}{flags} {shlex.join(words)}\n")
    tables.append(table({"Listening on": settings.uds or url}))
    return ("\n\n" if len(models) > 1 else "\n").join(tables) + "\n\n" + "".join(commands)


def _describe_model(model: ServedModel) -> dict[str, str | list[str]]:
    backend, checkpoint = model.backend, model.backend.checkpoint
    rows: dict[str, str | list[str]] = {
        "Model": ", ".join((*model.names, *model.patterns, *backend.adapters)),
        "Engine": backend.engine.name,
        "Context length": str(backend.context_length or "the upstream's"),
    }
    if model.idle_timeout is not None:
        rows["Loaded"] = f"at the first request, until it is idle for {model.idle_timeout:g} s"
    if backend.task == "generate":
        if checkpoint:
            rows["Stop tokens"] = stop_token_lines(checkpoint.end_tokens)
        names = ["temperature", *sorted(backend.defaults.model_fields_set)]
        defaults = {n: value for n in names if (value := backend.default_of(n)) is not None}
        rows["Sampling defaults"] = defaults_line(defaults)
    return rows


def _printable(text: str) -> str:
    """Escape control characters, with which a checkpoint could take over the terminal."""
    return repr(text)[1:-1]
