"""Sketch the prompt that a request will have, without its model's template or tokenizer.

The sketch has the request's texts in the order in which templates show them, whatever its dialect.
It only decides when a line runs, so a poor sketch costs time and never changes a prompt. The body
has not been validated, and any field may hold any JSON value.
"""

import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

_CHAT_AND_TEXT_ROUTES = ("/completions", "/responses", "/messages")
_SYSTEM_FIELDS = ("system", "instructions", "instruction")
_STORED_FIELDS = ("previous_response_id", "conversation")
_QUERY_FIELDS = ("query", "queries", "text_1", "data_1")
_TEXT_FIELDS = ("documents", "items", "text_2", "data_2", "prompt")
# Dialects spell these differently for the same prompt, or keep them out of it.
_LABELS = frozenset({"type", "role", "id", "status", "cache_control"})
_MEDIA = ("image", "audio", "video")
# An image or a stored history counts as this much text, however long its URL, data or id is.
_OPAQUE_BYTES = 2048


def model_of(url: str, body: dict[str, Any]) -> int:
    """Return a hash of the line's model. One with no name is chosen by the route's task."""
    task = "generate" if url.endswith(_CHAT_AND_TEXT_ROUTES) else url
    return hash((task, str(body.get("model") or ""))) & 0xFFFFFFFF


def sketch(body: dict[str, Any]) -> bytes:
    """Return bytes whose start two requests share about as far as their prompts do."""
    turns = body.get("messages") or body.get("input")
    turns = turns if isinstance(turns, list) else [turns]
    system = [*itertools.takewhile(_is_system, turns)]
    pieces = [*_texts([*map(body.get, _SYSTEM_FIELDS), *system])]
    # Some templates show the tools first. Lines with the same tools and system prompt still meet.
    if tools := body.get("tools"):
        pieces.append(json.dumps(tools, sort_keys=True))
    pieces += map(_opaque, filter(None, map(body.get, _STORED_FIELDS)))
    pieces += _texts([*filter(None, map(body.get, _QUERY_FIELDS + _TEXT_FIELDS))])
    pieces += _texts(turns[len(system) :])
    return "\n".join(pieces).encode(errors="replace")


def _is_system(turn: Any) -> bool:
    return isinstance(turn, dict) and turn.get("role") in ("system", "developer")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        if value and isinstance(value[0], int):  # These are token ids.
            yield json.dumps(value, separators=(",", ":"))
        else:
            for item in filter(None, value):
                yield from _texts(item)
    elif isinstance(value, dict):
        if isinstance(kind := value.get("type"), str) and any(word in kind for word in _MEDIA):
            yield _opaque(value)
        else:
            for key in sorted(value.keys() - _LABELS):
                yield from _texts(value[key])


def _opaque(value: Any) -> str:
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
    return digest * (_OPAQUE_BYTES // len(digest))
