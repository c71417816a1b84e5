"""The command's two files. A URL or a pipe is stood in for by a temporary one."""

import fcntl
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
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
    with _explained("-i"):
        file = Path(name).expanduser().open("rb") if is_plain(name) else _staged(name, staging)
    with file:
        yield file


@contextmanager
def open_output(name: str, source: BinaryIO, staging: str | None) -> Iterator[BinaryIO]:
    path = Path(name).expanduser()
    with _explained("-o"):
        file = _opened(path) if is_plain(name) else tempfile.TemporaryFile(dir=staging)  # noqa: SIM115
    with file:
        if os.path.sameopenfile(file.fileno(), source.fileno()):
            raise SetupError("-i and -o are the same file.")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"-o: another run is writing to '{name}'.") from None
        yield file


def deliver(name: str, lines: Iterable[bytes], size: int, stdout: BinaryIO) -> None:
    """A file is replaced in one step, so that it holds every result at every moment."""
    path = Path(name).expanduser()
    with _explained("-o"):
        if _is_url(name):
            headers = {"Content-Length": str(size)}  # Object stores take no chunks.
            httpx.put(name, content=lines, headers=headers, timeout=_TIMEOUT).raise_for_status()
        elif name in ("-", "/dev/stdout"):
            stdout.writelines(lines)
            stdout.flush()
        elif not is_plain(name):
            with path.open("wb") as pipe:
                pipe.writelines(lines)
        else:
            path = path.resolve()
            with (ordered := path.with_name(f".{path.name}.ordered")).open("wb") as file:
                file.writelines(lines)
                file.flush()
                os.fsync(file)
            shutil.copymode(path, ordered)
            ordered.replace(path)


def _opened(path: Path) -> BinaryIO:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path.open("r+b")


def _staged(name: str, staging: str | None) -> BinaryIO:
    file = tempfile.TemporaryFile(dir=staging)  # noqa: SIM115
    if _is_url(name):
        with httpx.stream("GET", name, timeout=_TIMEOUT, follow_redirects=True) as reply:
            file.writelines(reply.raise_for_status().iter_bytes())
    else:
        with sys.stdin.buffer if name == "-" else Path(name).open("rb") as pipe:
            shutil.copyfileobj(pipe, file)
    return file


def _is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


@contextmanager
def _explained(flag: str) -> Iterator[None]:
    """A URL is not quoted, since a signed one is a secret."""
    try:
        yield
    except httpx.HTTPStatusError as error:
        raise SetupError(f"{flag}: its server answered {error.response.status_code}.") from None
    except (OSError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise SetupError(f"{flag}: {first_line(error)}") from None
