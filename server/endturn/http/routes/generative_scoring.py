"""Tokenize the texts of a `/generative_scoring` request before vLLM's handler sees them.

That handler would tokenize them on the event loop, and silently cut a prompt that is too long,
which gives every item the same score.
"""

from typing import Any, cast

from endturn.backends.base import Backend, Tokenizes
from endturn.core.errors import RequestError
from endturn.http.context import RequestContext
from endturn.http.errors import over_limit
from endturn.http.settings import Limits


async def tokenize_texts(
    body: dict[str, Any], backend: Backend, limits: Limits, context: RequestContext
) -> None:
    """Replace the query and the items with their ids. A wrong type is left for vLLM to refuse."""
    query, items = body.get("query"), body.get("items")
    if not isinstance(special := body.get("add_special_tokens", True), bool):
        raise RequestError("add_special_tokens", "must be true or false.")
    if not (isinstance(query, str | list) and isinstance(items, list)):
        return
    tokenize, most = cast("Tokenizes", backend).tokenize, backend.context_length
    assert most

    async def ids_of(source: str | list[int], param: str, before: int, special: bool) -> list[int]:
        if isinstance(source, str):
            source = await tokenize(source, special, context.objections, context.cache_scope)
        if (length := before + len(source)) >= most:
            reason = (
                f"the prompt is too long: it has {length} tokens or more, and this model's maximum "
                f"context length is {most} tokens, the label included. Shorten it."
            )
            raise RequestError(param, reason, code="context_length_exceeded")
        return source

    query = body["query"] = await ids_of(query, "query", 0, special)
    # The handler copies the query for each item.
    if (copied := len(query) * len(items)) > limits.max_body_bytes:
        what = f"the query, once for each of them, has {copied} tokens"
        raise over_limit("items", what, "--max-body-bytes", limits.max_body_bytes)
    total = 0
    for i, item in enumerate(items):
        if isinstance(item, str | list):
            items[i] = await ids_of(item, f"items[{i}]", len(query), False)
            if (total := total + len(items[i])) > limits.max_json_values:
                what = f"they have {total} tokens or more"
                raise over_limit("items", what, "--max-json-values", limits.max_json_values)
