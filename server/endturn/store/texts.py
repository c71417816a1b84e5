"""How the text of responses and items is stored: in chunks, which its row lists.

When SQLite moves a row between pages, it can leave a copy behind, which `secure_delete` does not
clear. So there a text is cut into chunks of one size, whose rows are never deleted or resized and
so never move. A trigger overwrites a deleted text's chunks with zeros and lists them as free.

PostgreSQL never overwrites a row, so there a text is one chunk, which the trigger deletes.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, count, islice
from typing import TypeVar

import sqlalchemy as sa
from pydantic_core import from_json, to_json

from endturn.store.tables import chunks

T = TypeVar("T")

CHUNK_BYTES = 496
"""Eight chunks fill a page of SQLite's. This is part of the file's format."""
_VALUES_AT_ONCE = 500
# More would save round trips, but could read far past a limit before it is checked.
_TEXTS_AT_ONCE = 8

_LAST = sa.select(sa.func.coalesce(sa.func.max(chunks.c.number), 0))
_ADD = chunks.insert()
_GET = sa.select(chunks).where(chunks.c.number.in_(sa.bindparam("numbers", expanding=True)))
# These two are SQLite's alone. A long text has thousands of chunks, so they skip the compiler.
_TAKE_FREE = """
    DELETE FROM free_chunks WHERE position > (SELECT max(position) FROM free_chunks) - ?
    RETURNING number
"""
_OVERWRITE = "INSERT INTO chunks VALUES (?, ?) ON CONFLICT DO UPDATE SET data = excluded.data"


def write_texts(db: sa.Connection, texts: Sequence[bytes]) -> list[str]:
    """Store texts that do not end in a zero byte. Return the value of each one's `chunks`."""
    if not texts:
        return []
    numbers: Iterator[int] = count(db.execute(_LAST).scalar_one() + 1)
    if db.dialect.name != "sqlite":
        rows = [{"number": next(numbers), "data": text} for text in texts]
        db.execute(_ADD, rows)
        return [f"[{row['number']!r}]" for row in rows]
    cut = [_cut(text) for text in texts]
    free = db.exec_driver_sql(_TAKE_FREE, (sum(map(len, cut)),)).scalars().all()
    numbers = chain(sorted(free), numbers)
    lists = [list(islice(numbers, len(pieces))) for pieces in cut]
    if pairs := list(zip(chain(*lists), chain(*cut), strict=True)):
        db.exec_driver_sql(_OVERWRITE, pairs)
    return [to_json(each).decode() for each in lists]


def read_texts(db: sa.Connection, columns: Sequence[str]) -> list[bytes]:
    """Return the text for each value of a `chunks` column."""
    lists = [from_json(column) for column in columns]
    found: dict[int, bytes] = {}
    for numbers in in_slices(list(chain(*lists))):
        found.update(db.execute(_GET, {"numbers": numbers}).all())
    return [b"".join([found[number] for number in each]).rstrip(b"\0") for each in lists]


def read_up_to(db: sa.Connection, columns: Sequence[str], max_bytes: int) -> list[bytes]:
    """Like `read_texts`, but stop after the text that takes their total size past `max_bytes`."""
    texts: list[bytes] = []
    for start in range(0, len(columns), _TEXTS_AT_ONCE):
        for text in read_texts(db, columns[start : start + _TEXTS_AT_ONCE]):
            texts.append(text)
            if (max_bytes := max_bytes - len(text)) < 0:
                return texts
    return texts


def write_text(db: sa.Connection, text: bytes) -> str:
    return write_texts(db, [text])[0]


def read_text(db: sa.Connection, column: str) -> bytes:
    return read_texts(db, [column])[0]


def in_slices(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """Split values into as many as one statement takes."""
    return (values[i : i + _VALUES_AT_ONCE] for i in range(0, len(values), _VALUES_AT_ONCE))


def _cut(text: bytes) -> list[bytes]:
    starts = range(0, len(text), CHUNK_BYTES)
    return [text[start : start + CHUNK_BYTES].ljust(CHUNK_BYTES, b"\0") for start in starts]
