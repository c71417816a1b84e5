"""Send a line again after a failure that is not its fault, and give up on a model that is down."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

from endturn.batches.requests import Line
from endturn.batches.results import Outcome

Send = Callable[[Line], Awaitable[Outcome]]
"""It raises only if the whole job must stop. The line is then still to be done."""

PAUSES = (1.0, 2.0, 4.0, 8.0, 16.0)
"""The seconds before each retry of a line, unless the failure asks for longer."""
_MOST_SECONDS_OF_RETRIES = 150
# A few lines in a row may fail for reasons of their own. More than this many mean an outage.
_MOST_FAILURES_IN_A_ROW = 32


class Retrier:
    def __init__(self, send: Send, pauses: Sequence[float]) -> None:
        self.last_failure = ""
        self._send = send
        self._pauses = pauses
        self._failures_in_a_row = Counter[tuple[str, str]]()

    async def send(self, line: Line) -> Outcome | None:
        """The last attempt's outcome, or None if the line's model is down and it was not sent."""
        model = line.url, str(line.body.get("model"))
        failures = self._failures_in_a_row[model]
        if failures > _MOST_FAILURES_IN_A_ROW:
            return None
        outcome = await self._send(line)
        deadline = time.monotonic() + _MOST_SECONDS_OF_RETRIES
        # Once two lines in a row have waited in vain, the next get one attempt until one succeeds.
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
