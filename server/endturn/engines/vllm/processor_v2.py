"""Our sampling steps for vLLM's V2 model runner, which is the only one since 0.35."""

import numpy as np
from torch import Tensor
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)

from endturn.engines.vllm.logits_batch import BatchedBans, BatchedNarrowing, LogitsBatch
from endturn.engines.vllm.sampling import bans_in, narrowing_in


class Processor(LogitsProcessor):  # type: ignore[misc]
    """Applies the bans and the narrowing that vLLM lacks.

    It is not loaded under speculative decoding, so each request has one row and an exact length.
    """

    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        self._states = req_states
        self._bans = BatchedBans(req_states.max_num_reqs, req_states.device)
        self._narrowing = BatchedNarrowing(req_states.max_num_reqs, req_states.device)
        self._in_use = np.zeros(req_states.max_num_reqs, bool)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        bans, narrowing = bans_in(sampling_params), narrowing_in(sampling_params)
        # Slots are reused, so a request with neither must still clear the previous settings.
        self._bans.assign(req_idx, bans)
        self._narrowing.assign(req_idx, narrowing)
        self._in_use[req_idx] = in_use = bool(bans or narrowing)
        return in_use

    def apply_staged_writes(self) -> None:
        self._bans.upload()
        self._narrowing.upload()

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        if not self._in_use[ctx.idx_mapping_np].any():
            return logits
        states = self._states
        batch = LogitsBatch(
            token_ids=states.all_token_ids.gpu,
            slots=ctx.idx_mapping,
            lengths=ctx.pos + 1,
            prompt_lengths=states.prompt_len.gpu[ctx.idx_mapping],
            host_slots=ctx.idx_mapping_np,
            # For a CUDA graph, vLLM pads this array beyond the batch.
            host_lengths=ctx.seq_lens_upper_bound_np[: len(logits)],
            host_prompt_lengths=states.prompt_len.np[ctx.idx_mapping_np],
        )
        self._bans.apply(logits, batch)
        self._narrowing.apply(logits, batch)
        return logits
