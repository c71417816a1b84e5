"""Continuous batching: at each step, rows leave, the rest decode a token, and newcomers join."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from transformers import PreTrainedModel

from endturn.engines.base import Delta
from endturn.engines.transformers.paths.batch import Batch, Solo
from endturn.engines.transformers.paths.choice import Path
from endturn.engines.transformers.paths.plain import Plain
from endturn.engines.transformers.prefixes import PrefixCache
from endturn.engines.transformers.row import Row
from endturn.errors import EngineError, RequestError, first_line

log = logging.getLogger(__name__)

Outputs = list[tuple[Row, Delta | Exception]]

# Prompt tokens read in one step, so that running streams keep flowing beside a long prompt.
_PREFILL_BUDGET = 256


class Scheduler:
    def __init__(
        self, model: PreTrainedModel, path: Path, *, max_rows: int, cache_bytes: int
    ) -> None:
        self.waiting: deque[Row] = deque()
        """The one structure that another thread may touch, and only to append."""
        self.model = model
        self._batches = path == "fast"
        self._batch = Batch(model)
        self._running: list[Row] = []
        self._outputs: Outputs = []
        self._max_rows = 1 if path == "serial" else max_rows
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
        outputs, self._outputs = self._outputs, []
        return outputs

    def _retire(self) -> None:
        kept = [i for i, row in enumerate(self._running) if not row.done]
        # Rows grow. When they outgrow the cache, the youngest waits and is read in again later.
        while not self._fits([self._running[i] for i in kept]):
            row = self._running[kept.pop()]
            row.solo = None
            self.waiting.appendleft(row)
        if len(kept) < len(self._running):
            self._running = [self._running[i] for i in kept]
            if self._batches:
                self._batch.keep(kept)

    def _decode(self) -> None:
        with self._failing(self._running):
            rows = self._running
            if self._batches:
                logits = list(self._batch.step([row.tokens[-1] for row in rows]))
            else:
                logits = [row.solo.feed(row.tokens[-1:])[-1] for row in rows if row.solo]
            for row, row_logits in zip(rows, logits, strict=True):
                self._advance(row, row_logits)

    def _admit(self) -> None:
        budget = _PREFILL_BUDGET
        ready: list[Row] = []
        while self.waiting:
            row = self.waiting[0]
            if row.done:
                self.waiting.popleft()
                continue
            if budget <= 0 or not self._fits([*self._running, *ready, row]):
                break
            with self._failing([row]):
                solo = row.solo = row.solo or self._begin(row)
                start = solo.length
                logits = self._prefill(row, solo, budget)
                budget -= solo.length - start
                if solo.length == len(row.tokens):
                    ready.append(self.waiting.popleft())
                    self._advance(row, logits)
        self._join([row for row in ready if not row.done])

    def _begin(self, row: Row) -> Solo | Plain:
        if not self._batches:
            return Plain(self.model)
        # A cached prefix has no logits to score with, and ids do not tell two images apart.
        if row.prompt_scores is not None or row.sequence.media:
            return Solo(self.model, [])
        salt = row.sequence.params.cache_salt
        solo = Solo(self.model, self._prefixes.longest_prefix(row.tokens, salt))
        if len(row.tokens) == len(row.sequence.prompt_ids):
            row.cached_tokens = solo.length
        return solo

    def _prefill(self, row: Row, solo: Solo | Plain, budget: int) -> Tensor:
        """Read more of the row's tokens, and give the logits that follow them."""
        start, media = solo.length, row.sequence.media
        divisible = self._batches and not media
        ids = row.tokens[start : start + budget] if divisible else row.tokens
        logits = solo.feed(ids, all_logits=row.prompt_scores is not None, media=media)
        row.score_prompt(logits, start)
        if isinstance(solo, Solo) and divisible and solo.length == len(row.tokens):
            self._prefixes.add(row.tokens[:], row.sequence.params.cache_salt, solo.key_values())
        return logits[-1]

    def _join(self, rows: list[Row]) -> None:
        self._running += rows
        if rows and self._batches:
            self._batch.extend([r.solo.key_values() for r in rows if isinstance(r.solo, Solo)])
            for row in rows:
                row.solo = None

    def _advance(self, row: Row, logits: Tensor) -> None:
        with self._failing([row]):
            self._outputs.append((row, row.advance(logits)))

    def _fits(self, rows: list[Row]) -> bool:
        """Padding makes every row as costly as the longest. A lone row always runs."""
        cells = len(rows) * max((len(row.tokens) for row in rows), default=0)
        return len(rows) <= 1 or (len(rows) <= self._max_rows and cells <= self._max_cells)

    @contextmanager
    def _failing(self, rows: list[Row]) -> Iterator[None]:
        """Confine an error to the rows that it concerns."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("A model step failed.")
                error = EngineError(f"The model failed: {first_line(error)}")
            for row in rows:
                row.done = True
                self._outputs.append((row, error))

    def _bytes_per_token(self) -> int:
        if self._batches:
            solo = Solo(self.model, [])
            solo.feed([0])
            return sum(keys.nbytes + values.nbytes for keys, values in solo.key_values())
        config = self.model.config.get_text_config()
        return int(2 * config.num_hidden_layers * config.hidden_size * self.model.dtype.itemsize)
