"""Compare throughput and time to first token with stock vLLM's, when the engine is the limit."""

from benchmarks import servers
from benchmarks.rounds import compare, in_turns, report
from tests.support.models import SMOL

FLAGS = (*servers.ON_VLLM, "--max-model-len", 2048)
ENV = servers.ONE_CORE
LOAD = {"requests": 16, "clients": 16, "tokens": 16, "sentences": 1, "ignore_eos": True}
# There are many short rounds, since the difference is smaller than a shared machine's noise.
ROUNDS = 30


def main():
    contenders = {
        "stock": servers.stock_vllm(SMOL, *FLAGS, **ENV),
        "endturn": servers.endturn(SMOL, "--engine", "vllm", *FLAGS, **ENV),
    }
    with servers.side_by_side(contenders) as targets:
        runs = in_turns(targets, ROUNDS, **LOAD)
    for figure in "tokens_per_s", "first_token_p99_ms":
        report(figure, compare(runs, figure, "stock"))


if __name__ == "__main__":
    main()
