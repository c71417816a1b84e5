"""What our logits processor reads of the V2 model runner. A miss there would kill the engine."""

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
    expect_attributes(LogitsContext, "idx_mapping_np", "seq_lens_upper_bound_np")
    expect_attributes(LogitsProcRequestState, "all_token_ids", "prompt_len")
