"""Runs servers in turns under one load, so that a drift in machine speed affects them equally."""

import json

import numpy as np

from benchmarks.load import drive


def in_turns(targets, rounds, **load):
    """Return each server's runs, one per round, after a short warm-up run."""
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
    """Return each server's figure, and the median of its per-round ratio to the baseline's."""
    rounds = {name: [getattr(run, figure) for run in each] for name, each in runs.items()}
    ratios = {name: np.divide(values, rounds[baseline]) for name, values in rounds.items()}
    return {
        name: {
            "median": np.median(values).round(2),
            "ratio": np.median(ratios[name]).round(3),
            "ratio_95_percent": _bootstrap(ratios[name]),
            "rounds": values,
        }
        for name, values in rounds.items()
    }


def _bootstrap(values):
    """Return a 95% confidence interval for the median."""
    resampled = np.random.default_rng(0).choice(values, (10_000, len(values)))
    return np.percentile(np.median(resampled, axis=1), (2.5, 97.5)).round(3).tolist()


def report(measure, by_server):
    for name, figures in by_server.items():
        print(json.dumps({"measure": measure, "server": name, **figures}), flush=True)
    return by_server
