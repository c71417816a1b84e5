"""The output file, which is also the only record of which lines are done.

Each result is appended as it comes. Its id holds a hash of the job, the fingerprint of the settings
and the number of its line. A line's later result replaces an earlier one.
"""

import os
import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, BinaryIO, NamedTuple

from pydantic_core import from_json, to_json

from endturn.batches.requests import Line

_START = b'{"id":"batch_req_'
_SUCCESS = b',"error":null}\n'


class State(IntEnum):
    """How far a line has come."""

    MISSING = 0
    COMPLETED = 1
    FAILED = 2
    """It was refused, and would be refused again."""
    UNFINISHED = 3
    """It met an outage, a rate limit or a failed model, so it is still to be done."""

    @classmethod
    def after(cls, status: int) -> "State":
        if status == 200:
            return cls.COMPLETED
        return cls.UNFINISHED if status == 429 or status >= 500 else cls.FAILED


class Outcome(NamedTuple):
    """The reply to one attempt at a line."""

    status: int
    body: Any
    request_id: str = ""
    ignored: Sequence[str] = ()
    retry_after: float = 0
    """The seconds that a failure asks us to wait."""

    @property
    def is_final(self) -> bool:
        return State.after(self.status) != State.UNFINISHED

    @property
    def error_code(self) -> str | None:
        if self.status == 200:
            return None
        error = self.body["error"]
        return str(error.get("code") or error["details"]["error_code"])


class ForeignResultsError(Exception):
    """The file holds something other than this job's results."""


class OtherSettingsError(ForeignResultsError):
    """The file holds results for these requests that were made under other settings."""


class Results:
    """Appends to an output file and tracks each line's state. Every method blocks."""

    def __init__(self, file: BinaryIO, mark: str, fingerprint: str, last_number: int) -> None:
        """Load what an earlier run left in the file. `mark` is the hash of the job."""
        self.states = bytearray(last_number + 1)
        """The `State` of each line, by its number."""
        self._counts = Counter[int]()
        self._file = file
        self._mark = mark + fingerprint
        self._offsets = array("q", [0]) * (last_number + 1)
        self._size = 0
        ours = re.compile(re.escape(_START + mark.encode()) + rb'([0-9a-f]*)_(\d+)"')
        file.seek(0)
        for raw in file:
            if not raw.endswith(b"\n") and _START.startswith(raw.rstrip(b"\0")[: len(_START)]):
                break  # A kill or a power cut left this last line incomplete.
            if not (found := ours.match(raw)) or int(found[2]) > last_number:
                raise ForeignResultsError
            # The first release wrote no fingerprint, so its results are taken on trust.
            if found[1] and found[1].decode() != fingerprint:
                raise OtherSettingsError
            self._count(int(found[2]), _status_of(raw), len(raw))
        file.truncate(self._size)

    @property
    def completed(self) -> int:
        return self._counts[State.COMPLETED]

    @property
    def failed(self) -> int:
        return self._counts[State.FAILED]

    @property
    def unfinished(self) -> int:
        return self._counts[State.UNFINISHED]

    def add(self, line: Line, outcome: Outcome) -> None:
        response = {"status_code": outcome.status, "request_id": outcome.request_id}
        if outcome.ignored:
            response["ignored"] = outcome.ignored
        result = {
            "id": f"batch_req_{self._mark}_{line.number}",
            "custom_id": line.custom_id,
            "response": response | {"body": outcome.body},
            "error": None,
        }
        if code := outcome.error_code:
            message = outcome.body["error"]["message"]
            result["error"] = {"code": code, "message": message, "line": line.number}
        # Results are ASCII, since some readers also break lines at U+2028 and U+0085.
        raw = to_json(result, ensure_ascii=True) + b"\n"
        try:
            if self._file.seek(0, os.SEEK_END) != self._size:  # A failed write left a part behind.
                self._file.seek(self._file.truncate(self._size))
            self._file.write(raw)
            self._file.flush()
        except OSError as error:
            raise OSError(
                error.errno, f"A result could not be written: {error.strerror}."
            ) from None
        self._count(line.number, outcome.status, len(raw))

    def in_order(self) -> Iterator[bytes]:
        """Yield each line's latest result in the input's order, an unfinished line's error too."""
        for number, offset in enumerate(self._offsets):
            if self.states[number]:
                self._file.seek(offset)
                yield self._file.readline()

    def _count(self, number: int, status: int, size: int) -> None:
        state = State.after(status)
        self._counts[self.states[number]] -= 1
        self._counts[state] += 1
        self.states[number], self._offsets[number] = state, self._size
        self._size += size


def _status_of(raw: bytes) -> int:
    try:
        return 200 if is_success(raw) else int(from_json(raw)["response"]["status_code"])
    except (ValueError, LookupError, TypeError):
        raise ForeignResultsError from None


def is_success(raw: bytes) -> bool:
    return raw.endswith(_SUCCESS)


def body_of(raw: bytes) -> Any:
    return from_json(raw)["response"]["body"]
