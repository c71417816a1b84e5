"""Our log goes to standard error, bare, since a request's line is JSON already."""

import logging

_HANDLER = logging.StreamHandler()


def set_up_logging(level: str = "INFO", request_level: str = "NOTSET") -> None:
    for name, threshold in ("endturn", level), ("uvicorn", "WARNING"):
        logger = logging.getLogger(name)
        logger.addHandler(_HANDLER)
        logger.setLevel(threshold)
        logger.propagate = False
    logging.getLogger("endturn.requests").setLevel(request_level)
