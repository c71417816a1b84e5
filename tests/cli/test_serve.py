"""`endturn serve`: start-up, its mistakes, and what its flags do."""

import shlex
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.support import models
from tests.support.models import CAT, END_OF_TURN, force
from tests.support.server import Server, endturn, refusal, require_vllm

ONE_MESSAGE = "{{ raise_exception('One only.') if messages[1] else messages[0].content }}"


def only_line(result):
    lines = [line for line in result.stderr.splitlines() if line.strip()]
    assert (result.returncode, len(lines)) == (2, 1), result.stderr
    return lines[0]


def test_start_up_prints_a_curl_line_that_works(transformers_server):
    log = transformers_server.log
    assert "Engine             transformers" in log and "<|im_end|> (id 2)" in log
    command = shlex.split(next(line for line in log.splitlines() if line.startswith("  curl")))
    command[-1] = command[-1].replace("{", '{"max_tokens": 1, ', 1)
    assert '"chat.completion"' in subprocess.run(command, capture_output=True, text=True).stdout


def test_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} on 127.0.0.1 is in use" in only_line(endturn("serve", "--port", port))


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [(404, "RepoNotFound", "neither a folder nor a model"), (403, "GatedRepo", "is gated")],
)
@pytest.mark.slow
def test_model_that_the_hub_withholds_is_one_line(tmp_path, status, code, words):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        assert words in only_line(endturn("serve", "some/model", "--port", 0, env=env))
        hub.shutdown()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--prot", "1"], "Did you mean '--port'?"),
        (["--enforce-eager"], "vLLM's own flags need --engine vllm"),
        pytest.param(
            ["--max-model-len", "9K"],
            "9216 is above this model's context of 8192",
            marks=pytest.mark.slow,
        ),
        (["--api-key", ""], "the key is empty"),
    ],
)
def test_mistaken_flag_is_one_line(tiny_checkpoint, flags, words):
    result = endturn("serve", tiny_checkpoint, "--engine", "transformers", "--port", 0, *flags)
    assert words in only_line(result)


@pytest.mark.slow
def test_misspelt_vllm_flag_gets_the_nearest(tiny_checkpoint):
    require_vllm()
    result = endturn("serve", tiny_checkpoint, "--engine", "vllm", "--port", 0, "--enforce-eagre")
    assert (result.returncode, "Did you mean '--enforce-eager'?" in result.stderr) == (2, True)


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    folder = models.write_tiny(tmp_path_factory.mktemp("configured"))
    models.edit_json(folder / "generation_config.json", top_k=1, top_p=0.5, do_sample=True)
    key, certificate, config = folder / "key.pem", folder / "cert.pem", folder / "serve.yaml"
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate),
        ],
        check=True,
        capture_output=True,
    )
    config.write_text(
        f"ssl-keyfile: {key}\nssl_certfile: {certificate}\nserved-model-name: [first, second]\n"
        "sampling-defaults: {max_tokens: 3, top_p: 0.9}\nmax-model-len: 4k\n"
    )
    flags = [
        *("--config", config, "--root-path", "/llm", "--on-unsupported", "warn"),
        *("--add-stop-token", CAT, "--remove-stop-token", "<|im_end|>"),
        *(
            "--chat-template",
            ONE_MESSAGE,
        ),
    ]
    with Server(folder, *flags, env={"ENDTURN_MAX_MODEL_LEN": "64"}) as server:
        trust = ssl.create_default_context(cafile=certificate)
        server.http = httpx.Client(base_url=server.url, verify=trust)
        yield server


def complete(server, **fields):
    return server.http.post("/v1/completions", json={"prompt": "Hi", **fields}).json()


def test_tls_names_and_root_path_mean_what_they_do_in_vllm(configured):
    assert configured.url.startswith("https://")
    for prefix in ("", "/llm"):
        listed = configured.http.get(f"{prefix}/v1/models").json()["data"]
        assert [(m["id"], m["max_model_len"]) for m in listed] == [("first", 64), ("second", 64)]
    assert complete(configured, model="second")["model"] == "second"


def test_request_overrides_operator_who_overrides_checkpoint(configured):
    listed = {p["name"]: p["default"] for p in configured.http.get("/v1/parameters").json()["data"]}
    assert (listed["top_k"], listed["top_p"], listed["max_tokens"]) == (1, 0.9, 3)

    def texts(**fields):
        return {choice["text"] for choice in complete(configured, n=4, seed=0, **fields)["choices"]}

    assert (len(texts()), len(texts(top_k=0))) == (1, 4)
    assert complete(configured)["usage"]["completion_tokens"] == 3


def test_operator_can_add_and_remove_stop_tokens(configured):
    finishes = [
        complete(configured, **force(t))["choices"][0]["finish_reason"] for t in (CAT, END_OF_TURN)
    ]
    assert finishes == ["stop", "length"]


def test_max_tokens_is_a_ceiling_that_the_context_lowers(configured):
    reply = complete(configured, max_tokens=1000, ignore_eos=True)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (64, "length")


def test_warn_mode_names_what_it_drops_and_a_request_can_ask_for_errors(configured):
    assert configured.post_chat(pad_id=1).headers["x-endturn-ignored"] == "pad_id"
    strict = configured.post_chat(pad_id=1, headers={"X-Endturn-On-Unsupported": "error"})
    assert refusal(strict) == (400, "unsupported_parameter", "pad_id")


def test_template_that_raises_gives_its_message(configured):
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    reply = configured.post_chat(messages=turns)
    assert refusal(reply) == (400, "template_error", "messages")
    assert "One only." in reply.text
