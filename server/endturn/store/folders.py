"""Move the files and results that formats 2 to 4 kept in folders into the database.

Each file is copied in one transaction, and removed only once that is on the disk. This runs
whenever a store with such folders is opened, so after a crash it goes on where it stopped.
"""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import sqlalchemy as sa
from pydantic_core import from_json
from sqlalchemy import Connection

from endturn.store import contents
from endturn.store.results import Part, State, add_parts, first_group, split
from endturn.store.sqlite import FILE_NAME
from endturn.store.tables import batch_results, batches, files
from endturn.store.tables import contents as content_rows

Write = Callable[[Callable[[Connection], None]], None]

# Only names that endturn gave are touched, since the folders may hold an operator's own files.
_HEX = "[0-9a-f]"
_FILE, _BATCH, _LOCK = f"file-{_HEX * 24}", f"batch_{_HEX * 24}", f"lock-{_HEX * 16}"


def absorb_folders(state_dir: Path, write: Write) -> None:
    """Move everything. `write` runs a job in a transaction."""
    inputs, outputs = state_dir / "files", state_dir / "batches"
    for paths, copy in (inputs.glob(_FILE), _copy_file), (outputs.glob(_BATCH), _copy_results):
        for path in sorted(paths):
            with suppress(FileNotFoundError), path.open("rb") as source:  # Another server has it.
                write(partial(copy, path=path, source=source))
            # A commit alone does not survive a power cut.
            with (state_dir / f"{FILE_NAME}-wal").open("rb") as write_ahead_log:
                os.fsync(write_ahead_log)
            path.unlink(missing_ok=True)
    for path in (*outputs.glob(_FILE), *outputs.glob(_LOCK), *outputs.glob("lock")):
        path.unlink(missing_ok=True)
    for folder in inputs, outputs:
        with suppress(OSError):  # It is missing, or it holds something that is not ours.
            folder.rmdir()


def _copy_file(db: Connection, path: Path, source: BinaryIO) -> None:
    is_listed = db.scalar(sa.select(files.c.id).filter_by(id=path.name))
    if not is_listed or db.scalar(sa.select(content_rows.c.file).filter_by(file=path.name)):
        return
    contents.create(db, path.name)
    for position, piece in enumerate(iter(partial(source.read, contents.PIECE_BYTES), b"")):
        contents.add_piece(db, path.name, position, piece)
    # An empty file of the same name marked an output that nobody had fetched.
    is_awaited = (path.parent.with_name("batches") / path.name).exists()
    contents.complete(db, path.name, source.tell(), is_awaited=is_awaited)


def _copy_results(db: Connection, path: Path, source: BinaryIO) -> None:
    text = db.scalar(sa.select(batches.c.json).filter_by(id=path.name, expires_at=None))
    if not text or db.scalar(sa.select(batch_results.c.line).filter_by(batch=path.name).limit(1)):
        return
    counts = Counter(completed=0, failed=0)
    waiting: list[Part] = []
    parts = _latest_results(source)
    while group := first_group(_remembering(parts, waiting)):
        counts.update(add_parts(db, path.name, group))
        del waiting[: len(group)]
    batch = json.loads(text)
    batch["request_counts"] |= counts
    db.execute(batches.update().filter_by(id=path.name).values(json=json.dumps(batch)))


def _remembering(parts: Iterator[Part], waiting: list[Part]) -> Iterator[Part]:
    """Yield the waiting parts, and then more, which wait too until the caller removes them."""
    yield from waiting
    for part in parts:
        waiting.append(part)
        yield part


def _latest_results(file: BinaryIO) -> Iterator[Part]:
    """Yield each line's latest result. What is damaged is skipped, so that its line runs again."""
    latest: dict[int, tuple[int, State]] = {}
    offset = 0
    for raw in file:
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            result = from_json(raw)
            if raw.endswith(b"\n") and isinstance(result["response"]["body"], dict):
                state = State.after(result["response"]["status_code"])
                latest[int(result["id"].rpartition("_")[2])] = offset, state
        offset += len(raw)
    for line, (offset, state) in latest.items():
        file.seek(offset)
        yield from split(line, state, file.readline())
