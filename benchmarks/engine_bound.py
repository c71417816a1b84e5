"""Throughput and time to first token beside stock vLLM, where the engine is the limit."""

import json
import statistics

from benchmarks import servers
from benchmarks.load import drive, percentile_ms
from tests.support.models import SMOL

FLAGS = (*servers.ON_VLLM, "--max-model-len", 2048)
LOAD = {"requests": 16, "clients": 16, "tokens": 48, "sentences": 2, "ignore_eos": True}
ROUNDS = 5


def main():
    with (
        servers.stock_vllm(SMOL, *FLAGS) as stock,
        servers.endturn(SMOL, "--engine", "vllm", *FLAGS) as ours,
    ):
        # They take turns, so that a drift in the machine's speed falls on both. The first warms up.
        rounds = [(drive(stock, **LOAD), drive(ours, **LOAD)) for _ in range(1 + ROUNDS)][1:]
    results = {
        name: {
            "tokens_per_s": statistics.median(run.tokens_per_s for run in runs),
            "tokens_per_s_each_round": [run.tokens_per_s for run in runs],
            "first_token_p99_ms": statistics.median(
                percentile_ms(r.first_token_s, 99) for r in runs
            ),
        }
        for name, runs in zip(("stock", "endturn"), zip(*rounds, strict=True), strict=True)
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
