"""Blank media files of a given size, which stand in for a caller's files in vLLM's front end.

vLLM's renderers and frame samplers take files, but their results depend only on a file's size.
With blanks they give those results, and vLLM's decoders never read what a caller sent.
"""

import base64
import io
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image

from endturn.core.conversation import Modality

_TENTH_OF_A_SECOND = (1600, 16_000)
_SAMPLES_AT_ONCE = 2**16


def blank_part(modality: Modality, size: tuple[int, ...] = ()) -> dict[str, Any]:
    """Return a chat part with a blank of the `MediaPart`'s size, or a small one if it has none."""
    if modality == "image":
        width, height = size or (1, 1)
        url = f"data:image/png;base64,{_image(Image.new('1', (width, height)), 'PNG')}"
    elif modality == "audio":
        url = f"data:audio/flac;base64,{_silence(*size or _TENTH_OF_A_SECOND)}"
    else:  # No renderer looks into a video.
        url = f"data:video/jpeg;base64,{blank_frames(1)}"
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}


def blank_frames(count: int) -> str:
    """Return the payload of a `video/jpeg` URL."""
    return ",".join([_image(Image.new("RGB", (2, 2)), "JPEG")] * count)


def blank_video(count: int, rate: Fraction) -> bytes:
    """Return a video of `count` frames, each of four pixels."""
    import av  # It is an extra, and images do not need it.

    file = io.BytesIO()
    with av.open(file, "w", format="avi") as container:
        stream = container.add_stream("rawvideo", rate, width=2, height=2, pix_fmt="bgr24")
        frame = av.VideoFrame.from_ndarray(np.zeros((2, 2, 3), np.uint8), "bgr24")
        for frame.pts in range(count):
            container.mux(stream.encode(frame))
    return file.getvalue()


def _image(image: Image.Image, format: str) -> str:
    file = io.BytesIO()
    image.save(file, format)
    return base64.b64encode(file.getvalue()).decode()


def _silence(length: int, rate: int) -> str:
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="flac") as container:
        stream = container.add_stream("flac", rate, layout="mono")
        assert isinstance(stream, av.AudioStream)
        for start in range(0, length, _SAMPLES_AT_ONCE):
            zeros = np.zeros((1, min(length - start, _SAMPLES_AT_ONCE)), np.int16)
            frame = av.AudioFrame.from_ndarray(zeros, "s16", "mono")
            frame.sample_rate = rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return base64.b64encode(file.getvalue()).decode()
