"""Our sampling steps for vLLM's V1 model runner, which 0.32 uses where Triton is missing."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from endturn.engines.vllm.logits_batch import BatchedBans, BatchedNarrowing, LogitsBatch
from endturn.engines.vllm.sampling import bans_in, narrowing_in


class _Request(NamedTuple):
    settings: Any
    prompt: list[int]
    answer: list[int]
    """vLLM's own list, to which it appends each token."""


class _Processor(LogitsProcessor):  # type: ignore[misc]
    """Runs a batched step on the rows that ask for it.

    This runner moves requests between rows and keeps their tokens on the host. So the slots are
    reassigned whenever the batch changes, and the tokens go to the device in one copy a step.
    """

    step_type: type[BatchedBans] | type[BatchedNarrowing]
    settings_in: Callable[[SamplingParams], Any]

    def __init__(self, vllm_config: VllmConfig, device: torch.device, is_pin_memory: bool) -> None:
        self._step = self.step_type(vllm_config.scheduler_config.max_num_seqs, device)
        self._by_row: dict[int, _Request] = {}

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        if process_dict_updates(self._by_row, batch_update, self._admit):
            for slot, request in enumerate(self._by_row.values()):
                self._step.assign(slot, request.settings)
            self._step.upload()

    def _admit(
        self, params: SamplingParams, prompt: list[int] | None, answer: list[int]
    ) -> _Request | None:
        settings = self.settings_in(params)
        return _Request(settings, prompt or [], answer) if settings else None

    def apply(self, logits: Tensor) -> Tensor:
        if not self._by_row:
            return logits
        rows = async_tensor_h2d(np.array([*self._by_row]), device=logits.device)
        chosen = logits[rows]
        self._step.apply(chosen, _batch_of([*self._by_row.values()], logits.device))
        logits[rows] = chosen
        return logits


class BansProcessor(_Processor):
    step_type = BatchedBans
    settings_in = staticmethod(bans_in)

    def is_argmax_invariant(self) -> bool:
        return False


class NarrowingProcessor(_Processor):
    step_type = BatchedNarrowing
    settings_in = staticmethod(narrowing_in)

    def is_argmax_invariant(self) -> bool:
        return True  # vLLM runs such processors after the penalties, as this step requires.


def _batch_of(requests: list[_Request], device: torch.device) -> LogitsBatch:
    prompt_lengths = np.array([len(request.prompt) for request in requests])
    lengths = prompt_lengths + [len(request.answer) for request in requests]
    token_ids = np.zeros((len(requests), lengths.max()), np.int32)
    for slot, request in enumerate(requests):
        token_ids[slot, : lengths[slot]] = request.prompt + request.answer
    on_host = np.arange(len(requests)), lengths, prompt_lengths
    tokens, slots, ends, starts = (
        async_tensor_h2d(array, device=device) for array in (token_ids, *on_host)
    )
    return LogitsBatch(tokens, slots, ends, starts, *on_host)
