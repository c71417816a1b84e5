"""Runs the shared field cases against a server."""

import re
import subprocess
import sys

from tests.support.shared import SHARED

# This case expects a 400. As in vLLM, max_completion_tokens wins.
OUTDATED = {"two names for one limit, unequal"}


def check_field_cases(server, *names):
    folder = SHARED / "field-cases"
    files = [folder / f"{name}.jsonl" for name in names]
    command = [sys.executable, folder / "run.py", f"{server.url}/v1", *files]
    result = subprocess.run(command, capture_output=True, text=True)
    failed = set(re.findall(r"^FAIL (.*?): ", result.stdout, re.MULTILINE))
    assert "cases hold" in result.stdout and failed <= OUTDATED, result.stdout + result.stderr
