"""Read the tool calls at the current position of a reply, and report them as they arrive."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from endturn.model.formats.markers import ID, MARKER, NAME, SLOT, words
from endturn.model.formats.reading.arguments import MarkupReader, read_keywords
from endturn.model.formats.reading.cursor import Cursor, MalformedError, Reading, Write
from endturn.model.formats.reading.damage import at_end, loosely, repeats, sees, sees_any, units
from endturn.model.formats.reading.literals import LiteralReader
from endturn.model.formats.reading.tags import Rereads
from endturn.model.formats.schemas import Schema, as_json, declared_keys
from endturn.model.formats.tool_format import (
    CallEvent,
    CallSite,
    CallSyntax,
    Envelope,
    Json,
    Markup,
    ToolFormat,
    is_call_marker,
)

# Models mix up the keys of their own format with those of the API.
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_OTHER_KEYS = ("type", "id")
_TAG = re.compile(rf"<\S|{MARKER.pattern}")
_MARKER_TEXT = re.compile(r"[^\s<>]*")
_LINE_START = re.compile(r"(?:\A|\n)[ \t]*\Z")
_LOOK_BACK = 16
_NAMESPACE_ENDS = (".", ":", "/", "__")


def offered_name(name: str, offered: Collection[str]) -> str:
    """Return the one offered tool that a prefixed or doubled name fits, or else the name."""
    if name in offered:
        return name
    fitting = [
        tool
        for tool in offered
        if name in (tool * 2, f"{tool}_{tool}")
        or (name.endswith(tool) and name.removesuffix(tool).endswith(_NAMESPACE_ENDS))
    ]
    return fitting[0] if len(fitting) == 1 else name


@dataclass(slots=True)
class _Call:
    """What is known about the call that is being read."""

    site: CallSite
    starts_line: bool
    is_marked: bool = False
    """Whether its markup is intact and sets it apart from an answer, so that any name counts."""
    is_meant: bool = False
    """Whether enough of it was read to show that the model meant a call."""
    name: str = ""
    id: str = ""
    unsent: list[str] = field(default_factory=list)
    has_begun: bool = False
    last: tuple[str, int] | None = None
    """The fragment that closes the arguments, and its position. It waits for the call's end."""


@dataclass(slots=True)
class CallReader:
    cursor: Cursor
    format: ToolFormat
    schemas: Mapping[str, Schema]
    report: Callable[[CallEvent], object]
    write_text: Write
    undecided_from: int | None = None
    """The offset from which the text may belong to a call that has not ended yet."""
    _call: _Call = field(init=False)
    _is_meant: bool = False
    """Whether any syntax has shown that the model meant a call here."""
    _unconfirmed: list[CallEvent] | None = None
    """The events of calls that lack their opening marker, until a closing one shows them to be."""
    _is_text_until: int = 0
    """The offset up to which a search for such calls has already failed."""
    _rereads: Rereads = field(default_factory=Rereads)

    def read(self, *, at_start: bool) -> Reading[bool]:
        """Return False if no call starts here. A call that turns out malformed becomes text."""
        cursor = self.cursor
        if not (at_start or (yield from sees_any(cursor, self.format.first_words))):
            return False
        start = self.undecided_from = cursor.position
        starts_line = at_start or bool(_LINE_START.search(cursor.since(max(0, start - _LOOK_BACK))))
        self._is_meant = False
        is_found = yield from self._read_any_syntax(start, at_start, starts_line)
        if not is_found and at_start and (yield from self._foreign_marker()):
            is_found = yield from self._read_any_syntax(
                start, at_start, starts_line, is_wrapped=True
            )
        if not is_found:
            cursor.move_to(start)
            site = CallSite(start, self.format.syntax, is_first=True)
            is_found = yield from self._abandon_unreadable(site, starts_line)
        self.undecided_from = None
        return is_found

    def _read_any_syntax(
        self, start: int, at_start: bool, starts_line: bool, *, is_wrapped: bool = False
    ) -> Reading[bool]:
        cursor, entry = self.cursor, self.cursor.position
        for syntax in self.format.accepted:
            for opener in syntax.openers:
                if not (at_start or syntax.trigger(opener)):
                    continue
                seen = yield from loosely(cursor, opener)
                if seen:
                    yield from repeats(cursor, opener)
                if seen is not None:
                    self._call = _Call(CallSite(start, syntax, is_first=True), starts_line)
                    is_intact = seen == units(opener)
                    is_marked = is_wrapped or bool(_TAG.search("".join(seen)))
                    if (yield from self._read_calls(syntax, is_intact, is_marked, at_start)):
                        return True
                self._unconfirmed = None
                cursor.move_to(entry)
        return False

    def _read_calls(
        self, syntax: CallSyntax, is_intact: bool, is_marked: bool, at_start: bool
    ) -> Reading[bool]:
        """Read a list of calls after its opener, of which the flags say how much was there."""
        cursor, first = self.cursor, self._call.site.position
        outcome = yield from self._attempt(syntax, is_intact, is_marked)
        if not outcome:
            self._is_text_until = max(self._is_text_until, cursor.position * self._call.has_begun)
            return outcome is None
        while outcome:
            start = cursor.position
            if self._unconfirmed is None:
                self.undecided_from = start
            outcome = yield from self._read_next(syntax, start)
        if outcome is None:
            return True
        cursor.move_to(start)
        is_closed = yield from self._close(syntax)
        if self._unconfirmed is not None:
            # Without any closing marker to ask for, the calls must make up the whole answer.
            is_whole = at_start and not _TAG.search(syntax.tail + syntax.close)
            if not (is_closed or (is_whole and (yield from at_end(cursor)))):
                self._is_text_until = max(first, cursor.position)
                return False
            self._confirm()
        return True

    def _read_next(self, syntax: CallSyntax, start: int) -> Reading[bool | None]:
        """Read a call that follows another. The result is that of `_attempt`."""
        cursor = self.cursor
        for separator in (syntax.separator, ",", ";"):
            if separator and separator.strip() and (yield from loosely(cursor, separator)):
                yield from repeats(cursor, separator)
                break
        entry, self._is_meant = cursor.position, False
        others = (s for s in self.format.syntaxes if s is not syntax and s.open == syntax.open)
        for each in (syntax, *others):
            self._call = _Call(CallSite(start, each, is_first=False), starts_line=True)
            outcome = yield from self._attempt(each, is_intact=True, is_marked=True)
            if outcome is not False:
                return outcome
            cursor.move_to(entry)
        style = syntax.arguments
        if isinstance(style, Markup) and len(style.before_key) > 1:  # The call has lost its head.
            self._is_meant |= yield from sees(cursor, cursor.marker(style.before_key))
        # A new list of calls is not a damaged call of this one.
        is_new = syntax.open.strip() and (yield from sees_any(cursor, words(syntax.open)[:1]))
        if self._unconfirmed is not None or (is_new and not self._is_meant):
            return False
        site = CallSite(start, syntax, is_first=False)
        markers = syntax.opening_markers if syntax.trigger("") else ()
        return None if (yield from self._abandon_unreadable(site, True, markers)) else False

    def _attempt(
        self, syntax: CallSyntax, is_intact: bool, is_marked: bool
    ) -> Reading[bool | None]:
        """Read one call. Return False if there is none, and None if it was abandoned as text."""
        call = self._call
        try:
            yield from self._read_call(syntax, is_intact, is_marked)
        except MalformedError:
            if self._unconfirmed is not None:
                return False
            if not (call.has_begun or (call.unsent and call.is_meant)):
                self._is_meant |= call.is_meant
                return False
            self.report(CallEvent("abandon", site=call.site))
            # This text is not searched again, since a marker inside its strings is not a call.
            self.write_text(self.cursor.since(call.site.position))
            return None
        self._emit(CallEvent("end", id=call.id))
        if _TAG.search(tail := syntax.frame[1]):
            self._confirm()
            if self._unconfirmed is None:
                self.undecided_from = self.cursor.position
            yield from repeats(self.cursor, tail)
        return True

    def _abandon_unreadable(
        self, site: CallSite, starts_line: bool, markers: tuple[str, ...] | None = None
    ) -> Reading[bool]:
        """Report text that no syntax can read if it was meant as a call, and pass its marker."""
        cursor, is_meant = self.cursor, self._is_meant
        for marker in self.format.opening_markers if markers is None else markers:
            if (starts_line or is_meant) and (yield from cursor.marker(marker)):
                yield from repeats(cursor, marker)
                break
        else:
            if not is_meant:
                return False
            yield from cursor.spaces()
            cursor.advance()
        if not cursor.cut_off:
            self.report(CallEvent("abandon", site=site))
        self.write_text(cursor.since(site.position))
        return True

    def _emit(self, event: CallEvent) -> None:
        (self.report if self._unconfirmed is None else self._unconfirmed.append)(event)

    def _confirm(self) -> None:
        events, self._unconfirmed = self._unconfirmed or (), None
        for event in events:
            self.report(event)

    def _read_call(self, syntax: CallSyntax, is_intact: bool, is_marked: bool) -> Reading[None]:
        cursor, call, (head, tail) = self.cursor, self._call, syntax.frame
        slots: dict[str, str] = {}
        # Only an offered name can show that a call starts where its opening marker is lost.
        is_unanchored = not (is_intact or is_marked) and head.lstrip().startswith(NAME)
        if is_unanchored and not (yield from sees_any(cursor, self.schemas)):
            raise MalformedError
        seen, is_empty = yield from self._head(syntax, slots)
        is_intact &= seen == units(head)
        has_tag = bool(_TAG.search("".join(seen or ())))
        call.is_marked = is_intact and (syntax.is_marked or has_tag)
        name = offered_name(slots.get(NAME, ""), self.schemas)
        call.id = slots.get(ID, "")
        is_opened = is_marked or not syntax.open.strip()
        call.is_meant = call.is_marked and is_opened and name in self.schemas
        if seen is None:
            raise MalformedError
        if not (is_intact or is_marked or has_tag):
            if cursor.position < self._is_text_until:
                raise MalformedError
            self._unconfirmed = []
        if syntax.envelope:
            yield from repeats(cursor, head)
            yield from self._envelope(syntax.envelope, syntax)
        else:
            self._set_name(name)
            yield from self._repeated_head(syntax)
            if not is_empty:
                yield from self._arguments(syntax)
        has_arguments = call.has_begun or bool(call.unsent)
        # Where the name is all there is, only the closing marker tells a call from a remark.
        is_doubtful = not has_arguments and not (is_intact and call.name in self.schemas)
        may_end = self._unconfirmed is None and not (is_doubtful and tail.strip())
        is_closed = (yield from self._tail(syntax, may_end=may_end, is_final=True)) or is_empty
        is_remark = is_doubtful and not (
            call.starts_line or syntax.envelope or len(words(head)) > 2
        )
        if is_remark or not (is_closed and call.name):
            raise MalformedError
        fragment, position = call.last or ("{}", cursor.position)
        self._write(fragment, position if call.has_begun else None)

    def _head(
        self, syntax: CallSyntax, slots: dict[str, str]
    ) -> Reading[tuple[tuple[str, ...] | None, bool]]:
        """Consume a head. Return the units that it had, and whether it is a self-closing tag."""
        cursor, head = self.cursor, syntax.frame[0]
        last = "".join(units(head)[-1:]).strip()
        is_tag = isinstance(syntax.arguments, Markup) and last.endswith(">") and SLOT.search(last)
        empty_tag = head.rstrip()[:-1] + "/>"
        if is_tag and (yield from cursor.marker(empty_tag, slots, names=self.schemas)):
            return units(head), True
        return (yield from loosely(cursor, head, slots, names=self.schemas)), False

    def _repeated_head(self, syntax: CallSyntax) -> Reading[None]:
        """Consume a second copy of the head's last marker, or of the head with the same name."""
        cursor = self.cursor
        yield from repeats(cursor, syntax.head)
        start = cursor.position
        slots: dict[str, str] = {}
        if not (yield from sees_any(cursor, "<[" + syntax.head.strip()[0].strip("{"))):
            return
        is_head = yield from loosely(cursor, syntax.head, slots, names=self.schemas)
        if not (is_head and offered_name(slots[NAME], self.schemas) == self._call.name):
            cursor.move_to(start)

    def _set_name(self, written: object) -> None:
        call = self._call
        if not isinstance(written, str):
            raise MalformedError
        name = offered_name(written.strip(), self.schemas)
        # Without a marker, only a known name shows that this is a call. Other text is an answer,
        # which must not be held back.
        if call.name not in ("", name) or not (name in self.schemas or call.is_marked):
            raise MalformedError
        call.name = name

    def _write(self, fragment: str, position: int | None = None) -> None:
        call = self._call
        if not call.has_begun:
            call.unsent.append(fragment)
            if not call.name:
                return
            call.has_begun, fragment = True, "".join(call.unsent)
            self._emit(CallEvent("begin", call.name, site=call.site, id=call.id))
        if fragment:
            event = CallEvent("arguments", fragment, position or self.cursor.position)
            (self.report if self._unconfirmed is None else self._unconfirmed.append)(event)

    def _arguments(self, syntax: CallSyntax) -> Reading[None]:
        cursor, call, style = self.cursor, self._call, syntax.arguments
        schema, start = self.schemas.get(call.name, {}), cursor.position
        yield from cursor.spaces()
        if (yield from cursor.peek()) == "{":  # A grammar may fall back to JSON in any style.
            if not isinstance(style, Json):
                style = Json()
                call.site = call.site._replace(syntax=replace(syntax, arguments=style))
            reader = LiteralReader(
                cursor, self._write, style.quote, endings=call.site.syntax.endings
            )
            reader.missing.update(declared_keys([schema], schema))
            last = yield from reader.arguments()
        elif isinstance(style, Json):
            # A call may have no arguments at all. With no tail, the next call or the end shows it.
            cursor.move_to(start)
            is_followed = (yield from at_end(cursor)) or (yield from self._sees_next(syntax))
            if syntax.envelope or not (syntax.tail.strip() or (is_followed and call.is_meant)):
                raise MalformedError
            return
        elif isinstance(style, Markup):
            markup = MarkupReader(cursor, self._write, syntax, style, schema, self._rereads)
            last = yield from markup.members([schema], lambda: self._tail(syntax))
        else:
            last = yield from read_keywords(cursor, self._write, syntax, schema)
        call.last = last, cursor.position

    def _tail(
        self, syntax: CallSyntax, *, may_end: bool = True, is_final: bool = False
    ) -> Reading[bool]:
        """Consume the markup after a call's arguments. Do not move if it is not here.

        `is_final` says that the arguments are over, so that this cannot be part of a value.
        """
        cursor, start, tail = self.cursor, self.cursor.position, syntax.frame[1]
        if is_final and not tail.lstrip().startswith("}"):
            has_extra = yield from cursor.marker("}")
            # If a member follows the extra brace, it was an earlier one that closed too much.
            if has_extra and (yield from sees(cursor, cursor.marker(',"'))):
                return False
        if is_final and not tail.strip() and not syntax.envelope:
            return not (yield from sees(cursor, cursor.marker(',"')))
        expected = units(tail)
        seen = yield from loosely(cursor, tail, may_end=may_end)
        if seen is not None and seen[-1:] == expected[-1:]:
            return True
        # Models forget the last closing marker when they go on, or write another format's.
        if seen is None and (tail.strip() == "}" or isinstance(syntax.arguments, Markup)):
            seen = ()
        if seen is not None:
            has_inner = is_final and may_end and _TAG.search("".join(seen))
            if (yield from self._foreign_marker(closes=True)) or has_inner:
                return True
            if may_end and (yield from self._sees_next(syntax)):
                return True
        cursor.move_to(start)
        return False

    def _sees_next(self, syntax: CallSyntax) -> Reading[bool]:
        """Whether another call, or the end of the list, is next."""
        cursor, start = self.cursor, self.cursor.position
        found = bool(syntax.close.strip()) and (yield from cursor.marker(syntax.close))
        if not found:
            yield from cursor.marker(syntax.separator or "")
            first = SLOT.split(syntax.head)[0]
            found = bool(first.strip()) and (yield from cursor.marker(first))
        if not found and syntax.envelope:
            found = yield from cursor.marker(f'{{"{syntax.envelope.name_key}"')
        cursor.move_to(start)
        return found

    def _close(self, syntax: CallSyntax) -> Reading[bool]:
        """Consume what there is of the markup after the calls. Return whether it had a marker."""
        cursor, has_marker = self.cursor, False
        for unit in units(syntax.close):
            if (yield from cursor.marker(unit)):
                has_marker |= bool(_TAG.search(unit))
                yield from cursor.marker(unit)
        if has_marker:
            yield from cursor.marker(syntax.close)
        else:
            yield from cursor.marker(syntax.close, may_end=True)
        return (yield from self._foreign_marker(closes=True)) or has_marker

    def _foreign_marker(self, *, closes: bool = False) -> Reading[bool]:
        """Consume a marker that opens or closes a call in some other format."""
        cursor, start = self.cursor, self.cursor.position
        if (yield from cursor.marker("<")):
            marker = f"<{(yield from cursor.run(_MARKER_TEXT, 64))}>"
            is_closing = marker.startswith("</") or "end" in marker.lower()
            cursor.move_to(start)
            if is_call_marker(marker) and is_closing == closes:
                return (yield from cursor.marker(marker))
        return False

    def _envelope(self, envelope: Envelope, syntax: CallSyntax) -> Reading[None]:
        cursor, call = self.cursor, self._call
        if not (yield from cursor.marker("{")):
            raise MalformedError
        if call.is_marked:  # Some templates show their example with doubled braces.
            yield from cursor.marker("{")
        while not (yield from cursor.marker("}")):
            key = yield from self._whole(LiteralReader.key)
            if not (yield from cursor.marker(":")):
                raise MalformedError
            is_known = key in envelope.keys or key in (*_OTHER_KEYS, *_ARGUMENT_KEYS, "name")
            call.is_meant |= call.is_marked and is_known
            if key in (envelope.name_key, "name"):
                self._set_name((yield from self._whole(LiteralReader.value)))
            elif key in (envelope.arguments_key, *_ARGUMENT_KEYS) and not call.last:
                yield from self._enveloped_arguments(syntax)
            elif is_known or (call.last and not self._is_argument(key)):
                value = yield from self._whole(LiteralReader.value)
                members = (syntax.head + syntax.tail).replace(" ", "")
                if isinstance(value, str) and f'"{key}":"{ID}"' in members:
                    call.id = value
            else:
                raise MalformedError
            # After the arguments, the last brace may be missing.
            if call.last and call.name and not (yield from sees(cursor, self._next_key())):
                has_brace = (yield from cursor.marker(",}")) or (yield from cursor.marker("}"))
                if not (has_brace or (yield from self._may_lack_brace(syntax))):
                    raise MalformedError
                return
            yield from cursor.marker(",")

    def _next_key(self) -> Reading[bool]:
        return (yield from self.cursor.marker(",")) and not (yield from sees_any(self.cursor, "{}"))

    def _may_lack_brace(self, syntax: CallSyntax) -> Reading[bool]:
        cursor = self.cursor
        if syntax.frame[1].strip() or (yield from at_end(cursor)):
            return True  # The tail is looked for next.
        return (yield from self._sees_next(syntax)) or (yield from sees_any(cursor, "]"))

    def _is_argument(self, key: object) -> bool:
        """Whether a key outside the arguments is one of the tool's, so that a brace came early."""
        schema = self.schemas.get(self._call.name, {})
        return key in declared_keys([schema], schema)

    def _enveloped_arguments(self, syntax: CallSyntax) -> Reading[None]:
        yield from self.cursor.spaces()
        if (yield from self.cursor.peek()) not in ('"', "n", "N"):
            yield from self._arguments(syntax)
            return
        # Some models copy the API, where arguments are a string.
        arguments = as_json(str((yield from self._whole(LiteralReader.value)) or "{}")) or ""
        if not arguments.startswith("{"):
            raise MalformedError
        self._call.last = arguments, self.cursor.position

    def _whole(self, read: Callable[[LiteralReader], Reading[None]]) -> Reading[object]:
        parts: list[str] = []
        yield from self.cursor.spaces()
        yield from read(LiteralReader(self.cursor, parts.append))
        value: object = json.loads("".join(parts), parse_int=float)
        return value
