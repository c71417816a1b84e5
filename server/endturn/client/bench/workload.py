"""What the benchmark sends (`Workload`), and when it sends it (`Load`)."""

import asyncio
import itertools
import json
import math
import random
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from endturn.client.bench import sampling
from endturn.client.bench.dataset import DatasetRow, RowPrompt

Send = Callable[[float | None], Coroutine[None, None, bool]]
"""Sends one request, given the time when it was due, and returns whether it succeeded."""

_PAUSE_AFTER_FAILURE = 0.1
_STREAM_FIELDS = {"stream": True, "stream_options": {"include_usage": True}}
# With a space before it, each word is one token in the common tokenizers.
_WORDS = (  # noqa: SIM905
    "time year people way day man thing life child world school state family group country "
    "problem hand part place case week company system program question work number night point "
    "home water room mother area money story fact month book eye job word business side kind "
    "head house service friend father power hour game line end member law car city name team "
    "idea body back face level office door health person art war history party result change"
).split()
# This range avoids the special tokens, which vocabularies keep at either end.
_TOKEN_IDS = range(1000, 10_000)


@dataclass(frozen=True, slots=True)
class GeneratedRow:
    """A row whose prompt is generated for each request, so that no prefix cache has it."""

    tokens: int
    fields: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class BenchRequest:
    row: int
    body: bytes
    choices: int


@dataclass(frozen=True, slots=True)
class Workload:
    rows: Sequence[DatasetRow | GeneratedRow]
    chat: bool
    stream: bool
    fields: Mapping[str, Any]

    def requests(self, model: str, seed: str) -> Iterator[BenchRequest]:
        """Yield requests forever: every row once in a shuffled order, then in another order."""
        rng = random.Random(seed)
        streaming = _STREAM_FIELDS if self.stream else {}
        while True:
            for index in rng.sample(range(len(self.rows)), len(self.rows)):
                row = self.rows[index]
                prompt = row.prompt if isinstance(row, DatasetRow) else self._generate(row, rng)
                fields = sampling.overlay(self.fields, row.fields)
                body = {"model": model, **self._prompt_fields(prompt), **streaming, **fields}
                choices = fields.get("n") or fields.get("num_return_sequences") or 1
                yield BenchRequest(index, json.dumps(body).encode(), int(choices))

    def _generate(self, row: GeneratedRow, rng: random.Random) -> RowPrompt:
        if self.chat:
            return RowPrompt(prompt=" ".join(rng.choices(_WORDS, k=row.tokens)))
        return RowPrompt(input_tokens=rng.choices(_TOKEN_IDS, k=row.tokens))

    def _prompt_fields(self, prompt: RowPrompt) -> dict[str, Any]:
        if not self.chat:
            return {"prompt": prompt.input_tokens or prompt.prompt}
        system = [{"role": "system", "content": prompt.system}] if prompt.system else []
        turns = prompt.messages or [{"role": "user", "content": prompt.prompt}]
        return {"messages": [*system, *turns]}


@dataclass(frozen=True, slots=True)
class Load:
    """When to send: at a Poisson `rate`, from a fixed number of `clients`, or else all at once."""

    rate: float | None
    clients: int | None
    count: int | None
    seconds: float | None
    """How long to keep sending, if there is no `count`."""
    limit: float | None
    """The seconds after which the run ends, even with requests still open."""
    seed: int

    def __str__(self) -> str:
        if self.rate:
            return f"poisson {self.rate:g}/s"
        return f"concurrency {self.clients}" if self.clients else "all at once"


async def apply_load(load: Load, send: Send, start: float) -> None:
    turns = iter(range(load.count)) if load.count else itertools.count()
    end = start + (load.seconds or math.inf)
    async with asyncio.TaskGroup() as tasks:
        if load.rate:
            for _, due in zip(turns, _arrivals(load.rate, load.seed, start, end), strict=False):
                await asyncio.sleep(0)  # This lets open streams be read even when we are late.
                while (wait := due - perf_counter()) > 0:  # noqa: ASYNC110
                    await asyncio.sleep(wait)  # uvloop rounds to milliseconds, and may wake early.
                tasks.create_task(send(due))
        elif load.clients:
            for _ in range(load.clients):
                tasks.create_task(_client(send, turns, end))
        else:
            for _ in turns:
                tasks.create_task(send(None))


def _arrivals(rate: float, seed: int, due: float, end: float) -> Iterator[float]:
    rng = random.Random(seed)
    while due < end:
        yield due
        due += rng.expovariate(rate)


async def _client(send: Send, turns: Iterator[int], end: float) -> None:
    for _ in turns:
        succeeded = await send(None)
        if not succeeded and end < math.inf:  # A dead server would get thousands of requests.
            await asyncio.sleep(_PAUSE_AFTER_FAILURE)
        if perf_counter() >= end:
            return
