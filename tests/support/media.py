"""Sound and video files, and the messages that carry them."""

import asyncio
import base64
import io
from dataclasses import fields

import av
import numpy as np

from endturn.core.cache import Cache
from endturn.core.conversation import MediaPart
from endturn.engines.media import first_frame
from endturn.generation.prepare.media.limits import MediaPolicy
from endturn.generation.prepare.media.loading import load_media
from endturn.launch.options import ModelOptions


def tone(seconds, rate=16_000, format="wav", codec="pcm_s16le", hertz=440):
    """Return a file with a sine wave. At 0 Hz it is silent."""
    wave = np.sin(np.arange(round(seconds * rate)) * (2 * np.pi * hertz / rate)) * 2**14
    frame = av.AudioFrame.from_ndarray(wave.astype(np.int16)[None], "s16", "mono")
    frame.sample_rate = rate
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def film(count, rate=10, size=(64, 48), format="mp4", codec="libx264", rotation=0):
    """Return a video whose nth frame is grey at level 4n, with a white top left corner."""
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate, width=size[0], height=size[1])
        if rotation:
            stream.set_display_rotation(rotation)
        for number in range(count):
            pixels = np.full((size[1], size[0], 3), number * 4 % 256, np.uint8)
            pixels[:8, :8] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def encoded(file):
    return base64.b64encode(file).decode()


def url_of(modality, file):
    return file if isinstance(file, str) else f"data:{modality}/x;base64,{encoded(file)}"


def part(modality, file):
    """Return a chat part for a file's bytes, or for a URL."""
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url_of(modality, file)}}


def asking(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": "user", "content": content}]


def policy_of(**given):
    options = ModelOptions(**given)
    names = [field.name for field in fields(MediaPolicy) if hasattr(options, field.name)]
    return MediaPolicy(Cache("images", 2**24), **{name: getattr(options, name) for name in names})


def load(modality, *files, policy=None, salt=None, sample_frames=first_frame):
    parts = [MediaPart(url_of(modality, f), f"part[{i}]", modality) for i, f in enumerate(files)]
    return asyncio.run(load_media(parts, policy or policy_of(), salt, sample_frames))
