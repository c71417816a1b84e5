"""Ways to multiply by a weight. All compute in float32, and differ only in rounding."""

import logging
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from endturn.core.errors import first_line

log = logging.getLogger(__name__)

Multiply = Callable[[Tensor], Tensor]
Kernel = Callable[[Tensor, Tensor | None], Multiply | None]
"""Takes a linear layer's weight and bias, and gives None if it cannot hold them."""

_TYPICAL_ROWS = 16
_FLOAT16_TOP_EXPONENT = 15
_FLOAT16_UNDERFLOW = 2.0**-25
_MAX_SCALE = 2.0**64  # The bias is scaled too, and must stay finite.
_CACHED_BLOCK = 2**16


def plain(weight: Tensor, bias: Tensor | None) -> Multiply:
    return partial(torch.nn.functional.linear, weight=weight, bias=bias)


def onednn(weight: Tensor, bias: Tensor | None) -> Multiply:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda input: multiply(input, packed, bias, "none", [], "")


def half_width(weight: Tensor, bias: Tensor | None) -> Multiply | None:
    """FBGEMM reads float16 weights, which is half the bytes, and widens them in registers.

    Scaled to the top of its range, float16 holds a bfloat16 weight exactly unless that is 2**32
    times smaller than the largest.
    """
    scale = min(2.0 ** (_FLOAT16_TOP_EXPONENT - math.frexp(_largest(weight))[1]), _MAX_SCALE)
    scaled = weight * scale
    errors = (block.half().float().sub_(block) for block in scaled.flatten().split(_CACHED_BLOCK))
    if not all(_largest(error) <= _FLOAT16_UNDERFLOW for error in errors):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(scaled, None if bias is None else bias * scale)
    # The operator's Python wrapper searches its arguments for tracing objects at every call.
    multiply = torch.ops.quantized.linear_dynamic_fp16.default._op
    unscale = torch.tensor(1 / scale)
    return lambda input: multiply(input, packed).mul_(unscale)


def _largest(tensor: Tensor) -> float:
    low, high = tensor.aminmax()
    return max(-float(low), float(high))


def works(kernel: Kernel) -> bool:
    """These operators are private to torch, so any release or build may drop or change them."""
    weight, bias, input = torch.randn(16, 32).half().float(), torch.randn(16), torch.randn(2, 3, 32)
    try:
        multiply = kernel(weight, bias)
        torch.testing.assert_close(multiply and multiply(input), plain(weight, bias)(input))
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        log.info("This torch has no usable %s kernel: %s", kernel.__name__, first_line(error))
        return False
    return True
