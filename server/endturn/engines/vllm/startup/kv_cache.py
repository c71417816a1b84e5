"""Estimates the smallest KV cache with which vLLM starts a model, before any weight loads.

vLLM refuses to start unless its cache holds one sequence of the whole context. It computes that
from the loaded layers. This module computes it from the config, and errs on the high side.
"""

import copy
import math
from collections import Counter

from vllm.config import ModelConfig, ParallelConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.torch_utils import STR_DTYPE_TO_TORCH_DTYPE

from endturn.engines.vllm.startup.config import USAGE
from endturn.engines.vllm.startup.flags import naming_refusals

# If two kinds of layer have counts within this ratio, vLLM pads the smaller count to the larger.
_CLOSE_COUNTS = 1.5


def context_cache_bytes(args: AsyncEngineArgs) -> int:
    """Return the bytes that one whole context takes on each GPU. An encoder takes none."""
    with naming_refusals(vars(args)):
        model = copy.deepcopy(args).create_model_config()
    # With --max-model-len -1, vLLM shortens the context until it fits.
    if model.attn_type == "encoder_only" or args.max_model_len == -1:
        return 0
    context = model.max_model_len
    counts, widths = _attention_layers(model, args.tensor_parallel_size)
    # A KV connector can make vLLM keep every layer's whole context, as the flag does.
    if len(counts) > 1 and (args.disable_hybrid_kv_cache_manager or args.kv_transfer_config):
        counts, widths = {None: sum(counts.values())}, {None: max(widths.values())}
    values = 0
    for window, count in _padded(counts).items():
        tokens = min(window + _tokens_in_flight(args), context) if window else context
        values += math.ceil(count / args.pipeline_parallel_size) * widths[window] * tokens
    return values * int(STR_DTYPE_TO_TORCH_DTYPE.get(args.kv_cache_dtype, model.dtype).itemsize)


def _attention_layers(
    model: ModelConfig, tensor_parallel_size: int
) -> tuple[dict[int | None, int], dict[int | None, int]]:
    """Return, by sliding window, the number of layers and the values that one stores per token."""
    window = None if model.disable_sliding_window else model.get_sliding_window() or None
    total = model.get_total_num_hidden_layers()
    kinds = getattr(model.hf_text_config, "layer_types", None) or ["sliding_attention"] * total
    attending = model.get_num_layers_by_block_type(ParallelConfig())
    counts: Counter[int | None] = Counter()
    widths: dict[int | None, int] = {}
    for i, kind in enumerate(kinds[:total]):
        layer = model.model_arch_config[i]
        if model.use_mla:  # Each GPU keeps one whole latent vector in place of keys and values.
            width = layer.head_size
        else:  # With more GPUs than heads, each keeps a copy of one.
            width = 2 * layer.head_size * max(layer.total_num_kv_heads // tensor_parallel_size, 1)
        reach = window if kind == "sliding_attention" else None
        counts[reach] += 1
        widths[reach] = max(widths.get(reach, 0), width)
    if attending < total:  # The other layers are recurrent, and keep nothing for each token.
        return ({None: attending}, {None: max(widths.values())}) if attending else ({}, {})
    return counts, widths


def _padded(counts: dict[int | None, int]) -> dict[int | None, int]:
    """Round the counts up as vLLM does, which fills groups of one size with empty layers."""
    fewest, most = min(counts.values(), default=1), max(counts.values(), default=1)
    size = most if most < _CLOSE_COUNTS * fewest else fewest
    return {window: math.ceil(count / size) * size for window, count in counts.items()}


def _tokens_in_flight(args: AsyncEngineArgs) -> int:
    """Return the tokens of the unfinished batches, which a sliding window's cache also holds."""
    defaults, _ = args.get_batch_defaults(args.tensor_parallel_size * args.pipeline_parallel_size)
    batch = args.max_num_batched_tokens or defaults[USAGE]
    return int(batch * (args.pipeline_parallel_size + 1))
