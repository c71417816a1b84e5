"""Start the grammar worker (`worker.py`) and send it jobs."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable

from endturn.core.concurrency import cancel_all
from endturn.core.errors import EngineError

log = logging.getLogger(__name__)

_START_TIMEOUT_S = 300
# The worker forks, which is only safe in a process with one thread.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "0"}

_Running = tuple[asyncio.subprocess.Process, socket.socket]


class GrammarWorker:
    """The worker process. It starts at the first job, and is replaced if it dies or hangs."""

    def __init__(self, settings: Callable[[], bytes], deadline_s: float) -> None:
        self._settings = settings
        self._deadline_s = deadline_s
        self._starting: asyncio.Task[_Running] | None = None

    async def run(self, job: bytes) -> bytes:
        """Return the reply, which is empty after a crash. A timeout or a cancel kills the job."""
        child, reader, writer = await self._child()
        try:
            async with asyncio.timeout(self._deadline_s):
                writer.write(job)
                writer.write_eof()
                return await reader.read()
        except ConnectionError:
            return b""
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
            raise
        finally:
            writer.transport.abort()

    async def aclose(self) -> None:
        if starting := self._starting:
            await self._stop(starting)

    async def _child(self) -> tuple[int, asyncio.StreamReader, asyncio.StreamWriter]:
        for _ in range(2):
            starting = self._starting = self._starting or asyncio.create_task(self._start())
            try:
                _, control = await asyncio.shield(starting)
                async with asyncio.timeout(self._deadline_s):
                    return await _fork(control)
            except (OSError, EOFError):
                log.warning("The grammar worker does not answer. Starting a new one.")
                await self._stop(starting)
        raise EngineError("The grammar compiler failed to start. The server's log says why.")

    async def _start(self) -> _Running:
        settings = await asyncio.to_thread(self._settings)
        control, theirs = socket.socketpair()
        control.setblocking(False)
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **_ONE_THREAD},
                start_new_session=True,
            )
        try:
            assert process.stdin is not None
            process.stdin.write(settings)
            process.stdin.close()
            async with asyncio.timeout(_START_TIMEOUT_S):
                await asyncio.get_running_loop().sock_recv(control, 1)
        except BaseException:
            await _kill(process, control)
            raise
        return process, control

    async def _stop(self, starting: asyncio.Task[_Running]) -> None:
        if self._starting is starting:  # Otherwise another job has already replaced it.
            self._starting = None
            if not starting.done():
                await cancel_all([starting])
            elif not starting.exception():
                await _kill(*starting.result())


async def _fork(control: socket.socket) -> tuple[int, asyncio.StreamReader, asyncio.StreamWriter]:
    """Have the worker fork a child for one job. Return its process id and a connection to it."""
    ours, theirs = socket.socketpair()
    with theirs:
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            socket.send_fds(control, [b"!"], [theirs.fileno()])
            theirs.close()
            return int(await reader.readuntil()), reader, writer
        except BaseException:
            writer.transport.abort()
            raise


async def _kill(process: asyncio.subprocess.Process, control: socket.socket) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    control.close()
    await process.wait()
