"""What `serve` and `inspect` tell a person about a model."""

import json
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from endturn.api.settings import Settings
from endturn.generation.generator import Generator
from endturn.model.end_tokens import EndToken


def table(rows: Mapping[str, str | list[str]]) -> str:
    lines = []
    for label, value in rows.items():
        for i, line in enumerate([value] if isinstance(value, str) else value):
            lines.append(f"{'' if i else label:<19}{line}")
    return "\n".join(lines)


def stop_token_lines(tokens: Iterable[EndToken]) -> list[str]:
    # repr, since a checkpoint could spell terminal escapes.
    lines = [f"{repr(t.text)[1:-1]} (id {t.id}) from {', '.join(t.sources)}" for t in tokens]
    return lines or ["none"]


def defaults_line(defaults: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={json.dumps(value)}" for name, value in defaults.items()) or "none"


def describe_server(generator: Generator, settings: Settings, url: str) -> str:
    defaults = {"temperature": 1.0} | generator.defaults.model_dump(exclude_unset=True)
    rows: dict[str, str | list[str]] = {
        "Model": ", ".join(settings.model_names),
        "Engine": generator.engine.name,
        "Context length": str(generator.context_length),
        "Stop tokens": stop_token_lines(generator.checkpoint.end_tokens),
        "Sampling defaults": defaults_line(defaults),
        "Listening on": url,
    }
    if generator.checkpoint.template:
        route, body = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    else:
        route, body = "completions", {"prompt": "Once upon a time"}  # type: ignore[dict-item]
    key = ' -H "Authorization: Bearer $ENDTURN_API_KEY"' if settings.api_keys else ""
    return f"{table(rows)}\n\n  curl {url}/v1/{route}{key} -d {shlex.quote(json.dumps(body))}\n"
