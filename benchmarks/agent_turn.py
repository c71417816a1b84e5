"""Compare the API process's CPU time with stock vLLM's, for a turn of a long chat."""

import argparse
import itertools
import os
import secrets
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks import conversation, servers
from benchmarks.rounds import compare, report
from tests.support.models import with_tools_template, write_tiny

CONTEXT = 131_072
FLAGS = (*servers.ON_VLLM, "--max-model-len", CONTEXT, *servers.WITH_TOOLS)
ENV = servers.ONE_CORE | {"VLLM_CPU_KVCACHE_SPACE": "2"}
CHAT = "chat/completions"
# This many steps of 2 kB make prompts of about 64,000 and 6,400 tokens.
LONG, SHORT = 95, 1
ROUNDS = 5
PARTS = {
    "warm": "one more turn of a chat",
    "unseen": "a history that the server has never seen",
    "dialects": "one more turn, on Responses and Messages",
    "short": "one more turn of a chat a tenth as long",
    "interleaved": "32 conversations against one, on endturn alone",
    "rust": "add vLLM's Rust front end to the parts warm, unseen and short",
}


class TurnCost(NamedTuple):
    cpu_ms: float
    first_token_ms: float
    prompt_tokens: int


class Agent:
    """Simulates an agent. Each turn adds one short step, and asks for one token."""

    def __init__(self, target, route=CHAT, steps=LONG):
        self._target, self._route, self._name = target, route, secrets.token_hex(4)
        self._steps = [conversation.step(self._name, i, 2000) for i in range(steps)]

    def turn(self, http):
        self._steps.append(conversation.step(self._name, len(self._steps), 100))
        body = conversation.BODIES[self._route](self._steps)
        body |= {"model": self._target.model, "temperature": 0}
        reply = http.post(f"/v1/{self._route}", json=body)
        assert reply.status_code == 200, reply.text[:500]
        usage = reply.json()["usage"]
        parts = ("prompt_tokens", "input_tokens", "cache_read_input_tokens")
        return reply.elapsed.total_seconds(), sum(usage.get(part) or 0 for part in parts)


def measure(target, agents, turns):
    headers = {"Authorization": f"Bearer {servers.KEY}"}
    with target.awake(), httpx.Client(base_url=target.url, headers=headers, timeout=900) as http:
        time.sleep(0.2)  # Let the timers that came due during the pause run first.
        before = target.cpu_seconds()
        taken = [agent.turn(http) for agent in itertools.islice(itertools.cycle(agents), turns)]
        cpu = target.cpu_seconds() - before
    wait = statistics.median(seconds for seconds, _ in taken)
    return TurnCost(round(cpu / turns * 1000, 1), round(wait * 1000, 1), taken[-1][1])


def later_turns(target, *, route=CHAT, steps=LONG, count=1):
    agents = [Agent(target, route, steps) for _ in range(count)]
    measure(target, agents, count)
    return lambda: measure(target, agents, max(count, 8))


def first_turns(target):
    measure(target, [Agent(target, steps=SHORT)], 1)  # A server's first request costs more.
    return lambda: measure(target, [Agent(target) for _ in range(2)], 2)


def alternate(title, loads):
    """Run the loads in alternating order, and report each against the first."""
    runs = {name: [] for name in loads}
    for i in range(ROUNDS):
        for name in sorted(loads, reverse=i % 2 == 1):
            runs[name].append(loads[name]())
    for figure in TurnCost._fields:
        report(f"{title}: {figure}", compare(runs, figure, next(iter(loads))))


def chosen_parts():
    listed = "".join(f"\n  {name:13}{meaning}" for name, meaning in PARTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"parts:{listed}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--parts",
        default=os.environ.get("AGENT_TURN_PARTS", ",".join(PARTS)),
        help="the parts to run, with commas between (AGENT_TURN_PARTS; default: all)",
    )
    parts = set(parser.parse_args().parts.split(","))
    if unknown := parts - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    return parts


def main():
    parts = chosen_parts()
    with tempfile.TemporaryDirectory() as folder:
        # A small attention window keeps the engine's prefill of a long history quick.
        shape = {"max_position_embeddings": CONTEXT, "sliding_window": 128}
        model = with_tools_template(write_tiny(Path(folder), "mistral", **shape))
        ours = servers.endturn(model, "--engine", "vllm", *FLAGS, **ENV)
        python = {"endturn": ours, "vLLM": servers.stock_vllm(model, *FLAGS, **ENV)}
        everyone = python | (servers.rust_if_any(model, *FLAGS, **ENV) if "rust" in parts else {})
        with servers.side_by_side(everyone):
            if "warm" in parts:
                alternate("warm", {n: later_turns(t) for n, t in everyone.items()})
            if "unseen" in parts:
                alternate("unseen", {n: first_turns(t) for n, t in everyone.items()})
            if "dialects" in parts:
                for route in ("responses", "messages"):
                    alternate(route, {n: later_turns(t, route=route) for n, t in python.items()})
            if "short" in parts:
                alternate("short", {n: later_turns(t, steps=SHORT) for n, t in everyone.items()})
            if "interleaved" in parts:
                loads = {"1": later_turns(ours), "32": later_turns(ours, count=32)}
                alternate("interleaved", loads)


if __name__ == "__main__":
    main()
