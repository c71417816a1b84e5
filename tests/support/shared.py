"""Outside test data, which lies beside the checkout when it is there at all."""

import functools
import runpy
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"
STOP_CASES = sorted(case.parent.name for case in SHARED.glob("stop-tokens/*/case.json"))

NO_SHARED = "../shared is not present"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=NO_SHARED)


@functools.cache
def _materializer():
    return runpy.run_path(str(SHARED / "stop-tokens" / "materialize.py"))["materialize"]


def materialize(case, out_dir, stale=False):
    """A weightless checkpoint for a stop-token case, or None where it has no stale form."""
    try:
        _materializer()(SHARED / "stop-tokens" / case, out_dir, stale)
    except ValueError:
        return None
    return out_dir
