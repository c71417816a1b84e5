"""Checks a config and reads its data sets, to make the plan for one run."""

import math
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from endturn.client.bench import sampling
from endturn.client.bench.config import Config, Dataset, Sampling, read_config
from endturn.client.bench.dataset import DatasetRow, read_rows
from endturn.client.bench.workload import GeneratedRow, Load, Workload
from endturn.core.errors import SetupError

_GENERATED_ROWS = 100
# These are MLCommons' defaults, so that a config means the same in both tools.
_MAX_TOKENS = 1024
_OFFLINE_QPS = 10.0
_SEED = 42


@dataclass(frozen=True, slots=True)
class Plan:
    name: str
    config: Config
    workload: Workload
    load: Load
    warmup: Load | None
    prompt_seed: int
    notices: Sequence[str]


def make_plan(path: Path | None, overrides: Mapping[str, Any]) -> Plan:
    with _errors_prefixed(path):
        config = read_config(path, overrides)
        notices = list(config.notices())
        if not config.endpoint_config.endpoints:
            raise SetupError("No endpoint is given. Pass --url, or set endpoint_config.endpoints.")
        _reject_placeholder("model_params.name", config.model_params.name)
        workload = _workload(config, notices)
        load = _load(config, len(workload.rows), notices)
        warmup = _warmup(config, load, workload, notices)
        seed = _prompt_seed(config, workload)
        return Plan(config.name or str(load), config, workload, load, warmup, seed, notices)


def _workload(config: Config, notices: list[str]) -> Workload:
    chat = config.endpoint_config.api_type == "openai"
    rows: list[DatasetRow | GeneratedRow] = []
    for i, dataset in enumerate(config.datasets):
        if dataset.type == "accuracy":
            notices.append(f"datasets[{i}] is skipped: accuracy is not scored.")
        else:
            rows += _rows(dataset, f"datasets[{i}]", chat, notices)
    if not rows:
        raise SetupError("datasets: none is of type performance. Add one, or pass --prompt-tokens.")
    fields = _fields(config.model_params, "model_params.", chat, notices)
    streaming = config.model_params.streaming
    stream = _mode(config) != "offline" if streaming == "auto" else streaming == "on"
    return Workload(rows, chat, stream, sampling.overlay({"max_tokens": _MAX_TOKENS}, fields))


def _rows(
    dataset: Dataset, at: str, chat: bool, notices: list[str]
) -> Sequence[DatasetRow | GeneratedRow]:
    override = dataset.generation_config_override
    fields = _fields(override, f"{at}.generation_config_override.", chat, notices)
    if dataset.prompt_tokens and not dataset.path:
        return [GeneratedRow(dataset.prompt_tokens, fields)] * (dataset.samples or _GENERATED_ROWS)
    if dataset.prompt_tokens or not dataset.path:
        raise SetupError(f"{at}: give either a path, or prompt_tokens for generated prompts.")
    _reject_placeholder(f"{at}.path", str(dataset.path))
    with _errors_prefixed(dataset.path):
        rows, remarks = read_rows(dataset.path, dataset, chat)
    notices += remarks
    if not chat and not all(row.prompt.input_tokens for row in rows):
        notices.append(f"Rows of {dataset.path} without input_tokens go as text, with no template.")
    return [DatasetRow(row.prompt, sampling.overlay(fields, row.fields)) for row in rows]


def _fields(section: Sampling, prefix: str, chat: bool, notices: list[str]) -> dict[str, Any]:
    fields = sampling.request_fields(section.fields, prefix)
    if section.chat_template_kwargs and chat:
        fields["chat_template_kwargs"] = section.chat_template_kwargs
    elif section.chat_template_kwargs:
        notices.append(f"{prefix}chat_template_kwargs is ignored: completions use no template.")
    return fields | section.extra_body


def _load(config: Config, rows: int, notices: list[str]) -> Load:
    pattern, runtime = config.settings.load_pattern, config.settings.runtime
    kind, at = pattern.type, "settings.load_pattern"
    if (mode := _mode(config)) and (mode == "offline") != (kind == "max_throughput"):
        fits = "max_throughput" if mode == "offline" else "poisson or concurrency"
        raise SetupError(f"{at}.type: an {mode} benchmark takes {fits}, not {kind}.")

    count, seconds = runtime.n_samples_to_issue, runtime.min_duration_ms / 1000
    if count and seconds:
        notices.append("settings.runtime.min_duration_ms is ignored: n_samples_to_issue is set.")
    sized_by_rate = kind == "max_throughput" and bool(seconds) and not count
    if sized_by_rate:
        qps = pattern.target_qps or _OFFLINE_QPS
        count = max(rows, math.ceil(qps * seconds))
        notices.append(f"{count} requests go at once, to fill {seconds:g} s at target_qps {qps:g}.")
    for key, owner in ("target_qps", "poisson"), ("target_concurrency", "concurrency"):
        given = getattr(pattern, key) is not None
        if kind == owner and not given:
            raise SetupError(f"{at}.{key}: the {kind} load needs it.")
        if kind != owner and given and not (sized_by_rate and key == "target_qps"):
            notices.append(f"{at}.{key} is ignored: the load is {kind}.")

    limits = (runtime.max_duration_ms / 1000, config.timeout)
    return Load(
        rate=pattern.target_qps if kind == "poisson" else None,
        clients=pattern.target_concurrency if kind == "concurrency" else None,
        count=count or (None if seconds else rows),
        seconds=None if count else seconds or None,
        limit=min(filter(None, limits), default=None),
        seed=runtime.scheduler_random_seed,
    )


def _warmup(config: Config, load: Load, workload: Workload, notices: list[str]) -> Load | None:
    warmup = config.settings.warmup
    if not warmup.enabled:
        return None
    if warmup.drain is False:
        notices.append("settings.warmup.drain is ignored: the warm-up always ends first.")
    count = warmup.n_requests or len(workload.rows)
    return replace(load, count=count, seconds=None, seed=warmup.warmup_random_seed)


def _prompt_seed(config: Config, workload: Workload) -> int:
    """Choose a seed. Generated prompts get a random one, or a rerun would hit the prefix cache."""
    if (seed := config.settings.runtime.dataloader_random_seed) is not None:
        return seed
    generated = any(isinstance(row, GeneratedRow) for row in workload.rows)
    return random.getrandbits(32) if generated else _SEED


def _mode(config: Config) -> str | None:
    return config.benchmark_mode if config.type in (None, "submission") else config.type


def _reject_placeholder(key: str, value: str) -> None:
    if re.fullmatch(r"<.*>", value):
        raise SetupError(f"{key}: replace the placeholder {value}.")


@contextmanager
def _errors_prefixed(path: Path | None) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{path}: {error}" if path else str(error)) from None
