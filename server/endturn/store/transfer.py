"""Copy the store in a folder into an empty PostgreSQL database, all of it or nothing."""

import hashlib
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from endturn.core.errors import SetupError
from endturn.core.store_url import StoreUrl
from endturn.store.database import FILE_NAME, Database
from endturn.store.driver import reason_of
from endturn.store.tables import chunks, free_chunks, metadata

_ROWS_AT_ONCE = 1000
_BYTES_AT_ONCE = 8 * 2**20

Row = dict[str, Any]


class Copied(NamedTuple):
    counts: dict[str, int]
    """The number of rows in each table."""
    is_new: bool
    """False if the target held exactly these rows already."""


def copy_store(folder: Path, url: StoreUrl) -> Copied:
    """Copy every table in one transaction, or raise a `SetupError` and copy nothing."""
    if not (folder / FILE_NAME).is_file():
        raise SetupError(f"{folder} is not a --state-dir: it has no {FILE_NAME}.")
    with closing(Database(url)) as target:
        if target.is_away:
            raise SetupError(f"The store {url} is not answering. Nothing was copied.")
        with _upgraded_copy(folder) as source:
            try:
                return source.transact(
                    "read", lambda old: target.transact("maintain", lambda new: _copy(old, new))
                )
            except target.failures as error:
                raise SetupError(f"The copy failed: {reason_of(error)}. Run it again.") from None


@contextmanager
def _upgraded_copy(folder: Path) -> Iterator[Database]:
    """Open a temporary copy of the store, because opening an older one upgrades it."""
    path = (folder / FILE_NAME).resolve()
    # Without a log to read, SQLite need not create its side files, so the disk may be read-only.
    has_log = path.with_name(f"{FILE_NAME}-wal").exists()
    uri = f"{path.as_uri()}?{'mode=ro' if has_log else 'immutable=1'}"
    with tempfile.TemporaryDirectory(prefix="endturn-copy-") as scratch:
        try:
            with (
                closing(sqlite3.connect(uri, uri=True)) as original,
                closing(sqlite3.connect(Path(scratch, FILE_NAME))) as copy,
            ):
                original.backup(copy)
            for name in ("files", "batches"):  # Older formats keep content in these.
                if (folder / name).is_dir():
                    shutil.copytree(folder / name, Path(scratch, name))
            database = Database(scratch)
        except (OSError, sqlite3.Error, SetupError) as error:
            # A `SetupError` would name the temporary copy, so this gives its cause.
            cause = (isinstance(error, SetupError) and error.__context__) or error
            raise SetupError(f"The store {path} cannot be read: {reason_of(cause)}.") from None
        with closing(database):
            yield database


def _copy(source: sa.Connection, target: sa.Connection) -> Copied:
    # Reading a large table of the source leaves this transaction idle for a long time.
    target.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
    # The triggers measure a row's chunks as it is inserted, so those go first.
    copied = (table for table in metadata.sorted_tables if not table.info.get("derived"))
    tables = sorted(copied, key=lambda table: table is not chunks)
    held = [table.name for table in tables if target.scalar(sa.select(sa.exists(table.select())))]
    counts = {}
    for table in tables:
        if not held:
            for rows in _groups(source, table):
                target.execute(table.insert(), rows)
            _continue_numbering(target, table)
        counts[table.name], _ = found = _summary(target, table)
        if found != _summary(source, table):
            raise SetupError(
                f"The database is not empty: it holds other data ({', '.join(held)}). "
                "Nothing was copied. Create a new database, and give its URL."
                if held
                else f"The table {table.name} did not arrive as it was sent. Nothing was copied."
            )
    target.exec_driver_sql(f"ANALYZE {', '.join(counts)}")
    return Copied(counts, is_new=not held)


def _groups(db: sa.Connection, table: sa.Table) -> Iterator[list[Row]]:
    """Yield the table's rows, in groups that are small enough for one statement."""
    query = table.select()
    if table is chunks:
        query = query.where(chunks.c.number.not_in(sa.select(free_chunks.c.number)))
    rows: list[Row] = []
    size = 0
    for row in db.execute(query.execution_options(stream_results=True, max_row_buffer=100)):
        rows.append(row._asdict())
        size += sum(len(value) for value in row if isinstance(value, bytes | str))
        if len(rows) == _ROWS_AT_ONCE or size > _BYTES_AT_ONCE:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _summary(db: sa.Connection, table: sa.Table) -> tuple[int, int]:
    """Return the number of rows, and a checksum that does not depend on their order."""
    count = total = 0
    for rows in _groups(db, table):
        count += len(rows)
        total += sum(int.from_bytes(hashlib.sha256(ascii(row).encode()).digest()) for row in rows)
    return count, total


def _continue_numbering(db: sa.Connection, table: sa.Table) -> None:
    """Have PostgreSQL number new rows after the copied ones."""
    if (column := table.autoincrement_column) is not None:
        sequence = sa.func.pg_get_serial_sequence(table.name, column.name)
        db.execute(sa.select(sa.func.setval(sequence, sa.func.max(column))))
