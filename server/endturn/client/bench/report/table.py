"""Runs side by side: a row for each figure, and a column for each run."""

from collections import Counter
from collections.abc import Iterator, Sequence

from endturn.client.bench.report.schema import Run, Summary

LATENCIES = {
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


def labels(runs: Sequence[Run]) -> list[str]:
    """The runs' names, numbered where they are the same."""
    uses = Counter(run.name for run in runs)
    return [
        run.name if uses[run.name] == 1 else f"{run.name} ({i})" for i, run in enumerate(runs, 1)
    ]


def rows(summaries: Sequence[Summary]) -> Iterator[tuple[str, list[str]]]:
    for title, name in _FIGURES.items():
        yield title, [number(getattr(summary, name)) for summary in summaries]
    for name, title in LATENCIES.items():
        spreads = [getattr(summary, name) for summary in summaries]
        for point in ("p50", "p90", "p99") if any(spreads) else ():
            yield f"{title} {point}, ms", [number(s and getattr(s, point)) for s in spreads]
    for reason in dict.fromkeys(r for summary in summaries for r in summary.finish_reasons):
        yield (
            f"Finish reason: {reason}",
            [number(s.finish_reasons.get(reason, 0)) for s in summaries],
        )
    for kind in dict.fromkeys(kind for summary in summaries for kind in summary.errors):
        counts = [s.errors[kind].count if kind in s.errors else 0 for s in summaries]
        yield f"Error: {kind}", [number(count) for count in counts]
    yield "Client's CPU, share of a core", [f"{summary.client_cpu:.0%}" for summary in summaries]


def number(value: float | None) -> str:
    if value is None:
        return "-"
    digits = 0 if isinstance(value, int) or value >= 1000 else 1 if value >= 10 else 2
    return f"{value:,.{digits}f}"


def as_text(runs: Sequence[Run]) -> str:
    names = labels(runs)
    grid = [["", *names], *([title, *cells] for title, cells in rows([r.summary for r in runs]))]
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
