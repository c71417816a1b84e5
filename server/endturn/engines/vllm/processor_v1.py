"""Our sampling steps for vLLM's V1 model runner, which 0.32 uses where Triton is missing."""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.sampling_params import SamplingParams
from vllm.v1.sample.logits_processor import AdapterLogitsProcessor

from endturn.engines.logits import Bans, Narrowing
from endturn.engines.vllm.sampling import BANS_KEY, NARROWING_KEY


class BansProcessor(AdapterLogitsProcessor):  # type: ignore[misc]
    def is_argmax_invariant(self) -> bool:
        return False

    def new_req_logits_processor(self, params: SamplingParams) -> Callable[..., Tensor] | None:
        if BANS_KEY not in (params.extra_args or {}):
            return None
        bans = Bans(**params.extra_args[BANS_KEY])

        def apply(prompt: list[int], answer: list[int], logits: Tensor) -> Tensor:
            return bans.apply(logits, _ids(prompt + answer, logits), len(prompt))

        return apply


class NarrowingProcessor(AdapterLogitsProcessor):  # type: ignore[misc]
    def is_argmax_invariant(self) -> bool:
        return True  # This also places it after the penalties.

    def new_req_logits_processor(self, params: SamplingParams) -> Callable[..., Tensor] | None:
        if NARROWING_KEY not in (params.extra_args or {}):
            return None
        narrowing = Narrowing(**params.extra_args[NARROWING_KEY])
        return lambda answer, logits: narrowing.apply(logits, _ids(answer, logits))


def _ids(ids: list[int], logits: Tensor) -> Tensor:
    return torch.tensor(ids, dtype=torch.long, device=logits.device)
