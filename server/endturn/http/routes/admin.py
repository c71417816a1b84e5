"""`POST /admin/reload`."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request

from endturn.core.credentials import is_loopback
from endturn.core.errors import RequestError
from endturn.http.auth import require_operator
from endturn.http.body import BodyReader
from endturn.http.context import context_of
from endturn.http.errors import HttpError
from endturn.http.reloading import Reloader
from endturn.http.state import ServerState


def admin_routes(state: ServerState, reloader: Reloader | None) -> APIRouter:
    """`reloader` is None only for an app that listens on no socket."""
    router = APIRouter()

    @router.post("/admin/reload")
    async def reload(request: Request) -> dict[str, Any]:
        """Read `--config` again, and say what changed. It needs a plain key, and takes no body."""
        context, settings = context_of(request.scope), state.settings
        require_operator(context.key_name, "reload the config")
        if not (settings.api_keys or settings.uds or is_loopback(settings.host)):
            reason = "This server has no keys, so it cannot tell its operator. Send it SIGHUP."
            raise HttpError(403, "permission_denied", reason)
        if int(context.headers.get(b"content-length", b"transfer-encoding" in context.headers)):
            with BodyReader(state, context) as reader:
                if await reader.read_json(request.receive, bool):
                    raise RequestError(None, "A reload takes no fields. Edit the --config file.")
        assert reloader
        context.end_if_client_leaves()
        report = asdict(await reloader.ask(context))
        if error := report.pop("error"):
            raise RequestError(None, f"Nothing was changed. {error}", code="reload_failed")
        return report

    return router
