"""Decode a sound file into one channel of samples, for chats and for transcription."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import av
import numpy as np
from numpy.typing import NDArray

from endturn.core.errors import RequestError
from endturn.engines.media import Sound
from endturn.generation.prepare.media.containers import cause_of, open_container, packets
from endturn.generation.prepare.media.limits import Budget

Samples = NDArray[np.float32]

# These patterns match the start of a file of each format. Where files are joined, FFmpeg may stop
# at the second one's header, or take its cover picture for sound, so each is opened by itself.
_ID3 = rb"ID3[\x02-\x04]\x00[\x00\x40\x80\xc0][\x00-\x7f]{4}"
_HEADERS = {
    "mp3": _ID3,
    "aac": _ID3,
    "wav": rb"RIFF....WAVE",
    "flac": rb"fLaC[\x00\x80]\x00\x00\x22",
    "ogg": rb"OggS\x00\x02.*?(?:OggS\x00[^\x02]|\Z)",  # Each track has a first page of its own.
    "mov,mp4,m4a,3gp,3g2,mj2": rb"\x00\x00\x00.ftyp",
    "matroska,webm": rb"\x1a\x45\xdf\xa3.{1,8}\x42\x86\x81",
}
_MAX_JOINED = 4096
# A lower rate holds no speech, and one frame of it could resample to gigabytes.
_MIN_RATE = 1000
_MAX_RATE = 48_000
# Every usual rate is a multiple of this. From another, a processor's resampler can need gigabytes.
_RATE_STEP = 25


def read_sound(file: bytes, budget: Budget) -> Sound:
    """Decode a chat's clip. It keeps a usual rate, so that the model's processor resamples it."""
    rate = measure(file, partial(budget.spend, "max_chat_audio_seconds"))
    if rate > _MAX_RATE or rate % _RATE_STEP:
        rate = _MAX_RATE
    return Sound(np.concatenate(list(read_samples(file, rate))), rate)


def measure(file: bytes, count_seconds: Callable[[float], None]) -> int:
    """Check a file for damage, and return its highest sample rate.

    The file is decoded, since headers and timestamps are often wrong. `count_seconds` gets the
    length of each piece, and raises to refuse the file.
    """
    whole = damaged = rate = 0
    try:
        for size, frames in _decode(file):
            if frames is None:
                damaged += size
                continue
            whole += size
            for frame in frames:
                if frame.sample_rate < _MIN_RATE:
                    why = f"its sample rate, {frame.sample_rate} Hz, is too low for speech"
                    raise _unreadable(why)
                rate = max(rate, frame.sample_rate)
                count_seconds(frame.samples / frame.sample_rate)
    except (av.FFmpegError, ValueError) as error:
        raise _unreadable(cause_of(error)) from None
    if damaged > whole:
        raise _unreadable("most of it cannot be decoded")
    return rate or _MAX_RATE


def read_samples(file: bytes, rate: int) -> Iterator[Samples]:
    """Yield a measured file's sound in pieces, in mono at `rate`."""
    is_empty = True
    try:
        for samples in _resampled((f for _, frames in _decode(file) for f in frames or ()), rate):
            is_empty = False
            yield samples
    except (av.FFmpegError, ValueError) as error:
        raise _unreadable(cause_of(error)) from None
    if is_empty:
        raise _unreadable("it holds no sound")


def _decode(file: bytes) -> Iterator[tuple[int, list[av.AudioFrame] | None]]:
    """Yield each packet's size in bytes and its frames, or None if it is damaged."""
    for part in _split(file):
        try:
            container = open_container(part)
        except av.FFmpegError:
            if not part.startswith(b"ID3"):  # A tag may stand alone, before another or at the end.
                yield len(part), None
            continue
        with container:
            track = container.streams.best("audio")
            # PyAV 18.0 and older crash the process when they decode a track of an unknown codec.
            if track and not track.codec_context:
                yield len(part), None
                continue
            for packet in packets(container, track) if track else ():
                try:
                    yield packet.size, packet.decode()
                except av.FFmpegError:
                    yield len(bytes(packet).strip(b"\0")), None  # Padding is not damage.


def _split(file: bytes) -> Iterator[bytes]:
    """Yield the files that were joined to make this one. Most often that is the file itself."""
    with open_container(file) as container:
        if not container.streams.audio:
            raise _unreadable("it has no sound track")
        header = _HEADERS.get(container.format.name)
    found = re.finditer(header, file, re.DOTALL) if header else ()
    starts = sorted({0, *(match.start() for match in itertools.islice(found, _MAX_JOINED + 1))})
    if len(starts) > _MAX_JOINED:
        raise _unreadable(f"it is more than {_MAX_JOINED} files joined")
    for start, end in itertools.pairwise([*starts, len(file)]):
        yield file[start:end]


def _resampled(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[Samples]:
    """Yield the frames in mono at `rate`, with a new resampler whenever their format changes."""
    kinds = itertools.groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name))
    for (own_rate, _, _), alike in kinds:
        resampler = av.AudioResampler("flt", "mono", rate)
        for mono in _mixed(_seconds(alike)):
            frame = av.AudioFrame.from_ndarray(mono[None], "flt", "mono")
            frame.sample_rate = own_rate
            yield from (each.to_ndarray()[0] for each in resampler.resample(frame))
        yield from (each.to_ndarray()[0] for each in resampler.resample(None))


def _seconds(frames: Iterable[av.AudioFrame]) -> Iterator[Samples]:
    """Yield about a second at a time, with a column for each channel."""
    to_float = av.AudioResampler("flt")
    pending: list[Samples] = []
    waiting = 0
    for frame in frames:
        for each in to_float.resample(frame):
            pending.append(np.asarray(each.to_ndarray(), np.float32).reshape(each.samples, -1))
            waiting += each.samples
        if waiting >= min(frame.sample_rate, 48_000):  # A header may claim any rate.
            yield np.concatenate(pending)
            pending, waiting = [], 0
    if pending:
        yield np.concatenate(pending)


def _mixed(blocks: Iterable[Samples]) -> Iterator[Samples]:
    """Add up each block's channels, so that none cancels another and silent ones dilute none."""
    signs = None
    for raw in blocks:
        block = np.nan_to_num(raw, posinf=0, neginf=0).clip(-1, 1)
        slopes = np.diff(block, axis=0)  # An offset or a hum would outweigh the speech.
        levels = np.linalg.norm(slopes, axis=0) + 1e-12
        loudest = levels.argmax()
        # The loudest channel keeps the sign that it had, because a change of sign is a click.
        sign = 1 if signs is None else signs[loudest]
        signs = np.where(slopes[:, loudest] @ slopes < 0, -sign, sign)
        yield block @ (signs * levels[loudest] / levels.sum()).astype(np.float32)


def _unreadable(why: str) -> RequestError:
    reason = f"it cannot be read ({why}). Send flac, m4a, mp3, mp4, ogg, wav or webm."
    return RequestError("file", reason, code="invalid_audio")
