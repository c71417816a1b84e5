"""Checks the parts of the V2 runner that our logits processor uses. A mismatch would kill vLLM."""

from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p, apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.sample.logits_processor.interface import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)

from endturn.engines.vllm.private import expect_attributes, expect_parameters


def check() -> None:
    expect_parameters(LogitsProcessor.__init__, "self", "vllm_config", "req_states")
    expect_parameters(LogitsProcessor.add_request, "self", "req_idx", "sampling_params")
    expect_parameters(LogitsProcessor.apply, "self", "logits", "ctx")
    expect_parameters(LogitsProcessor.apply_staged_writes, "self")
    expect_attributes(LogitsContext, "idx_mapping", "idx_mapping_np")
    expect_attributes(LogitsContext, "pos", "seq_lens_upper_bound_np")
    expect_attributes(LogitsProcRequestState, "device", "max_num_reqs")
    expect_attributes(LogitsProcRequestState, "all_token_ids", "prompt_len")
    expect_parameters(async_tensor_h2d, "data", device=None, also=("dtype", "out"))
    expect_parameters(apply_top_k_top_p, "logits", "k", "p")
    expect_parameters(apply_top_k_top_p_pytorch, "logits", "k", "p", also=("allow_cpu_sync",))
