"""One process's way to the store. Each job is a transaction, and runs off the event loop."""

import asyncio
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from endturn.core.errors import SetupError
from endturn.core.store_url import StoreUrl
from endturn.store.driver import Driver, Mode, StoreError, StoreUnavailableError, now, store_failed
from endturn.store.folders import absorb_folders
from endturn.store.owners import change_owners
from endturn.store.schema import migrate
from endturn.store.sqlite import FILE_NAME, SQLite

__all__ = ["FILE_NAME", "Database", "StoreError", "StoreUnavailableError", "now", "store_failed"]

# After a long stop, a whole store can have expired. Removing it in one write would block the rest.
REMOVALS_PER_WRITE = 50

T = TypeVar("T")
Job = Callable[[sa.Connection], T]


class Database:
    """Opens and migrates the store in a folder or at a URL, and runs jobs on it.

    A job runs at most once. Writes run one at a time across all processes, so keep them short.
    A job takes its time from `now`. If the database fails, the caller gets a `StoreError`.
    """

    def __init__(self, location: str | StoreUrl, owner_count: int = 1) -> None:
        self.owner_count = max(owner_count, 1)
        """How many owners the server's API keys stand for. Each is entitled to an equal share."""
        self.folder: Path | None = None
        """Where the SQLite file is. A store in PostgreSQL has no folder."""
        self._driver: Driver
        if isinstance(location, StoreUrl):
            self._driver = _postgres(location)
        else:
            self.folder = Path(location).expanduser()
            self._driver = SQLite(self.folder)
        self._adopted: dict[bytes, bytes] = {}
        self._writer = self._readers = ThreadPoolExecutor(1, "endturn-store")
        if self._driver.readers:
            self._readers = ThreadPoolExecutor(self._driver.readers, "endturn-store-read")
        try:
            self._driver.open(self._prepare)
        except BaseException:
            self.close()
            raise

    @property
    def is_away(self) -> bool:
        """Whether the database is known not to answer. Every job then fails at once."""
        return self._driver.is_away

    @property
    def seconds_since_outage(self) -> float:
        return time.monotonic() - self._driver.back_at

    @property
    def failures(self) -> tuple[type[Exception], ...]:
        """The errors that `transact` raises when the database fails."""
        return OSError, sa.exc.SQLAlchemyError, self._driver.engine.dialect.loaded_dbapi.Error

    def adopt(self, owners: Mapping[bytes, bytes]) -> None:
        """Transfer each old owner's data to its new owner. This blocks, and raises `SetupError`.

        If the database is away, the transfer is made when it is back, before any other job.
        """
        self._adopted = dict(owners)
        if owners and not self.is_away:
            self._writer.submit(self._driver.open, self._prepare).result()

    async def read(self, job: Job[T]) -> T:
        """Run the job on a consistent snapshot."""
        return await self._run(self._readers, "read", job)

    async def write(self, job: Job[T]) -> T:
        """Run the job and commit. Every process can read the changes once this returns."""
        return await self._run(self._writer, "write", job)

    async def write_in_steps(self, step: Job[bool]) -> None:
        """Run the step as a write until it returns False. Other writes run in between."""
        while await self.write(step):
            pass

    def transact(self, mode: Mode, job: Job[T]) -> T:
        """Run the job on this thread, while no other runs. It may raise any of `failures`."""
        with self._driver.engine.begin() as db:
            self._driver.begin(db, mode)
            return job(db)

    async def checkpoint(self) -> bool:
        """Empty SQLite's write-ahead log, which still holds deleted data.

        Return False if another connection was in the way. A failure raises `sqlite3.Error`.
        """
        return await asyncio.wrap_future(self._writer.submit(self._driver.checkpoint))

    def close(self) -> None:
        self._writer.shutdown()
        self._readers.shutdown()
        self._driver.close()

    def _prepare(self) -> None:
        def job(db: sa.Connection) -> None:
            migrate(db, self.folder)
            change_owners(db, self._adopted)

        self.transact("maintain", job)
        self._adopted = {}  # By the end of the next outage, the keys may have changed.
        if self.folder:
            absorb_folders(self.folder, lambda each: self.transact("maintain", each))

    async def _run(self, threads: ThreadPoolExecutor, mode: Mode, job: Job[T]) -> T:
        driver = self._driver
        deadline = time.monotonic() + driver.max_wait

        def run() -> T:
            if driver.is_away or time.monotonic() > deadline:
                raise StoreUnavailableError
            try:
                return self.transact(mode, job)
            except self.failures as error:
                raise driver.explain(error) from None

        if driver.is_away:
            raise StoreUnavailableError
        return await asyncio.wrap_future(threads.submit(run))


def _postgres(url: StoreUrl) -> Driver:
    try:
        from endturn.store.postgres import Postgres
    except ImportError:
        reason = "A store in PostgreSQL needs its driver: pip install 'endturn[postgres]'."
        raise SetupError(reason) from None
    return Postgres(url)
