"""The results of unfinished batches, keyed by batch and line.

A long result is cut into parts, which may be written in several transactions. It counts only once
its last part is there.
"""

from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from enum import IntEnum
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import sqlalchemy as sa
from sqlalchemy import Connection

from endturn.store.tables import batch_results as rows
from endturn.store.tables import batches
from endturn.store.texts import read_texts, write_texts

if TYPE_CHECKING:  # Opening a database uses this module, to move old results into it.
    from endturn.store.database import Database

# One transaction handles no more than this.
_GROUP_BYTES, _GROUP_PARTS = 2**20, 500
_STATES_AT_ONCE = 10_000
_KEY = sa.tuple_(rows.c.line, rows.c.part)
_ADD = rows.insert()
_REMOVE = (
    rows.delete()
    .where(
        rows.c.batch == sa.bindparam("batch"),
        rows.c.line.in_(sa.bindparam("lines", expanding=True)),
        (rows.c.line != sa.bindparam("first_line")) | (rows.c.part >= sa.bindparam("first_part")),
    )
    .returning(rows.c.state, rows.c.is_last)
)


class State(IntEnum):
    """How far a line has come. The numbers are part of the store's format."""

    MISSING = 0
    COMPLETED = 1
    FAILED = 2
    """It was refused, and would be refused again."""
    UNFINISHED = 3
    """It met an outage, a rate limit or a failed model, so it is still to be done."""

    @classmethod
    def after(cls, status: int) -> "State":
        if status == 200:
            return cls.COMPLETED
        return cls.UNFINISHED if status == 429 or status >= 500 else cls.FAILED


class Part(NamedTuple):
    line: int
    number: int
    state: State
    is_last: bool
    text: bytes

    @property
    def size(self) -> int:
        return len(self.text)


class _Sized(Protocol):
    @property
    def size(self) -> int: ...


S = TypeVar("S", bound=_Sized)


def split(line: int, state: State, result: bytes) -> list[Part]:
    starts = range(0, len(result), _GROUP_BYTES)
    return [
        Part(line, number, state, start == starts[-1], result[start : start + _GROUP_BYTES])
        for number, start in enumerate(starts)
    ]


def first_group(parts: Iterable[S]) -> list[S]:
    """Return as many of the first parts as one transaction takes."""
    group, size = [], 0
    for part in islice(parts, _GROUP_PARTS):
        if (size := size + part.size) > _GROUP_BYTES:
            break
        group.append(part)
    return group


def add_parts(db: Connection, batch_id: str, parts: Sequence[Part]) -> Counter[str]:
    """Store a group in place of its lines' earlier results. Return how the counts change."""
    # Only the first line can have begun in an earlier group.
    first = {"first_line": parts[0].line, "first_part": parts[0].number}
    lines = [part.line for part in parts]
    removed = db.execute(_REMOVE, {"batch": batch_id, "lines": lines, **first}).all()
    texts = write_texts(db, [part.text for part in parts])
    values = [
        {"batch": batch_id, "line": part.line, "part": part.number, "state": int(part.state)}
        | {"is_last": part.is_last, "size": part.size, "chunks": text}
        for part, text in zip(parts, texts, strict=True)
    ]
    db.execute(_ADD, values)
    change = Counter(int(part.state) for part in parts if part.is_last)
    change.subtract(row.state for row in removed if row.is_last)
    return Counter(completed=change[State.COMPLETED], failed=change[State.FAILED])


class ResultStore:
    """Reads and deletes results. They are added through `BatchStore`, which keeps the counts."""

    def __init__(self, database: "Database") -> None:
        self._database = database

    async def states(self, batch_id: str) -> AsyncIterator[tuple[int, State]]:
        """Yield each line that has a result."""
        query = sa.select(rows.c.line, rows.c.state).filter_by(batch=batch_id, is_last=True)

        def page(db: Connection, after: int) -> Sequence[Any]:
            later = query.where(rows.c.line > after).order_by(rows.c.line)
            return db.execute(later.limit(_STATES_AT_ONCE)).all()

        line = 0
        while found := await self._database.read(partial(page, after=line)):
            for line, state in found:
                yield line, State(state)

    async def in_order(self, batch_id: str, *, succeeded: bool) -> AsyncIterator[list[bytes]]:
        """Yield the successes or all the others in the input's order, a few at a time."""
        is_success = rows.c.state == int(State.COMPLETED)

        def page(db: Connection, after: tuple[int, int]) -> list[tuple[Any, bytes]]:
            is_later = sa.tuple_(*after) < _KEY
            group = _group(db, batch_id, is_later, is_success if succeeded else ~is_success)
            return list(zip(group, read_texts(db, [row.chunks for row in group]), strict=True))

        key, texts = (0, 0), list[bytes]()
        while found := await self._database.read(partial(page, after=key)):
            results = []
            for row, text in found:
                if not row.part:  # This drops the parts of a result that was never finished.
                    texts = []
                texts.append(text)
                if row.is_last:
                    results.append(b"".join(texts))
                key = row.line, row.part
            yield results

    async def trim(self) -> None:
        """Delete the results of the batches that have ended, whose files have them now."""
        unfinished = sa.select(batches.c.id).where(batches.c.expires_at.is_(None))
        ended = sa.select(rows.c.batch).distinct().except_(unfinished)

        def step(db: Connection, batch_id: str) -> bool:
            if group := _group(db, batch_id):
                is_in_group = sa.tuple_(group[-1].line, group[-1].part) >= _KEY
                db.execute(rows.delete().where(rows.c.batch == batch_id, is_in_group))
            return bool(group)

        for batch_id in await self._database.read(lambda db: db.scalars(ended).all()):
            await self._database.write_in_steps(partial(step, batch_id=batch_id))


def _group(db: Connection, batch_id: str, *conditions: sa.ColumnElement[bool]) -> list[Any]:
    query = sa.select(rows).where(rows.c.batch == batch_id, *conditions)
    found: Sequence[Any] = db.execute(query.order_by(*_KEY.clauses).limit(_GROUP_PARTS)).all()
    return first_group(found)
