"""Runs a plan: warms up, applies the load, and summarises the results."""

import asyncio
import gc
import resource
import signal
import sys
from contextlib import suppress
from datetime import UTC, datetime
from time import perf_counter, process_time

import uvloop
from tqdm import tqdm

from endturn.client.bench.plan import Plan
from endturn.client.bench.report import Run, Setup, Status
from endturn.client.bench.sender import Sender, open_session
from endturn.client.bench.summary import run_warnings, summarise
from endturn.client.bench.target import Target
from endturn.client.bench.workload import Load


def measure(plan: Plan, target: Target, position: int) -> Run:
    """Run the plan. `position` varies the prompts, so that no run hits an earlier one's cache."""
    _allow_many_sockets()
    gc.freeze()  # A full collection over the data set would show up as the server's latency.
    return uvloop.run(_measure(plan, target, position))


async def _measure(plan: Plan, target: Target, position: int) -> Run:
    interrupt = asyncio.Event()
    for signum in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(signum, interrupt.set)
    warnings = []

    async with open_session(target, plan.config.endpoint_config.request_timeout_s) as http:
        if plan.warmup:
            seed = f"{plan.prompt_seed} {position} warm-up {plan.warmup.seed}"
            sender = Sender(http, target, plan.workload.requests(target.model, seed))
            await _drive("warm-up", plan.warmup, sender, interrupt)
            warnings += [f"A warm-up request failed: {text}" for text in sender.messages.values()]
        seed = f"{plan.prompt_seed} {position}"
        started_at, cpu = datetime.now(UTC), process_time()
        sender = Sender(http, target, plan.workload.requests(target.model, seed))
        status = await _drive(plan.name, plan.load, sender, interrupt)
        cpu = process_time() - cpu

    samples = sorted(sender.samples, key=lambda sample: sample.start_ms)
    summary = summarise(samples, sender.gaps, sender.stalls, sender.messages, cpu)
    setup = _setup(plan, target)
    warnings += run_warnings(summary, samples, setup, status)
    warnings += [f"The server says that it ignored {names}." for names in sorted(sender.ignored)]
    notices = [*plan.notices, *target.notices]
    return Run(plan.name, started_at, status, setup, notices, warnings, summary, samples)


async def _drive(label: str, load: Load, sender: Sender, interrupt: asyncio.Event) -> Status:
    """Apply the load until it completes, reaches its time limit or is interrupted."""
    if interrupt.is_set():
        return "interrupted"
    async with asyncio.TaskGroup() as tasks:
        progress = tasks.create_task(_show_progress(label, load, sender))
        stop = tasks.create_task(interrupt.wait())
        work = tasks.create_task(sender.run(load))
        await asyncio.wait([work, stop], timeout=load.limit, return_when=asyncio.FIRST_COMPLETED)
        status: Status = (
            "interrupted" if stop.done() else "complete" if work.done() else "time_limit"
        )
        for task in work, stop, progress:
            task.cancel()
    return status


async def _show_progress(label: str, load: Load, sender: Sender) -> None:
    """Redraw a progress bar until cancelled. It runs on a timer, so its cost is fixed."""
    seconds, layout = load.seconds or 0, "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(desc=label, total=load.count or seconds, bar_format=layout, smoothing=0) as bar:

        def draw() -> None:
            ended = len(sender.samples)
            bar.n = ended if load.count else min(perf_counter() - sender.start, seconds)
            bar.set_postfix_str(f"{ended} ended, {sender.failed} failed")

        try:
            while True:
                await asyncio.sleep(0.25 if sys.stderr.isatty() else 10)
                draw()
        finally:
            draw()


def _setup(plan: Plan, target: Target) -> Setup:
    extra = plan.config.model_params.extra_body  # It may hold a gateway's credentials.
    return Setup(
        model=target.quote(target.model),
        urls=list(target.urls),
        load=plan.config.settings.load_pattern.type,
        target_qps=plan.load.rate,
        target_concurrency=plan.load.clients,
        prompt_seed=plan.prompt_seed,
        streaming=plan.workload.stream,
        datasets=[
            str(dataset.path or f"generated, {dataset.prompt_tokens} tokens")
            for dataset in plan.config.datasets
            if dataset.type == "performance"
        ],
        sampling={k: "[hidden]" if k in extra else v for k, v in plan.workload.fields.items()},
    )


def _allow_many_sockets() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses more than its own ceiling.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
