"""Read from and write to what `-i` and `-o` may name: a file, a URL or a pipe."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import httpx

from endturn.errors import SetupError, first_line

_TIMEOUT = 600


def is_plain(name: str) -> bool:
    """A file that can be read again, or that does not exist yet."""
    path = Path(name).expanduser()
    if name == "-" or _is_url(name) or name.startswith(("/dev/std", "/dev/fd/")):
        return False
    return path.is_file() or path.is_dir() or not path.exists()


@contextmanager
def open_input(name: str, staging: str | None) -> Iterator[BinaryIO]:
    with explained("-i"):
        file = Path(name).expanduser().open("rb") if is_plain(name) else _staged(name, staging)
    with file:
        yield file


def send(name: str, lines: Callable[[], Iterable[bytes]], stdout: int) -> None:
    """Write the results to a URL or a pipe."""
    if _is_url(name):
        headers = {"Content-Length": str(sum(map(len, lines())))}  # Object stores take no chunks.
        httpx.put(name, content=lines(), headers=headers, timeout=_TIMEOUT).raise_for_status()
        return
    is_stdout = name in ("-", "/dev/stdout")
    with os.fdopen(stdout, "wb") if is_stdout else Path(name).expanduser().open("wb") as pipe:
        pipe.writelines(lines())


def _staged(name: str, staging: str | None) -> BinaryIO:
    file = tempfile.TemporaryFile(dir=staging)  # noqa: SIM115
    if _is_url(name):
        with httpx.stream("GET", name, timeout=_TIMEOUT, follow_redirects=True) as reply:
            file.writelines(reply.raise_for_status().iter_bytes())
    else:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as pipe:
            shutil.copyfileobj(pipe, file)
    file.flush()
    return file


def _is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


@contextmanager
def explained(flag: str) -> Iterator[None]:
    """A URL is not quoted, since a signed one is a secret."""
    try:
        yield
    except httpx.HTTPStatusError as error:
        raise SetupError(f"{flag}: its server answered {error.response.status_code}.") from None
    except (OSError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise SetupError(f"{flag}: {first_line(error).rstrip('.')}.") from None
