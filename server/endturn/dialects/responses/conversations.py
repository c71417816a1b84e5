"""The requests of the Conversations API, and its items as the store keeps them."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import Field, model_validator

from endturn.core.objections import Objections
from endturn.core.params import Items
from endturn.dialects.base import Body
from endturn.dialects.responses.items import Item
from endturn.dialects.responses.stored import Json, dump, listed, new_id
from endturn.dialects.responses.transcript import Transcript
from endturn.store.conversations import ConversationItem, NewItem
from endturn.store.responses import StoredItem

_MAX_NEW_ITEMS = 1000
# An item's id goes into a URL's path.
_USABLE_ID = re.compile(r"[\w-]{1,128}", re.ASCII)

Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=16),
]


class ItemsBody(Body):
    items: Items[Item] = Field(max_length=_MAX_NEW_ITEMS)


class ConversationBody(ItemsBody):
    items: Items[Item] = Field(default_factory=list, max_length=_MAX_NEW_ITEMS)
    metadata: Metadata = Field(default_factory=dict)


class MetadataBody(Body):
    metadata: Metadata

    @model_validator(mode="before")
    @classmethod
    def _null_clears(cls, data: Any) -> Any:
        return data | {"metadata": {}} if data.get("metadata", {}) is None else data


def check_items(items: Sequence[Item], objections: Objections) -> None:
    """Refuse now an item that would make every later response of the conversation fail."""
    # All of an item is stored, so nothing in it is reported as ignored.
    transcript = Transcript(Objections(objections.policy))
    for i, item in enumerate(items):
        transcript.add(item, f"items[{i}]")


def new_items(items: Iterable[Item]) -> list[NewItem]:
    """Serialize items. Each keeps its own id if that is usable."""
    return [NewItem(new_id(item.type), dump(item), _own_id(item)) for item in items]


def listed_item(item: ConversationItem) -> Json:
    return listed(StoredItem(*item)) | {"id": item.id}


def _own_id(item: Item) -> str | None:
    given = getattr(item, "id", None)
    return given if isinstance(given, str) and _USABLE_ID.fullmatch(given) else None
