"""The lines of an input file, read one at a time."""

import codecs
import hashlib
from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from pydantic_core import from_json

from endturn.errors import RequestError, missing, shorten
from endturn.objections import indispensable
from endturn.tasks import stop_if_abandoned

_KEYS = ("custom_id", "method", "url", "body")
# Parsing takes memory by the value, and 32 MiB of empty lists would take a gigabyte.
_MOST_VALUES = 2**22


class Line(NamedTuple):
    number: int
    """From 1, with blank lines counted."""
    custom_id: Any = None
    url: str = ""
    body: dict[str, Any] = {}  # noqa: RUF012
    ignored: tuple[str, ...] = ()
    error: RequestError | None = None


@dataclass(frozen=True, slots=True)
class Survey:
    """What one pass over the file finds, in a few bytes a line."""

    digest: str
    total: int
    last_number: int
    repeats: set[int]
    """The lines whose `custom_id` an earlier one has."""


class Requests:
    def __init__(self, file: BinaryIO, urls: Collection[str], max_line_bytes: int) -> None:
        """Everything here blocks."""
        self._file = file
        self._urls = urls
        self._limit = max_line_bytes

    def survey(self) -> Survey:
        self._file.seek(0)
        digest = hashlib.file_digest(self._file, "sha256").hexdigest()  # type: ignore[call-overload]
        numbers, hashes, total, last = array("q"), array("q"), 0, 0
        for line in self.lines(bytearray(), set()):
            stop_if_abandoned()
            total, last = total + 1, line.number
            if line.custom_id is not None:
                numbers.append(line.number)
                hashes.append(hash(repr(line.custom_id)))
        _, firsts = np.unique(hashes, return_index=True)
        return Survey(digest, total, last, set(np.delete(numbers, firsts).tolist()))

    def lines(self, done: bytearray, repeats: set[int]) -> Iterator[Line]:
        """Those that are not `done`, which has a flag for each number."""
        self._file.seek(0)
        for number, raw in enumerate(iter(self._read_line, b""), start=1):
            if (number < len(done) and done[number]) or not raw.strip():
                continue
            fields: dict[str, Any] = {}
            try:
                fields = self._parse(raw)
                if number in repeats:
                    reason = "an earlier line has it too."
                    raise RequestError("custom_id", reason, code="duplicate_custom_id")
                yield self._line(number, fields)
            except RequestError as error:
                yield Line(number, fields.get("custom_id"), error=error.with_traceback(None))

    def _read_line(self) -> bytes:
        raw = rest = self._file.readline(self._limit + 1)
        while len(rest) > self._limit and not rest.endswith(b"\n"):
            rest = self._file.readline(self._limit + 1)
        return raw.removeprefix(codecs.BOM_UTF8) or raw

    def _parse(self, raw: bytes) -> dict[str, Any]:
        if len(raw) > self._limit or sum(map(raw.count, (b",", b"[", b"{"))) > _MOST_VALUES:
            reason = f"The line is too large; the limit is {self._limit} bytes (--max-body-bytes)."
            raise RequestError(None, reason, code="limit_exceeded")
        try:
            value = from_json(raw.strip(), allow_inf_nan=False)
        except ValueError as error:
            raise _not_an_object(str(error).replace("line 1 ", "")) from None
        if not isinstance(value, dict):
            raise _not_an_object("it is another kind of value")
        return value

    def _line(self, number: int, fields: dict[str, Any]) -> Line:
        others = tuple(shorten(key) for key in fields if key not in _KEYS)[:32]
        for key, kind, what in (
            ("custom_id", str | int, "a string"),
            ("url", str, "a string"),
            ("body", dict, "an object"),
        ):
            if key not in fields:
                raise missing(key, key, others)
            if not isinstance(fields[key], kind):
                raise RequestError(key, f"must be {what}.")
        if str(fields.get("method", "POST")).upper() != "POST":
            raise RequestError("method", "must be POST.")
        if (url := "/" + fields["url"].strip("/ ")) not in self._urls:
            raise RequestError("url", f"must be {' or '.join(self._urls)}.", code="invalid_url")
        if fields["body"].get("stream") not in (None, False):
            raise indispensable("stream", "a batch's results come whole. Remove it.")
        return Line(number, fields["custom_id"], url, fields["body"], others)


def _not_an_object(why: str) -> RequestError:
    reason = f"Each line must be one JSON object in UTF-8, and this is not: {why}."
    return RequestError(None, reason, code="invalid_json")
