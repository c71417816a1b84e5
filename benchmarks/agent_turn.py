"""Compare the API process's CPU time with stock vLLM's, for one more turn of a long chat."""

import itertools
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
    return lambda: measure(target, [Agent(target) for _ in range(2)], 2)


def alternate(title, loads):
    """Run the loads in alternating order, and report each against the first."""
    runs = {name: [] for name in loads}
    for i in range(ROUNDS):
        for name in sorted(loads, reverse=i % 2 == 1):
            runs[name].append(loads[name]())
    for figure in TurnCost._fields:
        report(f"{title}: {figure}", compare(runs, figure, next(iter(loads))))


def main():
    with tempfile.TemporaryDirectory() as folder:
        # A small attention window keeps the engine's prefill of a long history quick.
        shape = {"max_position_embeddings": CONTEXT, "sliding_window": 128}
        model = with_tools_template(write_tiny(Path(folder), "mistral", **shape))
        on_vllm = (model, "--engine", "vllm", *FLAGS)
        ours, stock = servers.endturn(*on_vllm, **ENV), servers.stock_vllm(model, *FLAGS, **ENV)
        uncached = servers.endturn(*on_vllm, "--token-cache-bytes", 0, **ENV)
        python = {"endturn": ours, "vLLM": stock}
        everyone = python | servers.rust_if_any(model, *FLAGS, **ENV)
        with servers.side_by_side(everyone | {"no cache": uncached}):
            for route in conversation.BODIES:
                targets = everyone if route == CHAT else python
                alternate(route, {n: later_turns(t, route=route) for n, t in targets.items()})
            alternate("a tenth", {n: later_turns(t, steps=SHORT) for n, t in everyone.items()})
            alternate(
                "first turn", {"no cache": first_turns(uncached), "endturn": first_turns(ours)}
            )
            alternate("interleaved", {"1": later_turns(ours), "32": later_turns(ours, count=32)})


if __name__ == "__main__":
    main()
