"""One process's connection to the SQLite file. Queries run on a dedicated thread."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from endturn.core.errors import RequestError, SetupError
from endturn.store.schema import change_owners, migrate

log = logging.getLogger(__name__)

T = TypeVar("T")
Job = Callable[[sqlite3.Connection], T]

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


class StoreError(RequestError):
    status = 500
    code = "store_error"


def store_failed(error: OSError | sqlite3.Error) -> StoreError:
    """Log the failure in one line, and return the error to show the caller."""
    log.error("The store failed: %s.", error)
    # An OSError's full text would reveal the server's paths.
    reason = getattr(error, "strerror", None) or error
    return StoreError(None, f"The server's store failed: {reason}.")


class Database:
    """Opens and migrates the store, and runs each job in a transaction off the event loop."""

    def __init__(self, folder: str, owner_count: int = 1) -> None:
        self.folder = Path(folder).expanduser()
        self.owner_count = max(owner_count, 1)
        """How many owners the server's API keys stand for. Each is entitled to an equal share."""
        with self._opening():
            self._connection = _connect(self.folder / FILE_NAME)
            self._transact("BEGIN IMMEDIATE", migrate)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="endturn-store")

    def adopt(self, owners: Mapping[bytes, bytes]) -> None:
        """Transfer each old owner's data to its new owner. This blocks, so call it at start-up."""
        with self._opening():
            self._transact("BEGIN IMMEDIATE", lambda db: change_owners(db, owners))

    async def read(self, job: Job[T]) -> T:
        """Run the job on a consistent snapshot of the file."""
        return await self._run("BEGIN", job)

    async def write(self, job: Job[T]) -> T:
        """Run the job and commit. Every process can read the changes once this returns."""
        return await self._run("BEGIN IMMEDIATE", job)

    async def checkpoint(self) -> bool:
        """Empty the write-ahead log, which still holds deleted data.

        Return False if another connection was in the way. A failure raises `sqlite3.Error`.
        """
        return await asyncio.wrap_future(self._thread.submit(_checkpoint, self._connection))

    def close(self) -> None:
        self._thread.shutdown()
        self._connection.close()

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise SetupError(
                f"The store {self.folder / FILE_NAME} cannot be opened: {error}. "
                "Give another folder as --state-dir, or use --no-store."
            ) from None

    async def _run(self, begin: str, job: Job[T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(self._transact, begin, job))
        except (OSError, sqlite3.Error) as error:
            raise store_failed(error) from None

    def _transact(self, begin: str, job: Job[T]) -> T:
        with self._connection as connection:
            connection.execute(begin)
            return job(connection)


def _checkpoint(connection: sqlite3.Connection) -> bool:
    connection.execute(f"PRAGMA busy_timeout = {_CHECKPOINT_SECONDS * 1000:.0f}")
    try:
        # The passive checkpoint does most of the copying, without blocking other processes' writes.
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        [(busy, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return not busy
    finally:
        connection.execute(f"PRAGMA busy_timeout = {_LOCK_SECONDS * 1000}")


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)  # SQLite gives its side files the same mode.
    connection = sqlite3.connect(path, _LOCK_SECONDS, isolation_level=None, check_same_thread=False)
    for pragma in _PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")
    return connection
