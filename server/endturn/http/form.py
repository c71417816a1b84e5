"""Read a multipart form within the server's limits."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from pydantic_core import from_json
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from endturn.core.errors import RequestError, first_line
from endturn.http.body import BodyReader
from endturn.http.context import context_of
from endturn.http.errors import ClientGoneError, HttpError, over_limit
from endturn.http.state import ServerState

log = logging.getLogger(__name__)

_MAX_FIELDS = 64
_MAX_FIELD_BYTES = 2**16


@asynccontextmanager
async def receive_form(
    request: Request, state: ServerState, flag: str, limit: int
) -> AsyncIterator[tuple[UploadFile, dict[str, Any]]]:
    """Yield the `file` part and the other fields, which count as in flight until the block ends."""
    reader = BodyReader(state, context_of(request.scope))

    def check(total: int) -> None:
        if total > limit:
            raise over_limit("file", "it has too many bytes", flag, limit, 413)

    async def pieces() -> AsyncGenerator[bytes]:
        async for piece in request.stream():
            check(reader.size + len(piece))
            reader.count(len(piece))
            yield piece

    check(int(request.headers.get("content-length", 0)))
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise _no_file()
    form = FormData()
    try:
        try:
            form = await MultiPartParser(
                request.headers,
                pieces(),
                max_files=1,
                max_fields=_MAX_FIELDS,
                max_part_size=_MAX_FIELD_BYTES,
            ).parse()
        except (MultiPartException, ValueError) as error:
            raise RequestError(None, f"The form cannot be read: {first_line(error)}") from None
        except ClientDisconnect:
            raise ClientGoneError from None
        except OSError as error:
            log.error("An upload could not be written to the temporary folder (TMPDIR): %s.", error)
            reason = f"the server could not write it to a temporary file: {error.strerror}."
            raise HttpError(500, "store_error", reason, "file") from None
        if not isinstance(file := form.get("file"), UploadFile):
            raise _no_file()
        yield file, _fields(form)
    finally:
        reader.release()
        await form.close()


def _fields(form: FormData) -> dict[str, Any]:
    """Return the form's fields. SDKs send a list as `name[]` and an object as `name[key]`."""
    fields: dict[str, Any] = {}
    for spelt in form.keys() - {"file"}:
        name, nested, key = spelt.removesuffix("]").partition("[")
        values = [value for value in form.getlist(spelt) if value != ""]
        if key and values and isinstance(fields.setdefault(name, {}), dict):
            fields[name][key] = values[-1]
        elif values:
            fields[name] = values if nested or values[1:] else values[0]
    return fields


def as_typed(text: Any) -> Any:
    """Read a field's text as a JSON number or boolean, to compare it with a neutral value."""
    with suppress(ValueError, TypeError, AttributeError):
        return from_json(text.lower())
    return text


def _no_file() -> RequestError:
    reason = "is required, as a file in a multipart form. With curl: -F file=@NAME"
    return RequestError("file", reason, code="missing_parameter")
