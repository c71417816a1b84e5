"""Finds the API behind a URL, sends it requests, and classifies the ways that they fail."""

import ipaddress
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from http import HTTPStatus

import httpx
from httpx_sse import EventSource
from pydantic import BaseModel, ValidationError

from endturn.client.reply import ProbeReply, ReplyEvent, assemble, read_events
from endturn.core.errors import SetupError, first_line, shorten

_TIMEOUT = httpx.Timeout(120, connect=10)
_RETRY_PAUSES = (1, 4)
_MAX_PAUSE = 20


class RefusedError(Exception):
    """The server refused the request because of its content."""


class NoAnswerError(Exception):
    """The request failed for a reason that says nothing about its content."""


class _ListedModel(BaseModel):
    id: str


class _ModelList(BaseModel):
    data: list[_ListedModel]


class _ErrorBody(BaseModel):
    """An error reply. OpenAI nests the explanation under `error`, and FastAPI uses `detail`."""

    error: "_ErrorBody | str | None" = None
    message: str | None = None
    detail: str | None = None

    def __str__(self) -> str:
        return str(self.error or self.message or self.detail or "")


class Endpoint:
    """An OpenAI-compatible API at one base URL."""

    def __init__(self, http: httpx.Client, base: httpx.URL, api_key: str | None) -> None:
        self._http = http
        self._base = base
        self._api_key = api_key
        # The URL is printed, and its password or query string may hold a key.
        self.url = str(base.copy_with(userinfo=b"", query=None, fragment=None))
        self.ignored_fields: set[str] = set()  # Fields that the server says it ignored.

    @cached_property
    def models(self) -> list[str]:
        """The model names that the server lists, or none if it has no list."""
        try:
            with self._open("GET", "models") as response:
                return [model.id for model in _ModelList.model_validate_json(response.read()).data]
        except (RefusedError, NoAnswerError):
            return []

    @property
    def model_listing(self) -> str:
        return shorten(self.printable(", ".join(self.models)), 200)

    def chat(self, body: Mapping[str, object], limit: int) -> ProbeReply:
        """Send a chat request. Close a stream that goes past `limit` tokens."""
        with self._open("POST", "chat/completions", body) as response:
            ignored = response.headers.get("x-endturn-ignored", "")
            self.ignored_fields.update(re.findall(r"[\w.]+", ignored))
            if "text/event-stream" in response.headers.get("content-type", ""):
                events = list(read_events(EventSource(response).iter_sse(), limit))
            else:
                events = [ReplyEvent.model_validate_json(response.read())]
        if errors := [event.model_dump_json(include={"error"}) for event in events if event.error]:
            raise NoAnswerError(f"the reply is an error: {self._quote(errors[0])}")
        if not any(event.choices for event in events):
            raise NoAnswerError("the reply has no choices")
        return assemble(events)

    def printable(self, text: str) -> str:
        return printable(text, self._api_key)

    @contextmanager
    def _open(
        self, method: str, route: str, body: Mapping[str, object] | None = None
    ) -> Iterator[httpx.Response]:
        url = self._base.copy_with(path=f"{self._base.path.rstrip('/')}/{route}")
        try:
            with closing(self._send(self._http.build_request(method, url, json=body))) as response:
                if not response.is_success:
                    raise self._failure(response)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise SetupError(
                f"Cannot reach {self.url} ({first_line(error)}). Is the server running there?"
            ) from error
        except httpx.HTTPError as error:
            raise NoAnswerError(f"the request failed: {self._quote(first_line(error))}") from error
        except ValidationError as error:
            raise NoAnswerError("the reply is not JSON in OpenAI's format") from error

    def _send(self, request: httpx.Request) -> httpx.Response:
        """Send the request, with a retry after a pause if it is rate-limited."""
        for pause in _RETRY_PAUSES:
            response = self._http.send(request, stream=True)
            if response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                return response
            response.close()
            asked = response.headers.get("retry-after", "")
            time.sleep(min(int(asked), _MAX_PAUSE) if asked.isdecimal() else pause)
        return self._http.send(request, stream=True)

    def _failure(self, response: httpx.Response) -> Exception:
        response.read()
        status = response.status_code
        summary = f"HTTP {status}: {self._quote(response.text) or 'no explanation'}"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            advice = "Check --api-key." if self._api_key else "Pass --api-key."
            return SetupError(f"{self.url} denies access ({summary}). {advice}")
        if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
            return RefusedError(summary)
        if response.has_redirect_location:
            summary = f"HTTP {status}: moved to {self._quote(response.headers['location'])}"
        return NoAnswerError(summary)

    def _quote(self, body: str) -> str:
        return quote(body, self._api_key)


def printable(text: str, key: str | None) -> str:
    """Make a server's text safe to print: hide the key, and escape control characters."""
    text = text.replace(key, "[key]") if key else text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quote(body: str, key: str | None) -> str:
    """Return the explanation in an error's body, as one short printable line."""
    with suppress(ValidationError):
        body = str(_ErrorBody.model_validate_json(body)) or body
    # Truncation comes last, because a key that is cut in two could not be found and hidden.
    return shorten(printable(" ".join(body.split()), key), 200)


def authorization(key: str | None) -> dict[str, str]:
    if key and not re.fullmatch(r"[!-~]+", key):
        raise SetupError("The API key holds a space, a line break or a character outside ASCII.")
    return {"Authorization": f"Bearer {key}"} if key else {}


@contextmanager
def connect(address: str, api_key: str | None) -> Iterator[Endpoint]:
    # Servers drop a connection after a 500, which would fail the next probe if it were reused.
    limits = httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(headers=authorization(api_key), timeout=_TIMEOUT, limits=limits) as http:
        yield find_api(http, base_urls(address), api_key)


def find_api(http: httpx.Client, candidates: list[httpx.URL], api_key: str | None) -> Endpoint:
    """Return the first candidate that lists models, or the first of all if none does."""
    endpoints = [Endpoint(http, base, api_key) for base in candidates]
    return next((endpoint for endpoint in endpoints if endpoint.models), endpoints[0])


def base_urls(address: str) -> list[httpx.URL]:
    """Return the API's possible base URLs for an address as people type it, likeliest first."""
    address = address.strip()
    try:
        url = httpx.URL(address if "://" in address else f"//{address}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if not url.host or url.scheme not in ("", "http", "https") or (url.port or 0) > 65535:
        raise SetupError("That is not an HTTP address. Give one like http://localhost:8000.")
    if not url.scheme:
        url = url.copy_with(scheme="http" if _is_local(url) else "https")

    path = url.path.rstrip("/")
    root = path.removesuffix("/chat/completions")
    exact = root != path or re.search(r"/v\d", path)
    return [url.copy_with(path=each) for each in ([root] if exact else [f"{root}/v1", root])]


def _is_local(url: httpx.URL) -> bool:
    """Return whether the address looks like one that is served without TLS."""
    if url.port:
        return url.port != 443
    try:
        return ipaddress.ip_address(url.host).is_private
    except ValueError:
        return "." not in url.host
