"""One file of requests on its way to one file of results."""

import asyncio
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, Self, TypeVar

from endturn.batches.requests import Line, Requests, Survey
from endturn.batches.results import Outcome, Results, State
from endturn.batches.retries import PAUSES, Retrier, Send
from endturn.core.concurrency import gather, in_thread
from endturn.core.errors import RequestError, UnavailableError
from endturn.dialects.errors import openai_error

T = TypeVar("T")

_LINES_A_READ = 16


class UnfinishedError(UnavailableError):
    """Some lines met an outage, a rate limit or a failed model. Another run does them again."""


class Job:
    def __init__(
        self, requests: Requests, survey: Survey, output: BinaryIO, name: str, fingerprint: str = ""
    ) -> None:
        """Takes up the results in `output`, and blocks.

        They must be of these requests, this `name` and this `fingerprint` of the settings.
        """
        mark = hashlib.sha256(f"{survey.digest} {name}".encode()).hexdigest()[:16]
        self.total = survey.total
        self.results = Results(output, mark, fingerprint, survey.last_number)
        self._requests = requests
        self._survey = survey
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="endturn-batch")

    @classmethod
    async def open(cls, requests: Requests, output: BinaryIO, name: str) -> Self:
        """Raises `InputError` for a file that holds no requests, before `output` is touched."""
        return await in_thread(lambda: cls(requests, requests.survey(), output, name))

    @property
    def remaining(self) -> int:
        """How many lines are not done."""
        return self.total - self.results.completed - self.results.failed

    async def run(self, send: Send, concurrency: int, pauses: Sequence[float] = PAUSES) -> None:
        """Do the lines that are not done. A slow one holds up no other.

        Raises `UnfinishedError` if some are left, and `InputError` if the input has changed.
        """
        retrier = Retrier(send, pauses)
        # Lines that failed in an earlier run come last, so that they cannot keep out the others.
        states = bytes(self.results.states)
        lines = itertools.chain(
            self._lines(states, State.MISSING), self._lines(states, State.UNFINISHED)
        )
        queue: asyncio.Queue[Line | None] = asyncio.Queue(_LINES_A_READ)

        async def read() -> None:
            while some := await self.on_disk(lambda: [*itertools.islice(lines, _LINES_A_READ)]):
                for line in some:
                    await queue.put(line)
            for _ in range(concurrency):
                await queue.put(None)

        async def work() -> None:
            while line := await queue.get():
                if outcome := _refusal(line.error) if line.error else await retrier.send(line):
                    await self.on_disk(self.results.add, line, outcome)

        await gather([read(), *(work() for _ in range(concurrency))])
        await self.on_disk(self._requests.check, self._survey)
        if self.remaining:
            count = f"{self.remaining} of {self.total} lines are not done"
            raise UnfinishedError(f"{count}. The last failure was: {retrier.last_failure}")

    async def refuse_remaining(self, error: RequestError) -> None:
        """Give this error to each line that has no result. An unfinished line keeps its own."""

        def refuse() -> None:
            for line in self._lines(self.results.states, State.MISSING):
                self.results.add(line, _refusal(error))

        await self.on_disk(refuse)

    async def on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        """After all earlier work on the two files."""
        return await asyncio.wrap_future(self._disk.submit(work, *arguments))

    async def aclose(self) -> None:
        """The files may be closed once this returns."""
        await asyncio.to_thread(self._disk.shutdown)

    def _lines(self, states: Sequence[int], wanted: State) -> Iterator[Line]:
        return self._requests.lines(self._survey, lambda number: states[number] == wanted)


def _refusal(error: RequestError) -> Outcome:
    return Outcome(error.status, openai_error(error))
