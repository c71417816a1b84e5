"""A small process that kills the server's descendants once the server is gone.

A server that is killed cannot clean up, and vLLM's processes would keep the GPU. The reaper
notices by the end of a pipe that only the server holds.
"""

import os
import select
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_POLL_SECONDS = 1
# They first free the others' shared memory, and pass on their last words.
_END_BY_THEMSELVES = ("multiprocessing.resource_tracker", "log_relay.py")


@contextmanager
def reaping(*folders: str) -> Iterator[None]:
    """No descendant of this process outlives the block, however it ends. Nor do these folders."""
    command = [sys.executable, "-P", __file__, str(os.getpid()), *folders]
    # In a session of its own, it survives a signal to the server's process group.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _reap_after(server: psutil.Process) -> None:
    # Orphans are re-parented, so they must be known beforehand. psutil guards against reused ids.
    descendants: set[psutil.Process] = set()
    ended = False
    while not ended:
        ended = bool(select.select([sys.stdin], [], [], _POLL_SECONDS)[0])
        with suppress(psutil.Error):
            descendants.update(server.children(recursive=True))
        descendants = {process for process in descendants if process.is_running()}
    for process in descendants - {psutil.Process()}:
        with suppress(psutil.Error):
            if not any(name in " ".join(process.cmdline()) for name in _END_BY_THEMSELVES):
                process.kill()


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        _reap_after(psutil.Process(int(sys.argv[1])))
    for folder in sys.argv[2:]:
        shutil.rmtree(folder, ignore_errors=True)
