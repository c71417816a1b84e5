"""Real clients on their default settings: the recipes of docs/start/clients.md, as printed."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.server import ROOT, environment
from tests.support.shared import SHARED, needs_shared

FRAMEWORKS_PYTHON = ROOT / ".venv-clients/bin/python"
SDKS = ("OpenAI SDK", "Anthropic SDK")
PAGE = (ROOT / "docs/start/clients.md").read_text()
RECIPES = dict(re.findall(r"^(?:## |# )([^\n]+)\n.*?```python\n(.*?)```", PAGE, re.S | re.M))
PREAMBLE = RECIPES.pop("Client recipes")
OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


@pytest.mark.parametrize(
    "client",
    [c if c.startswith(SDKS) else pytest.param(c, marks=pytest.mark.slow) for c in RECIPES],
)
def test_client_finishes_a_tool_loop(agent_server, client):
    python = sys.executable if client.startswith(SDKS) else FRAMEWORKS_PYTHON
    program = PREAMBLE.replace("http://127.0.0.1:8000", agent_server.url) + RECIPES[client]
    result = subprocess.run(
        [python, "-"],
        input=program,
        capture_output=True,
        text=True,
        env=environment(**OFFLINE),
        timeout=300,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert re.search(r"get_weather: (Paris|Madrid)\n.*answer: +\S", result.stdout, re.S)


@needs_shared
def test_every_body_that_real_clients_send_is_served(agent_server):
    refused = {}
    for line in (SHARED / "client-requests.jsonl").read_text().splitlines():
        case = json.loads(line)
        # One token shows that a body is served. One client names a model of OpenAI's.
        body = {k: v for k, v in case["body"].items() if not k.startswith("max_")}
        limit = {} if "embeddings" in case["route"] else {"max_tokens": 1}
        reply = agent_server.http.post(case["route"], json=body | limit | {"model": "smol"})
        assert "x-endturn-ignored" not in reply.headers, case
        if reply.status_code != 200:
            error = reply.json()["error"]
            refused[case["route"]] = error.get("code") or error["details"]["error_code"]
            assert "thread" in body or "embeddings" in case["route"], (case, error)
    assert refused == {
        "/v1/embeddings": "unsupported_route",
        "/v1/messages": "thread_unsupported_request",
    }
