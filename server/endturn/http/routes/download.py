"""Send a stored file's content, or the range of it that the caller asks for."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from email.utils import formatdate

from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse

from endturn.store.contents import Contents
from endturn.store.database import StoreError
from endturn.store.objects import Object

# HTTP lets a server ignore any other form, such as several ranges, and send the whole.
_ONE_RANGE = re.compile(r"bytes=\s*(?:(\d{1,18})-(\d{0,18})|-(\d{1,18}))", re.ASCII | re.IGNORECASE)


async def download(contents: Contents, file: Object, asked: Mapping[str, str]) -> Response:
    """Return the reply to a request that has the headers `asked`."""
    size = file["bytes"]
    # A file never changes, so its id and its age are the same validators on every replica.
    headers = {
        "etag": f'"{file["id"]}"',
        "last-modified": formatdate(file["created_at"], usegmt=True),
    }
    is_current = asked.get("if-range") in (None, *headers.values())
    part = _range(asked.get("range", ""), size) if is_current else None
    if part is not None and not part:
        return Response(status_code=416, headers={"content-range": f"bytes */{size}"})
    wanted = part or range(size)
    headers |= {"content-length": str(len(wanted)), "accept-ranges": "bytes"}
    headers["x-content-type-options"] = "nosniff"
    if part:
        headers["content-range"] = f"bytes {part.start}-{part.stop - 1}/{size}"
    pieces = contents.read(file["id"], wanted.start, wanted.stop)
    first = await anext(pieces, b"")  # A failure here can still be a status.
    sent = 0

    async def body() -> AsyncIterator[bytes]:
        nonlocal sent
        piece = first
        while piece:
            yield piece
            sent += len(piece)
            piece = await anext(pieces, b"")

    async def mark_fetched() -> None:
        if sent == size and file["purpose"] == "batch_output":
            with suppress(StoreError):  # The store has logged the error.
                await contents.mark_fetched(file["id"])

    status, kind = 206 if part else 200, "application/octet-stream"
    return StreamingResponse(body(), status, headers, kind, BackgroundTask(mark_fetched))


def _range(header: str, size: int) -> range | None:
    """Return the bytes that a `Range` header asks for, or None if the whole file is to be sent."""
    if not (found := _ONE_RANGE.fullmatch(header)):
        return None
    first, last, suffix = found.groups()
    if suffix:
        return range(max(size - int(suffix), 0), size)
    if last and int(last) < int(first):
        return None
    return range(int(first), min(int(last) + 1, size) if last else size)
