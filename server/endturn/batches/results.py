"""A job's results, which are also the only record of which lines are done.

A result is one line of JSON. Its id holds a hash of the job, the fingerprint of the settings and
the number of its line. A line's later result replaces an earlier one.
"""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from endturn.batches.requests import Line, Survey
from endturn.store.results import State

_SUCCESS = b',"error":null}\n'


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


class Results(ABC):
    """Tracks each line's state. A subclass keeps the results in a file or in the store."""

    def __init__(self, survey: Survey, name: str, fingerprint: str = "") -> None:
        self.states = bytearray(survey.last_number + 1)
        """The `State` of each line, by its number."""
        self._counts = Counter[int]()
        self._mark = hashlib.sha256(f"{survey.digest} {name}".encode()).hexdigest()[:16]
        self._fingerprint = fingerprint

    @property
    def completed(self) -> int:
        return self._counts[State.COMPLETED]

    @property
    def failed(self) -> int:
        return self._counts[State.FAILED]

    @property
    def unfinished(self) -> int:
        return self._counts[State.UNFINISHED]

    @abstractmethod
    async def add(self, *ended: tuple[Line, Outcome]) -> None:
        """Keep the lines' results. Once this returns, they survive the death of the process."""

    def _encode(self, line: Line, outcome: Outcome) -> bytes:
        response = {"status_code": outcome.status, "request_id": outcome.request_id}
        if outcome.ignored:
            response["ignored"] = outcome.ignored
        result = {
            "id": f"batch_req_{self._mark}{self._fingerprint}_{line.number}",
            "custom_id": line.custom_id,
            "response": response | {"body": outcome.body},
            "error": None,
        }
        if code := outcome.error_code:
            message = outcome.body["error"]["message"]
            result["error"] = {"code": code, "message": message, "line": line.number}
        # Results are ASCII, since some readers also break lines at U+2028 and U+0085.
        return to_json(result, ensure_ascii=True) + b"\n"

    def _count(self, number: int, state: State) -> None:
        self._counts[self.states[number]] -= 1
        self._counts[state] += 1
        self.states[number] = state


def is_success(raw: bytes) -> bool:
    return raw.endswith(_SUCCESS)


def body_of(raw: bytes) -> Any:
    return from_json(raw)["response"]["body"]
