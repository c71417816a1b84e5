"""Read from and write to what `-i` and `-o` may name: a file, a URL or a pipe."""

import fcntl
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Self, cast

import httpx

from endturn.core.errors import SetupError, first_line

_TIMEOUT = 600


def is_plain(name: str) -> bool:
    """Whether the name is an ordinary path, existing or not, as opposed to a URL or a pipe."""
    path = Path(name).expanduser()
    if name == "-" or _is_url(name) or name.startswith(("/dev/std", "/dev/fd/")):
        return False
    return path.is_file() or path.is_dir() or not path.exists()


def open_input(name: str, staging: str | None) -> BinaryIO:
    """Open the requests. A URL or a pipe is first copied to a temporary file in `staging`."""
    with explained("-i"):
        return Path(name).expanduser().open("rb") if is_plain(name) else _staged(name, staging)


@contextmanager
def explained(flag: str) -> Iterator[None]:
    """Turn a failed read or write into a `SetupError`. It quotes no URL, which may be signed."""
    try:
        yield
    except httpx.HTTPStatusError as error:
        raise SetupError(f"{flag}: its server answered {error.response.status_code}.") from None
    except (OSError, httpx.HTTPError, httpx.InvalidURL) as error:
        raise SetupError(f"{flag}: {first_line(error).rstrip('.')}.") from None


class Output:
    """The file that a run appends its results to, until they are delivered.

    It is the file that `-o` names, or a temporary one that stands in for a URL or a pipe.

    Under `--overwrite`, results go to a file beside it until a line has succeeded. A mistyped
    model then costs nothing, even if only its upstream can tell that the name is wrong.
    """

    file: BinaryIO
    path: Path
    """The path of `file`."""

    def __init__(
        self, name: str, source: BinaryIO, staging: str | None, job_id: str, *, overwrite: bool
    ) -> None:
        """Open and lock the file. A later run finds a temporary file again by its `job_id`."""
        self._name = name
        self._is_plain = is_plain(name)
        self._open_files = ExitStack()
        with explained("-o"):
            if self._is_plain:
                self._open_named(source)
            else:
                self._open_temporary(staging, f"endturn-batch-{job_id}-")
            self._target = self.path
            if overwrite and self.path.stat().st_size:
                mode = self.path.stat().st_mode
                beside = self.path.with_name(f".{self.path.name}.new")
                beside.unlink(missing_ok=True)
                self._open(beside, "x+b")
                beside.chmod(mode)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError), self._open_files:  # Closing repeats the error of a failed write.
            if (self.spares_earlier or not self._is_plain) and not self.path.stat().st_size:
                self.path.unlink()

    @property
    def spares_earlier(self) -> bool:
        """Whether `--overwrite` has yet to replace the earlier results."""
        return self.path != self._target

    def replace_earlier(self) -> None:
        if self.spares_earlier:
            self.path = self.path.replace(self._target)

    def deliver(self, lines: Callable[[], Iterable[bytes]], stdout: int) -> None:
        """Write the results in order. A file is replaced in one step, so none is ever missing."""
        if not self._is_plain:
            _send(self._name, lines, stdout)
            return
        ordered = self.path.with_name(f".{self.path.name}.ordered")
        try:
            with ordered.open("wb") as file:
                os.fchmod(file.fileno(), os.fstat(self.file.fileno()).st_mode)
                file.writelines(lines())
                file.flush()
                os.fsync(file)
            ordered.replace(self.path)
        finally:
            ordered.unlink(missing_ok=True)

    def remove_temporary(self) -> None:
        if not self._is_plain:
            self.path.unlink(missing_ok=True)

    def _open_named(self, source: BinaryIO) -> None:
        path = Path(self._name).expanduser().resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and os.path.samestat(path.stat(), os.fstat(source.fileno())):
            raise SetupError("-i and -o are the same file.")
        path.touch()
        try:
            self._open(path)
        except BlockingIOError:
            raise SetupError(f"-o: another run is writing to '{self._name}'.") from None

    def _open_temporary(self, staging: str | None, prefix: str) -> None:
        folder = Path(staging or tempfile.gettempdir())
        for path in sorted(folder.glob(f"{prefix}*.jsonl")):
            with suppress(BlockingIOError, FileNotFoundError):  # Another run has it.
                if path.lstat().st_uid == os.getuid():  # Other users can write to the folder.
                    self._open(path)
                    return
        descriptor, name = tempfile.mkstemp(".jsonl", prefix, folder)
        os.close(descriptor)
        self._open(Path(name))

    def _open(self, path: Path, mode: str = "r+b") -> None:
        file = cast(BinaryIO, self._open_files.enter_context(path.open(mode)))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self.file, self.path = file, path


def _send(name: str, lines: Callable[[], Iterable[bytes]], stdout: int) -> None:
    """Write the results to a URL or a pipe."""
    if _is_url(name):
        headers = {"Content-Length": str(sum(map(len, lines())))}  # Object stores require it.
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
