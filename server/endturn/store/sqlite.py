"""The store in a SQLite file, through one connection."""

import math
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path

import sqlalchemy as sa

from endturn.core.errors import SetupError
from endturn.store.driver import Mode, StoreError, reason_of, store_failed
from endturn.store.schema import LaterFormatError

FILE_NAME = "endturn.sqlite3"
_LOCK_SECONDS = 10
# A checkpoint blocks writers, so it gives up quickly and is retried later.
_CHECKPOINT_SECONDS = 0.25
_PRAGMAS = (
    "journal_mode = WAL",  # Readers in other processes do not wait for a writer.
    "synchronous = NORMAL",  # A power cut may lose the last writes, but not harm the file.
    "journal_size_limit = 4194304",
    "secure_delete = ON",
    "temp_store = MEMORY",  # Otherwise deleted text could pass through a temporary file.
)


class SQLite:
    """The `Driver` for a file in a folder."""

    readers = 0
    max_wait = math.inf
    is_away = False
    back_at = -math.inf

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self.engine = sa.create_engine(
            "sqlite://", creator=self._connect, poolclass=sa.StaticPool, hide_parameters=True
        )

    def open(self, prepare: Callable[[], None]) -> None:
        try:
            prepare()
        except (OSError, sa.exc.SQLAlchemyError, sqlite3.Error, LaterFormatError) as error:
            raise SetupError(
                f"The store {self._path} cannot be opened: {reason_of(error)}. "
                "Give another folder as --state-dir, or use --no-store."
            ) from None

    def begin(self, db: sa.Connection, mode: Mode) -> None:
        db.exec_driver_sql("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")

    def explain(self, error: Exception) -> StoreError:
        return store_failed(error)

    def checkpoint(self) -> bool:
        connection = self._connection
        connection.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_SECONDS * 1000:.0f}")
        try:
            # The passive checkpoint does most of the copying, without blocking others' writes.
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            [(busy, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            return not busy
        finally:
            connection.execute(f"PRAGMA busy_timeout = {_LOCK_SECONDS * 1000}")

    def close(self) -> None:
        self.engine.dispose()

    def _connect(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._path.exists():
            self._path.touch(mode=0o600)  # SQLite gives its side files the same mode.
        self._connection = sqlite3.connect(
            self._path, _LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                for pragma in _PRAGMAS:
                    self._connection.execute(f"PRAGMA {pragma}")
                return self._connection
            except sqlite3.OperationalError as error:
                # SQLite does not wait if two processes turn on a new file's log at the same time.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
