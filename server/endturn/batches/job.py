"""Run one file of requests, keep their results, and retry the lines that may yet succeed."""

import asyncio
import itertools
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from endturn.batches.leaders import Leaders, Turn
from endturn.batches.requests import Line, Requests, Survey
from endturn.batches.results import Outcome, Results
from endturn.core.concurrency import gather
from endturn.core.errors import RequestError, UnavailableError
from endturn.dialects.errors import openai_error
from endturn.store.results import State

T = TypeVar("T")
Send = Callable[[Line], Awaitable[Outcome]]
"""Sends a line. It raises only if the whole job must stop, which leaves the line to be done."""

_PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0)
"""The seconds before each retry of a line, unless the failure asks for longer."""
_MAX_RETRY_SECONDS = 150
# A few lines in a row may fail for reasons of their own. More than this many mean an outage.
_MAX_FAILURES_IN_A_ROW = 32
_LINES_PER_READ = 16
_REFUSALS_AT_ONCE = 256


class UnfinishedError(UnavailableError):
    """Some lines met an outage, a rate limit or a failed model. Another run retries them."""


class Job:
    """One input file, which one thread reads, and its results."""

    def __init__(self, requests: Requests, survey: Survey, results: Results) -> None:
        """Resume from the `results` so far."""
        self.total = survey.total
        self.results = results
        self._requests = requests
        self._survey = survey
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="endturn-batch")

    @property
    def remaining(self) -> int:
        """How many lines are not done."""
        return self.total - self.results.completed - self.results.failed

    async def run(self, send: Send, concurrency: int, pauses: Sequence[float] = _PAUSES) -> None:
        """Send the lines that are not done, `concurrency` at a time, in the survey's order.

        Raises `UnfinishedError` if some are left, and `InputError` if the input has changed.
        """
        retrier = _Retrier(send, pauses)
        # Lines that failed in an earlier run come last, so that they cannot keep out the others.
        states = bytes(self.results.states)
        lines = itertools.chain(
            self._lines(states, State.MISSING), self._lines(states, State.UNFINISHED)
        )
        queue: asyncio.Queue[Line | None] = asyncio.Queue(_LINES_PER_READ)
        leaders, places = Leaders(), asyncio.Semaphore(concurrency)
        # A line that waits for its leader gives up its place, and the spare workers fill it.
        workers = 2 * concurrency

        async def read() -> None:
            while some := await self._on_disk(lambda: [*itertools.islice(lines, _LINES_PER_READ)]):
                for line in some:
                    await queue.put(line)
            for _ in range(workers):
                await queue.put(None)

        async def do(turn: Turn) -> None:
            line = turn.line
            outcome = _refusal(line.error) if line.error else await retrier.send(line)
            turn.end(outcome)
            if outcome:
                await self.results.add((line, outcome))

        async def work() -> None:
            while True:
                async with places:
                    if not (line := await queue.get()):
                        return
                    turn = leaders.turn_of(line)
                    if not turn.leader:
                        await do(turn)
                if turn.leader:
                    await turn.leader.wait()
                    async with places:
                        await do(turn)
                del line, turn  # A spare worker must not keep a body in memory.

        await gather([read(), *(work() for _ in range(workers))])
        await self._on_disk(self._requests.check, self._survey)
        if self.remaining:
            count = f"{self.remaining} of {self.total} lines are not done"
            raise UnfinishedError(f"{count}. The last failure was: {retrier.last_failure}")

    async def refuse_remaining(self, error: RequestError) -> None:
        """Give this error to each line that has no result. An unfinished line keeps its own."""
        lines = self._lines(self.results.states, State.MISSING)
        # The bodies are dropped, since many lines are in memory at once.
        refused = ((line._replace(body={}), _refusal(error)) for line in lines)
        while some := await self._on_disk(lambda: [*itertools.islice(refused, _REFUSALS_AT_ONCE)]):
            await self.results.add(*some)

    async def aclose(self) -> None:
        """Wait for the job's thread, after which the input file may be closed."""
        await asyncio.to_thread(self._disk.shutdown)

    async def _on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        """Run `work` in the job's thread, after all earlier work on the input file."""
        return await asyncio.wrap_future(self._disk.submit(work, *arguments))

    def _lines(self, states: Sequence[int], wanted: State) -> Iterator[Line]:
        return self._requests.lines(self._survey, lambda number: states[number] == wanted)


class _Retrier:
    """Retries a line after a passing failure, and gives up on a model that is down."""

    def __init__(self, send: Send, pauses: Sequence[float]) -> None:
        self.last_failure = ""
        self._send = send
        self._pauses = pauses
        self._failures_in_a_row = Counter[tuple[str, str]]()

    async def send(self, line: Line) -> Outcome | None:
        """Return the last attempt's outcome, or None if the model is down and nothing was sent."""
        model = line.url, str(line.body.get("model"))
        failures = self._failures_in_a_row[model]
        if failures > _MAX_FAILURES_IN_A_ROW:
            return None
        outcome = await self._send(line)
        deadline = time.monotonic() + _MAX_RETRY_SECONDS
        # After two lines in a row fail every retry, the next get one attempt until one succeeds.
        for pause in self._pauses if failures < 2 else ():
            seconds = max(pause * random.uniform(0.75, 1), outcome.retry_after)
            if outcome.is_final or time.monotonic() + seconds > deadline:
                break
            await asyncio.sleep(seconds)
            outcome = await self._send(line)
        if outcome.status == 200:
            del self._failures_in_a_row[model]
        elif not outcome.is_final:
            self._failures_in_a_row[model] += 1
            self.last_failure = outcome.body["error"]["message"]
        return outcome


def _refusal(error: RequestError) -> Outcome:
    return Outcome(error.status, openai_error(error))
