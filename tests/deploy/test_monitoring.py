"""Real Prometheus, with the committed scrape config and the dashboard's queries."""

import json
import math
from contextlib import suppress

import httpx
import pytest

from tests.deploy.files import DOCKER
from tests.deploy.programs import listening, rewrite
from tests.support.server import Server, free_port, wait_until
from tests.support.tools import find_tool

pytestmark = pytest.mark.slow

KEY = "key-for-prometheus"
DISCOVERY = "dns_sd_configs: [{names: [endturn], type: A, port: 8000}]"
PANELS = json.loads((DOCKER / "grafana/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_every_dashboard_query_returns_data(engine, tiny_checkpoint, tmp_path):
    program, port = find_tool("prometheus"), free_port()
    queries = [query for query in QUERIES if engine == "vllm" or "vllm:" not in query]

    def values(query):
        params = {"query": query.replace("$__rate_interval", "5m")}
        reply = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params=params, timeout=30)
        if reply.status_code == 503:  # It is still starting.
            return []
        results = reply.raise_for_status().json()["data"]["result"]
        return [value for result in results if not math.isnan(value := float(result["value"][1]))]

    patience = ["--shutdown-timeout", 300, "--header-timeout", 300, "--body-timeout", 300]
    with Server(tiny_checkpoint, *patience, engine=engine, key=KEY) as server:
        assert httpx.get(f"{server.url}/metrics").status_code == 401
        target = {DISCOVERY: f"static_configs: [targets: ['{server.url.removeprefix('http://')}']]"}
        (tmp_path / "prometheus.yml").write_text(rewrite(DOCKER / "prometheus.yml", target))
        (tmp_path / "api_key").write_text(KEY)
        flags = [f"--web.listen-address=127.0.0.1:{port}", "--log.level=warn"]

        with listening(port, program, *flags, cwd=tmp_path), server.connect() as unfinished:
            # A rate needs a sample from before the traffic.
            wait_until(lambda: values("up") == [1], "Prometheus has scraped", timeout=60)
            # An open request keeps the server up while it drains, which is how one can fail.
            head = f"Host: localhost\r\nx-api-key: {KEY}\r\nContent-Length: 2\r\n\r\n"
            unfinished.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}".encode())
            send_one_of_each(server)
            server.process.terminate()
            wait_until(lambda: server.post_chat().status_code == 503, "a request fails")

            with suppress(AssertionError):  # The next line says which.
                wait_until(lambda: all(map(values, queries)), "there is data", timeout=60)
            assert [query for query in queries if not values(query)] == []
        # A second signal from the block's end must not land in the middle of closing.
        assert server.process.wait(timeout=60) == 0


def send_one_of_each(server):
    list(server.chat(stream=True, ignore_eos=True))
    assert server.post_chat(temprature=1).status_code == 400
    warn = {"X-Endturn-On-Unsupported": "warn"}
    assert server.post_chat(warn, temprature=1).status_code == 200
