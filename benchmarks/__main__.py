"""Run every benchmark, or the named ones. Each prints its figures as JSON or as a table."""

import subprocess
import sys

NAMES = (
    "real_ranks",
    "simulated_ranks",
    "agent_turn",
    "batch_order",
    "frontend",
    "prefix_reuse",
    "tool_streams",
    "tool_calls",
    "engine_bound",
    "transformers_engine",
    "llamacpp",
    "large_requests",
    "soak",
)
# These generate few tokens, so the official vLLM wheel's speed without a GPU does not matter.
ON_THE_OFFICIAL_WHEEL = ("agent_turn", "simulated_ranks")

for name in sys.argv[1:] or NAMES:
    print(f"# {name}", flush=True)
    python = ".venv/bin/python" if name in ON_THE_OFFICIAL_WHEEL else sys.executable
    subprocess.run([python, "-m", f"benchmarks.{name}"], check=True)
