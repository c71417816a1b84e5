"""Run every benchmark, or the named ones. Each prints its figures as JSON."""

import subprocess
import sys

NAMES = (
    "agent_turn",
    "frontend",
    "tool_streams",
    "engine_bound",
    "transformers_engine",
    "llamacpp",
    "large_requests",
    "soak",
)

for name in sys.argv[1:] or NAMES:
    print(f"# {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
