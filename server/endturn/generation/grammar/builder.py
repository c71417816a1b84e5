"""Turn constraints into grammars that are known to compile in time."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import os
import socket
import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachetools import LRUCache

from endturn.engines.grammar import Grammar
from endturn.errors import EngineError, RequestError
from endturn.generation.grammar.constraint import Constraint

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_COMPILING = 4
_CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 256
# The worker forks, which is only safe in a process with one thread.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "0"}


@dataclass(frozen=True, slots=True)
class _Outcome:
    guarded: str = ""
    plain: str | None = None
    error: str = ""

    def size(self) -> int:
        return sum(map(sys.getsizeof, (self.guarded, self.plain, self.error))) + _ENTRY_BYTES


class GrammarBuilder:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, *, deadline_s: float = 10.0
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._deadline_s = deadline_s
        self._cache: LRUCache[bytes, _Outcome] = LRUCache(_CACHE_BYTES, _Outcome.size)
        self._running: dict[bytes, asyncio.Task[_Outcome]] = {}
        self._slots = asyncio.Semaphore(_MAX_COMPILING)
        self._starting = asyncio.Lock()
        self._worker: tuple[asyncio.subprocess.Process, socket.socket] | None = None

    async def build(self, constraint: Constraint) -> Grammar:
        job = json.dumps([constraint.kind, constraint.value]).encode()
        key = hashlib.sha256(job).digest()
        outcome = self._cache.get(key) or await self._compile_once(key, job)
        if outcome.error:
            raise RequestError(
                constraint.param,
                f"cannot be enforced: {outcome.error.rstrip('.')}.",
                code="invalid_schema" if constraint.kind == "json" else None,
            )
        return Grammar(outcome.guarded, outcome.plain)

    async def aclose(self) -> None:
        for task in self._running.values():
            task.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)
        await self._stop_worker()

    async def _compile_once(self, key: bytes, job: bytes) -> _Outcome:
        """Callers with the same job share a task. One who leaves while queued leaves no work."""
        if key not in self._running:
            await self._slots.acquire()
            if key in self._running or key in self._cache:
                self._slots.release()
                return self._cache.get(key) or await asyncio.shield(self._running[key])
            self._running[key] = asyncio.create_task(self._compile(key, job))
        return await asyncio.shield(self._running[key])

    async def _compile(self, key: bytes, job: bytes) -> _Outcome:
        try:
            control = await self._control()
            started = time.monotonic()
            reply = await _exchange(control, job)
        finally:
            del self._running[key]
            self._slots.release()
        # A busy machine can cause either of these, so they are not remembered.
        if not reply and time.monotonic() - started >= self._deadline_s:
            return _Outcome(error=f"it took over {self._deadline_s:g} s to compile. Simplify it")
        if not reply:
            return _Outcome(error="it crashed the grammar compiler. Simplify it")
        outcome = _Outcome(**json.loads(reply))
        if outcome.size() <= _CACHE_BYTES:
            self._cache[key] = outcome
        return outcome

    async def _control(self) -> socket.socket:
        async with self._starting:
            if self._worker and self._worker[0].returncode is None:
                return self._worker[1]
            await self._stop_worker()
            return await self._start_worker()

    async def _start_worker(self) -> socket.socket:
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
        self._worker = process, control
        assert process.stdin is not None
        process.stdin.write(settings)
        process.stdin.close()
        if not await asyncio.get_running_loop().sock_recv(control, 1):
            await self._stop_worker()
            raise EngineError("The grammar compiler did not start. The server's log says why.")
        return control

    def _settings(self) -> bytes:
        settings = {
            "tokenizer": self._tokenizer.backend_tokenizer.to_str(),
            "eos_token_id": self._tokenizer.eos_token_id or 0,
            "vocab_size": self._vocab_size,
            "deadline_s": self._deadline_s,
        }
        return json.dumps(settings).encode()

    async def _stop_worker(self) -> None:
        if self._worker:
            (process, control), self._worker = self._worker, None
            control.close()  # At this the worker kills its children and itself.
            await process.wait()


async def _exchange(control: socket.socket, job: bytes) -> bytes:
    """The reply of one of the worker's children, which is empty if it died."""
    loop = asyncio.get_running_loop()
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    reply = bytearray()
    with ours, theirs, contextlib.suppress(ConnectionError):
        socket.send_fds(control, [b"!"], [theirs.fileno()])
        theirs.close()
        await loop.sock_sendall(ours, job)
        ours.shutdown(socket.SHUT_WR)
        while chunk := await loop.sock_recv(ours, 1 << 20):
            reply += chunk
    return bytes(reply)
