"""Send a batch's lines through the server's own routes, without a socket."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic_core import from_json, to_json
from starlette.types import ASGIApp, Message

from endturn.backends.models import ServedModel
from endturn.batches.models import Offer
from endturn.batches.places import Places
from endturn.batches.requests import Line
from endturn.batches.results import Outcome
from endturn.batches.worker import Worker
from endturn.core.errors import RequestError
from endturn.core.objections import Objections
from endturn.dialects.base import GenerationBody
from endturn.dialects.pooling import EmbeddingBody, ScoringBody
from endturn.dialects.validation import validate
from endturn.generation.run.pacing import at_most
from endturn.http.routes.table import IN_BATCHES
from endturn.http.state import ServerState


class _NoConnection:
    def when_lost(self, callback: Callable[[], None]) -> None:
        """Do nothing, since a batch's line has no connection to lose."""

    def hold_head(self) -> None:
        """Do nothing, since a batch's line is written to no socket."""


class BatchClient:
    """Sends lines as requests, so that they have the same limits, refusals, metrics and log."""

    def __init__(self, app: ASGIApp, state: ServerState) -> None:
        self._app = app
        self._state = state
        self._places: dict[ServedModel, Places] = {}
        self._counting = asyncio.Lock()

    async def send(self, owner: bytes, line: Line) -> Outcome:
        """Send a line, and retry while the server is full. Raises if the server is stopping."""
        while True:
            outcome = await self._post(owner, line)
            if outcome.status >= 500:
                self._state.check_ready()
            if outcome.error_code != "overloaded":
                return outcome
            await asyncio.sleep(1)

    async def send_behind_others(self, owner: bytes, line: Line) -> Outcome:
        """Send the line once the engine has places for it that no caller needs."""
        name, task = str(line.body.get("model") or ""), IN_BATCHES[line.url].TASK
        model = next(iter(self._state.models))
        with suppress(RequestError):  # The route will say what is wrong.
            model = self._state.models.resolve(name, task).model
        own_places = self._places_of(model)
        async with self._counting:  # Threads end in any order, so this keeps the lines in theirs.
            sequences = await asyncio.to_thread(_count_sequences, line)
        account = self._state.accounts.of(self._state.access.owner_of(owner))
        async with (
            account.line_turn(sequences) if account else nullcontext(sequences) as width,
            own_places.take(owner, width) as places,
        ):
            with at_most(places) if places < sequences else nullcontext():
                return await self.send(owner, line)

    def _places_of(self, model: ServedModel) -> Places:
        if model not in self._places:  # The table is new.
            models, known = self._state.models, self._places
            self._places = {m: known.get(m) or Places(partial(self._share, m)) for m in models}
        return self._places[model]

    def _share(self, model: ServedModel) -> int:
        """Return the places that batches may fill. Some stay free, so that callers never queue."""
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
            reply.update(message)  # The headers come first, and then the whole body.

        await self._app(scope, receive, send)
        headers = {name: value.decode() for name, value in reply["headers"]}
        ignored = [*line.ignored, *filter(None, headers.get(b"x-endturn-ignored", "").split(", "))]
        body, retry_after = from_json(reply["body"]), float(headers.get(b"retry-after", 0))
        return Outcome(reply["status"], body, headers[b"x-request-id"], ignored, retry_after)


@dataclass(frozen=True, slots=True)
class _Server:
    """The worker's `Host`. It keeps no copy of what a reload replaces."""

    state: ServerState
    client: BatchClient

    @property
    def is_stopping(self) -> bool:
        return self.state.draining or bool(self.state.failure)

    @property
    def concurrency(self) -> int:
        return max(model.backend.max_sequences for model in self.state.models)

    @property
    def max_line_bytes(self) -> int:
        return self.state.settings.limits.max_body_bytes

    def has_key(self, owner: bytes) -> bool:
        return owner in self.state.access.owners

    def offer(self, owner: bytes, endpoint: str) -> Offer:
        return offer_of(self.state, owner, endpoint)

    async def send(self, owner: bytes, line: Line) -> Outcome:
        return await self.client.send_behind_others(owner, line)


async def run_batches(app: ASGIApp, state: ServerState) -> None:
    """Run the stored batches until the server is stopping or this task is cancelled."""
    if state.batches:
        await Worker(state.batches, _Server(state, BatchClient(app, state))).run()


def offer_of(state: ServerState, owner: bytes, endpoint: str) -> Offer:
    """Return the models that can answer the owner's batches for an endpoint."""
    limits, models = state.access.owner_of(owner).limits, state.models
    if limits and limits.models is not None:
        models = models.limited_to(limits.models)
    return Offer(models, IN_BATCHES[endpoint].TASK)


def _count_sequences(line: Line) -> int:
    """Read the line as its route will, to learn how many of the engine's places it can fill."""
    objections = Objections.silent()
    # The route will meet the same failure and report it.
    with suppress(Exception):
        match body := validate(IN_BATCHES[line.url], from_json(to_json(line.body)), objections):
            case GenerationBody():
                return body.to_request(objections).sequences or 1
            case EmbeddingBody():
                return len(body.to_inputs(objections))
            case ScoringBody():
                return len(body.to_pairs(objections).documents)
    return 1
