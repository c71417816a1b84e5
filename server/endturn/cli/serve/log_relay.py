"""A small process between the server and whatever reads its output.

A write to a pipe that nobody reads blocks, in the event loop or in the engine's processes. The
relay always reads, holds a few megabytes for a reader that is behind, and drops the rest.
"""

import io
import os
import queue
import select
import signal
import stat
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

_PIECE_BYTES = 2**16
_HELD_BYTES = 2**23
# The time that the last lines get to be written at exit.
_LAST_SECONDS = 2


@contextmanager
def relaying_output() -> Iterator[None]:
    """Send standard output and error through a relay during the block.

    A file needs none, since it does not block. A terminal gets none, so that a person can pause it.
    """
    sys.stdout, sys.stderr = _never_failing(1), _never_failing(2)
    shared = os.path.sameopenfile(1, 2)  # Then one pipe keeps their lines in order.
    with ExitStack() as relays:
        for descriptors in [(1, 2)] if shared else [(1,), (2,)]:
            if not (os.isatty(descriptors[0]) or stat.S_ISREG(os.fstat(descriptors[0]).st_mode)):
                relays.enter_context(_relay(descriptors))
        yield


class _Output(io.FileIO):
    """A file whose writes never raise."""

    def write(self, data: Any) -> int:
        with suppress(OSError):  # On a full disk, a progress bar would fail the model's load.
            return super().write(data)
        return len(data)


def _never_failing(descriptor: int) -> io.TextIOWrapper:
    output = io.BufferedWriter(_Output(descriptor, "w", closefd=False))
    return io.TextIOWrapper(output, errors="backslashreplace", line_buffering=True)


@contextmanager
def _relay(descriptors: tuple[int, ...]) -> Iterator[None]:
    target = os.dup(descriptors[0])
    relay = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__],
        stdin=subprocess.PIPE,
        stdout=target,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert relay.stdin
    with relay.stdin:
        for descriptor in descriptors:
            os.dup2(relay.stdin.fileno(), descriptor)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor in descriptors:
            os.dup2(target, descriptor)
        with suppress(subprocess.TimeoutExpired):  # Another process may still hold the pipe.
            relay.wait(_LAST_SECONDS / 4)
        _, writable, _ = select.select([], [target], [], 0)
        if not writable:  # The pipe is full, so writes at exit would block.
            for descriptor in descriptors:
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class _Relay:
    """The relay process: one thread reads standard input, and another writes it out."""

    def __init__(self) -> None:
        self._pieces: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._taken = 0
        self._written = 0

    def run(self) -> None:
        writer = threading.Thread(target=self._write, daemon=True)
        writer.start()
        dropped = 0
        while piece := os.read(0, _PIECE_BYTES):
            if self._taken - self._written > _HELD_BYTES:
                dropped += len(piece)
                continue
            if dropped:
                piece = b"\n%d bytes of this log were not read in time.\n%b" % (dropped, piece)
                dropped = 0
            self._taken += len(piece)
            self._pieces.put(piece)
        self._pieces.put(None)
        writer.join(_LAST_SECONDS)

    def _write(self) -> None:
        for piece in iter(self._pieces.get, None):
            rest = memoryview(piece)
            with suppress(OSError):  # The reader is gone, or its disk is full.
                while rest:
                    rest = rest[os.write(1, rest) :]
            self._written += len(piece)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The relay ends after its last writer.
    _Relay().run()
