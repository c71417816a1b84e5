"""Sends a POST to another server, retries it until it is answered, and reads its events."""

import asyncio
import base64
import email.utils
import logging
import random
import re
import time
from collections.abc import AsyncGenerator, Coroutine, Mapping
from contextlib import aclosing, suppress
from typing import Any

import httpx
from httpx_sse import EventSource, ServerSentEvent, SSEError
from pydantic_core import from_json

from endturn.core.errors import EngineError, RequestError, shorten
from endturn.core.params import ALIASES
from endturn.core.tool_call_stream import mend_surrogates

log = logging.getLogger(__name__)

Json = dict[str, Any]

_CONNECT_SECONDS = 10
# Reading a body to its end lets the connection be reused, but some gateways never end it.
_DRAIN_SECONDS = 0.1
_FIRST_PAUSE = 0.5
# A caller is better served by an error than by a longer wait.
_LONGEST_PAUSE = 30
# The other 4xx are about our key, URL or model name, which a caller cannot put right.
_CALLERS_FAULT = (400, 413, 422)
_STATUS_OF_TYPE = {"invalid_request_error": 400, "rate_limit_error": 429}
# Servers have no common error code for a prompt that is too long.
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|prompt is too long|maximum (context|model) length"
)


class UpstreamError(EngineError):
    """The upstream failed this request, through no fault of the caller's."""

    status = 502
    code = "upstream_error"

    def __init__(self, reason: str, *, transient: bool = False) -> None:
        super().__init__(reason)
        self.transient = transient


class UpstreamTimeoutError(UpstreamError):
    status = 504
    code = "upstream_timeout"


class UpstreamBusyError(UpstreamError):
    status = 429
    code = "upstream_rate_limited"


class Events:
    """The events of one response. The `opening` task ends when the first one arrives."""

    def __init__(self, opening: Coroutine[Any, Any, tuple[Json, AsyncGenerator[Json]]]) -> None:
        self.opening = asyncio.create_task(opening)
        self._rest: AsyncGenerator[Json] | None = None

    def __aiter__(self) -> "Events":
        return self

    async def __anext__(self) -> Json:
        if self._rest:
            return await anext(self._rest)
        first, self._rest = await self.opening
        return first

    async def aclose(self) -> None:
        if self.opening.cancel():
            await asyncio.wait([self.opening])
        if not (self.opening.cancelled() or self.opening.exception()):
            await self.opening.result()[1].aclose()


class Upstream:
    """An HTTP client for one server, with retries, and with its secrets kept out of errors."""

    def __init__(
        self, url: httpx.URL, headers: Mapping[str, str], key: str, timeout: float, retries: int
    ) -> None:
        """`key` is the secret among the `headers`."""
        self._secrets = [key] if key else []
        if url.userinfo:
            login = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
            self._secrets += [login, url.password or url.username]
        self._timeout = timeout
        self._retries = retries
        self._client = httpx.AsyncClient(
            # httpx logs its URLs, so the login is passed separately.
            base_url=url.copy_with(userinfo=b"", query=None),
            auth=(url.username, url.password) if url.userinfo else None,
            params=url.params,
            headers={"content-type": "application/json", **headers},
            timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
            # The API limits concurrency already, and a full pool would queue requests unseen.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
        )

    def open(self, route: str, body: bytes, trace_headers: Mapping[str, str] | None) -> Events:
        request = self._client.build_request("POST", route, content=body, headers=trace_headers)
        return Events(self._open(request))

    async def _open(self, request: httpx.Request) -> tuple[Json, AsyncGenerator[Json]]:
        """Retry until the first event arrives, since some servers send a refusal as an event."""
        attempt = 0
        while True:
            headers = httpx.Headers()
            events = self._exchange(request, headers)
            try:
                return await anext(events), events
            except StopAsyncIteration:
                raise cut_short() from None
            except UpstreamError as error:
                pause, advice = _pause(attempt, headers), headers.get("x-should-retry")
                may_pass = advice == "true" or (error.transient and advice != "false")
                if not may_pass or attempt >= self._retries or pause > _LONGEST_PAUSE:
                    error.retry_after = max(round(min(pause, 86_400)), 1)
                    raise
            log.warning("The upstream failed a request. Retrying in %.1f s.", pause)
            await asyncio.sleep(pause)
            attempt += 1

    async def model_names(self) -> list[str]:
        """Return the models that the upstream lists, or nothing if it does not answer."""
        with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
            response = await self._client.get("models", timeout=_CONNECT_SECONDS)
            return [self._redact(model["id"]) for model in response.json()["data"]]
        return []

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _exchange(self, request: httpx.Request, seen: httpx.Headers) -> AsyncGenerator[Json]:
        """Yield the events of one attempt, and copy the response's headers into `seen`."""
        try:
            async with aclosing(await self._client.send(request, stream=True)) as response:
                seen.update(response.headers)
                if response.status_code != 200:
                    await response.aread()
                    raise self._failure(_error_in(response.text), response.status_code)
                messages = EventSource(response).aiter_sse()
                async for message in messages:
                    if message.data == "[DONE]":
                        break
                    if message.data:
                        yield (event := self._read(message))
                        if event.get("type") == "message_stop":
                            break
                with suppress(TimeoutError, httpx.HTTPError):
                    async with asyncio.timeout(_DRAIN_SECONDS):
                        async for _ in messages:
                            pass
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            # There is no retry: the upstream may still be generating, and would charge twice.
            reason = f"The upstream was silent for {self._timeout:g} s (--upstream-timeout)."
            raise UpstreamTimeoutError(reason) from None
        except SSEError:
            raise UpstreamError("The upstream sent no event stream. Check --base-url.") from None
        except httpx.HTTPError as error:
            detail = shorten(self._redact(str(error)), 200) or type(error).__name__
            reason = f"The connection to the upstream failed: {detail}"
            raise UpstreamError(reason, transient=True) from None

    def _read(self, message: ServerSentEvent) -> Json:
        event = json_object(message.data)
        if event is None:
            raise malformed()
        if event.get("error") or message.event == "error":
            raise self._failure(_error_in(message.data))
        return event

    def _failure(self, error: Json, status: int | None = None) -> RequestError:
        status = status or _status_of(error)
        said = shorten(self._redact(str(error.get("message") or "no reason given")), 600)
        if status in _CALLERS_FAULT:
            if _OVERFLOW.search(str(error)):
                reason = f"The prompt is too long for the upstream: {said}"
                return RequestError(None, reason, code="context_length_exceeded")
            param = shorten(self._redact(str(error.get("param") or "")))
            reason = f"The upstream refused the request: {said}"
            return RequestError(ALIASES.get(param, param) or None, reason, code="upstream_refused")
        log.warning("The upstream reported status %d.", status)
        # Such messages quote parts of the key, which `_redact` would miss.
        if status in (401, 403):
            return UpstreamError(f"The upstream denied this server's key (status {status}).")
        kind = UpstreamBusyError if status == 429 else UpstreamError
        transient = status in (408, 409, 429) or status >= 500
        return kind(f"The upstream failed with status {status}: {said}", transient=transient)

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[secret]")
        return text


def cut_short() -> UpstreamError:
    return UpstreamError("The upstream's stream ended before the answer did.")


def malformed() -> UpstreamError:
    return UpstreamError("The upstream sent an event that does not follow its API.")


def json_object(text: str, *, finite: bool = False) -> Json | None:
    """Parse a JSON object, or return None.

    Logprobs may be -Infinity, which is not JSON, so text for a caller must be `finite`.
    """
    try:
        value = from_json(text, allow_inf_nan=not finite)
    except ValueError:
        mended = mend_surrogates(text)
        return None if mended == text else json_object(mended, finite=finite)
    return value if isinstance(value, dict) else None


def text_in(piece: Json, field: str) -> str:
    text = piece.get(field) or ""
    if not isinstance(text, str):
        raise malformed()
    return text


def _error_in(text: str) -> Json:
    """Return the error object of any known shape. Other text, such as HTML, becomes its message."""
    body = json_object(text) or {}
    error = body.get("error") or body.get("detail") or body or text.strip()
    return error if isinstance(error, dict) else {"message": error}


def _status_of(error: Json) -> int:
    """Infer the status of an error event, whose response had status 200."""
    code = error.get("code")
    return code if isinstance(code, int) else _STATUS_OF_TYPE.get(str(error.get("type")), 500)


def _pause(attempt: int, headers: httpx.Headers) -> float:
    """Return the seconds before a retry: what the headers ask for, or an exponential backoff."""
    with suppress(ValueError):
        return max(0.0, float(headers.get("retry-after-ms", "")) / 1000)
    retry_after = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    if date := email.utils.parsedate_tz(retry_after):
        return max(0.0, email.utils.mktime_tz(date) - time.time())
    return min(_FIRST_PAUSE * 2.0**attempt, _LONGEST_PAUSE) * random.uniform(0.75, 1)
