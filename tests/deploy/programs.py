"""Running programs other than the server."""

import socket
import subprocess
from contextlib import contextmanager

from tests.support.server import wait_until


def run(*command, timeout=900, **options):
    """The output of a command that must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def listening(port, *command, **options):
    def accepts():
        assert process.poll() is None, f"{command[0]} exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, **options) as process:
        try:
            wait_until(accepts, f"{command[0]} listens", timeout=120)
            yield process
        finally:
            process.terminate()


def rewrite(path, replacements):
    text = path.read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text
