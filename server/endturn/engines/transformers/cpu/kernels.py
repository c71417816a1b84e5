"""Ways to multiply by a weight, and which is the fastest on this CPU.

All compute in float32. No kernel wins everywhere: oneDNN beats torch's own multiply at one row on
an AMD EPYC, and loses to it on an Intel Xeon.
"""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from endturn.errors import first_line

log = logging.getLogger(__name__)

Multiply = Callable[[Tensor], Tensor]
Kernel = Callable[[Tensor, Tensor | None], Multiply]
"""Takes a linear layer's weight and bias."""

_BATCH_ROWS = 16
_ROUNDS = 3
_FLOAT16_TOP_EXPONENT = 15
_FLOAT16_UNDERFLOW = 2.0**-25


def plain(weight: Tensor, bias: Tensor | None) -> Multiply:
    return partial(torch.nn.functional.linear, weight=weight, bias=bias)


def onednn(weight: Tensor, bias: Tensor | None) -> Multiply:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _BATCH_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda input: multiply(input, packed, bias, "none", [], "")


def half_width(weight: Tensor, bias: Tensor | None) -> Multiply:
    """FBGEMM reads float16 weights, which is half the bytes, and widens them in registers.

    Scaled to the top of its range, float16 holds a bfloat16 weight exactly unless that is 2**32
    times smaller than the largest. A weight that has more digits stays in float32.
    """
    scale = 2.0 ** (_FLOAT16_TOP_EXPONENT - math.frexp(_largest(weight))[1])
    scaled = weight * scale
    if not _largest(scaled.half().float().sub_(scaled)) <= _FLOAT16_UNDERFLOW:
        return plain(weight, bias)
    packed = torch.ops.quantized.linear_prepack_fp16(scaled, None if bias is None else bias * scale)
    # The operator's Python wrapper searches its arguments for tracing objects at every call.
    multiply = torch.ops.quantized.linear_dynamic_fp16.default._op
    unscale = torch.tensor(1 / scale)
    return lambda input: multiply(input, packed).mul_(unscale)


def _largest(tensor: Tensor) -> float:
    low, high = tensor.aminmax()
    return max(-float(low), float(high))


def fastest_kernel(weights: list[Tensor]) -> Kernel:
    """One that beats `plain` on these weights both for a lone row and for a batch, or `plain`."""
    kernels: list[Kernel] = [plain, *filter(_works, [onednn, half_width])]
    seconds = _measure(kernels, weights)
    winners = [k for k in kernels if all(map(float.__le__, seconds[k], seconds[plain]))]
    best = min(winners, key=lambda kernel: math.prod(seconds[kernel]))
    log.info(
        "Linear layers use the %s kernel. Milliseconds for 1 and %d rows of a sample: %s.",
        best.__name__,
        _BATCH_ROWS,
        "; ".join(f"{k.__name__} {1e3 * a:.1f}, {1e3 * b:.1f}" for k, (a, b) in seconds.items()),
    )
    return best


def _works(kernel: Kernel) -> bool:
    """These operators are private to torch, so any release or build may drop or change them."""
    weight, bias, input = torch.randn(16, 32).half().float(), torch.randn(16), torch.randn(2, 3, 32)
    try:
        torch.testing.assert_close(kernel(weight, bias)(input), plain(weight, bias)(input))
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        log.info("This torch has no usable %s kernel: %s", kernel.__name__, first_line(error))
        return False
    return True


def _measure(kernels: list[Kernel], weights: list[Tensor]) -> dict[Kernel, list[float]]:
    """The kernels take turns, so that each finds its weights out of the cache, as a step does."""
    multiplies = {kernel: [kernel(weight, None) for weight in weights] for kernel in kernels}
    seconds = {kernel: [math.inf, math.inf] for kernel in kernels}
    for column, rows in enumerate((1, _BATCH_ROWS)):
        inputs = [torch.randn(rows, 1, weight.shape[1]) for weight in weights]
        for kernel in kernels * _ROUNDS:
            start = time.thread_time()  # Other programs may be busy.
            for multiply, input in zip(multiplies[kernel], inputs, strict=True):
                multiply(input)
            seconds[kernel][column] = min(seconds[kernel][column], time.thread_time() - start)
    return seconds
