"""The lines of an input file, read one at a time."""

import codecs
import hashlib
import itertools
import zlib
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from pydantic_core import from_json

from endturn.batches.order import Order, Sorter
from endturn.core.concurrency import stop_if_abandoned
from endturn.core.errors import RequestError, missing, shorten
from endturn.core.objections import unsupported_error

_KEYS = ("custom_id", "method", "url", "body")
# Parsing takes memory for each value: 32 MiB of empty lists would take a gigabyte.
_MAX_VALUES = 2**22
# A file is refused whole once its lines that are not requests outnumber the others by this many.
_MAX_JUNK = 100
_JUNK_CODES = ("invalid_json", "missing_parameter")
# A file may name any number of models that do not exist, and their names may have any length.
_MAX_MODELS = _MAX_NAME_LENGTH = 256


class InputError(RequestError):
    """The input file as a whole cannot be run."""


class Line(NamedTuple):
    """One request of the input file, or the error that makes the line unusable."""

    number: int
    """The line's number, from 1, with blank lines counted."""
    custom_id: Any = None
    url: str = ""
    body: dict[str, Any] = {}  # noqa: RUF012
    ignored: tuple[str, ...] = ()
    error: RequestError | None = None
    blocks: int = 0
    """The length of its prompt, in the blocks of `order.py`."""
    shared: int = 0
    """How many of those blocks a line that runs earlier has too."""

    @property
    def model(self) -> str:
        """The name of its model, which is empty if it names none."""
        return str(self.body.get("model") or "")


@dataclass(frozen=True, slots=True)
class Survey:
    """What one pass over the file finds, in a few bytes a line."""

    digest: str
    repeats: set[int]
    """The lines whose `custom_id` an earlier one has."""
    numbers: Sequence[int]
    """The number of each line that is not blank. The fields below have the same indexes."""
    offsets: Sequence[int]
    checksums: Sequence[int]
    """These show a change to the file."""
    order: Order
    models: set[str]
    """The first few hundred values of `Line.model`."""

    @property
    def total(self) -> int:
        return len(self.numbers)

    @property
    def last_number(self) -> int:
        return self.numbers[-1]


class Requests:
    """Reads an input file. Every method blocks."""

    def __init__(self, file: BinaryIO, urls: Collection[str], max_line_bytes: int) -> None:
        self._file = file
        self._urls = urls
        self._limit = max_line_bytes

    def survey(self) -> Survey:
        """Read the whole file once. Raises `InputError` if it is not a file of requests."""
        with closing(Sorter()) as sorter:
            return self._survey(sorter)

    def lines(self, survey: Survey, is_wanted: Callable[[int], bool]) -> Iterator[Line]:
        """Yield the wanted lines in the order to run them. Raises at one that has changed."""
        order = survey.order
        for index in order.indexes:
            if is_wanted(number := survey.numbers[index]):
                self._file.seek(survey.offsets[index])
                if zlib.crc32(raw := self._read_line(), number) != survey.checksums[index]:
                    raise _changed()
                line = self._read(number, raw, is_repeat=number in survey.repeats)
                yield line._replace(blocks=order.blocks[index], shared=order.shared[index])

    def check(self, survey: Survey) -> None:
        """Raise `InputError` if the file has changed since the survey."""
        found = (zlib.crc32(raw, number) for number, _, raw in self._raw_lines())
        if any(now != then for now, then in itertools.zip_longest(found, survey.checksums)):
            raise _changed()

    def _survey(self, sorter: Sorter) -> Survey:
        self._file.seek(0)
        digest = hashlib.file_digest(self._file, "sha256").hexdigest()  # type: ignore[call-overload]
        numbers, offsets, hashes, checksums = array("q"), array("q"), array("q"), array("I")
        first_bad: tuple[Line, bytes] | None = None
        models: set[str] = set()
        good = junk = 0
        for number, offset, raw in self._raw_lines():
            line = self._read(number, raw, is_repeat=False)
            checksums.append(zlib.crc32(raw, number))
            numbers.append(number)
            offsets.append(offset)
            hashes.append(number if line.custom_id is None else hash(repr(line.custom_id)))
            sorter.add(line.url, line.body)
            if not line.error:
                good += 1
                if len(models) < _MAX_MODELS and len(line.model) <= _MAX_NAME_LENGTH:
                    models.add(line.model)
                continue
            first_bad = first_bad or (line, raw)
            junk += line.error.code in _JUNK_CODES
            # The last item of an array may pass for a line, since no comma follows it.
            if junk > len(checksums) - junk + _MAX_JUNK or (not good and raw.strip() == b"["):
                raise _not_requests(*first_bad)
        if not first_bad and not good:
            raise InputError(None, "The input file has no requests.", code="empty_file")
        if first_bad and not good:
            raise _not_requests(*first_bad)
        repeats = {numbers[index] for index in _repeated(hashes)}
        del hashes  # Sorting needs the room.
        return Survey(digest, repeats, numbers, offsets, checksums, sorter.order(), models)

    def _raw_lines(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield the number, offset and bytes of each line that is not blank."""
        offset = self._file.seek(0)
        for number, raw in enumerate(iter(self._read_line, b""), start=1):
            stop_if_abandoned()
            if raw.strip():
                yield number, offset, raw
            offset = self._file.tell()

    def _read(self, number: int, raw: bytes, *, is_repeat: bool) -> Line:
        fields: dict[str, Any] = {}
        try:
            fields = self._parse(raw)
            if is_repeat:
                reason = "an earlier line has the same id. Make each one unique."
                raise RequestError("custom_id", reason, code="duplicate_custom_id")
            return self._line(number, fields)
        except RequestError as error:
            return Line(number, fields.get("custom_id"), error=error.with_traceback(None))

    def _read_line(self) -> bytes:
        raw = rest = self._file.readline(self._limit + 1)
        while len(rest) > self._limit and not rest.endswith(b"\n"):
            rest = self._file.readline(self._limit + 1)
        return raw.removeprefix(codecs.BOM_UTF8) or raw

    def _parse(self, raw: bytes) -> dict[str, Any]:
        if len(raw) > self._limit or sum(map(raw.count, (b",", b"[", b"{"))) > _MAX_VALUES:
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
            raise unsupported_error("stream", "a batch's results are not streamed. Remove it.")
        return Line(number, fields["custom_id"], url, fields["body"], others)


def _repeated(values: Sequence[int]) -> Iterator[int]:
    """Yield the index of each value that came before, in a third of `np.unique`'s memory."""
    indexes = np.argsort(values, kind="stable")
    ordered = np.asarray(values)[indexes]
    yield from indexes[1:][ordered[1:] == ordered[:-1]]


def _not_requests(line: Line, raw: bytes) -> InputError:
    """Name the file's format, from the first of its lines that is not a request."""
    assert line.error
    start = raw.strip()[:200]
    if start.startswith(b"\x1f\x8b"):
        cause = "It is compressed with gzip. Unpack it."
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in start:
        cause = "It is in UTF-16, UTF-32 or a binary format. Save it as text in UTF-8."
    elif start.startswith(b"["):
        cause = "It is a JSON array. Put each item on a line of its own, as jq -c '.[]' does."
    elif start == b"{":
        cause = "Its objects span several lines. Put each on one line, as jq -c . does."
    elif not start.startswith(b"{") and (b"," in start or b"\t" in start):
        cause = "It looks like CSV. Write each row as a JSON object with custom_id, url and body."
    else:
        cause = f"Line {line.number}: {line.error}"
    reason = f"The input file must have one request on each line (JSONL). {cause}"
    return InputError(None, reason, code=line.error.code)


def _changed() -> InputError:
    reason = "The input file was cut short or changed during the run."
    return InputError(None, reason, code="input_changed")


def _not_an_object(why: str) -> RequestError:
    reason = f"Each line must be one JSON object in UTF-8, and this is not: {why}."
    return RequestError(None, reason, code="invalid_json")
