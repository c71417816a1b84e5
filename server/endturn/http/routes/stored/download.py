"""Send a stored file's content."""

import asyncio
from typing import BinaryIO

from starlette.responses import FileResponse, Response
from starlette.types import Receive, Scope, Send

from endturn.errors import NotFoundError
from endturn.store.database import store_failed
from endturn.store.files import FileStore
from endturn.store.objects import Object


class _OpenFileResponse(FileResponse):
    """Sends a file that is open already, so that deleting it cannot break the download."""

    def __init__(self, content: BinaryIO) -> None:
        # Starlette, which also serves ranges, takes only a path.
        super().__init__(
            f"/dev/fd/{content.fileno()}",
            media_type="application/octet-stream",
            headers={"x-content-type-options": "nosniff"},
        )
        self._content = content

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._content:
            await super().__call__(scope, receive, send)


async def download(files: FileStore, file: Object) -> Response:
    """Gives the whole content, or raises a 404 if the file was deleted since it was looked up."""
    try:
        return _OpenFileResponse(await asyncio.to_thread(files.path(file).open, "rb"))
    except FileNotFoundError:
        raise NotFoundError("file_id", f"'{file['id']}' has been deleted.") from None
    except OSError as error:
        raise store_failed(error) from None
