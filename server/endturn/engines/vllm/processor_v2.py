"""Our sampling steps for vLLM's V2 model runner: every GPU, and all of 0.35."""

from torch import Tensor
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)

from endturn.engines.logits import Bans, Narrowing
from endturn.engines.vllm.sampling import BANS_KEY, NARROWING_KEY


class Processor(LogitsProcessor):  # type: ignore[misc]
    """Not loaded under speculative decoding, so each request has one row and an exact length."""

    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        self._states = req_states
        self._steps: dict[int, tuple[Bans | None, Narrowing | None]] = {}

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        extra = sampling_params.extra_args or {}
        bans = Bans(**extra[BANS_KEY]) if BANS_KEY in extra else None
        narrowing = Narrowing(**extra[NARROWING_KEY]) if NARROWING_KEY in extra else None
        # Slots are recycled, so the last occupant's steps must go either way.
        self._steps.pop(req_idx, None)
        if bans or narrowing:
            self._steps[req_idx] = bans, narrowing
        return req_idx in self._steps

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        if not self._steps:
            return logits
        for row, slot in enumerate(ctx.idx_mapping_np.tolist()):
            if slot not in self._steps:
                continue
            bans, narrowing = self._steps[slot]
            history = self._states.all_token_ids.gpu[slot, : int(ctx.seq_lens_upper_bound_np[row])]
            prompt_length = int(self._states.prompt_len.np[slot])
            if bans:
                logits[row] = bans.apply(logits[row], history, prompt_length)
            if narrowing:
                logits[row] = narrowing.apply(logits[row], history[prompt_length:])
        return logits
