"""Outside programs, which scripts/install_tools.sh puts in .tools/."""

import shutil
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[2] / ".tools"


def find_tool(name):
    """The program's path. Without it, the test is skipped."""
    found = shutil.which(name, path=TOOLS / "bin") or shutil.which(name)
    if found is None:
        pytest.skip(f"{name} is neither in .tools/bin nor on PATH; see scripts/install_tools.sh")
    return found
