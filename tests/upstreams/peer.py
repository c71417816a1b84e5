"""Another project's server, on loopback."""

import subprocess
import tempfile
from contextlib import contextmanager, suppress

import httpx
import psutil

from tests.support.server import environment, free_port, wait_until

FRANCE = "What is the capital of France?"
PARIS = "The capital of France is Paris."


@contextmanager
def peer(*command):
    """Start the server, and give its URL once it is healthy."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]

    def is_healthy():
        if process.poll() is not None:
            log.seek(0)
            raise AssertionError(f"{command[0]} exited:\n{log.read()[-6000:].decode()}")
        with suppress(httpx.TransportError):
            return http.get(f"{url}/health").is_success

    with tempfile.TemporaryFile() as log, httpx.Client() as http:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment())
        try:
            wait_until(is_healthy, f"{command[0]} is up", timeout=600)
            yield url
        finally:
            _stop(process)


def _stop(process):
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        for survivor in psutil.wait_procs(family, timeout=20)[1]:
            survivor.kill()
