"""A conversation's summary, which the caller keeps as an opaque item and sends in its place."""

import base64

REQUEST = (
    "This conversation is about to be replaced by your summary of it. Write that summary now: "
    "the task, the rules that you were given, what has been done and learnt, and what remains."
)
_INTRODUCTION = "The conversation so far was replaced by this summary:"
_PREFIX = "endturn.1."


def pack(summary: str) -> str:
    """Encoded and not encrypted, so that any server can read it. It is the caller's own text."""
    return _PREFIX + base64.b64encode(summary.encode()).decode()


def unpack(content: str) -> str | None:
    """What the model is told, or None if endturn did not write it."""
    if not content.startswith(_PREFIX):
        return None
    try:
        summary = base64.b64decode(content.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return None
    return f"{_INTRODUCTION}\n\n{summary}"
