"""endturn and its peers, each on a free loopback port."""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tests.support.server import ENDTURN, environment

KEY = "benchmark"
ON_VLLM = ("--dtype", "float32", "--enforce-eager", "--api-key", KEY)


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    process: psutil.Process

    def cpu_seconds(self):
        return sum(self.process.cpu_times()[:2])

    def resident_bytes(self):
        return self.process.memory_info().rss


def endturn(model, *flags, **env):
    return _running([ENDTURN, "serve", model, *flags], model, env)


def stock_vllm(model, *flags, **env):
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    return _running([*command, *flags], model, env)


def transformers_serve(model, *flags):
    program = Path(sys.executable).with_name("transformers")
    return _running([program, "serve", model, *flags], model, {})


@contextmanager
def _running(command, model, env):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile() as log:
        process = psutil.Popen(
            command, stdout=log, stderr=subprocess.STDOUT, env=environment(**env)
        )
        url = f"http://127.0.0.1:{port}"
        try:
            while not _is_up(url):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command} exited:\n{log.read().decode()[-4000:]}")
                time.sleep(0.5)
            yield Target(url, str(model), process)
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in (*process.children(recursive=True), process):
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()


def _is_up(url):
    try:
        return httpx.get(f"{url}/health").status_code == 200
    except httpx.TransportError:
        return False
