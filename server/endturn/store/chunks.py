"""The text of responses and items, kept where deleting it leaves no copy.

When SQLite moves a row between pages, it can leave a copy behind, which `secure_delete` does not
clear. So the text is cut into rows of one size, which are never deleted or resized and so never
move. A trigger overwrites a deleted text's chunks with zeros and lists them as free.
"""

from sqlite3 import Connection

from pydantic_core import to_json

# Eight chunks fill a page. This is part of the file's format.
CHUNK_BYTES = 496

_TAKE_FREE = """
    DELETE FROM free_chunks WHERE position > (SELECT max(position) FROM free_chunks) - ?
    RETURNING number
"""
_PUT = "INSERT INTO chunks VALUES (?1, ?2) ON CONFLICT (number) DO UPDATE SET data = ?2"
_GET = "SELECT data FROM json_each(?) JOIN chunks ON number = value ORDER BY key"


def write_chunks(db: Connection, json: bytes) -> str:
    """Stores a JSON text, and gives the value for its row's `chunks` column."""
    starts = range(0, len(json), CHUNK_BYTES)
    numbers = sorted(number for [number] in db.execute(_TAKE_FREE, (len(starts),)))
    [last] = db.execute("SELECT coalesce(max(number), 0) FROM chunks").fetchone()
    numbers += range(last + 1, last + 1 + len(starts) - len(numbers))
    pieces = (json[start : start + CHUNK_BYTES].ljust(CHUNK_BYTES, b"\0") for start in starts)
    db.executemany(_PUT, zip(numbers, pieces, strict=True))
    return to_json(numbers).decode()


def read_chunks(db: Connection, json: bytes, chunks: str) -> bytes:
    """Gives a row's text. Rows from before format 3 have it in their `json` column."""
    # JSON has no zero bytes, so those at the end are padding.
    return json or b"".join(data for [data] in db.execute(_GET, (chunks,))).rstrip(b"\0")
