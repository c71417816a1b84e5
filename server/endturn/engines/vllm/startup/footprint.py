"""What one vLLM engine takes of the machine and of this process, so that all can be given back."""

import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import psutil
from vllm import envs

from endturn.engines.lifetime import cancellation
from endturn.engines.vllm.signals import release_engine, shield_variables

_POLL_SECONDS = 0.25
_EXIT_SECONDS = 10
# A socket's path has at most 103 bytes on any system, and vLLM's names take 37.
_LONGEST_FOLDER = 66
_SHARED_MEMORY = re.compile(r"/dev/shm/(psm_\w+)$", re.MULTILINE)
# vLLM caches what these packages read by the checkpoint's name, for the life of the process.
_READERS = ("vllm.tokenizers", "vllm.transformers_utils", "vllm.multimodal.processing")
_MEDIA_READERS = ("vllm.transformers_utils.processor", "vllm.multimodal.processing")


class Footprint:
    """An engine's processes, their sockets and their shared memory.

    vLLM's own shutdown misses the workers of a core that has died, and the files of any process
    that had to be killed.
    """

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="vllm-", dir=envs.VLLM_RPC_BASE_PATH))
        self._other_children = set(multiprocessing.active_children())
        self._other_memory = {path.name for path in Path("/dev/shm").glob("psm_*")}
        self._processes: set[psutil.Process] = set()
        self._memory: set[str] = set()

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Note the processes that the block starts, and kill them if the start is cancelled."""
        variables = shield_variables(self._folder)
        if len(bytes(self._folder)) <= _LONGEST_FOLDER:
            variables["VLLM_RPC_BASE_PATH"] = str(self._folder)
        started, watcher = threading.Event(), None
        if cancelled := cancellation():
            # A fork of a running server would hold its clients' connections and share its signals.
            variables["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
            watcher = threading.Thread(target=self._watch, args=(started, cancelled), daemon=True)
            watcher.start()
        try:
            with _own_environment(variables):
                yield
        finally:
            started.set()
            if watcher:
                watcher.join()
            self._note_children()

    def release(self) -> None:
        """Prepare for vLLM's own shutdown, which sends SIGTERM to the core."""
        self._note_descendants()
        release_engine(self._folder)

    def erase(self) -> None:
        """Kill and remove whatever is left."""
        self._kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        # A GPU's memory is free only once its processes are gone.
        while any(map(_is_alive, self._processes)) and time.monotonic() < deadline:
            time.sleep(0.02)
        multiprocessing.active_children()  # This reaps the dead ones.
        for name in self._memory - self._other_memory:
            with suppress(OSError, ValueError):
                memory = SharedMemory(name)
                memory.close()
                memory.unlink()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _watch(self, started: threading.Event, cancelled: threading.Event) -> None:
        while not started.wait(_POLL_SECONDS):
            self._note_children()
            if cancelled.is_set():
                self._kill()  # vLLM then stops waiting for the core.

    def _note_children(self) -> None:
        for child in set(multiprocessing.active_children()) - self._other_children:
            with suppress(psutil.Error):
                self._processes.add(psutil.Process(child.pid))
        self._note_descendants()

    def _note_descendants(self) -> None:
        for process in list(self._processes):
            with suppress(psutil.Error):
                self._processes.update(process.children(recursive=True))
        self._processes = set(filter(_is_alive, self._processes))
        for process in self._processes:
            with suppress(OSError):
                maps = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
                self._memory.update(_SHARED_MEMORY.findall(maps))

    def _kill(self) -> None:
        for process in self._processes:
            with suppress(psutil.Error):  # psutil guards against reused ids.
                process.kill()


def forget_checkpoints(*, with_media: bool) -> None:
    """Empty vLLM's caches of tokenizers and configs, which hold memory and can be out of date.

    A running engine would have to read its media processor again, so those go only `with_media`.
    """
    for name, module in sys.modules.copy().items():
        if name.startswith(_READERS) and (with_media or not name.startswith(_MEDIA_READERS)):
            for value in list(vars(module).values()):
                if hasattr(type(value), "cache_clear") and value.__module__ == name:
                    value.cache_clear()


@contextmanager
def _own_environment(variables: dict[str, str]) -> Iterator[None]:
    """Keep the variables of one start, such as vLLM's LD_PRELOAD, from every later process."""
    before = dict(os.environ)
    was_cached = hasattr(envs.__getattr__, "cache_clear")
    os.environ.update(variables)
    envs.disable_envs_cache()
    try:
        yield
    finally:
        for name in os.environ.keys() - before:
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())
        if was_cached:
            envs.enable_envs_cache()


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        # A process looks like a zombie as soon as its first thread has ended.
        is_ending = process.status() == psutil.STATUS_ZOMBIE
        return process.is_running() and (not is_ending or process.num_threads() > 1)
    return False
