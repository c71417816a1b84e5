"""Set up this process: its log, garbage collection and limit on open files."""

import gc
import json
import logging
import os
import resource
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

log = logging.getLogger(__name__)

# Idle connections take descriptors too, so the limit goes well past the admitted requests.
_WANTED_FILES = 2**16
_FILES_OF_OUR_OWN = 256
# Lines go to standard error with no prefix, since a request's line is JSON already.
_HANDLER = logging.StreamHandler()


@dataclass(frozen=True, slots=True)
class LogSettings:
    level: str = "INFO"
    request_level: str = "NOTSET"
    quiet_paths: tuple[str, ...] = ()
    """Requests for these paths are logged only if something went wrong."""


def set_up_logging(settings: LogSettings) -> None:
    for name, threshold in ("endturn", settings.level), ("uvicorn", "WARNING"):
        logger = logging.getLogger(name)
        logger.addHandler(_HANDLER)
        logger.setLevel(threshold)
        logger.propagate = False
    requests = logging.getLogger("endturn.requests")
    requests.setLevel(settings.request_level)
    if quiet := settings.quiet_paths:
        requests.addFilter(
            lambda line: line.levelno > logging.INFO or json.loads(line.msg)["path"] not in quiet
        )


def collect_rarely() -> None:
    """Collect garbage less often. Python's rate slows start-up and rescans every open request."""
    gc.set_threshold(10_000)


def allow_open_files(max_concurrent_requests: int) -> None:
    """Raise the limit on open files, which the engine's processes inherit."""
    needed = max_concurrent_requests + _FILES_OF_OUR_OWN
    if (limit := _raise_file_limit(max(2 * needed, _WANTED_FILES))) < needed:
        log.warning(
            "This process may open %d files, too few for --max-concurrent-requests %d. "
            "Raise the hard limit (ulimit -Hn).",
            limit,
            max_concurrent_requests,
        )


def unused_cache_mounts(environ: Mapping[str, str]) -> list[str]:
    """Return a warning for each cache mounted under /root, where only vLLM's image would look."""
    if Path.home() == Path("/root") or "HF_HOME" in environ:
        return []
    return [
        f"{mount.mountpoint} is mounted, but the cache is in {Path.home() / '.cache'}. "
        "Mount it there, or build the image with --target as-root."
        for mount in psutil.disk_partitions(all=True)
        if mount.mountpoint.startswith("/root/.cache")
    ]


def exit_now(code: int) -> NoReturn:
    """Exit without running exit handlers, which would wait for a stuck engine's threads."""
    with suppress(OSError):
        sys.stderr.flush()
    os._exit(code)


def _raise_file_limit(wanted: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with suppress(ValueError, OSError):  # macOS has a ceiling below the hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        return limit
    return soft
