"""The output file. It is also the only record of what has been done, so the two cannot differ.

Each result is appended as it comes. Its id holds a mark of the job and the number of its line.
"""

import re
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from pydantic_core import from_json, to_json

from endturn.batches.requests import Line

_START = b'{"id":"batch_req_'
_SUCCESS = b',"error":null}\n'


class Outcome(NamedTuple):
    status: int
    body: Any
    request_id: str = ""
    ignored: Sequence[str] = ()

    @property
    def error_code(self) -> str | None:
        if self.status == 200:
            return None
        error = self.body["error"]
        return str(error.get("code") or error["details"]["error_code"])


class ForeignResultsError(Exception):
    """The file holds something other than this job's results."""


class Results:
    def __init__(self, file: BinaryIO, mark: str, last_number: int) -> None:
        """Takes up what an earlier run left in the file. Everything here blocks."""
        self.done = bytearray(last_number + 1)
        self.completed = self.failed = 0
        self._file = file
        self._mark = mark
        self._offsets = array("q", [0]) * (last_number + 1)
        self._size = 0
        ours = re.compile(re.escape(_START + mark.encode()) + rb'_(\d+)"')
        file.seek(0)
        for raw in file:
            if not raw.endswith(b"\n") and _START.startswith(raw.rstrip(b"\0")[: len(_START)]):
                break  # A kill or a power cut tore it.
            if not (found := ours.match(raw)) or int(found[1]) > last_number:
                raise ForeignResultsError
            self._count(int(found[1]), raw)
        file.truncate(self._size)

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
        # ASCII only, since some readers also break lines at U+2028 and U+0085.
        raw = to_json(result, ensure_ascii=True) + b"\n"
        self._file.seek(self._size)
        self._file.write(raw)
        self._file.flush()
        self._count(line.number, raw)

    def in_order(self) -> Iterator[bytes]:
        for number, offset in enumerate(self._offsets):
            if self.done[number]:
                self._file.seek(offset)
                yield self._file.readline()

    def _count(self, number: int, raw: bytes) -> None:
        if not self.done[number]:
            self.completed += is_success(raw)
            self.failed += not is_success(raw)
        self.done[number], self._offsets[number] = 1, self._size
        self._size += len(raw)


def is_success(raw: bytes) -> bool:
    return raw.endswith(_SUCCESS)


def body_of(raw: bytes) -> Any:
    return from_json(raw)["response"]["body"]
