"""The sampling steps of `engines/logits.py`, applied to all the rows of a vLLM step at once.

On a GPU each tensor operation is a kernel launch that the whole batch waits for, so nothing here
loops over rows. A request's settings go to the device once, into the slot that it holds. A step
then copies nothing to or from the device, and takes the sizes that it needs from the host's arrays.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p, apply_top_k_top_p_pytorch

from endturn.engines.logits import NEVER, Bans, Narrowing

_NO_TOKEN = -1
# Comparing more of each n-gram at once would take fewer operations, and more memory.
_NGRAM_TOKENS_AT_ONCE = 8


@dataclass(frozen=True, slots=True)
class LogitsBatch:
    """The sequences of one step, with an entry in each array for each row of logits."""

    token_ids: Tensor
    """The prompt and the answer so far. Unlike the other fields, it is indexed by slot."""
    slots: Tensor
    lengths: Tensor
    prompt_lengths: Tensor
    host_slots: NDArray[np.integer[Any]]
    host_lengths: NDArray[np.integer[Any]]
    host_prompt_lengths: NDArray[np.integer[Any]]

    def select(self, rows: Tensor, host_rows: NDArray[np.integer[Any]]) -> Self:
        return replace(
            self,
            slots=self.slots[rows],
            lengths=self.lengths[rows],
            prompt_lengths=self.prompt_lengths[rows],
            host_slots=self.host_slots[host_rows],
            host_lengths=self.host_lengths[host_rows],
            host_prompt_lengths=self.host_prompt_lengths[host_rows],
        )

    def look_back(self, distances: Tensor, *, into_prompt: bool = False) -> Tensor:
        """Return each row's tokens at these distances from its end, where 1 is the last token."""
        positions = self.lengths[:, None] - distances
        start = 0 if into_prompt else self.prompt_lengths[:, None]
        tokens = self.token_ids[self.slots[:, None], positions.clamp(min=0)]
        return tokens.masked_fill(positions < start, _NO_TOKEN)


class _Table:
    """A list of numbers for each slot, padded with zeros, on both the host and the device."""

    def __init__(self, slots: int, dtype: type[np.number[Any]], device: torch.device) -> None:
        self.host = np.zeros((slots, 1), dtype)
        self._widths = np.zeros(slots, int)
        self._changed: set[int] = set()
        self._values = async_tensor_h2d(self.host.copy(), device=device)

    def write(self, slot: int, values: Sequence[float]) -> None:
        if not (values or self._widths[slot]):
            return
        if (missing := len(values) - self.host.shape[1]) > 0:
            self.host = np.pad(self.host, ((0, 0), (0, missing)))
        self.host[slot] = 0
        self.host[slot, : len(values)] = values
        self._widths[slot] = len(values)
        self._changed.add(slot)

    def upload(self) -> None:
        if not self._changed:
            return
        slots, device = np.array([*self._changed]), self._values.device
        self._changed.clear()
        if missing := self.host.shape[1] - self._values.shape[1]:
            self._values = pad(self._values, (0, missing))
        rows = async_tensor_h2d(self.host[slots], device=device)
        self._values[async_tensor_h2d(slots, device=device)] = rows

    def width(self, batch: LogitsBatch) -> int:
        return int(self._widths[batch.host_slots].max())

    def read(self, batch: LogitsBatch) -> Tensor:
        values: Tensor = self._values[batch.slots, : self.width(batch)]
        return values

    def find(self, batch: LogitsBatch) -> tuple[Tensor, LogitsBatch] | None:
        """Return the rows whose list starts with a positive number, and the batch of those rows."""
        host_rows = np.flatnonzero(self.host[batch.host_slots, 0])
        if not len(host_rows):
            return None
        # Unlike `nonzero`, this is told the size of its result, so it does not wait for the device.
        rows = self._values[batch.slots, 0].topk(len(host_rows), sorted=False).indices
        return rows, batch.select(rows, host_rows)


class BatchedBans:
    """Applies each slot's `Bans`."""

    def __init__(self, slots: int, device: torch.device) -> None:
        self._settings = _Table(slots, np.int32, device)  # (1, n-gram size) for a slot in use.
        # A slot's banned runs are concatenated. Each token's countdown is the number of tokens
        # after it in its run, plus one to tell it from padding.
        self._run_tokens = _Table(slots, np.int32, device)
        self._run_countdowns = _Table(slots, np.int32, device)

    def assign(self, slot: int, bans: Bans | None) -> None:
        runs = bans.runs if bans else ()
        self._settings.write(slot, (1, bans.ngram_size) if bans else ())
        self._run_tokens.write(slot, [token for run in runs for token in run])
        self._run_countdowns.write(slot, [n for run in runs for n in range(len(run), 0, -1)])

    def upload(self) -> None:
        for table in (self._settings, self._run_tokens, self._run_countdowns):
            table.upload()

    def apply(self, logits: Tensor, batch: LogitsBatch) -> None:
        if not (found := self._settings.find(batch)):
            return
        rows, batch = found
        chosen = logits[rows]
        banned = chosen.new_zeros(len(rows), chosen.shape[1] + 1, dtype=torch.bool)
        if self._run_tokens.width(batch):
            _mark(banned, *self._run_completions(batch))
        if self._settings.host[batch.host_slots, 1].any():
            _mark(banned, *self._ngram_completions(batch))
        allowed = chosen.masked_fill(banned[:, :-1], NEVER)
        # If every token is banned, the bans are skipped, because sampling would give NaNs.
        logits[rows] = torch.where(allowed.amax(dim=1, keepdim=True) > NEVER, allowed, chosen)

    def _run_completions(self, batch: LogitsBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Return rows, their tokens, and whether each token would complete a banned run."""
        tokens, following = self._run_tokens.read(batch), self._run_countdowns.read(batch) - 1
        differs = (following > 0) & (batch.look_back(following.clamp(min=1)) != tokens)
        run_ends = _count_to(tokens.shape[1], tokens) + following.clamp(min=0)
        differences = torch.zeros_like(tokens).scatter_add_(1, run_ends, differs.int())
        rows = _count_to(len(tokens), tokens)[:, None]
        return rows, tokens, (following == 0) & (differences == 0)

    def _ngram_completions(self, batch: LogitsBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Return rows, their tokens, and whether each token would repeat an n-gram."""
        sizes = self._settings.read(batch)[:, 1]
        host_sizes = self._settings.host[batch.host_slots, 1]
        # The histories are concatenated, since padding would make every row as long as the longest.
        lengths = batch.lengths * (sizes > 0)
        ends = lengths.cumsum(dim=0)
        places = _count_to(int(batch.host_lengths[host_sizes > 0].sum()), ends)
        # The host's lengths are only upper bounds, and an index out of range would kill vLLM.
        rows = torch.searchsorted(ends, places, right=True).clamp(max=len(ends) - 1)
        is_real = places < ends[-1]
        positions = (places - (ends - lengths)[rows]) * is_real
        tokens = batch.token_ids[batch.slots[rows], positions]

        # A token is banned if the history ends with the tokens that came before it.
        context = int(host_sizes.max()) - 1
        distances = context - _count_to(context, tokens)
        tails = batch.look_back(distances, into_prompt=True)
        tails = tails.masked_fill(distances >= sizes[:, None], _NO_TOKEN)
        before = pad(tokens, (context, 0)).unfold(0, context + 1, 1)[:, :-1]
        repeats = is_real & (positions >= sizes[rows] - 1)
        for start in range(0, context, _NGRAM_TOKENS_AT_ONCE):
            part = slice(start, start + _NGRAM_TOKENS_AT_ONCE)
            wanted = tails[rows, part]
            repeats &= ((before[:, part] == wanted) | (wanted == _NO_TOKEN)).all(dim=1)
        return rows, tokens, repeats


def _mark(banned: Tensor, rows: Tensor, tokens: Tensor, is_banned: Tensor) -> None:
    """Set `banned[row, token]` wherever `is_banned`.

    Selecting those entries would wait for the device, so the others set the spare last column
    instead. So do image placeholders, whose ids may lie beyond the logits.
    """
    spare = banned.shape[1] - 1
    columns = tokens.clamp(max=spare).masked_fill(~is_banned, spare)
    banned.view(-1).scatter_(0, (rows * (spare + 1) + columns).view(-1), True)


class BatchedNarrowing:
    """Applies each slot's `Narrowing`."""

    def __init__(self, slots: int, device: torch.device) -> None:
        # Only a decaying top_p needs the filters, so most rows that are scaled do without them.
        self._scaling = _Table(slots, np.float32, device)
        self._filters = _Table(slots, np.float32, device)
        self._reset_ids = _Table(slots, np.int32, device)  # Each id plus one, as padding is 0.

    def assign(self, slot: int, steps: Narrowing | None) -> None:
        self._scaling.write(slot, (steps.temperature, steps.min_p) if steps else ())
        if steps and (steps.top_k > 0 or steps.top_p < 1 or steps.decay < 1):
            self._filters.write(slot, (1, steps.top_k, steps.top_p, steps.decay, steps.floor))
            self._reset_ids.write(slot, [token + 1 for token in steps.reset_ids])
        else:
            self._filters.write(slot, ())

    def upload(self) -> None:
        for table in (self._scaling, self._filters, self._reset_ids):
            table.upload()

    def apply(self, logits: Tensor, batch: LogitsBatch) -> None:
        if found := self._scaling.find(batch):
            rows, scaled = found
            logits[rows] = self._scale(logits[rows], scaled)
        if found := self._filters.find(batch):
            rows, filtered = found
            logits[rows] = self._filter(logits[rows], filtered)

    def _scale(self, logits: Tensor, batch: LogitsBatch) -> Tensor:
        temperature, min_p = self._scaling.read(batch).split(1, dim=1)
        # With the best logit at 0, a small temperature cannot overflow upwards. The clamp keeps a
        # row that has no legal token from turning into NaNs.
        best = logits.amax(dim=1, keepdim=True).clamp(min=torch.finfo(logits.dtype).min)
        logits.sub_(best).div_(temperature)
        return logits.masked_fill_(logits < min_p.log(), NEVER)

    def _filter(self, logits: Tensor, batch: LogitsBatch) -> Tensor:
        vocab_size = logits.shape[1]
        _, top_k, top_p, decay, floor = self._filters.read(batch).unbind(dim=1)
        top_k = top_k.clamp(max=vocab_size).masked_fill(top_k <= 0, vocab_size).int()
        top_p = (top_p * decay ** self._steps_since_reset(batch, vocab_size)).maximum(floor)
        # vLLM's GPU kernel needs no sort, whose buffers would be several times the logits' size.
        keep_best = apply_top_k_top_p if logits.is_cuda else apply_top_k_top_p_pytorch
        filtered: Tensor = keep_best(logits, top_k, top_p)
        return filtered

    def _steps_since_reset(self, batch: LogitsBatch, vocab_size: int) -> Tensor:
        # During prefill, a row is shorter than its prompt.
        longest = int((batch.host_lengths - batch.host_prompt_lengths).max())
        if longest <= 0 or not self._reset_ids.width(batch):
            return (batch.lengths - batch.prompt_lengths).clamp(min=0)
        reset_ids = self._reset_ids.read(batch).long()
        resets = reset_ids.new_zeros(len(reset_ids), vocab_size + 1, dtype=torch.bool)
        # Column 0 stands for `_NO_TOKEN`, so the start of the answer counts as a reset too.
        resets.scatter_(1, pad(reset_ids, (1, 0)), True)
        latest_first = batch.look_back(_count_to(longest, reset_ids) + 1)
        is_reset = resets.gather(1, latest_first.long() + 1)
        return (is_reset.cumsum(dim=1) == 0).sum(dim=1)


def _count_to(end: int, beside: Tensor) -> Tensor:
    return torch.arange(end, device=beside.device)
