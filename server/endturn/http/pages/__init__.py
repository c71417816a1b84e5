"""The pages for a browser. They hold no data, and fetch it with the key that the reader types."""

import base64
import hashlib
import html
import re
from collections.abc import Mapping
from importlib.resources import files

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse, HTMLResponse

_ASSETS = ("/docs/swagger-ui.css", "/docs/swagger-ui-bundle.js")


def is_public(path: str, headers: Mapping[bytes, bytes]) -> bool:
    """Say whether a page needs no key. A browser cannot send one for the page that asks for it."""
    is_browser = b"text/html" in headers.get(b"accept", b"")
    return path in ("/", *_ASSETS) or (path == "/docs" and is_browser)


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.get("/")
    async def home(request: Request) -> Response:
        return _page("home.html", request)

    @router.get("/docs")
    async def docs(request: Request) -> Response:
        return _page("docs.html", request)

    for path in _ASSETS:
        router.add_api_route(path, _asset)
    return router


async def _asset(request: Request) -> Response:
    name = request.scope["path"].rpartition("/")[2]
    return FileResponse(str(files("fastapi_offline") / "static" / name))


def _page(name: str, request: Request) -> Response:
    text = _read(name).replace("{unlock}", _read("unlock.html"))
    hashes = " ".join(map(_hash_source, re.findall(r"<script>(.*?)</script>", text, re.DOTALL)))
    # Only our own scripts run, and nothing is fetched from anywhere else.
    policy = (
        f"default-src 'self'; script-src 'self' {hashes}; img-src 'self' data:; "
        "style-src 'self' 'unsafe-inline'; frame-ancestors 'none'"
    )
    root = html.escape(request.scope["root_path"])
    return HTMLResponse(text.replace("{root}", root), headers={"content-security-policy": policy})


def _read(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")


def _hash_source(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
