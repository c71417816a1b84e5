"""Write vectors as bytes, in the number types and byte orders that vLLM offers."""

import sys
from typing import Literal

NumberType = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
ByteOrder = Literal["native", "big", "little"]

_TORCH_NAMES = {"fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


def pack(vectors: list[list[float]], kind: NumberType, order: ByteOrder) -> list[bytes]:
    """Return the bytes of each vector."""
    import torch  # numpy lacks three of the types, and the embedder's engine has loaded torch.

    numbers = torch.tensor(vectors).to(getattr(torch, _TORCH_NAMES.get(kind, kind)))
    octets = numbers[..., None].view(torch.uint8)
    if order not in ("native", sys.byteorder):
        octets = octets.flip(-1)
    return [row.tobytes() for row in octets.numpy()]
