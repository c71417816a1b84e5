"""Put real vLLM engines through each way of ending, beside one that keeps answering."""

# ruff: noqa: ASYNC110, ASYNC240

import asyncio
import json
import os
import signal
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import psutil
import uvloop
from prometheus_client import REGISTRY

from endturn.core.errors import RequestError, SetupError
from endturn.launch.backend import open_model
from endturn.launch.options import ModelOptions
from tests.support.swaps import Stalls, answer, holdings, serving


def _descendants():
    return set(psutil.Process().children(recursive=True))


def _series():
    return [s for family in REGISTRY.collect() for s in family.samples if s.name[:5] == "vllm:"]


def _metrics():
    counts = Counter((sample.name, *sorted(sample.labels.items())) for sample in _series())
    names = {sample.labels.get("model_name") for sample in _series()} - {None}
    return {"names": sorted(names), "duplicates": sum(counts.values()) - len(counts)}


def _shared_memory(processes):
    maps = [each.path for process in processes for each in process.memory_maps()]
    return [path for path in maps if path.startswith("/dev/shm/psm_")]


async def _collected():
    """Wait for the collection that follows a close. An earlier one would find the model in use."""
    await asyncio.sleep(2)
    while any(thread.name == "endturn-collect" for thread in threading.enumerate()):
        await asyncio.sleep(0.1)


async def _outcome(job):
    try:
        return await job
    except (RequestError, SetupError) as error:
        return f"{type(error).__name__}: {error}"


async def _sleep_and_wake(model):
    """A CPU's worker keeps its memory, but the scheduler and the prefix cache sleep as on a GPU."""
    engine = model.backend.engine
    await engine.sleep()
    report = {"asleep": await engine._llm.is_sleeping(), "refusal": await _outcome(answer(model))}
    await engine.wake()
    report["answer"] = await answer(model)

    from endturn.http.routes.vllm_table import BORROWED

    [route] = [route for route in BORROWED if route.path == "/sleep"]
    async with engine._pause.during(route, engine._llm):
        await engine._llm.sleep(level=0)
    await engine.sleep()
    await engine.wake()
    return report | {"after_operator": await _outcome(answer(model))}


async def _main(options):
    report = {}
    async with serving(options | {"served_model_name": ["stays"]}, pause=2) as (_, answers):
        stalls, resident, variables = Stalls(), _descendants(), dict(os.environ)
        sockets = set(Path(tempfile.gettempdir()).rglob("*"))

        async def note(name, processes, memory=(), **facts):
            await _collected()
            report[name] = holdings() | facts
            report[name] |= {
                "survivors": [
                    p.pid for p in processes if p.is_running() and p.status() != "zombie"
                ],
                "left": [path for path in memory if Path(path).exists()]
                + [
                    str(p)
                    for p in Path(tempfile.gettempdir()).rglob("*")
                    if p.is_socket() and p not in sockets
                ],
                "metrics": _metrics(),
                "has_same_environment": dict(os.environ) == variables,
                "close_stall": stalls.take(),
            }

        for ending, name in ("closed", "other"), ("killed", "stays"), ("frozen", "other"):
            before = len(answers)
            model = await open_model(ModelOptions(**options, served_model_name=[name]))
            facts = {"answers_during_load": len(answers) - before, "load_stall": stalls.take()}
            os.killpg(0, signal.SIGHUP)
            facts |= {"answer": await answer(model), "open_metrics": _metrics()}
            processes = _descendants() - resident
            memory = _shared_memory(processes)
            [core] = [process for process in processes if process.ppid() == os.getpid()]
            if ending == "closed":
                report["sleep"] = await _sleep_and_wake(model)
            else:
                for process in processes:
                    process.suspend()
            if ending == "killed":
                core.kill()
                facts["sleep"] = await _outcome(model.backend.engine.sleep())
            stalls.take()
            await model.backend.aclose()
            del model
            await note(ending, processes, memory, **facts)

        opening = asyncio.create_task(open_model(ModelOptions(**options)))
        while not (
            processes := {p for p in _descendants() - resident if "spawn_main" in str(p.cmdline())}
        ):
            await asyncio.sleep(0.25)
        opening.cancel()
        await asyncio.wait([opening])
        await note("cancelled", processes, was_cancelled=opening.cancelled())

        # Closing the others has not released this engine, so it ignores a signal to the group.
        for process in resident:
            process.terminate()
        before = len(answers)
        async with asyncio.timeout(60):
            while len(answers) < before + 2:
                await asyncio.sleep(0.1)
        report["expected"] = answers[0]
    return report


if __name__ == "__main__":
    if os.getpgrp() != os.getpid():
        os.setpgrp()  # The signals to its group must not reach whoever ran it.
    print(json.dumps(uvloop.run(_main(json.loads(sys.argv[1])))))
