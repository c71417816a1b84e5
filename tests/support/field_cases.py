"""Runs the shared field cases against a server."""

import subprocess
import sys

from tests.support.shared import SHARED


def run_field_cases(server, *names):
    folder = SHARED / "field-cases"
    files = [folder / f"{name}.jsonl" for name in names]
    command = [sys.executable, folder / "run.py", f"{server.url}/v1", *files]
    return subprocess.run(command, capture_output=True, text=True)
