"""Reads a JSON Lines or CSV data set into rows: a prompt, and its own sampling settings."""

import ast
import csv
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from pydantic import ConfigDict, JsonValue, NonNegativeInt, ValidationError

from endturn.client.bench import sampling
from endturn.client.bench.config import Dataset
from endturn.core.errors import SetupError, did_you_mean, shorten
from endturn.core.params import Items, RequestModel, is_empty
from endturn.core.validation_errors import explain

_Record = tuple[int, dict[str, Any]]
_JSON_FORMATS, _CSV_FORMATS = ("jsonl", "ndjson"), ("csv", "tsv")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 10


class RowPrompt(RequestModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, extra="ignore")

    prompt: str = ""
    system: str = ""
    messages: Items[dict[str, JsonValue]] = []  # noqa: RUF012
    input_tokens: Items[NonNegativeInt] = []  # noqa: RUF012


_ROLES = (*RowPrompt.model_fields, "n", "stop")
"""Each is read from the column of the same name, unless `parser` names another."""


@dataclass(frozen=True, slots=True)
class DatasetRow:
    prompt: RowPrompt
    fields: Mapping[str, Any]


def read_rows(path: Path, dataset: Dataset, chat: bool) -> tuple[list[DatasetRow], list[str]]:
    """Return the rows, and a notice for each column that seems meant to be sent but is not."""
    mapped = {role: _column_key(name) for role, name in dataset.parser.items() if name}
    known = [*_ROLES, *sampling.NAMES]
    if unknown := [role for role in mapped if role not in known]:
        raise SetupError(f"parser.{unknown[0]}: unknown key.{did_you_mean(unknown[0], known)}")
    columns = {role: role for role in _ROLES if role not in mapped.values()} | mapped
    forms = ["messages", "prompt"] if chat else ["input_tokens", "prompt"]
    forms = [role for role in forms if role in mapped] or [r for r in forms if r in columns]
    prompts = [columns[role] for role in forms]

    records = list(itertools.islice(_read_records(path, dataset.format, prompts), dataset.samples))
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


def _row(record: Mapping[str, Any], columns: Mapping[str, str], where: str) -> DatasetRow:
    cells = {role: _decoded(role, record.get(name)) for role, name in columns.items()}
    try:
        prompt = RowPrompt.model_validate({k: v for k, v in cells.items() if not is_empty(v)})
    except ValidationError as error:
        raise explain(error, where) from None
    if not (prompt.prompt or prompt.messages or prompt.input_tokens):
        raise SetupError(f"{where}the prompt is empty. Fill it in, or remove the row.")
    settings = {role: cell for role, cell in cells.items() if role in sampling.NAMES}
    return DatasetRow(prompt, sampling.request_fields(settings, where))


def _decoded(role: str, cell: Any) -> Any:
    """Parse a list or map in JSON or in pandas' notation. Text such as [END] stays text."""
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


def _read_records(path: Path, file_format: str, prompts: Collection[str]) -> Iterator[_Record]:
    """Yield each record with its line number. `prompts` are the possible prompt columns."""
    kind = (file_format or path.suffix).strip().lower().removeprefix(".")
    if kind not in _JSON_FORMATS + _CSV_FORMATS:
        raise SetupError("only JSON Lines and CSV are read. Set format to jsonl or csv.")
    try:
        with path.expanduser().open(encoding="utf-8-sig", newline="") as file:
            yield from _read_csv(file, prompts) if kind in _CSV_FORMATS else _read_json_lines(file)
    except OSError as error:
        raise SetupError(f"{error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError("this is not UTF-8 text. Save it as UTF-8.") from None


def _read_json_lines(file: TextIO) -> Iterator[_Record]:
    for number, line in enumerate(file, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise SetupError(
                f"line {number} is not JSON ({error.msg}). Put one object on each line."
            ) from None
        if not isinstance(record, dict):
            raise SetupError(f'line {number} must be an object, such as {{"prompt": "Hi"}}.')
        yield number, {_column_key(name): value for name, value in record.items()}


def _read_csv(file: TextIO, prompts: Collection[str]) -> Iterator[_Record]:
    csv.field_size_limit(2**31 - 1)  # The default is shorter than a long-context prompt.
    top = list(itertools.islice(file, _HEADER_SEARCH_LINES))
    skipped, delimiter = _find_header(top, prompts)
    # A stop string may start with a space, so the header decides whether spaces are padding.
    padded = f"{delimiter} " in "".join(top[skipped : skipped + 1])
    lines = itertools.chain(top[skipped:], file)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=padded, strict=True)
    number = skipped + 1
    try:
        header = _keys(next(rows, []))
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise SetupError(f"line {number} has two columns named '{twice[0]}'.")
        number = skipped + rows.line_num + 1
        for cells in rows:
            if any(cells[len(header) :]):
                raise SetupError(
                    f"line {number} has {len(cells)} cells, but the header has {len(header)}. "
                    f"Put quotes around text that holds {delimiter!r}."
                )
            # Concatenated files repeat their header.
            if "".join(cells).strip() and _keys(cells) != header:
                yield number, dict(itertools.zip_longest(header, cells[: len(header)]))
            number = skipped + rows.line_num + 1
    except csv.Error as error:
        raise SetupError(f"line {number} is not CSV ({error}). Check its quotes.") from None


def _column_key(name: str) -> str:
    """Normalise a column's name, since spreadsheets pad and capitalise their headings."""
    return name.strip().casefold()


def _find_header(lines: list[str], prompts: Collection[str]) -> tuple[int, str]:
    """Find the line and delimiter that give a prompt column. Prose misleads `csv.Sniffer`."""
    for (index, line), delimiter in itertools.product(enumerate(lines), _DELIMITERS):
        if any(name in prompts for name in _keys(next(csv.reader([line], delimiter=delimiter)))):
            return index, delimiter
    return 0, max(_DELIMITERS, key="".join(lines[:1]).count)


def _keys(cells: Iterable[str]) -> list[str]:
    return [_column_key(cell) for cell in cells]
