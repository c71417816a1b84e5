"""Compare the transformers engine's tokens per second with both modes of `transformers serve`."""

from benchmarks import servers
from benchmarks.rounds import compare, in_turns, report
from tests.support.models import SMOL

FLOAT32 = ("--dtype", "float32")
# By default, continuous batching takes most of the machine's memory for its cache.
BATCHING = ("--continuous-batching", "--cb-max-memory-percent", 0.25)
# `transformers serve` has no ignore_eos, so answers are cut well before the model would end them.
LOAD = {"tokens": 48, "sentences": 1}


def main():
    contenders = {
        "endturn": servers.endturn(SMOL, "--engine", "transformers", *FLOAT32),
        "peer": servers.transformers_serve(SMOL, *FLOAT32),
        "peer, batching": servers.transformers_serve(SMOL, *FLOAT32, *BATCHING),
    }
    with servers.side_by_side(contenders) as targets:
        runs = in_turns(targets, 5, requests=1, clients=1, **LOAD)
        report("tokens_per_s, 1 client", compare(runs, "tokens_per_s", "endturn"))
        del targets["peer"]  # It serves one request at a time, so more clients gain it nothing.
        runs = in_turns(targets, 5, requests=16, clients=16, **LOAD)
        report("tokens_per_s, 16 clients", compare(runs, "tokens_per_s", "endturn"))


if __name__ == "__main__":
    main()
