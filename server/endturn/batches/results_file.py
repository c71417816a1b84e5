"""The output file of `endturn batch`, to which each result is appended as it comes."""

import asyncio
import os
import re
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from pydantic_core import from_json

from endturn.batches.requests import Line, Survey
from endturn.batches.results import Outcome, Results, is_success
from endturn.store.results import State

_START = b'{"id":"batch_req_'


class ForeignResultsError(Exception):
    """The file holds something other than this job's results."""


class OtherSettingsError(ForeignResultsError):
    """The file holds results for these requests that were made under other settings."""


class ResultsFile(Results):
    """Keeps results in a file, which one thread writes."""

    def __init__(self, file: BinaryIO, survey: Survey, name: str, fingerprint: str = "") -> None:
        """Load what an earlier run left in the file. This blocks.

        Those results must be for the same requests, `name` and `fingerprint` of the settings.
        """
        super().__init__(survey, name, fingerprint)
        self._file = file
        self._offsets = array("q", [0]) * len(self.states)
        self._size = 0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="endturn-results")
        ours = re.compile(re.escape(_START + self._mark.encode()) + rb'([0-9a-f]*)_(\d+)"')
        file.seek(0)
        for raw in file:
            if not raw.endswith(b"\n") and _START.startswith(raw.rstrip(b"\0")[: len(_START)]):
                break  # A kill or a power cut left this last line incomplete.
            if not (found := ours.match(raw)) or int(found[2]) > survey.last_number:
                raise ForeignResultsError
            # The first release wrote no fingerprint, so its results are taken on trust.
            if found[1] and found[1].decode() != fingerprint:
                raise OtherSettingsError
            self._note(int(found[2]), _status_of(raw), len(raw))
        file.truncate(self._size)

    async def add(self, *ended: tuple[Line, Outcome]) -> None:
        await asyncio.wrap_future(self._thread.submit(self._append, ended))

    async def aclose(self) -> None:
        """Wait for the last write, after which the file may be read or closed."""
        await asyncio.to_thread(self._thread.shutdown)

    def in_order(self) -> Iterator[bytes]:
        """Yield each line's latest result in the input's order, an unfinished line's error too."""
        for number, offset in enumerate(self._offsets):
            if self.states[number]:
                self._file.seek(offset)
                yield self._file.readline()

    def _append(self, ended: Sequence[tuple[Line, Outcome]]) -> None:
        for line, outcome in ended:
            raw = self._encode(line, outcome)
            try:
                # A failed write may have left a part behind.
                if self._file.seek(0, os.SEEK_END) != self._size:
                    self._file.seek(self._file.truncate(self._size))
                self._file.write(raw)
                self._file.flush()
            except OSError as error:
                reason = f"A result could not be written: {error.strerror}."
                raise OSError(error.errno, reason) from None
            self._note(line.number, outcome.status, len(raw))

    def _note(self, number: int, status: int, size: int) -> None:
        self._count(number, State.after(status))
        self._offsets[number] = self._size
        self._size += size


def _status_of(raw: bytes) -> int:
    try:
        return 200 if is_success(raw) else int(from_json(raw)["response"]["status_code"])
    except (ValueError, LookupError, TypeError):
        raise ForeignResultsError from None
