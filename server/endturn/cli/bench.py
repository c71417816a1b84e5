"""Measure the speed of an OpenAI-compatible endpoint."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from endturn.core.errors import SetupError

if TYPE_CHECKING:
    from endturn.client.bench.plan import Plan

_TOKENS = 128
_DEFAULTS = {"datasets": [{"prompt_tokens": _TOKENS}], "model_params.max_new_tokens": _TOKENS}
_API_TYPES = {"chat": "openai", "completions": "openai_completions"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("configs", nargs="*", type=Path, metavar="CONFIG", help="YAML files, run in turn")
    add("--name", help="the run's name in the report")
    add("--report-dir", type=Path, metavar="DIR", help="default: a new one in bench-reports/")

    add = parser.add_mutually_exclusive_group().add_argument
    add("--init", choices=("offline", "online", "concurrency"), help="write a config and exit")
    add("--compare", nargs="+", type=Path, metavar="REPORT", help="show past runs side by side")

    add = parser.add_argument_group("endpoint").add_argument
    add("--url", action="append", help="such as http://localhost:8000; several take turns")
    add("--model", help="the model to call (default: the only one listed)")
    add("--api-key", metavar="KEY", help="sent as a bearer token")
    add("--api", choices=_API_TYPES, help="the route to call (default: chat)")
    add("--stream", action=argparse.BooleanOptionalAction, help="stream the replies (the default)")
    add("--request-timeout", type=float, metavar="SECONDS", help="for one request (default: none)")

    group = parser.add_argument_group("requests")
    add = group.add_mutually_exclusive_group().add_argument
    add("--dataset", type=Path, metavar="FILE", help="prompts, as JSON Lines or CSV")
    add("--prompt-tokens", type=int, metavar="N", help=f"generate prompts (default: {_TOKENS})")
    add = group.add_argument
    add("--column", metavar="NAME", help="the column of --dataset that holds the prompt")
    add("--max-tokens", type=int, metavar="N", help=f"in each answer (default: {_TOKENS})")
    add("--param", action="append", metavar="NAME=VALUE", help="such as ignore_eos=true")
    add("--seed", type=int, help="for the prompts and the arrivals, not for sampling")

    group = parser.add_argument_group("load (default: all at once)")
    add = group.add_mutually_exclusive_group().add_argument
    add("--rate", type=_numbers, metavar="QPS[,QPS...]", help="Poisson arrivals; a run for each")
    add("--concurrency", type=_numbers, metavar="N[,N...]", help="clients; a run for each")
    add = group.add_mutually_exclusive_group().add_argument
    add("--requests", type=int, metavar="N", help="default: each row once, or 100 generated")
    add("--duration", type=float, metavar="SECONDS", help="keep sending for this long")
    group.add_argument("--warmup", type=int, metavar="N", help="requests that are not measured")


def run(args: argparse.Namespace) -> int:
    if args.init:
        return _init(args.init, args.configs)
    if args.compare:
        return _compare([*args.configs, *args.compare], args.report_dir or _new_folder())
    if not args.configs and not args.url:
        raise SetupError("Give a config or --url. 'endturn bench --init online' writes a config.")

    from endturn.client.bench.plan import make_plan

    shared = ({} if args.configs else _DEFAULTS) | _overrides(args)
    paths = args.configs or [None]
    loads = _loads(args)
    plans = [make_plan(path, shared | load) for path in paths for load in loads]
    if len(loads) > 1:
        plans = [replace(p, name=f"{p.name}, {p.load}") if p.config.name else p for p in plans]
    return _bench(plans)


def _bench(plans: Sequence["Plan"]) -> int:
    from endturn.client.bench import render
    from endturn.client.bench.report import Run
    from endturn.client.bench.runner import measure
    from endturn.client.bench.target import locate

    _notify([notice for plan in plans for notice in plan.notices])
    targets = [locate(plan.config.endpoint_config, plan.config.model_params.name) for plan in plans]
    _notify([notice for target in targets for notice in target.notices])
    default = _new_folder()
    places = [(plan.config.report_dir or default).expanduser() for plan in plans]
    for place in places:
        render.prepare(place)

    runs: list[Run] = []
    for plan, target, place in zip(plans, targets, places, strict=True):
        runs.append(measure(plan, target, position=len(runs)))
        render.write(place, [run for run, at in zip(runs, places, strict=False) if at == place])
        if runs[-1].status == "interrupted":
            break

    print(render.as_text(runs), end="\n\n")
    for place in dict.fromkeys(places[: len(runs)]):
        print(f"Report: {place / render.PAGE_NAME}")
    if runs[-1].status == "interrupted":
        return 130
    return int(any(run.summary.failed or not run.summary.succeeded for run in runs))


def _init(kind: str, paths: Sequence[Path]) -> int:
    from endturn.client.bench.config import write_starter

    for path in paths or [Path(f"{kind}.yaml")]:
        write_starter(kind, path)
        print(f"Wrote {path}. Run it with: endturn bench {path}")
    return 0


def _compare(reports: Sequence[Path], place: Path) -> int:
    from endturn.client.bench import render
    from endturn.client.bench.report import read_runs

    runs = [run for path in reports for run in read_runs(path)]
    render.prepare(place)
    render.write(place, runs)
    print(f"{render.as_text(runs)}\n\nReport: {place / render.PAGE_NAME}")
    return 0


def _overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Return the flags as dotted keys of the config."""
    if args.column and not args.dataset:
        raise SetupError("--column names a column of --dataset, which is not given.")
    if args.duration is not None and args.duration <= 0:
        raise SetupError(f"--duration must be above 0, not {args.duration:g}.")
    flags = {
        "name": args.name,
        "report_dir": args.report_dir,
        "endpoint_config.endpoints": args.url,
        "endpoint_config.api_key": args.api_key,
        "endpoint_config.api_type": _API_TYPES.get(args.api),
        "endpoint_config.request_timeout_s": args.request_timeout,
        "model_params.name": args.model,
        "model_params.streaming": args.stream,
        "model_params.max_new_tokens": args.max_tokens,
        "settings.runtime.scheduler_random_seed": args.seed,
        "settings.runtime.dataloader_random_seed": args.seed,
    }
    keys = {key: value for key, value in flags.items() if value is not None}
    if args.dataset:
        keys["datasets"] = [{"path": args.dataset, "parser": {"prompt": args.column}}]
    if args.prompt_tokens is not None:
        keys["datasets"] = [{"prompt_tokens": args.prompt_tokens}]
    if args.requests is not None or args.duration:
        keys["settings.runtime.n_samples_to_issue"] = args.requests
        keys["settings.runtime.min_duration_ms"] = (args.duration or 0) * 1000
    if args.warmup is not None:
        keys["settings.warmup.enabled"] = bool(args.warmup)
        keys["settings.warmup.n_requests"] = args.warmup or None
    return keys | dict(map(_param, args.param or ()))


def _loads(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Return the config's keys for each run that --rate or --concurrency asks for."""
    patterns = [{"type": "poisson", "target_qps": rate} for rate in args.rate or ()]
    patterns += [{"type": "concurrency", "target_concurrency": n} for n in args.concurrency or ()]
    return [{"type": "online", "settings.load_pattern": pattern} for pattern in patterns] or [{}]


def _param(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise SetupError("--param takes NAME=VALUE, such as temperature=0.7.")
    try:
        return f"model_params.{name}", json.loads(value)
    except json.JSONDecodeError:
        return f"model_params.{name}", value


def _numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number, or a list like 1,8") from None


def _new_folder() -> Path:
    return Path("bench-reports", datetime.now().strftime("%Y%m%d-%H%M%S"))


def _notify(notices: Sequence[str]) -> None:
    for notice in dict.fromkeys(notices):
        print(f"Notice: {notice}", file=sys.stderr)
