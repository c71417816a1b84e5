"""Read a request's JSON body within the server's limits."""

import asyncio
import codecs
import gc
import gzip
import io
import json
import zlib
from collections.abc import Callable, Collection
from typing import Any, Self, TypeVar

from pydantic_core import from_json, to_json
from starlette.types import Receive

from endturn.core.conversation import Chat
from endturn.core.errors import RequestError, shorten
from endturn.core.request import Request
from endturn.dialects.base import Body
from endturn.dialects.validation import validate
from endturn.http.context import RequestContext
from endturn.http.errors import ClientGoneError, HttpError, over_limit
from endturn.http.settings import Limits
from endturn.http.state import ServerState

T = TypeVar("T")
ShapeT = TypeVar("ShapeT", bound=Body)

# Handling a larger body takes over a millisecond, for which other streams should not wait.
_HEAVY_BYTES = 8192
_MAX_REPARSED_BYTES = 2**20


class BodyReader:
    """Reads one request's body, whose bytes count as in flight until the `with` block ends."""

    def __init__(self, state: ServerState, context: RequestContext) -> None:
        self.size = 0
        self.raw_fields: dict[str, Any] = {}
        """The fields that `read` was told to keep, as they were sent."""
        self._state = state
        self._context = context

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def heavy(self) -> bool:
        """Whether the body is large enough to be worked on off the event loop."""
        return self.size > _HEAVY_BYTES

    async def read(
        self, shape: type[ShapeT], receive: Receive, keep: Collection[str] = ()
    ) -> ShapeT:
        """Receive and validate the body. `raw_fields` is filled even if validation fails."""

        def check(data: dict[str, Any]) -> ShapeT:
            self.raw_fields = {name: data[name] for name in keep if name in data}
            return validate(shape, data, self._context.objections)

        body = await self.read_json(receive, check)
        self._context.adopt_id(body.request_id)
        return body

    async def read_json(self, receive: Receive, convert: Callable[[dict[str, Any]], T]) -> T:
        """Receive a JSON object, and return what `convert` makes of it, perhaps in a thread."""
        context, limits = self._context, self._state.settings.limits
        pieces: list[bytes] = []

        def parse() -> T:
            raw = b"".join(pieces)
            pieces.clear()
            data = _decode(raw, limits)
            if isinstance(name := data.get("model"), str):
                context.requested_model = name
            return convert(data)

        _check_size(int(context.headers.get(b"content-length", 0)), limits)
        is_gzip = _is_gzip(context.headers.get(b"content-encoding", b""))
        try:
            more = True
            while more:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise ClientGoneError
                piece, more = message["body"], message["more_body"]
                _check_size(self.size + len(piece), limits)
                self.count(len(piece))
                pieces.append(piece)
            if is_gzip:
                pieces[:] = [await asyncio.to_thread(_inflate, b"".join(pieces), limits)]
                self.count(len(pieces[0]))
            return await asyncio.to_thread(parse) if self.heavy else parse()
        finally:
            pieces.clear()  # An error's traceback would keep the pieces alive.

    def count(self, size: int) -> None:
        """Count more bytes as part of this body, or refuse it if too many are in flight."""
        self._state.body_bytes.take(self._context, size)
        self.size += size

    def release(self) -> None:
        """Stop counting the body as in flight."""
        self._state.body_bytes.give_back(self._context, self.size)
        self.size, self.raw_fields = 0, {}


def check_limits(request: Request, limits: Limits) -> None:
    """Refuse a request with too many sequences or stop strings, or too large a schema."""
    params, first = request.params, request.prompts[0]
    widest = max(("n", "best_of", "beam_width"), key=lambda name: getattr(params, name) or 0)
    # A request that could never be admitted gets a 400, since a 429 would tell it to retry.
    limit, flag = min(
        (limits.max_sequences_per_request, "--max-sequences-per-request"),
        (limits.max_concurrent_requests, "--max-concurrent-requests"),
    )
    if (count := request.sequences) > limit:
        several = "messages" if isinstance(first, Chat) else "prompt"
        param = several if len(request.prompts) > 1 else widest
        raise over_limit(param, f"the request needs {count} sequences", flag, limit)
    if len(request.prompts) > 1 and isinstance(first, Chat):  # Parsing counted only the chats.
        total = sum(len(chat.messages) for chat in request.prompts if isinstance(chat, Chat))
        if total > limits.max_messages:
            raise over_limit(
                "messages", f"there are {total}", "--max-messages", limits.max_messages
            )
    if len(params.stop) > limits.max_stop_strings:
        what = f"there are {len(params.stop)} stop strings"
        raise over_limit("stop", what, "--max-stop-strings", limits.max_stop_strings)
    schemas: list[tuple[str, Any]] = [
        ("response_format", request.response_format),
        ("structured_outputs", params.structured_outputs),
        *(("tools", tool.as_dict()) for tool in (first.tools if isinstance(first, Chat) else ())),
    ]
    for param, schema in schemas:
        if schema and (size := len(to_json(schema))) > limits.max_schema_bytes:
            what = f"the schema has {size} bytes"
            raise over_limit(param, what, "--max-schema-bytes", limits.max_schema_bytes)


def _is_gzip(header: bytes) -> bool:
    encoding = header.decode("latin-1").strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip"):
        reason = f"'{shorten(encoding)}' cannot be read. Send the body uncompressed, or as gzip."
        raise HttpError(415, "unsupported_encoding", reason, "Content-Encoding")
    return encoding.endswith("gzip")


def _inflate(packed: bytes, limits: Limits) -> bytes:
    try:
        raw = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(limits.max_body_bytes + 1)
    except (OSError, EOFError, zlib.error):
        raise RequestError("Content-Encoding", "the body is not a whole gzip file.") from None
    _check_size(len(raw), limits)
    return raw


def _check_size(size: int, limits: Limits) -> None:
    if size > limits.max_body_bytes:
        what = "The body has too many bytes"
        raise over_limit(None, what, "--max-body-bytes", limits.max_body_bytes, 413)


def _decode(raw: bytes, limits: Limits) -> dict[str, Any]:
    """Parse the JSON. What would be costly to build is refused before it is parsed."""
    # This bounds the number of values. 32 MiB of empty lists would take a gigabyte to parse.
    if len(raw) > limits.max_json_values and sum(map(raw.count, b"[{,")) > limits.max_json_values:
        what = "The body has too many commas and opening brackets"
        raise over_limit(None, what, "--max-json-values", limits.max_json_values, 413)
    try:
        data = from_json(raw.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise _invalid_json(error, raw, limits) from None
    if not isinstance(data, dict):
        raise RequestError(None, "The body must be a JSON object.", code="invalid_json")

    for name in ("messages", "input"):
        items = data.get(name, ())
        is_long = isinstance(items, list) and len(items) > limits.max_messages
        if is_long and not isinstance(items[0], int):  # An embedding's input may be token ids.
            raise over_limit(name, f"there are {len(items)}", "--max-messages", limits.max_messages)
    if _is_deeper_than(data, limits.max_json_depth):
        for name, value in data.items():
            if _is_deeper_than(value, limits.max_json_depth - 1):
                raise _too_deep(shorten(name), limits)
    return data


def _is_deeper_than(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        # This lists the items of many lists and dicts at once, ten times as fast as a loop.
        if not (level := gc.get_referents(*level)):
            return False
    return not {dict, list}.isdisjoint(map(type, level))


def _too_deep(name: str | None, limits: Limits) -> RequestError:
    return over_limit(
        name, "the JSON is nested too deeply", "--max-json-depth", limits.max_json_depth
    )


def _invalid_json(error: ValueError, raw: bytes, limits: Limits) -> RequestError:
    if "recursion limit" in str(error):
        return _too_deep(None, limits)
    if "escape" in str(error) and (path := _find_half_character(raw)):
        return RequestError(
            path,
            "holds half of a UTF-16 surrogate pair, as when a text is cut inside an emoji.",
            code="invalid_json",
        )
    reason = f"The body is not valid JSON: {error}." if raw.strip() else "The JSON body is missing."
    return RequestError(None, reason, code="invalid_json")


def _find_half_character(raw: bytes) -> str | None:
    """Return the path of a lone surrogate. Python's parser accepts one, so it can find it."""
    try:
        pending = [("", json.loads(raw) if len(raw) < _MAX_REPARSED_BYTES else None)]
    except (ValueError, RecursionError):
        return None
    while pending:
        path, value = pending.pop()
        if isinstance(value, dict):
            pending += [(f"{path}.{key}", item) for key, item in value.items() if key.isascii()]
        elif isinstance(value, list):
            pending += [(f"{path}[{i}]", item) for i, item in enumerate(value)]
        elif isinstance(value, str) and value.encode(errors="ignore").decode() != value:
            return shorten(path.removeprefix("."))
    return None
