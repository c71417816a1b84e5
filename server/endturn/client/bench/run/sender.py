"""Make requests, and keep a record of each."""

import asyncio
import itertools
from array import array
from collections.abc import Iterator
from time import perf_counter

import aiohttp

from endturn.client.bench.plan.workload import Call
from endturn.client.bench.report.schema import Sample
from endturn.client.bench.run.load import Load, apply
from endturn.client.bench.run.reply import FailedError, Reply
from endturn.client.bench.run.target import Target
from endturn.client.endpoint import authorization
from endturn.errors import first_line

_WATCH_SECONDS = 0.05


def open_session(target: Target, timeout: float | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Idle connections go before servers drop them (uvicorn at 5 s), which would fail a request.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=timeout),
        cookie_jar=aiohttp.DummyCookieJar(),  # A balancer would pin all clients to one replica.
        headers={
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",  # A compressor holds tokens back.
            **authorization(target.api_key),
        },
    )


class Sender:
    def __init__(self, http: aiohttp.ClientSession, target: Target, calls: Iterator[Call]) -> None:
        self._http = http
        self._target = target
        self._urls = itertools.cycle(target.urls)
        self._calls = calls
        self.start = perf_counter()
        self.samples: list[Sample] = []
        self.gaps = array("f")
        self.stalls = array("f")
        self.failed = 0
        self.messages: dict[str, str] = {}
        """The first message of each kind of error."""
        self.ignored: set[str] = set()
        """What the server said that it ignored."""

    async def run(self, load: Load) -> None:
        self.start = perf_counter()
        watch = asyncio.create_task(self._watch_for_stalls())
        try:
            await apply(load, self._send, self.start)
        finally:
            watch.cancel()

    async def _watch_for_stalls(self) -> None:
        """A timer runs as late as a token is read. On a crowded machine, CPU time hides that."""
        while True:
            due = perf_counter() + _WATCH_SECONDS
            await asyncio.sleep(_WATCH_SECONDS)
            self.stalls.append(max(perf_counter() - due, 0))

    async def _send(self, due: float | None) -> bool:
        call, reply = next(self._calls), Reply()
        sent = perf_counter()
        outcome = "ok"
        try:
            await self._exchange(call, reply)
            reply.check(call.choices)
        except (FailedError, aiohttp.ClientError, OSError) as error:
            outcome, message = _classify(error)
            self.failed += 1
            if outcome not in self.messages:
                self.messages[outcome] = self._target.quote(message)
        except asyncio.CancelledError:
            outcome = "unfinished"
            raise
        finally:
            self._record(call, reply, outcome, due or sent, sent)
        return outcome == "ok"

    async def _exchange(self, call: Call, reply: Reply) -> None:
        url = next(self._urls)
        async with self._http.post(url, data=call.body, allow_redirects=False) as response:
            if response.status != 200:
                said = await response.text(errors="replace")
                raise FailedError(f"http_{response.status}", said or response.reason or "")
            if ignored := response.headers.get("X-Endturn-Ignored"):
                self.ignored.add(self._target.quote(ignored))
            if response.content_type != "text/event-stream":
                reply.feed_whole(await response.read())
                return
            while data := await response.content.readany():
                reply.feed(data, perf_counter())
            reply.feed(b"\n", perf_counter())

    def _record(self, call: Call, reply: Reply, outcome: str, due: float, sent: float) -> None:
        now, usage, per_token = perf_counter(), reply.usage, reply.seconds_per_token()
        if outcome == "ok":
            self.gaps.extend(reply.gaps)
        self.samples.append(
            Sample(
                row=call.row,
                outcome=outcome,
                start_ms=_ms(due - self.start),
                lag_ms=_ms(sent - due),
                ttft_ms=_ms(min(reply.first.values()) - due) if reply.first else None,
                tpot_ms=per_token and _ms(per_token),
                latency_ms=_ms(now - due),
                prompt_tokens=usage.get("prompt_tokens"),
                cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
                output_tokens=usage.get("completion_tokens"),
                finish_reasons=tuple(map(self._target.quote, reply.finishes.values())),
            )
        )


def _classify(error: Exception) -> tuple[str, str]:
    match error:
        case FailedError():
            return error.kind, str(error)
        case aiohttp.ClientConnectorError():
            return "connect", first_line(error)
        case TimeoutError():
            return "timeout", "the reply took longer than request_timeout_s"
        case aiohttp.ClientPayloadError():
            return "cut_short", "the connection closed in the middle of the reply"
        case _:
            return "disconnected", str(error) or type(error).__name__


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 4)
