"""SageMaker's one route, which passes each body to the route that it was written for."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endturn.backends.models import Models
from endturn.core.errors import RequestError
from endturn.core.request import Task
from endturn.http.body import BodyReader
from endturn.http.context import context_of
from endturn.http.state import ServerState

_ADAPTER = b"x-amzn-sagemaker-adapter-identifier"
_ROUTES: tuple[tuple[str, Task, tuple[str, ...]], ...] = (
    ("/v1/chat/completions", "generate", ("messages",)),
    ("/v1/completions", "generate", ("prompt",)),
    ("/v1/embeddings", "embed", ("input", "messages")),
    ("/v1/rerank", "score", ("query",)),
    ("/score", "score", ("queries", "text_1", "data_1")),
    ("/classify", "classify", ("input", "messages")),
    ("/pooling", "pool", ("input", "messages", "data")),
    ("/v1/responses", "generate", ("input",)),
)
"""Each route with its task and the fields that mark its bodies. The first that fits is taken."""


class InvocationRoute(Response):
    """Chooses a route by the body's fields and by what its model can do."""

    def __init__(self, state: ServerState, routes: Mapping[str, ASGIApp]) -> None:
        self.background = None
        self._state = state
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = context_of(scope)

        def prepare(data: dict[str, Any]) -> tuple[str, list[bytes]]:
            if adapter := context.headers.get(_ADAPTER):
                data["model"] = adapter.decode("latin-1")
            return _route_for(data, self._state.models_for(context)), [to_json(data)]

        with BodyReader(self._state, context) as reader:
            path, unread = await reader.read_json(receive, prepare)
        context.invoked_route = path
        context.headers.pop(b"content-encoding", None)

        async def replay() -> Message:
            if not unread:
                return await receive()
            return {"type": "http.request", "body": unread.pop(), "more_body": False}

        await self._routes[path](scope, replay, send)


def _route_for(data: dict[str, Any], models: Models) -> str:
    """Return the route. If the model can do none that fits, the first will say so."""
    fitting = [(path, task) for path, task, marks in _ROUTES if not data.keys().isdisjoint(marks)]
    if not fitting:
        names = ", ".join(dict.fromkeys(name for _, _, marks in _ROUTES for name in marks))
        reason = f"The body needs one of these fields: {names}."
        raise RequestError(None, reason, code="missing_parameter")
    name = data.get("model")
    for path, task in fitting:
        try:
            models.resolve(name if isinstance(name, str) else None, task)
        except RequestError as error:
            if error.code == "unsupported_route":
                continue
        return path
    return fitting[0][0]
