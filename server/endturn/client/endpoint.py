"""HTTP: find the API behind a URL, send a chat request, and sort out the ways that it fails."""

import ipaddress
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus

import httpx
from httpx_sse import EventSource
from pydantic import BaseModel, ValidationError

from endturn.client.reply import Chunk, Reply, assemble, read_events
from endturn.core.errors import SetupError, first_line, shorten

TIMEOUT = httpx.Timeout(120, connect=10)
RETRY_PAUSES = (1, 4)
LONGEST_PAUSE = 20


class RefusedError(Exception):
    """The server turned the request down for what it contains."""


class NoAnswerError(Exception):
    """The request failed in a way that says nothing about what it contains."""


class Listed(BaseModel):
    id: str


class ModelList(BaseModel):
    data: list[Listed]


class Problem(BaseModel):
    """OpenAI nests the explanation under `error`; FastAPI's own is `detail`."""

    error: "Problem | str | None" = None
    message: str | None = None
    detail: str | None = None

    def __str__(self) -> str:
        return str(self.error or self.message or self.detail or "")


class Endpoint:
    def __init__(self, http: httpx.Client, base: httpx.URL, api_key: str | None) -> None:
        self._http = http
        self._base = base
        self._api_key = api_key
        self.url = public(base)
        self.admitted: set[str] = set()  # Fields that the server says it ignored.

    def models(self) -> list[str]:
        """The names on offer; none where the server has no such list."""
        try:
            with self._open("GET", "models") as response:
                return [model.id for model in ModelList.model_validate_json(response.read()).data]
        except (RefusedError, NoAnswerError):
            return []

    def chat(self, body: Mapping[str, object], limit: int) -> Reply:
        """Hangs up on a stream that goes past `limit` tokens."""
        with self._open("POST", "chat/completions", body) as response:
            self.admitted.update(
                re.findall(r"[\w.]+", response.headers.get("x-endturn-ignored", ""))
            )
            if "text/event-stream" in response.headers.get("content-type", ""):
                chunks = list(read_events(EventSource(response).iter_sse(), limit))
            else:
                chunks = [Chunk.model_validate_json(response.read())]
        if errors := [chunk for chunk in chunks if chunk.error]:
            raise NoAnswerError(
                f"the reply is an error: {self._explain(errors[0].model_dump_json())}"
            )
        if not any(chunk.choices for chunk in chunks):
            raise NoAnswerError("the reply has no choices")
        return assemble(chunks)

    def printable(self, text: str) -> str:
        return printable(text, self._api_key)

    @contextmanager
    def _open(
        self, method: str, route: str, body: Mapping[str, object] | None = None
    ) -> Iterator[httpx.Response]:
        url = self._base.copy_with(path=f"{self._base.path.rstrip('/')}/{route}")
        try:
            response = self._send(self._http.build_request(method, url, json=body))
            try:
                if not response.is_success:
                    raise self._failure(response)
                yield response
            finally:
                response.close()
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise SetupError(
                f"Cannot reach {self.url} ({first_line(error)}). Is the server running there?"
            ) from error
        except httpx.HTTPError as error:
            raise NoAnswerError(
                f"the request failed: {self._explain(first_line(error))}"
            ) from error
        except ValidationError as error:
            raise NoAnswerError("the reply is not JSON in OpenAI's format") from error

    def _send(self, request: httpx.Request) -> httpx.Response:
        for pause in RETRY_PAUSES:
            response = self._http.send(request, stream=True)
            if response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
                return response
            response.close()
            asked = response.headers.get("retry-after", "")
            time.sleep(min(int(asked), LONGEST_PAUSE) if asked.isdecimal() else pause)
        return self._http.send(request, stream=True)

    def _failure(self, response: httpx.Response) -> Exception:
        response.read()
        status = response.status_code
        said = f"HTTP {status}: {self._explain(response.text) or 'no explanation'}"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            advice = "Check --api-key." if self._api_key else "Pass --api-key."
            return SetupError(f"{self.url} denies access ({said}). {advice}")
        if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
            return RefusedError(said)
        if response.has_redirect_location:
            return NoAnswerError(
                f"HTTP {status}: moved to {self._explain(response.headers['location'])}"
            )
        return NoAnswerError(said)

    def _explain(self, body: str) -> str:
        return quote(body, self._api_key)


def printable(text: str, key: str | None) -> str:
    """A server's words, without the key and with nothing that a terminal would obey."""
    text = text.replace(key, "[key]") if key else text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quote(body: str, key: str | None) -> str:
    """The explanation in an error's body, on one line."""
    with suppress(ValidationError):
        body = str(Problem.model_validate_json(body)) or body
    # Shortened last: a key that is cut in two could no longer be found.
    return shorten(printable(" ".join(body.split()), key), 200)


def authorization(key: str | None) -> dict[str, str]:
    if key and not re.fullmatch(r"[!-~]+", key):
        raise SetupError("The API key holds a space, a line break or a character outside ASCII.")
    return {"Authorization": f"Bearer {key}"} if key else {}


@contextmanager
def connect(address: str, api_key: str | None) -> Iterator[Endpoint]:
    # Servers drop a connection after a 500, which would fail the next probe if it were reused.
    limits = httpx.Limits(max_keepalive_connections=0)
    with httpx.Client(headers=authorization(api_key), timeout=TIMEOUT, limits=limits) as http:
        first, *others = (Endpoint(http, base, api_key) for base in bases(address))
        if others and not first.models():
            first = next((other for other in others if other.models()), first)
        yield first


def bases(address: str) -> list[httpx.URL]:
    """Where the API may be, likeliest first, for a URL as people type it."""
    address = address.strip()
    try:
        url = httpx.URL(address if "://" in address else f"//{address}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if not url.host or url.scheme not in ("", "http", "https") or (url.port or 0) > 65535:
        raise SetupError("That is not an HTTP address. Give one like http://localhost:8000.")
    if not url.scheme:
        url = url.copy_with(scheme="http" if is_local(url) else "https")

    path = url.path.rstrip("/")
    root = path.removesuffix("/chat/completions")
    exact = root != path or re.search(r"/v\d", path)
    return [url.copy_with(path=each) for each in ([root] if exact else [f"{root}/v1", root])]


def is_local(url: httpx.URL) -> bool:
    """Whether the address looks like one that is served without TLS."""
    if url.port:
        return url.port != 443
    try:
        return ipaddress.ip_address(url.host).is_private
    except ValueError:
        return "." not in url.host


def public(url: httpx.URL) -> str:
    """A password or a query string may hold a key."""
    return str(url.copy_with(userinfo=b"", query=None, fragment=None))
