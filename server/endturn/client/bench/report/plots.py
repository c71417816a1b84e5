"""The page's plots, as lines in a unit square with the ticks that give them a scale."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from endturn.client.bench.report.schema import Run, Spread
from endturn.client.bench.report.table import LATENCIES

Points = list[tuple[float, float]]
_STEPS = 200


@dataclass(frozen=True, slots=True)
class Plot:
    title: str
    x_label: str
    x_ticks: list[float]
    y_ticks: list[float]
    lines: list[Points]
    """One for each run, scaled so that the last tick of each axis is 1."""


def plots(runs: Sequence[Run]) -> Iterator[Plot]:
    figures = [
        (f"{title}, ms", "percentile", [_curve(getattr(run.summary, name)) for run in runs])
        for name, title in LATENCIES.items()
    ]
    figures += [
        ("Output tokens of finished requests", "seconds", [_tokens_so_far(run) for run in runs]),
        ("Open requests", "seconds", [_open_requests(run) for run in runs]),
    ]
    for title, x_label, lines in figures:
        if points := [point for line in lines for point in line]:
            xs, ys = (_ticks(max(axis)) for axis in zip(*points, strict=True))
            scaled = [[(x / xs[-1], y / ys[-1]) for x, y in line] for line in lines]
            yield Plot(title, x_label, xs, ys, scaled)


def _curve(spread: Spread | None) -> Points:
    return list(enumerate(spread.percentiles)) if spread else []


def _tokens_so_far(run: Run) -> Points:
    good = [sample for sample in run.requests if sample.outcome == "ok"]
    changes = [(sample.end_ms, sample.output_tokens or 0) for sample in good]
    return _running_total(run, changes) if run.summary.output_tokens else []


def _open_requests(run: Run) -> Points:
    changes = [change for s in run.requests for change in ((s.start_ms, 1), (s.end_ms, -1))]
    return _running_total(run, changes) if changes else []


def _running_total(run: Run, changes: Sequence[tuple[float, int]]) -> Points:
    """At a fixed number of moments, so that a long run makes no larger page."""
    times, amounts = np.transpose(changes)
    sums, edges = np.histogram(times / 1000, _STEPS, (0, run.summary.duration_s), weights=amounts)
    return list(zip(edges.tolist(), [0, *sums.cumsum().tolist()], strict=True))


def _ticks(top: float) -> list[float]:
    """Round numbers from 0 to `top` or just past it, at most five steps apart."""
    top = top if top > 0 else 1
    magnitude = 10.0 ** math.floor(math.log10(top / 5))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude * 5 >= top)
    return [round(i * step, 9) for i in range(math.ceil(top / step) + 1)]
