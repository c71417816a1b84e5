"""Servers take turns under one load, so that a drift in the machine's speed falls on all."""

import json
import statistics

from benchmarks.load import drive


def in_turns(targets, rounds, **load):
    """Each server's runs, one a round, after a short one that warms it up."""
    warm_up = load | {"requests": load["clients"], "tokens": min(load["tokens"], 16)}
    runs = {name: [] for name in targets}
    for i in range(rounds):
        for name in sorted(targets, reverse=i % 2 == 1):
            with targets[name].awake() as target:
                if i == 0:
                    drive(target, **warm_up)
                runs[name].append(drive(target, **load))
    return runs


def compare(runs, figure, baseline):
    """Each server's figure, and the median over rounds of its ratio to the baseline's."""
    rounds = {name: [getattr(run, figure) for run in each] for name, each in runs.items()}
    return {
        name: {
            "median": round(statistics.median(values), 2),
            "ratio": round(
                statistics.median(a / b for a, b in zip(values, rounds[baseline], strict=True)), 3
            ),
            "rounds": values,
        }
        for name, values in rounds.items()
    }


def report(measure, by_server):
    for name, figures in by_server.items():
        print(json.dumps({"measure": measure, "server": name, **figures}), flush=True)
    return by_server
