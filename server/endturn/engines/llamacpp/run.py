"""Generates one sequence with as many llama-server requests as it needs.

Most need one. Another follows, with the answer so far in its prompt, when llama.cpp stops on a
token that we do not, when a setting has to change, or when the token filter rejects a token. The
slot's cache makes that cheap.
"""

import asyncio
import math
import random
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from endturn.core.errors import EngineError
from endturn.engines.base import Delta, EngineRequest, Finish, Score
from endturn.engines.history import LoopDetector, finish_reason
from endturn.engines.llamacpp.process import LlamaServer
from endturn.engines.llamacpp.sampling import to_request, tokens_until_change
from endturn.engines.llamacpp.slots import Slot
from endturn.engines.llamacpp.token_filter import TokenFilter
from endturn.engines.logits import is_greedy
from endturn.engines.mailbox import Mailbox

# Tokens generated after a rejected one are wasted, so a filtered request asks for at most this
# many.
_LONGEST_STRIDE = 32
_SEEDS = 2**32 - 1  # llama.cpp's seeds have 32 bits, and the highest means no seed.


@dataclass
class SequenceRun:
    server: LlamaServer
    slot: Slot | None
    sequence: EngineRequest
    token_filter: TokenFilter
    mailbox: Mailbox

    def __post_init__(self) -> None:
        # Each request gets its own seed, because equal seeds would repeat the first draw.
        self._seeds = random.Random(self.sequence.seed)
        self._answer: list[int] = []
        self._loops = LoopDetector.of(self.sequence.params)
        self._cached_tokens: int | None = None
        self._finish: Finish | None = None

    async def generate(self) -> None:
        stride = 1
        while not self._finish:
            count = tokens_until_change(self.sequence, self._answer)
            if await self._request(min(count, stride) if self.token_filter.may_reject else count):
                stride = min(2 * stride, _LONGEST_STRIDE)
            else:
                await self._request(1, masked=True)
                stride = 1

    async def _request(self, count: int, *, masked: bool = False) -> bool:
        """Ask for `count` tokens, and return whether the token filter accepted them all."""
        # Such a body lists most of the vocabulary, so it is built off the event loop.
        if masked or self.sequence.params.allowed_token_ids:
            body = await asyncio.to_thread(self._body, count, masked)
        else:
            body = self._body(count, masked)
        token_filter, received, legal = self.token_filter, 0, True
        async with aclosing(self.server.complete(body)) as events:
            async for event in events:
                if progress := event.get("prompt_progress"):
                    if self._cached_tokens is None:
                        self._cached_tokens = progress["cache"]
                    continue
                received += 1
                if self.slot:  # The slot has read our prompt, which replaced any other scope's.
                    self.slot.scope = self.sequence.routing.cache_scope
                if event["tokens_predicted"] != received:
                    raise EngineError("llama-server left a token out of its answer.")
                # After an illegal token we read on, so that this slot is free for the next request.
                if legal and token_filter.may_reject:
                    legal = token_filter.accept(event["tokens"][0], masked=masked)
                if legal:
                    self._emit(event)
                if self._finish:
                    break
        if not received:
            raise EngineError("llama-server answered without a token.")
        return legal

    def _body(self, count: int, masked: bool) -> bytes:
        bans = self.token_filter.full_mask if masked else self.token_filter.fixed_bans
        seed, banned = self._seeds.randrange(_SEEDS), bans(len(self._answer))
        request = to_request(self.sequence, self._answer, count=count, seed=seed, banned=banned)
        if slot := self.slot:
            is_ours = slot.scope == self.sequence.routing.cache_scope
            request |= {"id_slot": slot.number, "cache_prompt": is_ours}
        if self.sequence.seed is not None and not (self._answer or is_greedy(self.sequence.params)):
            # A cached prompt gives slightly different logits, and so the seed would draw otherwise.
            request["cache_prompt"] = False
        return to_json(request)

    def _emit(self, event: dict[str, Any]) -> None:
        sequence, [token] = self.sequence, event["tokens"]
        self._answer.append(token)
        self._finish = finish_reason(sequence, token, len(self._answer), self._loops)
        scores = None
        if sequence.logprobs is not None:
            scores = [_score(event["completion_probabilities"][0], sequence.logprobs)]
        self.mailbox.put(Delta([token], self._finish, scores, None, self._cached_tokens or 0))


def _score(chosen: dict[str, Any], alternatives: int) -> Score:
    top = [(other["id"], _logprob(other)) for other in chosen["top_logprobs"]]
    logprob = _logprob(chosen)
    # llama-server gives no rank, so for a token outside `top` this is a lower bound.
    rank = 1 + sum(other > logprob for _, other in top)
    return Score(logprob, rank, top[:alternatives])


def _logprob(entry: dict[str, Any]) -> float:
    return -math.inf if entry["logprob"] is None else float(entry["logprob"])
