"""Tell whether an answer is inside code, by CommonMark's rules for fenced blocks."""

import re
from typing import NamedTuple

_QUOTE = re.compile(r" {0,3}> ?")
_ITEM = re.compile(r" {0,3}(?:[-+*]|\d{1,9}[.)])(?: {1,4}(?! )| |$)")
_FENCE = re.compile(r" {0,3}(`{3,}(?=[^`]*$)|~{3,})")
_HEADING_OR_RULE = re.compile(r" {0,3}(?:#{1,6}(?: .*)?|([-*_])(?: *\1){2,})")
_IN_QUOTE = 0
# A line's start decides what it is. The limit keeps the work on one long line linear.
_LINE_LIMIT = 200


class _Blocks(NamedTuple):
    """The blocks that are open between two lines."""

    containers: tuple[int, ...] = ()
    """For each list item the indent of its content, and for each block quote `_IN_QUOTE`."""
    fence: str = ""
    follows_text: bool = False
    """Whether the last line was part of a paragraph, or a line of code that was not blank."""
    unclosed: str = ""
    """The fence of a block whose code was not indented enough to stay in its list item."""


class CodeBlocks:
    """Follows the block structure of a Markdown text that is given in parts."""

    def __init__(self) -> None:
        self._blocks = _Blocks()
        self._line = ""

    def add(self, text: str) -> None:
        *lines, last = (self._line + text).split("\n")
        for line in lines:
            self._blocks = _after(self._blocks, line[:_LINE_LIMIT])
        self._line = last[:_LINE_LIMIT]

    @property
    def is_open(self) -> bool:
        """Whether a marker after the text would be in a fenced block.

        A marker may follow a closing fence directly, since many formats put no line break there.
        """
        line = self._line if self._line.strip(" \t>") else self._line + "x"
        return bool(_after(self._blocks, line).fence)


def _after(blocks: _Blocks, line: str) -> _Blocks:
    """Return the blocks that are open after one more line."""
    line, kept = _inside(blocks.containers, line.expandtabs(4).rstrip())
    fence, unclosed = blocks.fence, blocks.unclosed
    if fence and kept == blocks.containers:
        is_closed = _closes(fence, line)
        return _Blocks(kept, "" if is_closed else fence, bool(line) and not is_closed)
    # Models often leave the code of a list item unindented. By the rules that ends the block, and
    # its closing fence opens another, which would hide the rest of the answer.
    if fence and blocks.follows_text and _IN_QUOTE not in blocks.containers[len(kept) :]:
        unclosed = fence
    if unclosed and _closes(unclosed, line.lstrip()):
        return _Blocks(kept)

    line, opened = _open_containers(line)
    if found := _FENCE.match(line):
        return _Blocks(kept + opened, found[1], follows_text=True)
    is_text = bool(line) and not _HEADING_OR_RULE.fullmatch(line)
    if is_text and blocks.follows_text and not (fence or opened):
        return blocks  # A paragraph may go on without its containers' indent or marks.
    return _Blocks(kept + opened, "", is_text and not line.startswith("    "), unclosed)


def _inside(containers: tuple[int, ...], line: str) -> tuple[str, tuple[int, ...]]:
    """Return the line without the marks of the containers that it continues, and those."""
    for depth, indent in enumerate(containers):
        if indent == _IN_QUOTE and (found := _QUOTE.match(line)):
            line = line[found.end() :]
        elif indent != _IN_QUOTE and not line[:indent].strip():
            line = line[indent:]
        else:
            return line, containers[:depth]
    return line, containers


def _open_containers(line: str) -> tuple[str, tuple[int, ...]]:
    """Return the line without the marks of the containers that it starts, and those."""
    opened = []
    while not _HEADING_OR_RULE.fullmatch(line):
        if found := _QUOTE.match(line):
            opened.append(_IN_QUOTE)
        elif found := _ITEM.match(line):
            opened.append(found.end() + (not found[0].endswith(" ")))
        else:
            break
        line = line[found.end() :]
    return line, tuple(opened)


def _closes(fence: str, line: str) -> bool:
    run = line.lstrip(" ")
    return len(line) - len(run) < 4 and run.startswith(fence) and not run.strip(fence[0])
