"""Formats that a prompt asks for in words, which its template may not render."""

import re

from endturn.model.formats.calls import Spelling
from endturn.model.formats.markers import MARKER

_EXAMPLE = re.compile(
    rf"(?P<marker>(?:{MARKER.pattern})(?:\s|\\n)*|\b[A-Za-z_]{{4,}}(?=\[))(?P<list>\[\s*)?"
    r'\{\{?\s*"name"\s*:(?!\s*"qz)[^{}]{1,60}?"(?P<key>arguments|parameters)"\s*:'
)


def described_spelling(prompt: str) -> Spelling | None:
    """From an example of a call in JSON, after a marker."""
    if not (found := _EXAMPLE.search(prompt)):
        return None
    marker = found["marker"].replace("\\n", "\n")
    tag = marker.rstrip()
    close = f"{tag[0]}/{tag[1:]}"
    close = marker[len(tag) :] + close if close in prompt else ""
    head = f'{{"name": "{{name}}", "{found["key"]}": '
    if found["list"]:
        return Spelling(head, "}", open=f"{marker}[", separator=", ", close=f"]{close}")
    return Spelling(marker + head, "}" + close, separator="\n")
