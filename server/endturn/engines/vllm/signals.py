"""Keep vLLM's processes running while the server drains.

Ctrl-C, Slurm and systemd signal every process of a server at once. vLLM's workers then exit, and
its core refuses the sequences that open requests have yet to start. So a vLLM plugin, `shield`,
makes them ignore these signals until the server has released them.
"""

import os
import secrets
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from endturn.engines.base import STOP_SIGNALS

_PLUGIN = "endturn_signals"
# This variable names a folder, which the server creates to release the engine's core.
_RELEASE = "_ENDTURN_RELEASE"


def shield_engines() -> str:
    """Shield the engines that start from now on. The caller removes the returned path at exit."""
    path = os.environ[_RELEASE] = f"{tempfile.gettempdir()}/endturn-stop-{secrets.token_hex(8)}"
    if "VLLM_PLUGINS" in os.environ:  # vLLM then loads only the plugins that are listed.
        os.environ["VLLM_PLUGINS"] += f",{_PLUGIN}"
    return path


def shield_variables(folder: Path) -> dict[str, str]:
    """Return the variables under which `release_engine(folder)` releases one engine alone."""
    return {_RELEASE: str(folder / "released")} if _RELEASE in os.environ else {}


def release_engine(folder: Path) -> None:
    """Let SIGTERM stop an engine's core again, since that is how vLLM shuts it down."""
    _release(folder / "released")


def release_engines() -> None:
    """Release the engines that started without `shield_variables`, as a headless one does."""
    if release := os.environ.get(_RELEASE):
        _release(Path(release))


def _release(path: Path) -> None:
    with suppress(OSError):  # A core that is not released is killed after a few seconds.
        path.mkdir()


def shield() -> None:
    """Wrap the signal handlers. vLLM calls this in each process, after it installs its own."""
    if not (release := os.environ.get(_RELEASE)):  # endturn did not start this engine.
        return
    for signum in STOP_SIGNALS:
        handler = signal.getsignal(signum)
        owner = getattr(handler, "__module__", None)
        if callable(handler) and owner == "vllm.v1.engine.core":
            signal.signal(signum, partial(_once_released, Path(release), handler))
        elif owner == "vllm.v1.executor.multiproc_executor":
            # A worker exits when its parent closes their pipe. SIG_IGN would be inherited by the
            # programs that it runs.
            signal.signal(signum, lambda *_: None)


def _once_released(
    release: Path, handler: Callable[..., Any], signum: int, frame: FrameType | None
) -> None:
    if release.exists():
        handler(signum, frame)
