"""Compare the API process's CPU and memory with stock vLLM's, on a nearly free model."""

import asyncio
import os
import tempfile
from pathlib import Path

from benchmarks import servers
from benchmarks.load import chat_body, drive, session_for
from benchmarks.plot import draw
from benchmarks.rounds import compare, in_turns, report
from tests.support.models import write_tiny

FLAGS = (*servers.ON_VLLM, "--max-model-len", 4096)
ENV = servers.ONE_CORE
STREAMS = {"requests": 128, "clients": 64, "tokens": 256, "ignore_eos": True}
SHORT = {"requests": 1000, "clients": 64, "tokens": 1, "stream": False}
OPEN_STREAMS = 1000
# By default, endturn sends about three tokens per write here. Check it in `writes_per_token`.
MATCHING_INTERVAL = os.environ.get("STREAM_INTERVAL", "3")
PLOT = Path("bench-reports/frontend.svg")


def contenders(model):
    """Return the servers on default settings, and variants that only stream differently."""
    ours = (model, "--engine", "vllm", *FLAGS)
    defaults = {
        "endturn": servers.endturn(*ours, **ENV),
        "vLLM": servers.stock_vllm(model, *FLAGS, **ENV),
        **servers.rust_if_any(model, *FLAGS, **ENV),
    }
    interval = ("--stream-interval", MATCHING_INTERVAL)
    return defaults, {
        "endturn, a write a token": servers.endturn(*ours, "--max-stream-delay-ms", 0, **ENV),
        f"vLLM, interval {MATCHING_INTERVAL}": servers.stock_vllm(model, *FLAGS, *interval, **ENV),
    }


def memory(target):
    async def growth():
        async with session_for(target) as session:
            before = target.resident_bytes()
            bodies = [chat_body(target, 3000, ignore_eos=True) for _ in range(OPEN_STREAMS)]
            replies = await asyncio.gather(
                *(session.post("/v1/chat/completions", json=body) for body in bodies)
            )
            assert {reply.status for reply in replies} == {200}
            await asyncio.sleep(3)
            return target.resident_bytes() - before

    with target.awake():
        drive(target, requests=4, clients=4, tokens=4, ignore_eos=True)
        grown = asyncio.run(growth())
        drive(target, requests=1, clients=1, tokens=1)  # This waits for the aborts to finish.
    return {"median": round(grown / OPEN_STREAMS / 1024, 1)}


def tenfold(target, figure, small, large):
    runs = {"1x": [], "10x": []}
    with target.awake():
        for _ in range(3):
            runs["1x"].append(drive(target, **small))
            runs["10x"].append(drive(target, **large))
    return compare(runs, figure, "1x")


def main():
    with tempfile.TemporaryDirectory() as folder:
        defaults, variants = contenders(write_tiny(Path(folder)))
        with servers.side_by_side(defaults | variants) as everyone:
            # Memory goes first, since reuse of what an earlier load freed would hide growth.
            kib = report("kib_per_open_stream", {n: memory(t) for n, t in defaults.items()})

            runs = in_turns(everyone, 5, **STREAMS)
            tokens = report("us_per_token", compare(runs, "us_per_token", "endturn"))
            for figure in "events_per_token", "writes_per_token", "gap_p50_ms", "gap_p99_ms":
                report(figure, compare(runs, figure, "vLLM"))

            runs = in_turns(defaults, 7, **SHORT)
            requests = report("ms_per_request", compare(runs, "ms_per_request", "endturn"))

            ours, few = defaults["endturn"], SHORT | {"requests": 200}
            lengths = (STREAMS | {"requests": 64, "tokens": n} for n in (100, 1000))
            report("us_per_token by output", tenfold(ours, "us_per_token", *lengths))
            prompts = few, few | {"sentences": 80}
            report("ms_per_request by prompt", tenfold(ours, "ms_per_request", *prompts))
    panels = {
        "CPU per streamed token (µs)": tokens,
        "CPU per short request (ms)": requests,
        "Memory per open stream (KiB)": kib,
    }
    draw(panels, PLOT)


if __name__ == "__main__":
    main()
