"""The format of report.json. Within a version, fields may be added but are never changed."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from endturn.core.errors import SetupError

JSON_NAME = "report.json"
Status = Literal["complete", "time_limit", "interrupted"]


@dataclass(frozen=True, slots=True)
class Sample:
    """The measurements of one request. Times count from `start_ms`, which is when it was due."""

    row: int
    outcome: str
    """`ok`, `unfinished` or a kind of error."""
    start_ms: float
    lag_ms: float
    ttft_ms: float | None
    tpot_ms: float | None
    latency_ms: float
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    finish_reasons: tuple[str, ...]

    @property
    def end_ms(self) -> float:
        return self.start_ms + self.latency_ms


@dataclass(frozen=True, slots=True)
class Spread:
    """The distribution of one measurement."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float
    percentiles: list[float]
    """Every percentile from p0 to p100."""


@dataclass(frozen=True, slots=True)
class Errors:
    count: int
    example: str


@dataclass(frozen=True, slots=True)
class Summary:
    duration_s: float
    succeeded: int
    failed: int
    unfinished: int
    without_usage: int
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    requests_per_s: float
    output_tokens_per_s: float | None
    total_tokens_per_s: float | None
    ttft_ms: Spread | None
    tpot_ms: Spread | None
    itl_ms: Spread | None
    latency_ms: Spread | None
    lag_ms: Spread | None
    stall_ms: Spread | None
    client_cpu: float
    errors: dict[str, Errors]
    finish_reasons: dict[str, int]


@dataclass(frozen=True, slots=True)
class Setup:
    model: str
    urls: list[str]
    load: str
    target_qps: float | None
    target_concurrency: int | None
    prompt_seed: int
    streaming: bool
    datasets: list[str]
    sampling: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Run:
    name: str
    started_at: datetime
    status: Status
    setup: Setup
    notices: list[str]
    warnings: list[str]
    summary: Summary
    requests: list[Sample]


@dataclass(frozen=True, slots=True)
class _ReportFile:
    version: Literal[1]
    runs: list[Run]


_REPORT = TypeAdapter(_ReportFile)


def as_json(runs: list[Run]) -> bytes:
    return _REPORT.dump_json(_ReportFile(1, runs))


def read_runs(path: Path) -> list[Run]:
    """Read the runs from a report, or from the folder that holds one."""
    path = path / JSON_NAME if path.is_dir() else path
    try:
        return _REPORT.validate_json(path.read_bytes()).runs
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}.") from None
    except ValidationError:
        raise SetupError(f"{path} is not a version 1 report of endturn bench.") from None
