"""Match a format's markup when the model has left out one of its markers, or written one twice."""

import functools
import re
from collections.abc import Collection, Iterable

from endturn.model.formats.markers import MARKER, NAME, SLOT
from endturn.model.formats.reading.cursor import Cursor, Reading


@functools.lru_cache(maxsize=1024)
def units(markup: str) -> tuple[str, ...]:
    """Split markup into its markers and the stretches of text between them."""
    return tuple(unit for unit in re.split(f"({MARKER.pattern})", markup) if unit.strip())


def loosely(
    cursor: Cursor,
    markup: str,
    slots: dict[str, str] | None = None,
    *,
    names: Collection[str] = (),
    may_end: bool = False,
) -> Reading[tuple[str, ...] | None]:
    """Consume markup that lacks at most one marker, and return those of its units that were there.

    Return None, and do not move, if it is not here. `repeats` takes a doubled last marker.
    """
    start, expected = cursor.position, units(markup)
    seen: list[str] = []
    for i, unit in enumerate(expected):
        if seen and MARKER.fullmatch(seen[-1]) and seen[-1] != unit:
            yield from cursor.marker(seen[-1])
        # A slot takes any word, so with no marker before it, it would hold up every answer.
        is_unanchored = i and not seen and unit.lstrip().startswith(NAME)
        if is_unanchored and not (yield from sees_any(cursor, names)):
            break
        if (yield from cursor.marker(unit, slots, names=names, may_end=may_end)):
            seen.append(unit)
        elif len(seen) < i or not MARKER.fullmatch(unit):
            break
    else:
        return tuple(seen)
    cursor.move_to(start)
    return None


def repeats(cursor: Cursor, markup: str) -> Reading[None]:
    """Consume a second copy of markup that has just been read, or of its last marker."""
    if not (expected := units(markup)):
        return
    if (SLOT.search(markup) or not (yield from cursor.marker(markup))) and MARKER.fullmatch(
        expected[-1]
    ):
        yield from cursor.marker(expected[-1])


def sees(cursor: Cursor, reading: Reading[object]) -> Reading[bool]:
    """Return whether a reading succeeds here, and do not move."""
    start = cursor.position
    found = yield from reading
    cursor.move_to(start)
    return bool(found)


def sees_any(cursor: Cursor, texts: Iterable[str]) -> Reading[bool]:
    """Return whether one of the texts is next, after any whitespace, and do not move."""
    start, found = cursor.position, False
    yield from cursor.spaces()
    for text in texts:
        if found := (yield from cursor.take(text)):
            break
    cursor.move_to(start)
    return found


def at_end(cursor: Cursor) -> Reading[bool]:
    """Return whether only whitespace is left of a turn that the model ended, and do not move."""
    start = cursor.position
    yield from cursor.spaces()
    is_over = cursor.is_over and not cursor.cut_off
    cursor.move_to(start)
    return is_over


def ignore(text: str) -> None:
    """Take the place of a writer while text is only searched."""
