"""Our log goes to standard error, bare, since a request's line is JSON already."""

import json
import logging
from dataclasses import dataclass

_HANDLER = logging.StreamHandler()


@dataclass(frozen=True, slots=True)
class LogSettings:
    level: str = "INFO"
    request_level: str = "NOTSET"
    quiet_paths: tuple[str, ...] = ()
    """Requests for these are logged only if something went wrong."""


def set_up_logging(settings: LogSettings | None = None) -> None:
    settings = settings or LogSettings()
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
