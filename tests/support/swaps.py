"""Open and close models in a process of their own, beside one that keeps answering.

`python -m tests.support.swaps ROUNDS RESIDENT SWAPPED` takes two models' options as JSON, and
prints what the process held after each round, and the event loop's longest stalls.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import aclosing, asynccontextmanager

import psutil
import uvloop

from endturn.backends.models import Models
from endturn.cli.process import collect_rarely
from endturn.core.heap import HEAP
from endturn.core.objections import Objections
from endturn.dialects.completions import CompletionBody
from endturn.engines.vllm.signals import shield_engines
from endturn.launch.backend import open_model
from endturn.launch.models import open_models
from endturn.launch.options import ModelOptions
from endturn.serving import reply_to
from tests.support.server import ROOT, environment


def run_module(module, *arguments, **env):
    """Run a scenario in a process group of its own, and return the JSON of its last line."""
    done = subprocess.run(
        [sys.executable, "-m", module, *(json.dumps(each, default=str) for each in arguments)],
        capture_output=True,
        text=True,
        env=environment(TOKENIZERS_PARALLELISM="false", **env),
        cwd=ROOT,
        timeout=1200,
        start_new_session=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return json.loads(done.stdout.splitlines()[-1])


async def answer(model, **fields):
    fields = {"prompt": "Red fox", "max_tokens": 4, "temperature": 0, **fields}
    chunks = []
    reply = await reply_to(Models(model), CompletionBody(**fields), Objections("error"))
    async with aclosing(reply):
        await reply.run(chunks.append)
    return "".join(chunk.text for chunk in chunks)


def holdings():
    process = psutil.Process()
    return {
        "processes": len(process.children(recursive=True)),
        "threads": process.num_threads(),
        "files": process.num_fds(),
        "megabytes": process.memory_info().rss // 10**6,
    }


async def settled_holdings():
    await asyncio.to_thread(HEAP.catch_up)
    return holdings()


class Stalls:
    def __init__(self):
        self._longest = 0
        self._task = asyncio.create_task(self._tick())

    def take(self):
        """The longest stall since the last call, in seconds."""
        longest, self._longest = self._longest, 0
        return round(longest, 3)

    async def _tick(self):
        while True:
            before = time.monotonic()
            await asyncio.sleep(0.005)
            self._longest = max(self._longest, time.monotonic() - before - 0.005)


@asynccontextmanager
async def serving(options, pause=0.05):
    """Set the process up as a server does, with a model whose every answer must be the same."""
    collect_rarely()
    shield_engines()
    signal.signal(signal.SIGHUP, lambda *_: None)
    [model] = await open_models([ModelOptions(**options)])
    answers = [await answer(model)]
    HEAP.freeze()
    sys.setswitchinterval(0.001)

    async def keep_answering():
        while True:
            answers.append(await answer(model))
            await asyncio.sleep(pause)

    task = asyncio.create_task(keep_answering())
    try:
        yield model, answers
        assert not task.done(), task.exception()
        assert len(set(answers)) == 1, set(answers)
    finally:
        task.cancel()
        await asyncio.wait([task])
        await model.backend.aclose()


async def _swap(rounds, resident, swapped):
    report = []
    async with serving(resident) as (_, answers):
        stalls = Stalls()
        for _ in range(rounds):
            before = len(answers)
            model = await open_model(ModelOptions(**swapped))
            row = {"answers_during_load": len(answers) - before, "load_stall": stalls.take()}
            os.killpg(0, signal.SIGHUP)
            row["answer"] = await answer(model)
            await model.backend.aclose()
            del model
            report.append(row | await settled_holdings() | {"close_stall": stalls.take()})
    return report


if __name__ == "__main__":
    if os.getpgrp() != os.getpid():
        os.setpgrp()  # The signals to its group must not reach whoever ran it.
    print(json.dumps(uvloop.run(_swap(*map(json.loads, sys.argv[1:])))))
