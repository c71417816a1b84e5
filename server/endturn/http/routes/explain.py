"""What a body would do on its own route, with nothing generated."""

from typing import Any

from endturn.backends.base import Backend
from endturn.backends.models import Served
from endturn.dialects.base import GenerationBody
from endturn.http.context import RequestContext
from endturn.http.routes.reading.body import check_limits
from endturn.http.routes.reading.headers import routed
from endturn.http.state import ServerState
from endturn.request import Request
from endturn.serving import Caller, explain_request


async def explain(
    body: GenerationBody, served: Served, state: ServerState, context: RequestContext
) -> dict[str, Any]:
    class Asker(Caller):
        def amend(self, request: Request, body: GenerationBody, backend: Backend) -> Request:
            check_limits(request, state.settings.limits)
            return routed(request, body, context, backend)

    found = await explain_request(served, body, Asker(context.objections, heavy=True))
    ignored = list(dict.fromkeys(context.objections.ignored))  # The header has only the first.
    return {"object": "explanation", "model": served.name, **vars(found), "ignored": ignored}
