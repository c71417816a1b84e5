"""A real `endturn serve` process, and the ways in which users talk to it."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import httpx
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

ENDTURN = str(Path(sys.executable).with_name("endturn"))
ROOT = Path(__file__).resolve().parents[2]


def _endturn_in(environment):
    """Outside `make`, which builds these environments, the tests' own one stands in."""
    program = ROOT / environment / "bin/endturn"
    return (str(program),) if program.exists() else (ENDTURN,)


# What `pip install .` gives, with the newest dependencies and no vLLM, on each of these Pythons.
PYTHONS = re.search(r"^PYTHONS := (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
PLAIN_INSTALLS = {python: _endturn_in(f".venv-{python}") for python in PYTHONS}
# `make test-plain` runs the tests themselves in such an install, and its servers stay there.
PLAIN = PLAIN_INSTALLS[PYTHONS[-1]] if find_spec("vllm") else (ENDTURN,)
# On a third-party CPU build of vLLM, for loads that the official wheel is too slow for here.
FAST_VLLM = _endturn_in(".venv-cpu")

QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
VLLM_ON_CPU = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # With this set to any value, data-parallel ranks may share a NUMA node.
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
}
ENGINE_FLAGS = {
    "transformers": ["--engine", "transformers", "--dtype", "float32"],
    "vllm": ["--engine", "vllm", "--dtype", "float32", "--enforce-eager"],
}
# For a test that starts a server of its own, which on vLLM takes too long for `make test`.
BOTH_ENGINES = ["transformers", pytest.param("vllm", marks=pytest.mark.slow)]


def require_vllm():
    if find_spec("vllm") is None:
        pytest.skip("vLLM is not installed; without a GPU it runs on Linux x86-64 only")


def environment(**extra):
    inherited = {name: value for name, value in os.environ.items() if "ENDTURN_" not in name}
    merged = {**VLLM_ON_CPU, **inherited, **QUIET, **extra}
    return {name: value for name, value in merged.items() if value is not None}


def endturn(*arguments, env=None, timeout=120):
    """Run a command to its end."""
    return subprocess.run(
        [ENDTURN, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=environment(**(env or {})),
        timeout=timeout,
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, what, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.05)
    return result


class Server:
    def __init__(self, model, *flags, engine="transformers", command=None, env=None, key=None):
        command = command or ((ENDTURN,) if engine == "vllm" else PLAIN)
        if engine == "vllm":
            require_vllm()
        if command is FAST_VLLM:
            # As on one GPU, the core then runs the model itself, and one process fewer starts.
            env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", **(env or {})}
        self.engine = engine
        self.model = str(model)
        self._log = tempfile.NamedTemporaryFile(prefix="endturn-", suffix=".log")  # noqa: SIM115
        flags = [*ENGINE_FLAGS.get(engine, ()), "--port", "0", *flags]
        self.process = subprocess.Popen(
            [*command, "serve", self.model, *map(str, flags), *(["--api-key", key] if key else [])],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=environment(**(env or {})),
            cwd=ROOT,
        )
        try:
            self.url = wait_until(self._announced_url, "the server is up", timeout=600)
        except BaseException as error:
            error.add_note(self.log[-6000:])
            self.process.kill()
            raise
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=180)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)

    def _announced_url(self):
        assert self.process.poll() is None, "the server exited"
        found = re.search(r"Listening on +(\S+)\n", self.log)
        return found and found[1]

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def chat(self, content="Hi", **fields):
        """A short greedy chat through the SDK. Its own parameters go the same way as ours."""
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        stream = fields.pop("stream", False)
        body = {"temperature": 0, "max_tokens": 8, **fields}
        return self.client.chat.completions.create(
            model=self.model, messages=messages, stream=stream, extra_body=body
        )

    def complete(self, prompt="Red fox", **fields):
        stream = fields.pop("stream", False)
        body = {"temperature": 0, "max_tokens": 8, **fields}
        return self.client.completions.create(
            model=self.model, prompt=prompt, stream=stream, extra_body=body
        )

    def post_chat(self, headers=None, **fields):
        """The same over plain HTTP, to see statuses and headers."""
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, **fields}
        return self.http.post("/v1/chat/completions", json=body, headers=headers)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def connect(self):
        url = httpx.URL(self.url)
        return socket.create_connection((url.host, url.port), timeout=60)

    def open_post(self, path, body):
        """Send a request and read nothing. Closing the socket abandons it."""
        content = json.dumps(body).encode()
        headers = {"Host": "localhost", "Content-Length": len(content), **self.headers}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        connection = self.connect()
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + content)
        return connection

    def metric(self, name, default=None, **labels):
        """A series that does not exist is a failure, unless there is a `default`."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert found or default is not None, f"there is no metric {name} with {labels}"
        return sum(found) if found else default

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(timeout=45)
            # What a dependency deprecates today, it removes in a later release.
            assert self.engine == "vllm" or "FutureWarning" not in self.log, self.log
        finally:
            self.process.kill()
            self._log.close()


def refusal(response):
    """What a client branches on."""
    error = response.json()["error"]
    return response.status_code, error["code"], error["param"]


def events(response):
    """A stream's `data:` payloads, as text."""
    return re.findall(r"^data: (.*)$", response.text, re.MULTILINE)
