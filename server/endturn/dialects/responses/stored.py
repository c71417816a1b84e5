"""Responses and items as the store keeps them, and as they are read back."""

import secrets
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json

from endturn.dialects.responses.items import Item
from endturn.store.responses import StoredItem

Json = dict[str, Any]

_ITEM: TypeAdapter[Item] = TypeAdapter(Item)
_ID_PREFIXES = {
    "response": "resp",
    "conversation": "conv",
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "tool_search_call": "tsc",
    "tool_search_output": "tso",
    "compaction": "cmp",
}
# A response from before store format 4 lacks these fields, and its true values were not kept.
_LATER_FIELDS: Json = {
    **dict.fromkeys(("completed_at", "max_tool_calls", "prompt_cache_key", "safety_identifier")),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "top_logprobs"), 0),
    "background": False,
    "reasoning": None,
    "service_tier": "default",
    "text": {"format": {"type": "text"}},
    "truncation": "disabled",
}
_ABANDONED = {"code": "server_error", "message": "The server stopped while the response ran."}


def new_id(kind: str) -> str:
    return f"{_ID_PREFIXES.get(kind, 'item')}_{secrets.token_hex(16)}"


def as_read(json: bytes, status: str | None) -> Json:
    """Return a stored response. `status` is the store's, which overrides the response's own."""
    response: Json = from_json(json)
    response |= {name: value for name, value in _LATER_FIELDS.items() if name not in response}
    if status:
        error = (response["error"] or _ABANDONED) if status == "failed" else None
        response.update(status=status, error=error, completed_at=None, incomplete_details=None)
    return response


def as_input(output: Iterable[Json]) -> list[Item]:
    return [_ITEM.validate_python(item) for item in output]


def pack_input(items: Iterable[Item]) -> list[StoredItem]:
    """Serialize input items. Ids that callers chose are not indexed, or they could be stolen."""
    return [
        StoredItem(None if getattr(item, "id", None) else new_id(item.type), dump(item))
        for item in items
    ]


def pack_output(items: Iterable[Json]) -> list[StoredItem]:
    """Serialize output items as they would be if sent back as input, so each is stored once."""
    return [StoredItem(item["id"], dump(_ITEM.validate_python(item))) for item in items]


def unpack(json: bytes) -> Item:
    return _ITEM.validate_python(from_json(json))


def listed(stored: StoredItem) -> Json:
    """Return a stored item with the fields that a request may omit and a reply must have."""
    item: Json = {"type": "message", "status": "completed", **from_json(stored.json)}
    item["id"] = item.get("id") or stored.id
    if item["type"] == "message":
        parts = item["content"]
        parts = [{"text": parts}] if isinstance(parts, str) else parts
        item["content"] = [_listed_part(part, item["role"]) for part in parts]
    elif item["type"] == "reasoning":
        item = {"summary": [], **item}
    elif item["type"].startswith("tool_search_"):
        item = {"call_id": None, "execution": "client", **item}
    return item


def _listed_part(part: Json, role: str) -> Json:
    if "text" not in part:
        return {"detail": "auto", **part} if part.get("type") == "input_image" else part
    if role == "assistant":
        return {"annotations": [], "logprobs": [], **part, "type": "output_text"}
    return {**part, "type": "input_text"}


def dump(item: Item) -> bytes:
    return item.__pydantic_serializer__.to_json(item, by_alias=True, exclude_unset=True)
