"""Turn constraints into grammars that are known to compile in time."""

from __future__ import annotations

import asyncio
import hashlib
import json
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachetools import LRUCache

from endturn.core.cache import scoped_salt
from endturn.core.concurrency import cancel_all
from endturn.core.errors import RequestError
from endturn.grammar.constraint import Constraint, Grammar
from endturn.grammar.cost import default_ms_per_token
from endturn.grammar.process import GrammarWorker

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_COMPILING = 4
_CACHE_BYTES = 16 << 20
_ENTRY_BYTES = 512


@dataclass(frozen=True, slots=True)
class _Outcome:
    """The worker's reply: the texts of a `Grammar`, or why the constraint is refused."""

    guarded: str = ""
    plain: str | None = None
    error: str = ""

    def size(self) -> int:
        return sum(map(sys.getsizeof, (self.guarded, self.plain, self.error))) + _ENTRY_BYTES


@dataclass(slots=True)
class _Job:
    task: asyncio.Task[_Outcome]
    callers: int = 0


class GrammarBuilder:
    """Builds one model's grammars in the worker process, and caches the outcomes."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        vocab_size: int,
        *,
        deadline_s: float = 10.0,
        ms_per_token: float | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._deadline_s = deadline_s
        self._ms_per_token = ms_per_token or default_ms_per_token(vocab_size)
        self._cache: LRUCache[bytes, _Outcome] = LRUCache(_CACHE_BYTES, _Outcome.size)
        self._jobs: dict[bytes, _Job] = {}
        self._slots = asyncio.Semaphore(_MAX_COMPILING)
        self._worker = GrammarWorker(self._settings, deadline_s)

    async def build(self, constraint: Constraint) -> Grammar:
        """Return the grammar, or raise `RequestError` if the constraint is invalid or slow."""
        text = json.dumps([constraint.kind, constraint.value]).encode()
        salt = scoped_salt(constraint.cache_scope)
        key = hashlib.sha256(salt.encode() + text).digest()
        outcome = self._cache.get(key) or await self._compile_once(key, text)
        if outcome.error:
            raise RequestError(
                constraint.param,
                f"cannot be enforced: {outcome.error.rstrip('.')}.",
                code="invalid_schema" if constraint.kind == "json" else None,
            )
        # Engines key compiled grammars and their cost on the text, so a comment with the salt
        # is enough to keep cache scopes apart.
        comment = salt and f"# {salt}\n"
        plain = outcome.plain and comment + outcome.plain
        return Grammar(comment + outcome.guarded, plain, self._ms_per_token)

    async def aclose(self) -> None:
        await cancel_all([job.task for job in self._jobs.values()])
        await self._worker.aclose()

    async def _compile_once(self, key: bytes, text: bytes) -> _Outcome:
        """Share one job among callers with the same constraint, until the last of them leaves."""
        if key not in self._jobs:
            self._jobs[key] = _Job(asyncio.create_task(self._compile(key, text)))
        job = self._jobs[key]
        job.callers += 1
        try:
            return await asyncio.shield(job.task)
        finally:
            job.callers -= 1
            if not job.callers:
                self._jobs.pop(key).task.cancel()

    async def _compile(self, key: bytes, text: bytes) -> _Outcome:
        # A busy machine can cause a timeout or a crash, so neither is cached.
        try:
            async with self._slots:
                reply = await self._worker.run(text)
        except TimeoutError:
            limit = f"{self._deadline_s:g} s to compile (--grammar-timeout)"
            return _Outcome(error=f"it took over {limit}. Simplify it")
        if not reply.endswith(b"\n"):
            return _Outcome(error="it crashed the grammar compiler. Simplify it")
        outcome = _Outcome(**json.loads(reply))
        if outcome.size() <= _CACHE_BYTES:
            self._cache[key] = outcome
        return outcome

    def _settings(self) -> bytes:
        settings = {
            "tokenizer": self._tokenizer.backend_tokenizer.to_str(),
            "eos_token_id": self._tokenizer.eos_token_id or 0,
            "vocab_size": self._vocab_size,
            "ms_per_token": self._ms_per_token,
        }
        return json.dumps(settings).encode()
