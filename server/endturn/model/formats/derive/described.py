"""Formats that a prompt asks for in words, which its template may not render."""

import re

from endturn.model.chat.samples import PREFIX
from endturn.model.formats.markers import MARKER
from endturn.model.formats.tool_format import CallSyntax, Python

_NAME = rf"""["']name["']\s*:(?!\s*["']{PREFIX})"""
_ARGUMENTS = r"""["'](arguments|parameters)["']\s*:"""
# The definitions of the sample tools look like an example, but for their names.
_OBJECT = rf"\{{\{{?\s*(?:{_NAME}[^{{}}]{{1,60}}?{_ARGUMENTS}|{_ARGUMENTS}[^{{}}]{{1,60}}?{_NAME})"
_MARKED = re.compile(
    rf"((?:{MARKER.pattern})(?:\s|\\n)*|\b[A-Za-z_]{{4,}}(?=\[))(\[\s*)?{_OBJECT}",
)
_KEYWORD_CALLS = re.compile(r"\[\w+\(\w+=")


def marked_example(prompt: str) -> CallSyntax | None:
    """From an example of a call in JSON, after a marker."""
    if not (found := _MARKED.search(prompt)):
        return None
    marker = found[1].replace("\\n", "\n")
    tag = marker.rstrip()
    close = f"{tag[0]}/{tag[1:]}"
    close = marker[len(tag) :] + close if close in prompt else ""
    head = _head(found[3] or found[4])
    if found[2]:
        return CallSyntax(head, "}", open=f"{marker}[", separator=", ", close=f"]{close}")
    return CallSyntax(marker + head, "}" + close, separator="\n")


def bare_example(prompt: str) -> CallSyntax | None:
    """From an example of calls that are the whole answer."""
    if _KEYWORD_CALLS.search(prompt):
        return CallSyntax("{name}(", ")", Python(), open="[", separator=", ", close="]")
    found = re.search(_OBJECT, prompt)
    return CallSyntax(_head(found[1] or found[2]), "}") if found else None


def _head(arguments_key: str) -> str:
    return f'{{"name": "{{name}}", "{arguments_key}": '
