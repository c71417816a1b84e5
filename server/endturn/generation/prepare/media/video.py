"""Decode the frames of a video that the model will see."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.bitstream import BitStreamFilterContext
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from endturn.core.errors import RequestError
from endturn.engines.media import FrameSampler, Video
from endturn.generation.prepare.media.containers import (
    MAX_FRAME_PIXELS,
    cause_of,
    open_container,
    packets,
)
from endturn.generation.prepare.media.images import read_image
from endturn.generation.prepare.media.limits import Budget, unreadable

# Frames must be decoded to reach the sampled ones, and a file can claim any frame rate. So a frame
# counts for at least the time that it would take at these rates, which bounds the work.
_PIXELS_A_SECOND = 1920 * 1080 * 60
_FRAMES_A_SECOND = 240
_SPLITTERS = {"av1": "av1_frame_split", "vp9": "vp9_superframe_split"}
_THREADS = 4


def read_video(file: bytes, budget: Budget, sample_frames: FrameSampler) -> Video:
    """Decode a video's sampled frames. Its length is counted, since its header may be wrong."""
    try:
        with open_container(file) as container:
            track = _track(container)
            rate = track.average_rate or track.guessed_rate
            pixels = track.width * track.height
            if not rate or not 0 < pixels <= MAX_FRAME_PIXELS:
                raise _unreadable("it has no frame rate, or no frames of up to 8K")
            seconds = max(_work(pixels), float(1 / rate))
            count = 0
            for packet in packets(container, track):
                if packet.size:
                    # What an edit list hides is not shown, but it must still be decoded.
                    budget.spend("max_video_seconds", seconds)
                    count += not packet.is_discard
        if not count:
            raise _unreadable("it holds no frames")
        metadata = sample_frames(count, Fraction(rate))
        wanted = metadata["frames_indices"]
        budget.spend("max_video_pixels", len(wanted) * pixels)
        with open_container(file) as container:
            frames = _decode(container, budget, count * seconds)
            return Video(_pick(frames, wanted, budget, pixels), metadata)
    except (av.FFmpegError, ValueError) as error:
        raise _unreadable(cause_of(error)) from None


def read_frames(files: Sequence[bytes], budget: Budget, sample_frames: FrameSampler) -> Video:
    """Decode a video that was sent as one image for each frame. Each counts for a second."""
    budget.spend("max_video_seconds", len(files))
    metadata = sample_frames(len(files), None)
    shown = files[: len(metadata["frames_indices"])]
    frames = [np.asarray(read_image(file, budget, "max_video_pixels")) for file in shown]
    if len({frame.shape for frame in frames}) > 1:
        raise unreadable("video", "its frames differ in size.")
    return Video(np.stack(frames), metadata)


def _work(pixels: int) -> float:
    return max(pixels / _PIXELS_A_SECOND, 1 / _FRAMES_A_SECOND)


def _track(container: InputContainer) -> av.VideoStream:
    for track in container.streams.video:
        if track.codec_context and not track.disposition & Disposition.attached_pic:
            return track
    raise _unreadable("it has no video track")


def _decode(container: InputContainer, budget: Budget, paid: float) -> Iterator[av.VideoFrame]:
    """Yield the frames. Work beyond the seconds that the budget was `paid` is counted too."""
    track = _track(container)
    decoder = track.codec_context
    decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
    decoder.thread_type, decoder.thread_count = "AUTO", _THREADS
    for packet in itertools.chain(_coded_frames(container, track), [None]):
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            frames = []
        if packet is not None:
            # Frames can grow in mid-stream, and those that are never shown take work too.
            paid -= _work(max([decoder.width * decoder.height, *map(_pixels, frames)]))
            budget.spend("max_video_seconds", max(-paid, 0))
            paid = max(paid, 0)
        yield from frames


def _coded_frames(container: InputContainer, track: av.VideoStream) -> Iterator["av.Packet[Any]"]:
    """Yield a packet for each frame. Some codecs can hide any number of them in one packet."""
    name = _SPLITTERS.get(track.codec_context.codec.canonical_name)
    splitter = BitStreamFilterContext(name, track) if name else None
    for packet in packets(container, track):
        if packet.size:
            yield from splitter.filter(packet) if splitter else [packet]


def _pixels(frame: av.VideoFrame) -> int:
    return frame.width * frame.height


def _pick(
    frames: Iterator[av.VideoFrame], wanted: Sequence[int], budget: Budget, paid: int
) -> NDArray[np.uint8]:
    """Return the wanted frames, upright and at the size of the first.

    `paid` is the number of pixels that the budget has been charged for each.
    """
    if not wanted or (first := next(frames, None)) is None:
        raise _unreadable("none of it can be decoded")
    width, height, turns = first.width, first.height, round(first.rotation / 90)
    budget.spend("max_video_pixels", len(wanted) * max(width * height - paid, 0))

    def pixels(frame: av.VideoFrame) -> NDArray[np.uint8]:
        rgb = frame.to_ndarray(width=width, height=height, format="rgb24")
        return np.rot90(np.asarray(rgb, np.uint8), turns)

    places = defaultdict(list)
    for place, index in enumerate(wanted):
        places[index].append(place)
    shape = (width, height) if turns % 2 else (height, width)
    picked = np.empty((len(wanted), *shape, 3), np.uint8)
    frame, index = first, 0
    while True:
        if index in places:
            picked[places.pop(index)] = pixels(frame)
        if not places or (following := next(frames, None)) is None:
            break
        frame, index = following, index + 1
    if places:  # A damaged packet gives no frame, so the video ended early.
        if index < max(places) // 2:
            raise _unreadable("most of it cannot be decoded")
        picked[[place for rest in places.values() for place in rest]] = pixels(frame)
    return picked


def _unreadable(why: str) -> RequestError:
    return unreadable("video", f"it cannot be read ({why}). Send avi, mkv, mov, mp4 or webm.")
