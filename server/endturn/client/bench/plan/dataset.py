"""A data set's records as rows: a prompt, and the sampling settings that come with it."""

import ast
import itertools
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, JsonValue, NonNegativeInt, ValidationError

from endturn.client.bench.plan import sampling
from endturn.client.bench.plan.config import Dataset
from endturn.client.bench.plan.records import column_key, read_records
from endturn.errors import SetupError, did_you_mean, shorten
from endturn.params import Items, RequestModel, is_empty
from endturn.problems import explain


class Prompt(RequestModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, extra="ignore")

    prompt: str = ""
    system: str = ""
    messages: Items[dict[str, JsonValue]] = []  # noqa: RUF012
    input_tokens: Items[NonNegativeInt] = []  # noqa: RUF012


_ROLES = (*Prompt.model_fields, "n", "stop")
"""Read from the column of the same name, unless `parser` names another."""


@dataclass(frozen=True, slots=True)
class Row:
    prompt: Prompt
    fields: Mapping[str, Any]


def read_rows(path: Path, dataset: Dataset, chat: bool) -> tuple[list[Row], list[str]]:
    """The rows, and a notice for each column that looks meant for the request but is not sent."""
    mapped = {role: column_key(name) for role, name in dataset.parser.items() if name}
    known = [*_ROLES, *sampling.NAMES]
    if unknown := [role for role in mapped if role not in known]:
        raise SetupError(f"parser.{unknown[0]}: unknown key.{did_you_mean(unknown[0], known)}")
    columns = {role: role for role in _ROLES if role not in mapped.values()} | mapped
    forms = ["messages", "prompt"] if chat else ["input_tokens", "prompt"]
    forms = [role for role in forms if role in mapped] or [r for r in forms if r in columns]
    prompts = [columns[role] for role in forms]

    records = list(itertools.islice(read_records(path, dataset.format, prompts), dataset.samples))
    if not records:
        raise SetupError("it has no rows.")
    present = list(dict.fromkeys(name for _, record in records for name in record))
    wanted = [] if set(prompts) & set(present) else prompts[-1:]
    if absent := [name for name in (*wanted, *mapped.values()) if name not in present]:
        raise SetupError(_no_column(absent[0], present))

    sent = {
        role: name
        for role, name in columns.items()
        if role in forms or role in sampling.NAMES or (chat and role == "system")
    }
    notices = [
        f"The column '{name}' of {path} is not sent."
        + (f" To send it, add '{name}: {name}' to parser." if name in sampling.NAMES else "")
        for name in present
        if name not in sent.values() and (name in known or name in mapped.values())
    ]
    return [_row(record, sent, f"line {number}: ") for number, record in records], notices


def _row(record: Mapping[str, Any], columns: Mapping[str, str], where: str) -> Row:
    cells = {role: _decoded(role, record.get(name)) for role, name in columns.items()}
    try:
        prompt = Prompt.model_validate({k: v for k, v in cells.items() if not is_empty(v)})
    except ValidationError as error:
        raise explain(error, where) from None
    if not (prompt.prompt or prompt.messages or prompt.input_tokens):
        raise SetupError(f"{where}the prompt is empty. Fill it in, or remove the row.")
    settings = {role: cell for role, cell in cells.items() if role in sampling.NAMES}
    return Row(prompt, sampling.request_fields(settings, where))


def _decoded(role: str, cell: Any) -> Any:
    """A cell holds a list or a map as JSON, or as pandas writes it. [END] is neither."""
    openers = {"prompt": (), "system": (), "stop": ("[",)}.get(role, ("[", "{"))
    if isinstance(cell, str) and cell.startswith(openers):
        for decode in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError):
                return decode(cell)
    return cell


def _no_column(name: str, present: list[str]) -> str:
    advice = did_you_mean(name, present) or " Name the right one in parser, or with --column."
    if "input_tokens" in present and name == "prompt":
        advice = " To send input_tokens, set api_type to openai_completions."
    return f"it has no column '{name}', only {shorten(', '.join(map(repr, present)), 200)}.{advice}"
