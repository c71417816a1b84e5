"""endturn and its peers, each on a free loopback port."""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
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


@contextmanager
def stock_vllm_in_rust(program, model, *flags, **env):
    # The CPU build's own `vllm` command is broken, and only `serve` starts this front end.
    serve = (
        "from vllm.entrypoints.cli.serve import ServeSubcommand as Serve;"
        "from vllm.utils.argparse_utils import FlexibleArgumentParser as Parser;"
        "parser = Parser(); Serve().subparser_init(parser.add_subparsers(dest='subparser'));"
        "Serve.cmd(parser.parse_args())"
    )
    env |= {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_RUST_FRONTEND_PATH": program}
    with _running([sys.executable, "-c", serve, "serve", model, *flags], model, env) as target:
        [rust] = [p for p in target.process.children() if Path(p.exe()).samefile(program)]
        yield replace(target, process=rust)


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
        return httpx.get(f"{url}/health", timeout=2).status_code == 200
    except httpx.TransportError:
        return False
