"""JSON Lines and CSV files as records, each with its line number."""

import csv
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from endturn.errors import SetupError

Record = tuple[int, dict[str, Any]]
_DELIMITERS = ",;\t|"
_TITLE_LINES = 10


def column_key(name: str) -> str:
    """Spreadsheets pad and capitalise their headings."""
    return name.strip().casefold()


def read_records(path: Path, file_format: str, prompts: Collection[str]) -> Iterator[Record]:
    """`prompts` are the keys of the columns that may hold the prompt."""
    kind = (file_format or path.suffix).strip().lower().removeprefix(".")
    if kind not in _READERS:
        raise SetupError("only JSON Lines and CSV are read. Set format to jsonl or csv.")
    try:
        with path.expanduser().open(encoding="utf-8-sig", newline="") as file:
            yield from _READERS[kind](file, prompts)
    except OSError as error:
        raise SetupError(f"{error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError("this is not UTF-8 text. Save it as UTF-8.") from None


def _json_lines(file: TextIO, _: Collection[str]) -> Iterator[Record]:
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
        yield number, {column_key(name): value for name, value in record.items()}


def _table(file: TextIO, prompts: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)  # The default is shorter than a long-context prompt.
    top = list(itertools.islice(file, _TITLE_LINES))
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
                    f"line {number} has {len(cells)} cells, and the header {len(header)}. "
                    f"Put quotes around text that holds {delimiter!r}."
                )
            # Files that were joined repeat their header.
            if "".join(cells).strip() and _keys(cells) != header:
                yield number, dict(itertools.zip_longest(header, cells[: len(header)]))
            number = skipped + rows.line_num + 1
    except csv.Error as error:
        raise SetupError(f"line {number} is not CSV ({error}). Check its quotes.") from None


def _find_header(lines: list[str], prompts: Collection[str]) -> tuple[int, str]:
    """The line and the delimiter that yield the prompt's column. Prose misleads a sniffer."""
    for (index, line), delimiter in itertools.product(enumerate(lines), _DELIMITERS):
        if any(name in prompts for name in _keys(next(csv.reader([line], delimiter=delimiter)))):
            return index, delimiter
    return 0, max(_DELIMITERS, key="".join(lines[:1]).count)


def _keys(cells: Iterable[str]) -> list[str]:
    return [column_key(cell) for cell in cells]


_READERS: dict[str, Callable[[TextIO, Collection[str]], Iterator[Record]]] = {
    "jsonl": _json_lines,
    "ndjson": _json_lines,
    "csv": _table,
    "tsv": _table,
}
