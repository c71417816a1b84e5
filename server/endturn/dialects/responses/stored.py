"""Items as the store keeps them, and as `input_items` lists them."""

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


def new_id(kind: str) -> str:
    return f"{_ID_PREFIXES.get(kind, 'item')}_{secrets.token_hex(16)}"


def pack_input(items: Iterable[Item]) -> list[StoredItem]:
    """Serialize input items. Ids that callers chose are not indexed, or they could be stolen."""
    return [
        StoredItem(None if getattr(item, "id", None) else new_id(item.type), _dump(item))
        for item in items
    ]


def pack_output(items: Iterable[Json]) -> list[StoredItem]:
    """Serialize output items as they would be if sent back as input, so each is stored once."""
    return [StoredItem(item["id"], _dump(_ITEM.validate_python(item))) for item in items]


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
    elif item["type"].startswith("tool_search_"):
        item = {"call_id": None, "execution": "client", **item}
    return item


def _listed_part(part: Json, role: str) -> Json:
    if "text" not in part:
        return {"detail": "auto", **part} if part.get("type") == "input_image" else part
    if role == "assistant":
        return {"annotations": [], "logprobs": [], **part, "type": "output_text"}
    return {**part, "type": "input_text"}


def _dump(item: Item) -> bytes:
    return item.__pydantic_serializer__.to_json(item, by_alias=True, exclude_unset=True)
