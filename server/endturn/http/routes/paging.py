"""Query strings, and the pages of a list."""

from collections.abc import Collection
from typing import Any, Literal, TypeVar

from fastapi import Request
from pydantic import Field

from endturn.dialects.unknown_fields import DialectModel
from endturn.dialects.validation import validate
from endturn.http.context import context_of

QueryT = TypeVar("QueryT", bound=DialectModel)

_INCLUDE = ("include", "include[]")


class ListQuery(DialectModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def read_query(shape: type[QueryT], request: Request, without: Collection[str] = ()) -> QueryT:
    given = {name: value for name, value in request.query_params.items() if name not in without}
    return validate(shape, given, context_of(request.scope).objections)


def read_items_query(shape: type[QueryT], request: Request) -> QueryT:
    """Read a query that may have `include`. The reply has everything that was stored anyway."""
    if any(map(request.query_params.get, _INCLUDE)):
        context_of(request.scope).objections.ignore("include")
    return read_query(shape, request, without=_INCLUDE)


def page_of(items: list[dict[str, Any]], limit: int) -> dict[str, Any]:
    """Return a list object. Pass more than `limit` items to show that there are more."""
    page = items[:limit]
    first, last = (page[0]["id"], page[-1]["id"]) if page else ("", "")
    ends = {"first_id": first, "last_id": last, "has_more": len(items) > len(page)}
    return {"object": "list", "data": page, **ends}
