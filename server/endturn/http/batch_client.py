"""Send a batch's lines through the server's own routes, without a socket."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from pydantic_core import from_json, to_json
from starlette.types import ASGIApp, Message

from endturn.backends.models import ServedModel
from endturn.batches.requests import Line
from endturn.batches.results import Outcome
from endturn.errors import RequestError
from endturn.http.routes.table import IN_BATCHES
from endturn.http.state import ServerState


class _NoConnection:
    def when_lost(self, callback: Callable[[], None]) -> None:
        """It never is."""


class BatchClient:
    """So a line has a request's limits, refusals, metrics and log."""

    def __init__(self, app: ASGIApp, state: ServerState) -> None:
        self._app = app
        self._state = state
        self._running = Counter[ServedModel]()
        self._line_ended = asyncio.Event()
        self._turns = {model: asyncio.Lock() for model in state.models}

    async def send(self, owner: bytes, line: Line) -> Outcome:
        """Raises if the server is stopping, since the line is not to blame for that."""
        while True:
            outcome = await self._post(owner, line)
            if outcome.status >= 500:
                self._state.check_ready()
            if outcome.error_code != "overloaded":
                return outcome
            await asyncio.sleep(1)

    async def send_behind_others(self, owner: bytes, line: Line) -> Outcome:
        name, task = str(line.body.get("model") or ""), IN_BATCHES[line.url].TASK
        model = next(iter(self._state.models))
        with suppress(RequestError):  # The route will say what is wrong.
            model = self._state.models.resolve(name, task).model
        async with self._place(model):
            return await self.send(owner, line)

    @asynccontextmanager
    async def _place(self, model: ServedModel) -> AsyncIterator[None]:
        async with self._turns[model]:
            while self._running[model] >= self._share(model):
                self._line_ended.clear()
                await self._line_ended.wait()
        self._running[model] += 1
        try:
            yield
        finally:
            self._running[model] -= 1
            self._line_ended.set()

    def _share(self, model: ServedModel) -> int:
        """Some of the engine's places stay free, so that a caller never queues behind a batch."""
        state = self._state
        places = min(model.backend.max_sequences, state.settings.limits.max_concurrent_requests)
        has_callers = any(c.model is model and not c.is_batched for c in state.contexts)
        return max(places // 8 if has_callers else places * 3 // 4, 1)

    async def _post(self, owner: bytes, line: Line) -> Outcome:
        scope = {
            "type": "http",
            "method": "POST",
            "path": line.url,
            "root_path": "",
            "headers": [],
            "endturn.connection": _NoConnection(),
            "endturn.owner": owner,
        }
        reply: dict[str, Any] = {}

        async def receive() -> Message:
            return {"type": "http.request", "body": to_json(line.body), "more_body": False}

        async def send(message: Message) -> None:
            reply.update(message)  # The head, then the whole body.

        await self._app(scope, receive, send)
        headers = {name: value.decode() for name, value in reply["headers"]}
        ignored = [*line.ignored, *filter(None, headers.get(b"x-endturn-ignored", "").split(", "))]
        return Outcome(reply["status"], from_json(reply["body"]), headers[b"x-request-id"], ignored)
