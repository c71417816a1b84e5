"""What the store needs of a database, and the errors that callers get when it fails."""

import logging
import time
from collections.abc import Callable
from typing import Literal, Protocol

import sqlalchemy as sa

from endturn.core.errors import RequestError, first_line

log = logging.getLogger(__name__)

Mode = Literal["read", "write", "maintain"]
"""A transaction's kind. `maintain` is a write that may take long, such as an upgrade."""


class StoreError(RequestError):
    status = 500
    code = "store_error"


class StoreUnavailableError(StoreError):
    """The database is away or too busy. The same request may work later."""

    status = 503
    code = "store_unavailable"
    retry_after = 2

    def __init__(self) -> None:
        reason = "The server's database is not answering, and this request needs it. Try again."
        super().__init__(None, reason)


class Driver(Protocol):
    """The part of the store that differs between databases."""

    engine: sa.Engine
    readers: int
    """How many reads may run beside the one write. With 0, they wait their turn with writes."""
    max_wait: float
    """The seconds that a job may wait for its turn."""
    is_away: bool
    back_at: float
    """When the database last came back, by `time.monotonic`."""

    def open(self, prepare: Callable[[], None]) -> None:
        """Connect and call `prepare`, now or once the database is there. Raise `SetupError`."""

    def begin(self, db: sa.Connection, mode: Mode) -> None:
        """Begin a transaction. A read sees one snapshot, and a write waits for all others."""

    def explain(self, error: Exception) -> StoreError:
        """Return the error to show the caller of a job that failed."""

    def checkpoint(self) -> bool: ...

    def close(self) -> None: ...


def now(db: sa.Connection) -> float:
    """Return the time by the database's clock, which is the one that all replicas share."""
    return time.time() + float(db.info.get("clock_offset", 0))


def reason_of(error: BaseException) -> str:
    """Describe a failure without its statement or its details, which can quote stored data."""
    return first_line(getattr(error, "orig", None) or error).rstrip(".")


def store_failed(error: Exception) -> StoreError:
    """Log the failure in one line, and return the error to show the caller."""
    log.error("The store failed: %s.", reason_of(error))
    # An OSError's full text would reveal the server's paths.
    reason = getattr(error, "strerror", None) or reason_of(error)
    return StoreError(None, f"The server's store failed: {reason}.")
