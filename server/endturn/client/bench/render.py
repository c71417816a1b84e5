"""Shows runs side by side, as a text table and as an HTML page with no scripts or other files."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2
import numpy as np

from endturn.client.bench.report import JSON_NAME, Run, Spread, Summary, as_json
from endturn.core.errors import SetupError

PAGE_NAME = "report.html"
_LATENCIES = {
    "ttft_ms": "Time to first token",
    "tpot_ms": "Time per token",
    "itl_ms": "Inter-token latency",
    "latency_ms": "Total latency",
}
_FIGURES = {
    "Requests succeeded": "succeeded",
    "Requests failed": "failed",
    "Requests unfinished": "unfinished",
    "Duration, s": "duration_s",
    "Requests per second": "requests_per_s",
    "Output tokens per second": "output_tokens_per_s",
    "Total tokens per second": "total_tokens_per_s",
    "Prompt tokens": "prompt_tokens",
    "Prompt tokens cached": "cached_tokens",
    "Output tokens": "output_tokens",
}
_PLOT_STEPS = 200
_Points = list[tuple[float, float]]


def as_text(runs: Sequence[Run]) -> str:
    names = _labels(runs)
    rows = _table_rows([run.summary for run in runs])
    grid = [["", *names], *([title, *cells] for title, cells in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*grid, strict=True))
    lines = [
        "   ".join([title.ljust(first), *map(str.rjust, cells, widths)]) for title, *cells in grid
    ]
    warnings = [
        f"Warning ({name}): {warning}"
        for name, run in zip(names, runs, strict=True)
        for warning in run.warnings
    ]
    return "\n".join([*lines, "", *warnings] if warnings else lines)


def prepare(folder: Path) -> None:
    """Create the folder and check that it is writable, so a bad path fails before the run."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f"{JSON_NAME}.part"
        probe.touch()
        probe.unlink()


def write(folder: Path, runs: list[Run]) -> None:
    with _writing(folder):
        _write_atomically(folder / JSON_NAME, as_json(runs))
        _write_atomically(folder / PAGE_NAME, _page(runs).encode())


def _page(runs: list[Run]) -> str:
    source = files("endturn.client.bench").joinpath("report.html.jinja").read_text("utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(source).render(
        runs=runs,
        labels=_labels(runs),
        rows=list(_table_rows([run.summary for run in runs])),
        plots=list(_plots(runs)),
        number=_number,
    )


def _write_atomically(path: Path, content: bytes) -> None:
    """Write through a temporary file, so that a second Ctrl-C cannot leave half a file."""
    draft = path.with_name(f"{path.name}.part")
    draft.write_bytes(content)
    draft.replace(path)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"Cannot write a report into {folder}: {error.strerror}.") from None


def _labels(runs: Sequence[Run]) -> list[str]:
    """Return the runs' names, numbered where they are the same."""
    uses = Counter(run.name for run in runs)
    return [
        run.name if uses[run.name] == 1 else f"{run.name} ({i})" for i, run in enumerate(runs, 1)
    ]


def _table_rows(summaries: Sequence[Summary]) -> Iterator[tuple[str, list[str]]]:
    for title, name in _FIGURES.items():
        yield title, [_number(getattr(summary, name)) for summary in summaries]
    for name, title in _LATENCIES.items():
        spreads = [getattr(summary, name) for summary in summaries]
        for point in ("p50", "p90", "p99") if any(spreads) else ():
            yield f"{title} {point}, ms", [_number(s and getattr(s, point)) for s in spreads]
    for reason in dict.fromkeys(r for summary in summaries for r in summary.finish_reasons):
        counts = [summary.finish_reasons.get(reason, 0) for summary in summaries]
        yield f"Finish reason: {reason}", [_number(count) for count in counts]
    for kind in dict.fromkeys(kind for summary in summaries for kind in summary.errors):
        counts = [s.errors[kind].count if kind in s.errors else 0 for s in summaries]
        yield f"Error: {kind}", [_number(count) for count in counts]
    yield "Client's CPU, share of a core", [f"{summary.client_cpu:.0%}" for summary in summaries]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    digits = 0 if isinstance(value, int) or value >= 1000 else 1 if value >= 10 else 2
    return f"{value:,.{digits}f}"


@dataclass(frozen=True, slots=True)
class _Plot:
    title: str
    x_label: str
    x_ticks: list[float]
    y_ticks: list[float]
    lines: list[_Points]
    """One line for each run, scaled so that the last tick of each axis is 1."""


def _plots(runs: Sequence[Run]) -> Iterator[_Plot]:
    figures = [
        (f"{title}, ms", "percentile", [_curve(getattr(run.summary, name)) for run in runs])
        for name, title in _LATENCIES.items()
    ]
    figures += [
        ("Output tokens of finished requests", "seconds", [_tokens_so_far(run) for run in runs]),
        ("Open requests", "seconds", [_open_requests(run) for run in runs]),
    ]
    for title, x_label, lines in figures:
        if points := [point for line in lines for point in line]:
            xs, ys = (_ticks(max(axis)) for axis in zip(*points, strict=True))
            scaled = [[(x / xs[-1], y / ys[-1]) for x, y in line] for line in lines]
            yield _Plot(title, x_label, xs, ys, scaled)


def _curve(spread: Spread | None) -> _Points:
    return list(enumerate(spread.percentiles)) if spread else []


def _tokens_so_far(run: Run) -> _Points:
    good = [sample for sample in run.requests if sample.outcome == "ok"]
    changes = [(sample.end_ms, sample.output_tokens or 0) for sample in good]
    return _running_total(run, changes) if run.summary.output_tokens else []


def _open_requests(run: Run) -> _Points:
    changes = [change for s in run.requests for change in ((s.start_ms, 1), (s.end_ms, -1))]
    return _running_total(run, changes) if changes else []


def _running_total(run: Run, changes: Sequence[tuple[float, int]]) -> _Points:
    """Sum the changes at a fixed number of times, so that a long run makes no larger page."""
    times, amounts = np.transpose(changes)
    sums, edges = np.histogram(
        times / 1000, _PLOT_STEPS, (0, run.summary.duration_s), weights=amounts
    )
    return list(zip(edges.tolist(), [0, *sums.cumsum().tolist()], strict=True))


def _ticks(top: float) -> list[float]:
    """Return round numbers from 0 to `top` or just past it, in at most five steps."""
    top = top if top > 0 else 1
    magnitude = 10.0 ** math.floor(math.log10(top / 5))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude * 5 >= top)
    return [round(i * step, 9) for i in range(math.ceil(top / step) + 1)]
