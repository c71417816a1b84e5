"""Runs the most common decoder layer in a third of the operations of transformers' code.

Each multiply evicts the CPU's caches, so every small operation between two of them is slow.
"""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu
from torch.overrides import TorchFunctionMode
from transformers import Cache, PreTrainedModel

from endturn.engines.transformers.cpu.kernels import Multiply

# A layer with any other submodule is not fused. It may handle inputs that the trial lacks, such as
# images.
_PARTS = {
    *("self_attn", "input_layernorm", "q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"),
    *("mlp", "post_attention_layernorm", "gate_proj", "up_proj", "down_proj", "act_fn"),
}
# These operations have no threshold, clamp or branch that the trial's input could miss.
_SMOOTH_OPERATIONS = {
    *("linear", "_linear_pointwise", "linear_dynamic_fp16", "scaled_dot_product_attention"),
    *("add", "mul", "mul_", "neg", "pow", "mean", "rsqrt", "silu", "dropout"),
    *("__get__", "__getitem__", "size", "to", "contiguous", "cat", "chunk", "split_with_sizes"),
    *("expand", "reshape", "transpose", "unsqueeze", "view", "numel"),
}
_TOLERANCE = 1e-4
_TRIAL_TOKENS = 4
# Trial inputs are as small as embeddings, so that the residual does not hide what the layer adds.
_TRIAL_SCALE = 0.02


def fuse_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Replace `forward` in each layer whose fused form gives equal output. Return those layers."""
    fused = []
    with torch.inference_mode():
        for layer, (arguments, options) in _layer_calls(model).items():
            if replacement := _replacement(layer, arguments, options):
                layer.forward = replacement
                fused.append(layer)
    return fused


class _FusedLayer:
    """RMS norm, rotary attention, RMS norm and SwiGLU, over a layer's packed linear layers."""

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._attention_norm = _rms_norm(layer.input_layernorm)
        self._mlp_norm = _rms_norm(layer.post_attention_layernorm)
        self._qkv: Multiply = attention.q_proj.pack.multiply
        self._out: Multiply = attention.o_proj.pack.multiply
        self._gate_up: Multiply = mlp.gate_proj.pack.multiply
        self._down: Multiply = mlp.down_proj.pack.multiply
        self._index, self._scale = attention.layer_idx, attention.scaling
        self._size = size = attention.head_dim
        heads, kv_heads = (p.out_features // size for p in (attention.q_proj, attention.k_proj))
        self._heads, self._split = (heads, kv_heads), (heads + kv_heads, kv_heads)
        self._head_norm = None
        if hasattr(attention, "q_norm"):
            query, key = attention.q_norm, attention.k_norm
            weights = [query.weight.expand(heads, 1, size), key.weight.expand(kv_heads, 1, size)]
            self._head_norm = _rms_norm(query, torch.cat(weights))
        # Multiplying by this matrix swaps a head's halves and negates one, as `rotate_half` does.
        first, second = torch.eye(size).chunk(2, dim=1)
        self._quarter_turn = torch.cat([-second, first], dim=1)

    def __call__(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        position_embeddings: tuple[Tensor, Tensor],
        cache: Cache | None = None,
        past_key_values: Cache | None = None,  # The name of `cache` in older releases.
        is_causal: bool | None = None,
        **_: Any,
    ) -> Tensor:
        rows, tokens, _width = hidden_states.shape
        heads = self._qkv(self._attention_norm(hidden_states)).view(rows, tokens, -1, self._size)
        rotary, value = heads.transpose(1, 2).split_with_sizes(self._split, 1)
        if self._head_norm:
            rotary = self._head_norm(rotary)
        cos, sin = position_embeddings
        rotary = (rotary * cos.unsqueeze(1)).addcmul_(rotary @ self._quarter_turn, sin.unsqueeze(1))
        query, key = rotary.split_with_sizes(self._heads, 1)
        if (cache := past_key_values if cache is None else cache) is not None:
            key, value = cache.update(key, value, self._index)
        attended = self._attend(query, key, value, attention_mask, is_causal is not False)
        hidden_states = self._out(attended.reshape(rows, tokens, -1)).add_(hidden_states)
        gate, up = self._gate_up(self._mlp_norm(hidden_states)).chunk(2, -1)
        return self._down(silu(gate).mul_(up)).add_(hidden_states)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
    ) -> Tensor:
        rows, _, tokens, size = query.shape
        if tokens > 1:
            causal = causal and mask is None
            return scaled_dot_product_attention(
                query, key, value, mask, is_causal=causal, scale=self._scale, enable_gqa=True
            ).transpose(1, 2)
        # With one token per row, the query heads that share a key head can be treated as tokens.
        grouped = query.view(rows, self._heads[1], -1, size)
        return scaled_dot_product_attention(grouped, key, value, mask, scale=self._scale)


def _rms_norm(module: Any, weight: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """Return an RMS norm of four operations. `torch.rms_norm` takes seven on a CPU."""
    root = module.weight.shape[-1] ** 0.5
    gain = (module.weight if weight is None else weight).detach() * root
    floor = torch.tensor(module.variance_epsilon**0.5 * root)
    return lambda x: (x * gain).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor))


def _layer_calls(model: PreTrainedModel) -> dict[nn.Module, tuple[Any, Any]]:
    """Run the model once, and return the arguments that each decoder layer was called with."""
    calls = {}

    def record(layer: nn.Module, arguments: Any, options: Any) -> None:
        calls[layer] = arguments, options

    with ExitStack() as hooks:
        for layer in model.modules():
            parts = {name.rpartition(".")[2] for name, _ in layer.named_modules() if name}
            if "self_attn" in parts and parts <= _PARTS:
                hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        with suppress(Exception):  # A model that must have a cache keeps its own layers.
            model(input_ids=torch.arange(_TRIAL_TOKENS)[None], use_cache=False)
    return calls


def _replacement(layer: nn.Module, arguments: Any, options: Any) -> _FusedLayer | None:
    try:
        fused = _FusedLayer(layer)
        states = torch.randn_like(arguments[0]) * _TRIAL_SCALE
        with _Operations() as operations:
            expected = layer(states, *arguments[1:], **options)
        error = fused(states, *arguments[1:], **options) - expected
    except Exception:
        return None  # The layer has other attributes, shapes or arguments.
    is_close = error.norm() <= _TOLERANCE * (expected - states).norm()
    return fused if is_close and operations.names <= _SMOOTH_OPERATIONS else None


class _Operations(TorchFunctionMode):
    """Records the names of the torch functions that run inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(func.__name__.partition(".")[0])
        return func(*args, **kwargs or {})
