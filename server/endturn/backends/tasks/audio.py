"""A sound file as windows of samples, decoded only as they are asked for."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from endturn.errors import RequestError

Samples = NDArray[np.float32]

# FFmpeg also knows playlists, which would have it open other files and URLs.
_FORMATS = "wav,mp3,flac,ogg,mov,matroska,aac,aiff,mpeg,caf,amr,au"
# A window ends at the quietest tenth of a second in its last seconds, so that no word is split.
_SEARCHED_SECONDS = 5


def read_windows(file: bytes, rate: int, seconds: int, max_seconds: float) -> Iterator[Samples]:
    with _opened(file) as container:
        _check_duration(_duration(container, max_seconds), max_seconds)
    with _opened(file) as container:
        pending: list[Samples] = []
        waiting = total = 0
        for samples in _decode(container, rate):
            pending.append(samples)
            waiting, total = waiting + len(samples), total + len(samples)
            _check_duration(total / rate, max_seconds)  # A header may lie.
            while waiting > seconds * rate:
                joined = np.concatenate(pending)
                cut = _quietest(joined[: seconds * rate], rate)
                yield joined[:cut]
                pending, waiting = [joined[cut:]], waiting - cut
        if not total:
            raise _unreadable("it holds no sound")
        yield np.concatenate(pending)


@contextmanager
def _opened(file: bytes) -> Iterator[InputContainer]:
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    try:
        with av.open(io.BytesIO(file), "r", options=options, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise _unreadable("it has no sound track")
            yield container
    except (av.FFmpegError, ValueError) as error:
        raise _unreadable(str(getattr(error, "strerror", error)).lower()) from None


def _duration(container: InputContainer, enough: float) -> float:
    """A browser's recording states none, so its packets are added up, without decoding them."""
    if container.duration:
        return container.duration / av.time_base
    seconds = 0.0
    for packet in container.demux(audio=0):
        if (seconds := seconds + (packet.duration or 0) * float(packet.time_base or 0)) > enough:
            break
    return seconds


def _decode(container: InputContainer, rate: int) -> Iterator[Samples]:
    resampler = av.AudioResampler("s16", "mono", rate)  # Integers cannot be NaN.
    for frame in itertools.chain(container.decode(audio=0), [None]):
        for resampled in resampler.resample(frame):
            yield resampled.to_ndarray()[0].astype(np.float32) / 2**15


def _quietest(window: Samples, rate: int) -> int:
    tenths = window[-_SEARCHED_SECONDS * rate :].reshape(-1, rate // 10)
    from_end = int(np.square(tenths[::-1]).sum(axis=1).argmin())
    return len(window) - from_end * (rate // 10) - rate // 20


def _check_duration(seconds: float, limit: float) -> None:
    if seconds > limit + 0.1:  # Encoders pad a little.
        reason = f"it lasts {seconds:.0f} s or more; the limit is {limit:g} (--max-audio-seconds)."
        raise RequestError("file", reason, code="limit_exceeded")


def _unreadable(why: str) -> RequestError:
    reason = f"it cannot be read ({why}). Send flac, m4a, mp3, mp4, ogg, wav or webm."
    return RequestError("file", reason, code="invalid_audio")
