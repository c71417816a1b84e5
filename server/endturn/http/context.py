"""What the server knows of one HTTP request while it runs."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.parse import quote

from starlette.types import Message, Scope, Send

from endturn.backends.models import ServedModel
from endturn.core.chunk import CallFault, Usage
from endturn.core.errors import RequestError, shorten
from endturn.core.objections import Objections, Policy
from endturn.core.queue_time import QueueTime
from endturn.http.accounts import Account
from endturn.http.errors import ClientGoneError
from endturn.http.trace_context import read_trace_context
from endturn.http.transport.connection import Connection

if TYPE_CHECKING:
    from endturn.http.tracing import RequestSpan

_USABLE_ID = re.compile(rb"[\w.:=/+-]{1,128}")
_MAX_IGNORED_NAMES = 32


class RequestContext:
    """One request's owner, objections and outcome. The middleware makes it, and logs it."""

    def __init__(self, scope: Scope, send: Send, policy: Policy) -> None:
        self.started = time.perf_counter()
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given_id = self.headers.get(b"x-request-id", b"")
        self.id = given_id.decode() if _USABLE_ID.fullmatch(given_id) else secrets.token_hex(16)
        self.objections = Objections(policy)
        self.owner = b""
        """The id of the key's owner, to whom everything that the request stores belongs."""
        self.cache_scope = ""
        """Requests share cached work only within one scope. It is empty where all may share."""
        self.is_batched = "endturn.owner" in scope
        self.key_name: str | None = None
        self.allowed_models: frozenset[str] | None = None
        self.account: Account | None = None
        """What the key is using, if it has a cap or a rate."""
        self.connection: Connection = scope["endturn.connection"]
        self._send = send
        self.error_event: Callable[[RequestError], bytes] | None = None
        """Writes an error as an event. It is set once a stream has begun and its status is sent."""
        self.model: ServedModel | None = None
        self.late_headers: list[Callable[[], list[tuple[bytes, bytes]]]] = []
        """Sources of headers whose values are known only when the reply starts."""
        self.status: int | None = None
        self.reply_bytes = 0
        """The reply's Content-Length. A stream has none."""
        self.error: RequestError | None = None
        self.usage: Usage | None = None
        self.finish_reasons: list[str] = []
        self.corrected_calls: list[CallFault] = []
        self.invalid_calls: list[CallFault] = []
        self.first_token_after: float | None = None
        self.last_token_after: float | None = None
        self.queue_time = QueueTime()
        self.load_wait = 0.0
        """The seconds that the request waited for its model to load or wake."""
        self.trace = read_trace_context(self.headers)
        """The request's own span if the server traces, and otherwise the caller's."""
        self.span: RequestSpan | None = None
        self.requested_model: str | None = None
        self.invoked_route: str | None = None
        """The route that `/invocations` passed the request to."""
        self.deadline = asyncio.timeout(None)
        self.interruptible = False

    async def send(self, message: Message) -> None:
        """Send an ASGI message, adding our headers to the start of the response."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            headers = message["headers"] = [
                *message["headers"],
                (b"x-request-id", self.id.encode()),
            ]
            self.reply_bytes = int(dict(headers).get(b"content-length", 0))
            for source in self.late_headers:
                headers += source()
            self.late_headers.clear()  # They refer to this context, which makes a cycle.
            if self.objections.ignored:
                headers.append((b"x-endturn-ignored", self.ignored_header))
        await self._send(message)

    def adopt_id(self, given: str) -> None:
        """Take the body's id, unless a header gave one."""
        if given and b"x-request-id" not in self.headers and _USABLE_ID.fullmatch(given.encode()):
            self.id = given

    @property
    def ignored(self) -> list[str]:
        """The names of the ignored fields, without repeats, and bounded in number and length."""
        if not self.objections.ignored:
            return []
        names = list(dict.fromkeys(self.objections.ignored))
        return [shorten(name) for name in names[:_MAX_IGNORED_NAMES]]

    @property
    def ignored_header(self) -> bytes:
        # The names are the caller's text, so they must not be able to end the header.
        return ", ".join(quote(name, safe="[]$") for name in self.ignored).encode()

    def interrupt(self, error: RequestError) -> None:
        """End the request with this error, at whatever it is waiting for."""
        if self.interruptible:
            self.interruptible, self.error = False, error
            self.deadline.reschedule(0)

    def end_if_client_leaves(self) -> None:
        self.connection.when_lost(lambda: self.interrupt(ClientGoneError()))

    def stop_interruptions(self) -> None:
        """Make the request uninterruptible, so that its clean-up runs to the end."""
        self.interruptible = False
        if not self.deadline.expired():
            self.deadline.reschedule(None)


def context_of(scope: Scope) -> RequestContext:
    context: RequestContext = scope["endturn.context"]
    return context
