"""Decoded images, sounds and videos, and what an engine says about taking them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from endturn.core.conversation import Modality
from endturn.core.errors import RequestError, first_line


class Sound(NamedTuple):
    samples: NDArray[np.float32]
    """One channel."""
    rate: int


class Video(NamedTuple):
    frames: NDArray[np.uint8]
    """The sampled frames, as an array of frame, row, column and RGB."""
    metadata: Mapping[str, Any]
    """What the engine's `FrameSampler` returned."""


Decoded = Image | Sound | Video
DecodedMedia = Mapping[Modality, list[Decoded]]
"""A prompt's media. Those of one modality are in the order of their placeholders."""

FrameSampler = Callable[[int, Fraction | None], Mapping[str, Any]]
"""Chooses among a video's frames, given their number and their rate (None for a list of images).

It returns the metadata for the model's processor, with the chosen frames in `frames_indices`.
"""


def first_frame(count: int, rate: Fraction | None) -> Mapping[str, Any]:
    """Choose just enough of a video to tell that it is one."""
    return {"frames_indices": [0]}


@dataclass(frozen=True, slots=True)
class MediaSupport:
    """Which media an engine takes with its model, and how a prompt must show them."""

    limits: Mapping[Modality, int] = field(default_factory=dict)
    """The most items in one prompt, for each modality that is taken."""
    why_not: Mapping[Modality, str] = field(default_factory=dict)
    """The reason to give for refusing a modality, if the operator could put it right."""
    placeholder: Callable[[Modality, int], str] | None = None
    """Returns the placeholder of a modality's nth item, from 1, or "" if the model needs none."""
    interleaves: bool = False
    """The operator wants each placeholder left where its item was sent."""
    reads_python_renderers: bool = False
    """Whether the engine finds media in a prompt that one of vLLM's Python renderers wrote."""
    sample_frames: FrameSampler = first_frame
    audio_window: float | None = None
    """The seconds of sound that the model's feature extractor takes at once, if it says."""


NO_MEDIA = MediaSupport()


def unusable_media(cause: Exception, modality: Modality) -> RequestError:
    reason = f"the model cannot take these media: {first_line(cause)}"
    return RequestError("messages", reason, code=f"invalid_{modality}")
