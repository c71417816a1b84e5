"""One file of requests on its way to one file of results."""

import asyncio
import hashlib
import itertools
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, Self, TypeVar

from endturn.batches.requests import Line, Requests, Survey
from endturn.batches.results import Outcome, Results
from endturn.dialects.errors import openai_error
from endturn.errors import RequestError
from endturn.tasks import gather, in_thread

T = TypeVar("T")
Send = Callable[[Line], Awaitable[Outcome]]
"""It raises only if the whole job must stop. The line is then still to be done."""

_LINES_A_READ = 16


class Job:
    def __init__(self, requests: Requests, survey: Survey, results: Results) -> None:
        self.total = survey.total
        self.results = results
        self._requests = requests
        self._repeats = survey.repeats
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="endturn-batch")

    @classmethod
    async def open(cls, requests: Requests, output: BinaryIO, name: str) -> Self:
        """Results in the `output` count only if they are of these requests and this `name`."""
        survey = await in_thread(requests.survey)
        mark = hashlib.sha256(f"{survey.digest} {name}".encode()).hexdigest()[:16]
        return cls(requests, survey, await in_thread(Results, output, mark, survey.last_number))

    async def run(self, send: Send, concurrency: int) -> None:
        """Do the lines that have no result. A slow one holds up no other."""
        lines = self._remaining()
        queue: asyncio.Queue[Line | None] = asyncio.Queue(_LINES_A_READ)

        async def read() -> None:
            while some := await self.on_disk(lambda: [*itertools.islice(lines, _LINES_A_READ)]):
                for line in some:
                    await queue.put(line)
            for _ in range(concurrency):
                await queue.put(None)

        async def work() -> None:
            while line := await queue.get():
                outcome = _refusal(line.error) if line.error else await send(line)
                await self.on_disk(self.results.add, line, outcome)

        await gather([read(), *(work() for _ in range(concurrency))])

    async def refuse_remaining(self, error: RequestError) -> None:
        def refuse() -> None:
            for line in self._remaining():
                self.results.add(line, _refusal(error))

        await self.on_disk(refuse)

    async def on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        """After all earlier work on the two files."""
        return await asyncio.wrap_future(self._disk.submit(work, *arguments))

    async def aclose(self) -> None:
        """The files may be closed once this returns."""
        await asyncio.to_thread(self._disk.shutdown)

    def _remaining(self) -> Iterator[Line]:
        return self._requests.lines(self.results.done, self._repeats)


def _refusal(error: RequestError) -> Outcome:
    return Outcome(error.status, openai_error(error))
