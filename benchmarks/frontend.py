"""The API process's CPU and memory, beside stock vLLM's, on a model that costs almost nothing."""

import asyncio
import json
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks import servers
from benchmarks.load import chat_body, drive, percentile_ms, session_for
from tests.support.models import write_tiny

FLAGS = (*servers.ON_VLLM, "--max-model-len", 4096)
# One core for the engine, and one for the front end and the clients.
ENV = {"OMP_NUM_THREADS": "1"}
ROUNDS = 3
OPEN_STREAMS = 1000


def streaming(target):
    drive(target, requests=64, clients=64, tokens=16, ignore_eos=True)
    runs = [
        drive(target, requests=128, clients=64, tokens=256, ignore_eos=True) for _ in range(ROUNDS)
    ]
    run = sorted(runs, key=lambda each: each.us_per_token)[ROUNDS // 2]
    return {
        "us_per_token": run.us_per_token,
        "us_per_token_each_round": [each.us_per_token for each in runs],
        "events_per_token": round(run.events / run.tokens, 2),
        "writes_per_token": round(len(run.gaps_s) / run.tokens, 2),
        "tokens_per_s": run.tokens_per_s,
        "gap_ms": {f"p{p}": percentile_ms(run.gaps_s, p) for p in (50, 99)},
    }


def short_requests(target, sentences=8, requests=1000):
    fields = {"clients": 64, "tokens": 1, "stream": False, "sentences": sentences}
    return statistics.median(
        drive(target, requests=requests, **fields).ms_per_request for _ in range(ROUNDS)
    )


def kib_per_open_stream(target):
    async def main():
        async with session_for(target) as session:
            before = target.resident_bytes()
            bodies = [chat_body(target, 3000, ignore_eos=True) for _ in range(OPEN_STREAMS)]
            replies = await asyncio.gather(
                *(session.post("/v1/chat/completions", json=b) for b in bodies)
            )
            assert {reply.status for reply in replies} == {200}
            await asyncio.sleep(3)
            grown = target.resident_bytes() - before
            for reply in replies:
                reply.close()
        await asyncio.sleep(3)
        return round(grown / OPEN_STREAMS / 1024, 1)

    return asyncio.run(main())


def everything(target):
    drive(target, requests=4, clients=4, tokens=4, ignore_eos=True)
    # First, since memory that an earlier load freed would be reused unseen.
    memory = kib_per_open_stream(target)
    return {
        "kib_per_open_stream": memory,
        **streaming(target),
        "ms_per_request": short_requests(target),
    }


def growth(target):
    short, long = (
        drive(target, requests=n, clients=64, tokens=t, ignore_eos=True)
        for n, t in ((640, 100), (64, 1000))
    )
    return {
        "us_per_token_at_100_and_1000_tokens": [short.us_per_token, long.us_per_token],
        "ms_per_request_at_10_times_the_prompt": short_requests(target, sentences=80, requests=200),
    }


def main():
    def report(name, figures):
        print(json.dumps({"server": name, **figures}), flush=True)
        return figures

    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny(Path(folder))
        ours = (model, "--engine", "vllm", *FLAGS)
        with servers.stock_vllm(model, *FLAGS, **ENV) as target:
            report("stock", everything(target))
        with servers.endturn(*ours, "--max-stream-delay-ms", 0, **ENV) as target:
            report("endturn, a write per token", streaming(target))
        with servers.endturn(*ours, **ENV) as target:
            figures = report("endturn", everything(target) | growth(target))
        interval = round(1 / figures["writes_per_token"])
        with servers.stock_vllm(model, *FLAGS, "--stream-interval", interval, **ENV) as target:
            report(f"stock, --stream-interval {interval}", streaming(target))
        if program := os.environ.get("VLLM_RS"):  # The file vllm/vllm-rs of the official wheel.
            with servers.stock_vllm_in_rust(program, model, *FLAGS, **ENV) as target:
                report("stock, Rust front end", everything(target))


if __name__ == "__main__":
    main()
