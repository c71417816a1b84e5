"""Computes a run's summary figures, and warnings about when not to trust them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from endturn.client.bench.report import Errors, Sample, Setup, Spread, Status, Summary

_LATE_MS = 10
_BUSY = 0.8


def summarise(
    samples: Sequence[Sample],
    gaps: Sequence[float],
    stalls: Sequence[float],
    messages: Mapping[str, str],
    cpu_s: float,
) -> Summary:
    """Summarise the samples. Rates and latencies count only the requests that succeeded."""
    outcomes = Counter(sample.outcome for sample in samples)
    good = [sample for sample in samples if sample.outcome == "ok"]
    seconds = max((sample.end_ms for sample in samples), default=0) / 1000
    per_second = 1 / seconds if seconds else 0.0
    prompt = _total([sample.prompt_tokens for sample in good])
    output = _total([sample.output_tokens for sample in good])
    total = _total([prompt, output])
    cached = [sample.cached_tokens for sample in good if sample.cached_tokens is not None]
    return Summary(
        duration_s=seconds,
        succeeded=len(good),
        failed=len(samples) - len(good) - outcomes["unfinished"],
        unfinished=outcomes["unfinished"],
        without_usage=sum(None in (s.prompt_tokens, s.output_tokens) for s in good),
        prompt_tokens=prompt,
        cached_tokens=sum(cached) if cached else None,
        output_tokens=output,
        requests_per_s=len(good) * per_second,
        output_tokens_per_s=output and output * per_second,
        total_tokens_per_s=total and total * per_second,
        ttft_ms=_spread([s.ttft_ms for s in good if s.ttft_ms is not None]),
        tpot_ms=_spread([s.tpot_ms for s in good if s.tpot_ms is not None]),
        itl_ms=_spread(gaps, scale=1000),
        latency_ms=_spread([s.latency_ms for s in good]),
        lag_ms=_spread([s.lag_ms for s in samples]),
        stall_ms=_spread(stalls, scale=1000),
        client_cpu=cpu_s * per_second,
        errors={
            kind: Errors(n, messages[kind]) for kind, n in outcomes.items() if kind in messages
        },
        finish_reasons=dict(Counter(r for s in good for r in s.finish_reasons).most_common()),
    )


def run_warnings(
    summary: Summary, samples: Sequence[Sample], setup: Setup, status: Status
) -> Iterator[str]:
    if status != "complete":
        cause = "was interrupted" if status == "interrupted" else "reached its time limit"
        yield (
            f"Partial report: the run {cause}. "
            f"Requests still open ({summary.unfinished}) count towards no rate or latency."
        )
    for kind, errors in summary.errors.items():
        yield f"{errors.count} of {len(samples)} requests failed with {kind}: {errors.example}"
    if summary.without_usage:
        yield (
            f"{summary.without_usage} of {summary.succeeded} replies had no usage, "
            "so token counts and rates are unknown."
        )
    textless = sum(sample.outcome == "ok" and sample.ttft_ms is None for sample in samples)
    if setup.streaming and textless:
        yield (
            f"{textless} of {summary.succeeded} replies streamed no text, "
            "so they have no time to first token."
        )
    if summary.lag_ms and summary.lag_ms.p99 > _LATE_MS:
        yield (
            f"The client fell behind its schedule, by {summary.lag_ms.p99:.0f} ms at p99. "
            "Latencies include that wait. Lower the rate, or give the client a free core."
        )
    if summary.stall_ms and summary.stall_ms.p90 > _LATE_MS:
        yield (
            f"The client was slow to read replies, by {summary.stall_ms.p90:.0f} ms at p90. "
            "Latencies include that wait. Give the client a free core."
        )
    if summary.client_cpu > _BUSY and summary.duration_s > 1:
        yield (
            f"The client used {summary.client_cpu:.0%} of a core, "
            "so these may be its limits and not the server's."
        )


def _total(counts: Sequence[int | None]) -> int | None:
    """Sum the counts, or return None if one is missing: a partial sum looks like a slow server."""
    return None if None in counts else sum(filter(None, counts))


def _spread(values: Sequence[float], scale: float = 1) -> Spread | None:
    if not values:
        return None
    scaled = np.asarray(values, dtype=float) * scale
    at = np.percentile(scaled, range(101)).round(4).tolist()
    return Spread(round(float(scaled.mean()), 4), at[50], at[90], at[99], at[100], at)
