"""The store in PostgreSQL, which several replicas share.

Every write takes one advisory lock, as it takes the file's lock in SQLite. So a job needs no retry,
and writers cannot deadlock.

A thread asks the database for a sign of life every second, on a connection that waits for no lock.
When none comes, the database is away: open jobs are cut off, and new ones fail at once, until that
thread gets an answer again.
"""

import logging
import math
import os
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.conninfo import make_conninfo

from endturn.core.errors import SetupError
from endturn.core.store_url import StoreUrl
from endturn.store.driver import Mode, StoreError, StoreUnavailableError, reason_of, store_failed
from endturn.store.schema import LaterFormatError

log = logging.getLogger(__name__)

WRITE_LOCK = int.from_bytes(b"endturn")
_PROBE_SECONDS = 1
_ANSWER_SECONDS = 3
_STATEMENT_SECONDS = 10
# A replica that freezes during a write loses the lock before those that wait for it give up.
_IDLE_SECONDS = 8
_DEFAULTS = {
    "application_name": "endturn",
    "connect_timeout": str(_ANSWER_SECONDS),
    "target_session_attrs": "read-write",
    # These end one connection that the network has dropped, while the others still work.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": str(_STATEMENT_SECONDS * 1000),
}
_FAILURES = (OSError, UnicodeError, psycopg.Error, sa.exc.SQLAlchemyError, LaterFormatError)


def _beginning(isolation: str, statement_seconds: int, idle_seconds: int, lock: bool) -> str:
    return f"""
        SET TRANSACTION ISOLATION LEVEL {isolation};
        SET LOCAL statement_timeout = '{statement_seconds}s';
        SET LOCAL idle_in_transaction_session_timeout = '{idle_seconds}s';
        SET LOCAL jit = off;
        {f"SELECT pg_advisory_xact_lock({WRITE_LOCK});" * lock}
        SELECT date_part('epoch', clock_timestamp())
    """


# A write must see what was committed while it waited for the lock, so it takes no snapshot.
_BEGIN = {
    "read": _beginning("REPEATABLE READ, READ ONLY", _STATEMENT_SECONDS, 60, lock=False),
    "write": _beginning("READ COMMITTED", _STATEMENT_SECONDS, _IDLE_SECONDS, lock=True),
    "maintain": _beginning("READ COMMITTED", 0, 60, lock=True),
}


class Postgres:
    """The `Driver` for a database at a URL."""

    readers = 3
    max_wait: float = _STATEMENT_SECONDS

    def __init__(self, url: StoreUrl) -> None:
        self._url = url
        try:
            parameters: dict[str, Any] = _DEFAULTS | url.parameters | {"client_encoding": "utf8"}
            self._conninfo = make_conninfo(**parameters)
        except (psycopg.Error, TypeError, ValueError):  # Their text may quote part of a password.
            raise SetupError(
                "The store's URL has a parameter that PostgreSQL does not know. "
                "In a password, write & as %26."
            ) from None
        self.is_away = False
        self.back_at = self._logged_at = -math.inf
        self._sockets: dict[int, socket.socket] = {}
        self._probe: psycopg.Connection[Any] | None = None
        self._watcher: threading.Thread | None = None
        self._closed = threading.Event()
        self.engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            pool_size=self.readers + 1,
            pool_timeout=_STATEMENT_SECONDS,
            pool_pre_ping=True,
            pool_reset_on_return=None,
            hide_parameters=True,
        )
        # Many rows then make one statement, and so one call of the table's trigger.
        self.engine.dialect.use_insertmanyvalues_wo_returning = True
        sa.event.listen(self.engine, "close", self._forget)

    def open(self, prepare: Callable[[], None]) -> None:
        try:
            if self._watcher or self._is_up():
                prepare()
        except _FAILURES as error:
            if not (_is_temporary(error) and (self._watcher or self._probe)):
                reason = f"The store {self._url} cannot be opened: {reason_of(error)}."
                raise SetupError(reason) from None
            self._go_away(error)
        if not self._watcher:
            self._watcher = threading.Thread(
                target=self._watch, args=(prepare,), name="endturn-store-probe", daemon=True
            )
            self._watcher.start()

    def begin(self, db: sa.Connection, mode: Mode) -> None:
        connection: Any = db.connection.driver_connection
        try:
            cursor = connection.execute(_BEGIN[mode], prepare=False)
        except psycopg.Error:
            db.invalidate()
            raise
        while cursor.nextset():
            pass
        db.info["clock_offset"] = cursor.fetchone()[0] - time.time()

    def explain(self, error: Exception) -> StoreError:
        if not _is_temporary(error):
            return store_failed(error)
        if not self.is_away and self._may_log():
            log.warning("The store's database did not finish a query: %s.", reason_of(error))
        return StoreUnavailableError()

    def checkpoint(self) -> bool:
        return True

    def close(self) -> None:
        self._closed.set()
        self.engine.dispose()
        if self._probe and not self._watcher:
            self._probe.close()

    def _connect(self) -> psycopg.Connection[Any]:
        if self.is_away and threading.current_thread() is not self._watcher:
            raise psycopg.OperationalError("the database is away")
        connection = psycopg.connect(self._conninfo)
        # With its own descriptor, another thread can cut the connection even as it closes.
        self._sockets[id(connection)] = socket.socket(fileno=os.dup(connection.fileno()))
        return connection

    def _forget(self, connection: object, _: object) -> None:
        if duplicate := self._sockets.pop(id(connection), None):
            duplicate.close()

    def _watch(self, prepare: Callable[[], None]) -> None:
        while not self._closed.wait(_PROBE_SECONDS):
            try:
                try:
                    self._ask()
                except psycopg.OperationalError:
                    self._ask()  # Only this connection may have been closed.
                if self.is_away:
                    prepare()
                    self.back_at, self.is_away = time.monotonic(), False
                    log.info("The store %s is back.", self._url)
            except Exception as error:  # If this thread ended, the store would never come back.
                if not self.is_away:
                    self._go_away(error)
                elif self._may_log():
                    log.error("The store %s is still away: %s.", self._url, reason_of(error))
        if self._probe:
            self._probe.close()

    def _ask(self) -> None:
        """Raise unless the database answers a query in time."""
        probe, self._probe = self._probe or psycopg.connect(self._conninfo), None
        try:
            with selectors.DefaultSelector() as selector:
                selector.register(probe.fileno(), selectors.EVENT_READ)
                probe.pgconn.send_query(b"SELECT 1")
                while probe.pgconn.is_busy() or probe.pgconn.get_result():
                    if probe.pgconn.is_busy():
                        if not selector.select(_ANSWER_SECONDS):
                            raise TimeoutError(f"it gave no answer in {_ANSWER_SECONDS} s")
                        probe.pgconn.consume_input()
        except BaseException:
            probe.close()
            raise
        self._probe = probe

    def _go_away(self, error: Exception) -> None:
        self.is_away, self._logged_at = True, time.monotonic()
        log.error(
            "The store %s is away: %s. Requests that need it get a 503 until it is back.",
            self._url,
            reason_of(error),
        )
        for duplicate in list(self._sockets.values()):
            with suppress(OSError):
                duplicate.shutdown(socket.SHUT_RDWR)

    def _is_up(self) -> bool:
        """Return False if waiting may help. Raise if the server is there and refuses the login."""
        try:
            self._ask()
            return True
        except (TimeoutError, psycopg.OperationalError) as error:
            if self._is_outage(error):
                self._go_away(error)
                return False
        self._ask()  # It may have come up since the first try.
        return True

    def _is_outage(self, error: Exception) -> bool:
        if isinstance(error, TimeoutError | psycopg.errors.ConnectionTimeout):
            return True
        # libpq gives no error code for a failed login, so a full server is known by its words.
        if "too many" in str(error) or "connection slots" in str(error):
            return True
        state = psycopg.pq.PGconn.ping(self._conninfo.encode())
        return state in (psycopg.pq.Ping.REJECT, psycopg.pq.Ping.NO_RESPONSE)

    def _may_log(self) -> bool:
        """Allow one line a minute about a fault that goes on."""
        if is_due := time.monotonic() > self._logged_at + 60:
            self._logged_at = time.monotonic()
        return is_due


def _is_temporary(error: Exception) -> bool:
    kinds = (psycopg.OperationalError, sa.exc.TimeoutError, TimeoutError)
    is_cut = getattr(error, "connection_invalidated", False)
    return is_cut or isinstance(getattr(error, "orig", error), kinds)
