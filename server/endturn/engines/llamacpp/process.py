"""A llama-server process that only this server can reach, and its HTTP API."""

import asyncio
import json
import os
import secrets
import signal
import socket
import subprocess
import weakref
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any, Self

import aiohttp

from endturn.core.errors import EngineError, SetupError, UnavailableError, first_line
from endturn.engines.base import STOP_SIGNALS

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 1
# Unmapping a large model takes a while, and its memory is free only afterwards.
_KILL_SECONDS = 30


class LlamaServer:
    """Starts, calls and stops one llama-server, on a loopback port with a secret key."""

    def __init__(self, process: subprocess.Popen[bytes], http: aiohttp.ClientSession) -> None:
        self._process = process
        self._http = http
        self.events = 0
        """The number of events received so far, including reports of prefill progress."""
        weakref.finalize(self, process.kill)  # A script may exit without closing the server.

    @classmethod
    async def start(cls, command_for: Callable[[int], list[str]]) -> Self:
        """Run the command line that `command_for` gives for a free port."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        key = secrets.token_hex()
        process = _spawn(command_for(port), key)
        http = aiohttp.ClientSession(
            f"http://127.0.0.1:{port}",
            headers={"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
            # An idle connection would hold one of llama-server's threads.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),  # Our watchdog detects stalls.
        )
        server = cls(process, http)
        try:
            await server._wait_until_ready()
        except BaseException:
            await server.aclose()
            raise
        return server

    async def slot_length(self) -> int:
        async with self._http.get("/props", raise_for_status=True) as response:
            return int((await response.json())["default_generation_settings"]["n_ctx"])

    async def tokenize(self, text: str, *, add_special: bool = False) -> list[int]:
        body = {"content": text, "add_special": add_special}
        async with self._http.post("/tokenize", json=body, raise_for_status=True) as response:
            return list((await response.json())["tokens"])

    async def complete(self, body: bytes) -> AsyncGenerator[dict[str, Any]]:
        """Yield a completion's events, except the last. Closing the generator cancels the work."""
        try:
            async with self._http.post("/completion", data=body) as response:
                if not response.ok:
                    raise _failure(await response.text())
                async for line in response.content:
                    if not line.startswith(b"data: "):
                        continue
                    event = json.loads(line[6:])
                    self.events += 1
                    if "error" in event:
                        raise _failure(event["error"])
                    if event["stop"]:
                        return
                    yield event
            cause = "its answer ended early"
        except aiohttp.ClientError as error:
            cause = first_line(error)
        await self._wait_for_exit()  # The process's sockets close just before its exit is visible.
        self.check_health()
        raise _failure(cause)

    def check_health(self) -> None:
        if (status := self._process.poll()) is not None:
            raise UnavailableError(f"llama-server has exited with status {status}.")

    async def aclose(self) -> None:
        self._process.kill()  # llama-server has no state to save.
        await self._http.close()
        await self._wait_for_exit(_KILL_SECONDS)

    async def _wait_until_ready(self) -> None:
        while (status := self._process.poll()) is None:
            with suppress(aiohttp.ClientError):
                async with self._http.get("/health") as response:
                    if response.ok:
                        return
            await asyncio.sleep(_POLL_SECONDS)
        raise SetupError(
            f"llama-server exited with status {status} while starting. Its output above says why."
        )

    async def _wait_for_exit(self, seconds: float = _EXIT_SECONDS) -> None:
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._process.wait, seconds)


def _spawn(command: list[str], key: str) -> subprocess.Popen[bytes]:
    # LLAMA_ARG_* variables act as flags, and would bypass `checked_flags`.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")}
    # systemd and Slurm signal every process, but llama-server must run while requests drain. It
    # installs its own handlers, but it keeps the signal mask that it inherits.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*STOP_SIGNALS, signal.SIGHUP))
    try:
        return subprocess.Popen(
            command,
            env=inherited | {"LLAMA_API_KEY": key},  # Any user can read a command line.
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        raise SetupError(f"llama-server did not start: {first_line(error)}") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _failure(cause: object) -> EngineError:
    return EngineError(f"llama-server failed: {cause}")
