"""Cache the schemas that have been read, since an agent sends its tools with every turn."""

import hashlib
import json
import threading
from collections.abc import Mapping
from typing import Any

from cachetools import LRUCache, cached

from endturn.grammar.schema.narrowing import enforceable

_CACHE_BYTES = 8 << 20
_ENTRY_BYTES = 512


def read_schema(
    schema: Mapping[str, Any], param: str, cache_scope: str = ""
) -> tuple[dict[str, Any], list[str], int]:
    """Return the result of `enforceable` and its size, which may be far above the schema's own."""
    usable, left_out = json.loads(text := _as_text(schema, param, cache_scope))
    return usable, left_out, len(text)


# The cache holds text, since text has a known size and no request can modify it.
@cached(
    LRUCache(_CACHE_BYTES, lambda text: len(text) + _ENTRY_BYTES),
    key=lambda schema, _, scope: (scope, hashlib.sha256(json.dumps(schema).encode()).digest()),
    lock=threading.Lock(),
)
def _as_text(schema: Mapping[str, Any], param: str, cache_scope: str) -> str:
    return json.dumps(enforceable(schema, param))
