"""The temporary folder that holds the store of a server with no `--state-dir`."""

import logging
import sqlite3
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy.dialects import sqlite

from endturn.core.errors import SetupError
from endturn.store.batches import HAS_UNFETCHED_RESULTS
from endturn.store.database import FILE_NAME

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_QUERY = str(HAS_UNFETCHED_RESULTS.compile(dialect=sqlite.dialect()))
_DROPPED = ("responses", "response_events", "items", "conversations", "conversation_items")


def temporary_folder() -> str:
    try:
        return tempfile.mkdtemp(prefix="endturn-store-")
    except OSError as error:
        reason = f"Responses cannot be stored: {error}. Give --state-dir, or use --no-store."
        raise SetupError(reason) from None


@contextmanager
def keeping_results(folder: Path) -> Iterator[None]:
    """Have the reaper leave the folder if it holds batch results that nobody has fetched.

    The reaper looks for a file named `keep`. A thread keeps that file up to date while the server
    runs, because a server that is killed has no chance to write it.
    """
    keep, has_ended = folder / "keep", threading.Event()

    def update() -> None:
        with suppress(OSError, sqlite3.Error):  # The store is not there yet, or the disk is full.
            if _has_unfetched_results(folder):
                keep.touch()
            else:
                keep.unlink(missing_ok=True)

    def follow() -> None:
        while not has_ended.wait(_POLL_SECONDS):
            update()

    thread = threading.Thread(target=follow, name="endturn-keep", daemon=True)
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        update()
        if keep.exists():
            log.warning(
                "Batch results that nobody has fetched are kept. To go on, start the same "
                "command with --state-dir %s",
                folder,
            )
            _drop_responses(folder)


def _has_unfetched_results(folder: Path) -> bool:
    path = (folder / FILE_NAME).absolute()
    if not path.stat().st_size:  # A reader could get in the way of the store's creation.
        return False
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as db:
        return bool(db.execute(_QUERY).fetchone()[0])


def _drop_responses(folder: Path) -> None:
    """Delete the responses and conversations, which were stored only while the server ran."""
    deletions = "".join(f"DELETE FROM {table};" for table in _DROPPED)
    try:
        with closing(sqlite3.connect(folder / FILE_NAME)) as db:
            db.executescript(f"PRAGMA secure_delete = ON; {deletions}")
    except sqlite3.Error as error:
        log.error("The stored responses in %s could not be deleted: %s.", folder, error)
