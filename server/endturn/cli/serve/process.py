"""Settings of the process that the engine's processes inherit."""

import logging
import resource
import signal
from contextlib import suppress

log = logging.getLogger(__name__)

# Idle connections take descriptors too, so the limit goes well past the admitted requests.
_WANTED_FILES = 2**16
_FILES_OF_OUR_OWN = 256


def prepare_process(max_concurrent_requests: int) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # From a lost terminal, or a log rotation.
    needed = max_concurrent_requests + _FILES_OF_OUR_OWN
    if (limit := _raise_file_limit(max(2 * needed, _WANTED_FILES))) < needed:
        log.warning(
            "This process may open %d files, too few for --max-concurrent-requests %d. "
            "Raise the hard limit (ulimit -Hn).",
            limit,
            max_concurrent_requests,
        )


def _raise_file_limit(wanted: int) -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with suppress(ValueError, OSError):  # macOS has a ceiling below the hard limit.
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        return limit
    return soft
