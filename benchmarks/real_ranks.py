"""Count the prompt tokens that two real ranks compute for each new one, beside `vllm serve`."""

import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx

from benchmarks import conversation, servers
from tests.support.models import with_tools_template, write_tiny

AGENTS, STEPS, STEP_CHARACTERS, CONTEXT = 8, 16, 2800, 32_768
FLAGS = (
    *servers.ON_VLLM,
    *servers.WITH_TOOLS,
    *("--max-model-len", CONTEXT, "--data-parallel-size", 2, "--api-server-count", 2),
    "--enable-prompt-tokens-details",
)


def run_agent(target, number):
    """Return the prompt tokens of each of a conversation's turns, and how many were cached."""
    rng, counts = random.Random(number), []
    steps = [conversation.step(f"agent{number}", i, STEP_CHARACTERS) for i in range(STEPS)]
    for length in range(STEPS + 1):
        time.sleep(rng.uniform(0, 0.5))
        body = conversation.chat(steps[:length]) | {"model": target.model}
        # Each turn has its own connection, so either front end may take it.
        reply = httpx.post(
            f"{target.url}/v1/chat/completions",
            json=body,
            headers={"Authorization": f"Bearer {servers.KEY}"},
            timeout=900,
        )
        usage = reply.raise_for_status().json()["usage"]
        cached = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        counts.append((usage["prompt_tokens"], cached))
    return counts


def measure(target):
    with ThreadPoolExecutor(AGENTS) as pool:
        agents = list(pool.map(partial(run_agent, target), range(AGENTS)))
    computed = sum(prompt - cached for turns in agents for prompt, cached in turns)
    opening = agents[0][0][0]  # All have the same one, so it is new only once.
    new = opening + sum(turns[-1][0] - opening for turns in agents)
    ratio = round(computed / new, 2)
    return {"computed_for_each_new": ratio, "computed": computed, "new": new, "opening": opening}


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = with_tools_template(write_tiny(Path(folder), max_position_embeddings=CONTEXT))
        targets = {
            "endturn": servers.endturn(model, "--engine", "vllm", *FLAGS, **servers.ONE_CORE),
            "vLLM": servers.vllm_group(model, *FLAGS, **servers.ONE_CORE),
        }
        for name, target in targets.items():  # Counts do not drift, so one runs at a time.
            with target:
                target.wait_until_up()
                figures = measure(target)
            print(json.dumps({"measure": "two ranks", "server": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
