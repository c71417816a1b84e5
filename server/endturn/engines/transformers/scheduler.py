"""Continuous batching: each step drops finished rows, decodes the rest and admits new ones.

A row gets an error only if it fails when it runs alone. When a batch fails, as when memory runs
out, its newest rows go back to the queue.
"""

import logging
from collections import deque

from torch import Tensor
from transformers import PreTrainedModel

from endturn.core.cache import scoped_salt
from endturn.core.errors import EngineError, RequestError, first_line
from endturn.core.queue_time import QueueWait
from endturn.engines.base import Delta, EngineRequest, Score
from endturn.engines.history import LoopDetector, finish_reason
from endturn.engines.mailbox import Mailbox
from endturn.engines.transformers.paths.batch import DecodeBatch, SoloSequence
from endturn.engines.transformers.paths.choice import ForwardPath
from endturn.engines.transformers.paths.plain import PlainSequence
from endturn.engines.transformers.prefixes import PrefixCache
from endturn.engines.transformers.sampler import Sampler, score

log = logging.getLogger(__name__)

# The most prompt tokens to prefill in one step, so that a long prompt does not pause other streams.
_PREFILL_BUDGET = 256
_STEPS_PER_ROW = 16


class ScheduledRow:
    """One sequence's state on the model's thread."""

    def __init__(self, sequence: EngineRequest, sampler: Sampler, mailbox: Mailbox) -> None:
        self.sequence = sequence
        self.mailbox = mailbox
        """Only the event loop may use the mailbox."""
        self.wait = QueueWait()
        self.tokens = list(sequence.prompt_ids)
        self.solo: SoloSequence | PlainSequence | None = None
        self.cached_tokens = 0
        self.prompt_scores: list[Score] | None = None if sequence.prompt_logprobs is None else []
        self.done = False
        """Set by either thread, to have the row dropped at the next step."""
        self._sampler = sampler
        self._loops = LoopDetector.of(sequence.params)

    def restart(self) -> None:
        """Free the row's cache. Its tokens so far are prefilled again later."""
        self.solo = None
        if self.prompt_scores:
            self.prompt_scores = []

    def score_prompt(self, logits: Tensor, start: int) -> None:
        """Score the prompt from the logits of its tokens from `start` on."""
        following = self.tokens[start + 1 : start + 1 + len(logits)]
        if following and self.prompt_scores is not None:
            alternatives = self.sequence.prompt_logprobs or 0
            self.prompt_scores += score(logits[: len(following)], following, alternatives)

    def advance(self, logits: Tensor) -> Delta:
        """Sample the next token, and return its delta."""
        sequence = self.sequence
        token = self._sampler.choose(logits, self.tokens)
        self.tokens.append(token)
        produced = len(self.tokens) - len(sequence.prompt_ids)
        finish = finish_reason(sequence, token, produced, self._loops)
        if finish:
            self.done = True
        wanted = sequence.logprobs
        scores = (
            None if wanted is None else score(logits[None], [token], wanted, sequence.scored_ids)
        )
        prompt_scores, self.prompt_scores = self.prompt_scores, None
        return Delta([token], finish, scores, prompt_scores, self.cached_tokens)


Outputs = list[tuple[ScheduledRow, Delta | Exception]]


class Scheduler:
    """Decides which rows run in each step, within the limits on rows and KV cache."""

    def __init__(
        self, model: PreTrainedModel, path: ForwardPath, *, max_rows: int, cache_bytes: int
    ) -> None:
        self.waiting: deque[ScheduledRow] = deque()
        """Another thread may append to this queue, and may touch nothing else."""
        self.model = model
        self._is_batched = path == "fast"
        self._batch = DecodeBatch(model)
        self._running: list[ScheduledRow] = []
        self._outputs: Outputs = []
        self._limit = _RowLimit(1 if path == "serial" else max_rows)
        self._max_cells = cache_bytes // self._bytes_per_token()
        self._prefixes = PrefixCache(self._max_cells // 8)

    @property
    def has_work(self) -> bool:
        return bool(self._running or self.waiting)

    def step(self) -> Outputs:
        self._retire()
        if self._running:
            self._decode()
        self._admit()
        if not self.has_work:
            self._limit.reset()
        outputs, self._outputs = self._outputs, []
        return outputs

    def _retire(self) -> None:
        kept = [i for i, row in enumerate(self._running) if not row.done]
        # When the rows outgrow the cache, the newest is requeued and prefilled again later.
        while not self._fits([self._running[i] for i in kept]):
            self._requeue([self._running[kept.pop()]])
        if len(kept) == len(self._running):
            return
        self._running = [self._running[i] for i in kept]
        if self._is_batched:
            try:
                self._batch.keep(kept)
            except Exception as error:
                # There is no room for the smaller copy, so only starting over frees any.
                self._back_off(max(len(kept) // 2, 1), error)
                self._batch.keep([])
                self._requeue(self._running)
                self._running = []

    def _decode(self) -> None:
        rows = self._running
        if not self._is_batched:
            for row in rows:
                self._decode_alone(row)
        else:
            try:
                logits = self._batch.step([row.tokens[-1] for row in rows])
            except Exception as error:
                if len(rows) == 1:
                    self._fail(rows[0], error)
                    self._limit.reset()
                else:
                    self._back_off(len(rows) // 2, error)
                return
            for row, row_logits in zip(rows, logits, strict=True):
                self._advance(row, row_logits)
        self._limit.count_good_step()

    def _decode_alone(self, row: ScheduledRow) -> None:
        try:
            if row.solo:
                self._advance(row, row.solo.feed(row.tokens[-1:])[-1])
        except Exception as error:
            self._fail(row, error)

    def _admit(self) -> None:
        budget = _PREFILL_BUDGET
        ready: list[ScheduledRow] = []
        while self.waiting:
            row = self.waiting[0]
            if row.done:
                self.waiting.popleft()
                continue
            if budget <= 0 or not self._fits([*self._running, *ready, row]):
                break
            row.wait.end()
            try:
                row.solo = row.solo or self._begin(row)
                start = row.solo.length
                logits = self._prefill(row, row.solo, budget)
            except Exception as error:
                self._prefixes.clear()
                if ready:  # The other new rows may have taken the memory, so this one is retried.
                    row.restart()
                    break
                self._fail(row, error)
                continue
            budget -= row.solo.length - start
            if row.solo.length == len(row.tokens):
                ready.append(self.waiting.popleft())
                self._advance(row, logits)
        self._join([row for row in ready if not row.done])

    def _begin(self, row: ScheduledRow) -> SoloSequence | PlainSequence:
        if not self._is_batched:
            return PlainSequence(self.model)
        # A cached prefix has no logits for prompt scores, and ids do not tell two images apart.
        if row.prompt_scores is not None or row.sequence.media:
            return SoloSequence(self.model, [])
        solo = SoloSequence(self.model, self._prefixes.longest_prefix(row.tokens, _salt_of(row)))
        if len(row.tokens) == len(row.sequence.prompt_ids):
            row.cached_tokens = solo.length
        return solo

    def _prefill(
        self, row: ScheduledRow, solo: SoloSequence | PlainSequence, budget: int
    ) -> Tensor:
        """Prefill more of the row's tokens, and return the logits that follow them."""
        start, media = solo.length, row.sequence.media
        divisible = self._is_batched and not media
        ids = row.tokens[start : start + budget] if divisible else row.tokens
        logits = solo.feed(ids, all_logits=row.prompt_scores is not None, media=media)
        row.score_prompt(logits, start)
        if isinstance(solo, SoloSequence) and divisible and solo.length == len(row.tokens):
            self._prefixes.add(row.tokens[:], _salt_of(row), solo.key_values())
        return logits[-1]

    def _join(self, rows: list[ScheduledRow]) -> None:
        if rows and self._is_batched:
            try:
                self._batch.extend(
                    [r.solo.key_values() for r in rows if isinstance(r.solo, SoloSequence)]
                )
            except Exception as error:
                if together := len(self._running) + len(rows) // 2:
                    self._back_off(together, error)
                    self._requeue(rows)
                else:
                    self._fail(rows[0], error)
                return
            for row in rows:
                row.solo = None
        self._running += rows

    def _advance(self, row: ScheduledRow, logits: Tensor) -> None:
        try:
            self._outputs.append((row, row.advance(logits)))
        except Exception as error:
            self._fail(row, error)

    def _fits(self, rows: list[ScheduledRow]) -> bool:
        """Return whether the rows fit, each padded to the longest. A single row always does."""
        cells = len(rows) * max((len(row.tokens) for row in rows), default=0)
        return len(rows) <= 1 or (len(rows) <= self._limit.rows and cells <= self._max_cells)

    def _requeue(self, rows: list[ScheduledRow]) -> None:
        for row in reversed(rows):
            row.restart()
            self.waiting.appendleft(row)

    def _back_off(self, rows: int, error: Exception) -> None:
        log.warning("The batch failed, and shrinks to %d rows for now: %s", rows, first_line(error))
        self._limit.lower_to(rows)
        self._prefixes.clear()

    def _fail(self, row: ScheduledRow, error: Exception) -> None:
        if not isinstance(error, RequestError):
            log.error("A model step failed.", exc_info=error)
            error = EngineError(f"The model failed: {first_line(error)}")
        row.done, row.solo = True, None
        self._outputs.append((row, error))

    def _bytes_per_token(self) -> int:
        if self._is_batched:
            solo = SoloSequence(self.model, [])
            solo.feed([0])
            return sum(keys.nbytes + values.nbytes for keys, values in solo.key_values())
        config = self.model.config.get_text_config()
        return int(2 * config.num_hidden_layers * config.hidden_size * self.model.dtype.itemsize)


class _RowLimit:
    """How many rows may run at once. Only a failure shows how many fit in memory.

    The limit drops when a batch fails, and rises slowly, since the shortage may pass.
    """

    def __init__(self, maximum: int) -> None:
        self.rows = self._maximum = maximum
        self._good_steps = 0

    def lower_to(self, rows: int) -> None:
        self.rows, self._good_steps = rows, 0

    def count_good_step(self) -> None:
        self._good_steps += 1
        if self.rows < self._maximum and self._good_steps % _STEPS_PER_ROW == 0:
            self.rows += 1

    def reset(self) -> None:
        self.rows = self._maximum


def _salt_of(row: ScheduledRow) -> str:
    return scoped_salt(row.sequence.routing.cache_scope, row.sequence.params.cache_salt)
