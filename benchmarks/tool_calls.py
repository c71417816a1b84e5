"""Count the tool calls of real models that an agent could run, on endturn and on vLLM's server.

Each option can also be set by a variable, such as TOOL_CALLS_MODELS="granite" for `make bench`.
"""

import argparse
import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks import bfcl, servers
from tests.support.models import GRANITE
from tests.support.server import ROOT

# On a CPU, vLLM's V1 runner dies if the prefill of a request with a seed is split into chunks.
FLAGS = (*servers.ON_VLLM, "--max-model-len", 4096, "--no-enable-chunked-prefill")
SERVERS = ("endturn", "vllm")
MAX_TOKENS, CLIENTS = 256, 16


class Model(NamedTuple):
    name: str
    temperatures: tuple[float, ...]
    parser: str
    """vLLM's parser for the model's format. endturn needs none."""
    template: str | None = None
    """The name of one of endturn's templates, for a model whose own shows no tools."""


MODELS = {
    "granite": Model(GRANITE, (1, 1.5), "granite4"),
    "smollm2": Model("HuggingFaceTB/SmolLM2-360M-Instruct", (1,), "hermes", "chatml-tools"),
}


def target_for(model, server):
    if server == "endturn":
        template = ("--chat-template", model.template) if model.template else ()
        return servers.endturn(model.name, "--engine", "vllm", *FLAGS, *template)
    file = ROOT / f"server/endturn/model/templates/{model.template}.jinja"
    template = ("--chat-template", file) if model.template else ()
    parser = ("--enable-auto-tool-choice", "--tool-call-parser", model.parser)
    return servers.stock_vllm(model.name, *FLAGS, *parser, *template)


def ask(http, settings, case):
    tools = [{"type": "function", "function": function} for function in case.functions]
    body = {"messages": case.messages, "tools": tools, "max_tokens": MAX_TOKENS, **settings}
    reply = http.post("/v1/chat/completions", json=body)
    if reply.is_error:
        return {"id": case.id, "verdict": "refused", "fault": reply.text}
    [choice] = reply.json()["choices"]
    verdict, fault = bfcl.judge(case, choice)
    return {"id": case.id, "verdict": verdict, "fault": fault, "message": choice["message"]}


def score(target, cases, **settings):
    headers = {"Authorization": f"Bearer {servers.KEY}"}
    with (
        httpx.Client(base_url=target.url, headers=headers, timeout=3600) as http,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        return list(pool.map(partial(ask, http, {"model": target.model, **settings}), cases))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def read_options():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{name:8} {meaning}" for name, meaning in bfcl.VERDICTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    options = [
        parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)),
        parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS),
        parser.add_argument("--temperatures", nargs="+", type=float, help="replace a model's own"),
        parser.add_argument("--cases", type=int, default=96),
        parser.add_argument("--seed", type=int, default=0),
        parser.add_argument("--replies", type=Path, help="a file to add each reply to, as JSON"),
    ]
    from_variables = []
    for option in options:
        if value := os.environ.get(f"TOOL_CALLS_{option.dest.upper()}"):
            from_variables += option.option_strings + (value.split() if option.nargs else [value])
    return parser.parse_args(namespace=parser.parse_args(from_variables))


def main():
    options = read_options()
    cases = bfcl.load(options.cases, options.seed)
    columns = ("model", "temperature", "server", *bfcl.VERDICTS)
    print_row(*(column.capitalize() for column in columns))
    print_row(*["---"] * len(columns))
    for model in map(MODELS.get, options.models):
        for server in options.servers:
            with target_for(model, server) as target:
                target.wait_until_up()
                for temperature in options.temperatures or model.temperatures:
                    replies = score(target, cases, temperature=temperature, seed=options.seed)
                    row = {"model": model.name, "temperature": temperature, "server": server}
                    counts = Counter(reply["verdict"] for reply in replies)
                    print_row(*row.values(), *(counts[verdict] for verdict in bfcl.VERDICTS))
                    if options.replies:
                        with options.replies.open("a") as file:
                            file.writelines(json.dumps(row | reply) + "\n" for reply in replies)


if __name__ == "__main__":
    main()
