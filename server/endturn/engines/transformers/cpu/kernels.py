"""Kernels that multiply by a weight, and a benchmark that picks the fastest on this CPU.

All compute in float32 and differ only in rounding. None wins everywhere. On an Intel Xeon, oneDNN
loses to torch's own multiply at one row and wins at 16, and half-width weights win at both but lose
on a long prompt.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import Tensor

from endturn.core.errors import first_line

log = logging.getLogger(__name__)

Multiply = Callable[[Tensor], Tensor]
Kernel = Callable[[Tensor, Tensor | None], Multiply | None]
"""Prepares a linear layer's weight and bias, or returns None if it cannot store them exactly."""

_TYPICAL_ROWS = 16
_FLOAT16_TOP_EXPONENT = 15
_FLOAT16_UNDERFLOW = 2.0**-25
_MAX_SCALE = 2.0**64  # The bias is scaled too, and must stay finite.
_CACHED_BLOCK = 2**16

# The row counts that are timed, for a lone sequence, a batch and a prompt.
_ROWS = (1, 16, 256)
_MAX_LONE_ROWS, _MAX_BATCH_ROWS = 2, 48
_ROUNDS = 3
# A prompt is bound by arithmetic, not memory, so timing a few weights is enough.
_PROMPT_WEIGHTS = 4
_MAX_SHARE_OF_MEMORY = 0.25
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

Timings = dict[Kernel, list[float]]
"""Each kernel's seconds for each of `_ROWS`."""


def plain(weight: Tensor, bias: Tensor | None) -> Multiply:
    return partial(torch.nn.functional.linear, weight=weight, bias=bias)


def onednn(weight: Tensor, bias: Tensor | None) -> Multiply:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda input: multiply(input, packed, bias, "none", [], "")


def half_width(weight: Tensor, bias: Tensor | None) -> Multiply | None:
    """Use FBGEMM, which reads float16 weights (half the bytes) and widens them in registers.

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


def works(kernel: Kernel) -> bool:
    """Test a kernel. It uses private operators, which any build of torch may drop or change."""
    weight, bias, input = torch.randn(16, 32).half().float(), torch.randn(16), torch.randn(2, 3, 32)
    try:
        multiply = kernel(weight, bias)
        torch.testing.assert_close(multiply and multiply(input), plain(weight, bias)(input))
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        log.info("This torch has no usable %s kernel: %s", kernel.__name__, first_line(error))
        return False
    return True


@dataclass(frozen=True, slots=True)
class Tuning:
    """The kernel to use for each size of input."""

    lone: Kernel
    batch: Kernel
    prompt: Kernel

    def prepare(self, weight: Tensor, bias: Tensor | None) -> Multiply:
        kernels = self.lone, self.batch, self.prompt
        prepared = {kernel: kernel(weight, bias) or plain(weight, bias) for kernel in set(kernels)}
        lone, batch, prompt = (prepared[kernel] for kernel in kernels)
        width = weight.shape[1]

        def multiply(input: Tensor) -> Tensor:
            rows = input.numel() // width
            if rows <= _MAX_LONE_ROWS:
                return lone(input)
            return batch(input) if rows <= _MAX_BATCH_ROWS else prompt(input)

        return multiply


def tune(sample: list[Tensor], model_bytes: int) -> Tuning:
    """Time the usable kernels on a sample of the model's weights, and choose among them."""
    timings = _measure([plain, *filter(works, [onednn, half_width])], sample)
    tuning = choose(timings, has_room=model_bytes <= _MAX_SHARE_OF_MEMORY * _memory())
    log.info(
        "Linear kernels for %s rows: %s. Milliseconds on a sample: %s.",
        "/".join(map(str, _ROWS)),
        "/".join(kernel.__name__ for kernel in (tuning.lone, tuning.batch, tuning.prompt)),
        ", ".join(
            f"{kernel.__name__} " + "/".join(f"{1e3 * each:.1f}" for each in seconds)
            for kernel, seconds in timings.items()
        ),
    )
    return tuning


def choose(timings: Timings, *, has_room: bool) -> Tuning:
    """Pick at most one kernel besides `plain`, because each holds a copy of the weights."""
    if not has_room:
        best = min(timings, key=lambda kernel: math.prod(timings[kernel]))
        return Tuning(best, best, best)
    best = min(timings, key=lambda kernel: math.prod(map(min, timings[kernel], timings[plain])))
    pairs = zip(timings[best], timings[plain], strict=True)
    return Tuning(*(best if tuned < untuned else plain for tuned, untuned in pairs))


def _measure(kernels: list[Kernel], sample: list[Tensor]) -> Timings:
    """Time the kernels in turn, so that each finds its weights uncached, as in a real step."""
    prepared: dict[Kernel, list[Multiply]] = {}
    for kernel in kernels:
        multiplies = [multiply for weight in sample if (multiply := kernel(weight, None))]
        if len(multiplies) == len(sample):
            prepared[kernel] = multiplies
    timings = {kernel: [math.inf] * len(_ROWS) for kernel in prepared}
    for size, rows in enumerate(_ROWS):
        weights = sample if rows <= _MAX_BATCH_ROWS else sample[:_PROMPT_WEIGHTS]
        inputs = [torch.randn(rows, 1, weight.shape[1]) for weight in weights]
        for kernel in [*prepared] * _ROUNDS:
            start = time.thread_time()  # Wall time would count other programs' work.
            for multiply, input in zip(prepared[kernel], inputs, strict=False):
                multiply(input)
            timings[kernel][size] = min(timings[kernel][size], time.thread_time() - start)
    return timings


def _memory() -> int:
    """Return the free memory, or the container's limit if that is less."""
    limits = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # The file holds "max" if there is no limit.
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _largest(tensor: Tensor) -> float:
    low, high = tensor.aminmax()
    return max(-float(low), float(high))
