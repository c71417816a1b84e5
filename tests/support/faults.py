"""Ways to keep a server busy, break its engine and see what it leaves behind."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

from tests.http.load import long_stream
from tests.support.server import wait_until


def break_engine(server, how, folder):
    if server.engine == "transformers":
        (folder / how).touch()
        return
    [core] = [p for p in server.descendants() if "EngineCore" in " ".join(p.cmdline())]
    core.kill() if how == "die" else core.suspend()


@contextmanager
def running(server, *requests):
    """Futures of the replies to these (path, body) pairs, once all have been admitted."""
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(server.http.post, path, json=body) for path, body in requests]
        wait_until(lambda: server.metric("endturn_requests_running") == len(requests), "all run")
        yield replies


def signal_all(process, signum):
    """Signal a process and all its descendants, and return those."""
    root = psutil.Process(process.pid)
    descendants = root.children(recursive=True)
    for each in (root, *descendants):
        with suppress(psutil.NoSuchProcess):
            each.send_signal(signum)
    return descendants


def none_left(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(is_gone, processes)), "every process is gone", timeout=10)


def completion(tokens, **fields):
    return "/v1/completions", long_stream(tokens) | fields
