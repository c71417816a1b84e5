"""Divide the memory of GPUs among the models on them. This is arithmetic only."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from endturn.errors import SetupError

GIB = 2**30
# As much as vLLM takes when it has a GPU to itself. The rest is for what no budget counts.
_USABLE = 0.92
_ROUNDING = 1e-9


@dataclass(frozen=True, slots=True)
class Claim:
    name: str
    devices: tuple[int, ...]
    need: int = 0
    """The bytes that it cannot run without, on each of its devices."""
    share: float | None = None
    """The operator's own figure, which is never changed."""
    grows: bool = False
    """It can put more memory to use, as KV cache."""
    context_cache: int = 0
    """The part of `need` that holds one whole context, and so shrinks with --max-model-len."""


def divide(claims: Sequence[Claim], sizes: Mapping[int, int]) -> list[float]:
    """For each claim, the part that it gets of each of its devices, whose bytes are in `sizes`."""
    least = [
        claim.share or _round_up(claim.need / min(sizes[device] for device in claim.devices))
        for claim in claims
    ]
    room = [math.inf if claim.grows and not claim.share else 0 for claim in claims]
    for device in sorted({device for claim in claims for device in claim.devices}):
        here = [i for i, claim in enumerate(claims) if device in claim.devices]
        check_sum(device, [(claims[i], least[i]) for i in here])
        spare = max(_USABLE - sum(least[i] for i in here), 0)
        growing = [i for i in here if claims[i].grows and not claims[i].share]
        for i in growing:  # A larger model's cache takes more for each token.
            room[i] = min(room[i], spare * least[i] / sum(least[j] for j in growing))
    return [
        round(share + math.floor(more * 1000) / 1000, 9)
        for share, more in zip(least, room, strict=True)
    ]


def check_sum(device: int, shares: Sequence[tuple[Claim, float]]) -> None:
    """A model that is alone on its device is left to its engine, which measures what we guess."""
    total = sum(share for _, share in shares)
    if len(shares) == 1 or total <= 1 + _ROUNDING:
        return
    terms = " + ".join(f"{share:g} for '{claim.name}' ({_why(claim)})" for claim, share in shares)
    shorten = "lower a --max-model-len, " if any(c.context_cache for c, _ in shares) else ""
    raise SetupError(
        f"The models on GPU {device} need {round(total, 6):g} of its memory: {terms}. "
        f"Move one with --devices, {shorten}or give each a --gpu-memory-utilization that fits."
    )


def _why(claim: Claim) -> str:
    if claim.share:
        return "--gpu-memory-utilization"
    cache = f", with {claim.context_cache / GIB:.1f} of KV cache for one whole context"
    return f"about {claim.need / GIB:.1f} GiB{cache if claim.context_cache else ''}"


def _round_up(share: float) -> float:
    return max(math.ceil(share * 1000), 1) / 1000
