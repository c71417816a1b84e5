"""vLLM's CPU worker, with PyTorch in the place of the compiled operations that it calls."""

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker


def store(key, value, key_cache, value_cache, slots, *_, **__):
    """Each cache is [block, head, place in the block, head size]. A slot of -1 is padding."""
    rows = (slots >= 0).nonzero()[:, 0]
    block, place = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[block, :, place] = key[rows]
    value_cache[block, :, place] = value[rows]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **how):
    if how["softcap"] or how["alibi_slopes"] is not None or how["s_aux"] is not None:
        raise NotImplementedError("This attention has no soft cap, ALiBi or sinks.")
    starts = query_start_loc.tolist()
    for blocks, start, end, length in zip(
        block_table, starts, starts[1:], seq_lens.tolist(), strict=False
    ):
        size, window = key_cache.shape[2], how["sliding_window"]
        skipped = max(length - (end - start) - window, 0) // size if window > 0 else 0
        blocks, length = blocks[skipped : -(-length // size)], length - skipped * size
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length]
            for cache in (key_cache, value_cache)
        )
        # The queries are the last tokens of their sequence.
        behind = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        visible = behind >= (0 if how["causal"] else -length)
        if window > 0:
            visible &= behind.abs() < window
        queries = query[start:end].transpose(0, 1)[None]
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=how["scale"], enable_gqa=True
        )[0].transpose(0, 1)


def map_slots(query_start_loc, positions, block_table, slots, block_size):
    """Only encoders use it. Other models' slots come from a Triton kernel."""
    rows = torch.repeat_interleave(query_start_loc.diff().long())
    places = positions[: len(rows)]
    slots[: len(rows)] = block_table[rows, places // block_size] * block_size + places % block_size


def nothing(*_, **__):
    pass


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        _cpu_ops.cpu_attn_reshape_and_cache = store
        _cpu_ops.cpu_attention_with_kv_cache = attend
        _cpu_ops.cpu_attn_get_scheduler_metadata = nothing  # It shares out work among threads.
        torch.ops._C.init_cpu_memory_env = nothing  # It binds memory to a NUMA node.
        torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
        super().__init__(*args, **kwargs)
