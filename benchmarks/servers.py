"""Starts endturn and the servers that it is compared with, each on a free loopback port."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil

from tests.support.server import ENDTURN, environment, free_port

KEY = "benchmark"
ON_VLLM = ("--dtype", "float32", "--enforce-eager", "--api-key", KEY)
WITH_TOOLS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
# The engine gets one of two cores. The front end and the clients get the other.
ONE_CORE = {"OMP_NUM_THREADS": "1"}
# The CPU build's own `vllm` command is broken, and only `serve` starts the Rust front end.
_VLLM_COMMAND = (
    "from vllm.entrypoints.cli.serve import ServeSubcommand as Serve;"
    "from vllm.utils.argparse_utils import FlexibleArgumentParser as Parser;"
    "parser = Parser(); Serve().subparser_init(parser.add_subparsers(dest='subparser'));"
    "Serve.cmd(parser.parse_args())"
)


class Target:
    """Runs a server's processes. If a child process serves HTTP, `front_end` is its program."""

    def __init__(self, command, model, env=None, front_end=None):
        port = free_port()
        self.url, self.model = f"http://127.0.0.1:{port}", str(model)
        self._command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        self._env, self._front_end = environment(**env or {}), front_end

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile()
        self.process = self._root = psutil.Popen(
            self._command, stdout=self._log, stderr=subprocess.STDOUT, env=self._env
        )
        return self

    def __exit__(self, *_):
        if (code := self._root.poll()) is not None:
            print(f"{self._command} exited with {code}:\n{self.log()[-6000:]}", file=sys.stderr)
        self._for_each_process(psutil.Process.kill)
        self._root.wait()
        self._log.close()

    def wait_until_up(self):
        while not self._is_up():
            if self._root.poll() is not None:
                sys.exit("A server did not start.")
            time.sleep(0.5)
        if program := self._front_end:
            [self.process] = [p for p in self._root.children() if Path(p.exe()).samefile(program)]

    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def pause(self):
        self._for_each_process(psutil.Process.suspend)

    @contextmanager
    def awake(self):
        self._for_each_process(psutil.Process.resume)
        yield self
        self.pause()

    def cpu_seconds(self):
        if sys.platform != "linux":
            return sum(self.process.cpu_times()[:2])
        # /proc counts in steps of 10 ms, so build the CPU clock's id as clock_getcpuclockid does.
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def resident_bytes(self):
        return self.process.memory_info().rss

    def _is_up(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health", timeout=2).status_code == 200

    def _for_each_process(self, act):
        with suppress(psutil.NoSuchProcess):
            for member in (self._root, *self._root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    act(member)


@contextmanager
def side_by_side(targets):
    """Start these named servers. Each is paused unless `awake`, since an idle engine polls."""
    with ExitStack() as stack:
        for target in targets.values():
            stack.enter_context(target)
        for target in targets.values():
            target.wait_until_up()
            target.pause()
        yield targets


def endturn(model, *flags, **env):
    return Target([ENDTURN, "serve", model, *flags], model, env)


def stock_vllm(model, *flags, **env):
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    return Target([*command, *flags], model, env)


def vllm_group(model, *flags, **env):
    """Run `vllm serve` in any build. Unlike `stock_vllm`, it can have several front ends."""
    return Target([sys.executable, "-c", _VLLM_COMMAND, "serve", model, *flags], model, env)


def vllm_serve(model, *flags):
    """Run the `vllm serve` command, which works only in the official wheel."""
    return Target([Path(sys.executable).with_name("vllm"), "serve", model, *flags], model)


def rust_if_any(model, *flags, **env):
    """Run vLLM's Rust front end, if there is one. It must be from the engine's release.

    The official wheel has it. For another build, set VLLM_RS to that wheel's vllm/vllm-rs.
    """
    own = Path(find_spec("vllm").origin).with_name("vllm-rs")
    if not (program := str(own) if own.exists() else os.environ.get("VLLM_RS")):
        return {}
    env |= {"VLLM_USE_RUST_FRONTEND": "1", "VLLM_RUST_FRONTEND_PATH": program}
    command = [sys.executable, "-c", _VLLM_COMMAND, "serve", model, *flags]
    return {"vLLM, Rust": Target(command, model, env, front_end=program)}


def transformers_serve(model, *flags):
    return Target([Path(sys.executable).with_name("transformers"), "serve", model, *flags], model)
