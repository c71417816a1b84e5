"""The operator's limits on a request's media."""

import asyncio
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from endturn.core.cache import Cache
from endturn.core.conversation import MediaPart, Modality
from endturn.core.errors import RequestError
from endturn.core.options import flag_of
from endturn.engines.media import Decoded

PLURALS: dict[Modality, str] = {"image": "images", "audio": "audio clips", "video": "videos"}
_FILE_LIMITS = {
    "image": "max_image_bytes",
    "audio": "max_chat_audio_bytes",
    "video": "max_video_bytes",
}
# Each of these limits counts all of a request's media together.
_TOTALS = {
    "max_image_pixels": "the images have over {} pixels in all",
    "max_chat_audio_seconds": "the audio clips last over {:g} s in all",
    "max_video_seconds": "the videos last over {:g} s in all, where a second of video above "
    "1080p at 60 frames a second counts for more",
    "max_video_pixels": "the frames that the model would see have over {} pixels in all",
}
# Encoders pad a recording a little, and a sum of its pieces has rounding errors.
_SLACK = 0.1


def _clip_decoders() -> asyncio.Semaphore:
    # asyncio has four threads more than there are cores, so other work always finds one.
    return asyncio.Semaphore(min(os.cpu_count() or 1, 8))


@dataclass(frozen=True, slots=True)
class MediaPolicy:
    """The cache of decoded media, and copies of the model's options of the same names."""

    cache: Cache[tuple[Decoded, Mapping[str, float]]]
    """Each item is kept with what it spent of a `Budget`."""
    allowed_media_domains: Sequence[str]
    max_images: int
    max_image_bytes: int
    max_image_pixels: int
    max_clips: int
    max_chat_audio_bytes: int
    max_chat_audio_seconds: float
    max_video_bytes: int
    max_video_seconds: float
    max_video_pixels: int
    clip_decoders: asyncio.Semaphore = field(default_factory=_clip_decoders, init=False)

    def check_counts(
        self, parts: Sequence[MediaPart], engine_limits: Mapping[Modality, int]
    ) -> None:
        """Raise if there are more parts than the operator or the engine allows."""
        counts = Counter(part.modality for part in parts)
        clips = len(parts) - counts["image"]
        limits = [
            (counts["image"], "images", self.max_images, "--max-images"),
            (clips, "audio clips and videos", self.max_clips, "--max-clips"),
            *(
                (counts[modality], PLURALS[modality], limit, "the model, or --limit-mm-per-prompt")
                for modality, limit in engine_limits.items()
            ),
        ]
        for count, what, limit, source in limits:
            if count > limit:
                reason = f"there are {count} {what}; the limit is {limit} ({source})."
                raise RequestError("messages", reason, code="limit_exceeded")

    def check_size(self, size: int, modality: Modality) -> None:
        name = _FILE_LIMITS[modality]
        if size > (limit := getattr(self, name)):
            reason = f"the {modality} is over {limit} bytes ({flag_of(name)})."
            raise RequestError(None, reason, code="limit_exceeded")


class Budget:
    """Counts what one request's media have used of the limits that they share."""

    def __init__(self, policy: MediaPolicy) -> None:
        self._policy = policy
        self.spent: dict[str, float] = dict.fromkeys(_TOTALS, 0)

    def spend(self, name: str, amount: float) -> None:
        """Count `amount` against the limit of this name, and raise if that is exceeded."""
        self.spent[name] += amount
        if self.spent[name] > (limit := getattr(self._policy, name)) + _SLACK:
            reason = f"{_TOTALS[name].format(limit)} ({flag_of(name)})."
            raise RequestError(None, reason, code="limit_exceeded")


def unreadable(modality: Modality, reason: str) -> RequestError:
    return RequestError(None, reason, code=f"invalid_{modality}")
