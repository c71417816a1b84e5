"""A server that is set up as a deployment of `vllm serve` would be."""

import json
import ssl
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest

from tests.support.server import (
    ENDTURN,
    Server,
    environment,
    events,
    free_port,
    wait_until,
)

KEY = "one,key"


def write_certificate(folder):
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=localhost"),
            *("-addext", "subjectAltName=DNS:localhost"),
            *("-keyout", folder / "key.pem", "-out", folder / "cert.pem"),
        ],
        check=True,
        capture_output=True,
    )
    return ssl.create_default_context(cafile=folder / "cert.pem")


class Deployment:
    def __init__(self, folder):
        self.folder, self.socket, self.log = folder, folder / "s", folder / "log"
        self.trust = write_certificate(folder)

    def send(self, method, path, key=KEY, headers=(), **options):
        transport = httpx.HTTPTransport(uds=str(self.socket), verify=self.trust)
        headers = {"Authorization": f"Bearer {key}", **dict(headers)}
        with httpx.Client(transport=transport, timeout=120) as client:
            return client.request(method, f"https://localhost{path}", headers=headers, **options)


@pytest.fixture(scope="module")
def deployment(tiny_checkpoint):
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory() as name:
        it = Deployment(Path(name))
        command = [
            *(ENDTURN, "serve", "--engine", "transformers", "--uds", it.socket, tiny_checkpoint),
            *("--ssl-certfile", it.folder / "cert.pem", "--ssl_keyfile", it.folder / "key.pem"),
            *("--enable-ssl-refresh", "--disable-fastapi-docs", "--enable-force-include-usage"),
            *("--allowed-origins", '["https://app.test"]', "--allow-credentials"),
            *("--allowed-methods", '["POST"]', "--allowed-headers", '["Authorization"]'),
            *("--disable-access-log-for-endpoints", "/version, /x", "--log-error-stack"),
        ]
        env = environment(VLLM_API_KEY=KEY, VLLM_MAX_N_SEQUENCES="2")
        with it.log.open("w") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        try:
            wait_until(lambda: process.poll() or "curl" in it.log.read_text(), "it is up", 300)
            assert process.poll() is None, it.log.read_text()
            yield it
        finally:
            process.terminate()
        assert (process.wait(60), it.socket.exists()) == (0, False)


def test_vllms_variable_locks_the_server(deployment):
    statuses = [deployment.send("GET", "/v1/models", key).status_code for key in ("one", KEY)]
    assert statuses == [401, 200]
    log = deployment.log.read_text()
    assert "$VLLM_API_KEY" in log and KEY not in log


def test_vllms_limit_holds(deployment):
    reply = deployment.send("POST", "/v1/completions", json={"prompt": "Hi", "n": 3})
    assert reply.json()["error"]["code"] == "limit_exceeded"


def test_cors_allows_only_what_is_listed(deployment):
    def preflight(method, header):
        asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": header}
        return deployment.send("OPTIONS", "/", headers={"Origin": "https://app.test", **asked})

    assert preflight("POST", "authorization").headers["access-control-allow-credentials"] == "true"
    assert preflight("POST", "authorization").status_code == 200
    assert preflight("GET", "authorization").status_code == 400
    assert preflight("POST", "x-other").status_code == 400


def test_docs_can_be_switched_off(deployment):
    for path in "/docs", "/openapi.json", "/":
        assert deployment.send("GET", path).json()["error"]["code"] == "route_not_found"


def test_usage_can_be_forced_on_streams(deployment):
    body = {"prompt": "Hi", "max_tokens": 2, "ignore_eos": True}
    *chunks, _ = events(deployment.send("POST", "/v1/completions", json=body | {"stream": True}))
    assert [json.loads(chunk)["usage"]["completion_tokens"] for chunk in chunks][-2:] == [2, 2]
    assert deployment.send("POST", "/v1/completions", json=body).status_code == 200


def test_log_leaves_out_the_listed_paths_and_names_a_flag_without_effect(deployment):
    deployment.send("GET", "/version")
    deployment.send("GET", "/v1/parameters")
    wait_until(lambda: "/v1/parameters" in deployment.log.read_text(), "the request is logged")
    assert "/version" not in deployment.log.read_text()
    assert "--log-error-stack has no effect" in deployment.log.read_text()


def test_new_certificate_is_taken_up_and_a_broken_one_is_not(deployment):
    (deployment.folder / "cert.pem").write_text("half written")
    assert deployment.send("GET", "/health").status_code == 200
    deployment.trust = write_certificate(deployment.folder)
    assert deployment.send("GET", "/health").status_code == 200


@pytest.mark.parametrize("names", [[], ["first", "second"]])
def test_vllm_labels_its_metrics_as_under_vllm_serve(tiny_checkpoint, names):
    pytest.importorskip("vllm")
    from endturn.launch.checkpoint import open_checkpoint
    from endturn.launch.options import ModelOptions
    from endturn.launch.vllm import vllm_arguments

    options = ModelOptions(f"{tiny_checkpoint}/", served_model_name=names)
    config = vllm_arguments(open_checkpoint(options), options).create_model_config()
    assert config.served_model_name == (names[0] if names else f"{tiny_checkpoint}/")


@pytest.mark.slow
def test_headless_node_runs_the_engine_for_a_head_that_has_none(tiny_checkpoint):
    pytest.importorskip("vllm")
    common = ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", str(free_port())]
    common += ["--engine", "vllm", "--dtype", "float32", "--enforce-eager", "--max-model-len", "64"]
    common += ["--served-model-name", "m"]
    command = [ENDTURN, "serve", tiny_checkpoint, "--headless", "-dpl", "1", "-dpr", "0", *common]
    node = subprocess.Popen(command, env=environment())
    try:
        env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        with Server(tiny_checkpoint, "-dpl", "0", *common, engine="vllm", env=env) as head:
            body = {"prompt": [5], "temperature": 0, "max_tokens": 3, "return_token_ids": True}

            def tokens(**fields):
                reply = head.http.post("/v1/completions", json=body | fields).json()
                return reply["choices"][0]["token_ids"]

            # Only our logits processor applies the second.
            assert tokens(logit_bias={"9": 100}) == [9, 9, 9]
            assert tokens(logit_bias={"9": 100}, no_repeat_ngram_size=1).count(9) == 1
            assert head.metric("vllm:generation_tokens_total", model_name="m") == 6
    finally:
        node.terminate()
    assert node.wait(60) == 0
