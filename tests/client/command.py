"""Runs `endturn check` as a user does."""

import json
import subprocess

from tests.client.proxy import chat_api, serving
from tests.support.server import ENDTURN


def check(*args):
    return subprocess.run([ENDTURN, "check", *args], capture_output=True, text=True, timeout=600)


def report_on(chat, model="mock"):
    """Return the JSON report on a server that answers with `chat(body)`."""
    with serving(chat_api(chat, [model])) as url:
        result = check(url, "--json")
    assert result.returncode in (0, 1), result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == bool(having(report, "ignored"))
    return report


def having(report, *verdicts):
    """Map the parameters that have one of these verdicts to their evidence."""
    found = report["parameters"].items()
    return {name: each["evidence"] for name, each in found if each["verdict"] in verdicts}
