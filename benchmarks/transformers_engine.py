"""The transformers engine's tokens per second, beside both modes of `transformers serve`."""

import json
import statistics

from benchmarks import servers
from benchmarks.load import drive
from tests.support.models import SMOL

FLOAT32 = ("--dtype", "float32")
# That server cannot ignore the end token, so answers are cut well before the model would end them.
LOAD = {"tokens": 48, "sentences": 1}
ROUNDS = 3


def rates(target):
    drive(target, requests=1, clients=1, **LOAD)
    return {
        f"{clients} clients": statistics.median(
            drive(target, requests=clients, clients=clients, **LOAD).tokens_per_s
            for _ in range(ROUNDS)
        )
        for clients in (1, 16)
    }


def main():
    contenders = {
        "endturn": lambda: servers.endturn(SMOL, "--engine", "transformers", *FLOAT32),
        "transformers serve": lambda: servers.transformers_serve(SMOL, *FLOAT32),
        "transformers serve --continuous-batching": lambda: servers.transformers_serve(
            SMOL, *FLOAT32, "--continuous-batching"
        ),
    }
    results = {}
    for name, start in contenders.items():
        with start() as target:
            results[name] = rates(target)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
