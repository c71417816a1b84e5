"""Decode a sound file into windows of samples, and tell which windows cannot hold speech."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator

import av
import numpy as np
from av.container import InputContainer
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from endturn.core.errors import RequestError

Samples = NDArray[np.float32]

# Only these formats are read. A playlist would make FFmpeg open other files and URLs.
_FORMATS = (
    "wav,w64,mp3,flac,ogg,mov,matroska,aac,ac3,eac3,aiff,mpeg,mpegts,caf,amr,au,asf,avi,flv,wv"
)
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
_MAX_READ_ERRORS = 100
# A lower rate holds no speech, and one frame of it could resample to gigabytes.
_MIN_RATE = 1000
# A window ends at the quietest tenth of a second in its last seconds, so that no word is split.
_SEARCHED_SECONDS = 5

_SILENCE = 1e-4
_BANDS = 20
_FRAMES_A_SECOND = 10
# Hiss reaches about twice its usual power in a band by chance. A syllable rises far higher.
_RISE = 2.5
# What is 70 dB below the strongest frequency is rounding, or that frequency's leakage.
_FLOOR = 1e-7


def read_windows(file: bytes, rate: int, seconds: int, max_seconds: float) -> Iterator[Samples]:
    """Yield the recording in mono, in windows of up to `seconds`. Any refusal comes first."""
    try:
        _check(file, max_seconds)
        pending: list[Samples] = []
        waiting = 0
        for samples in _resampled((f for _, frames in _decode(file) for f in frames or ()), rate):
            pending.append(samples)
            waiting += len(samples)
            while waiting > seconds * rate:
                joined = np.concatenate(pending)
                cut = _quietest(joined[: seconds * rate], rate)
                yield joined[:cut]
                pending, waiting = [joined[cut:]], waiting - cut
        if not waiting:
            raise _unreadable("it holds no sound")
        yield np.concatenate(pending)
    except (av.FFmpegError, ValueError) as error:
        raise _unreadable(str(getattr(error, "strerror", error)).lower()) from None


def is_steady(samples: Samples, rate: int) -> bool:
    """Say whether no band of frequencies ever rises and falls again, as it does in a syllable.

    That holds for silence, hiss, hum, tones and an offset, however loud they are, and for noise
    that is switched on or off.
    """
    if np.ptp(samples) <= _SILENCE:
        return True
    if len(samples) < rate:  # One vowel could fill it.
        return False
    hop = rate // _FRAMES_A_SECOND
    frames = sliding_window_view(samples - samples.mean(), 2 * hop)[::hop]
    power = np.abs(np.fft.rfft(frames * np.hanning(2 * hop))) ** 2
    power += power.max() * _FLOOR + _SILENCE**2
    # Each frequency counts alike, so that a loud hum does not hide the speech beside it.
    relative = np.array_split(power / power.mean(axis=0), _BANDS, axis=1)
    bands = np.array([band.mean(axis=1) for band in relative])
    # Each frame is compared with the second before it and with the second after it.
    padded = np.pad(bands, [(0, 0), (_FRAMES_A_SECOND, _FRAMES_A_SECOND)], "reflect")
    usual = np.median(sliding_window_view(padded, _FRAMES_A_SECOND + 1, axis=1), axis=2)
    before, after = usual[:, :-_FRAMES_A_SECOND], usual[:, _FRAMES_A_SECOND:]
    return bool((bands < _RISE * np.maximum(before, after)).all())


def _check(file: bytes, max_seconds: float) -> None:
    """Check the length and the damage by decoding, since headers and timestamps are often wrong."""
    seconds = 0.0
    whole = damaged = 0
    for size, frames in _decode(file):
        if frames is None:
            damaged += size
            continue
        whole += size
        for frame in frames:
            if frame.sample_rate < _MIN_RATE:
                raise _unreadable(f"its sample rate, {frame.sample_rate} Hz, is too low for speech")
            seconds += frame.samples / frame.sample_rate
        if seconds > max_seconds + 0.1:  # Encoders pad a little.
            limit = f"the limit is {max_seconds:g} (--max-audio-seconds)"
            reason = f"it lasts {seconds:.0f} s or more; {limit}."
            raise RequestError("file", reason, code="limit_exceeded")
    if damaged > whole:
        raise _unreadable("most of it cannot be decoded")


def _decode(file: bytes) -> Iterator[tuple[int, list[av.AudioFrame] | None]]:
    """Yield each packet's size in bytes and its frames, or None if it is damaged."""
    for part in _split(file):
        try:
            container = _open(part)
        except av.FFmpegError:
            if not part.startswith(b"ID3"):  # A tag may stand alone, before another or at the end.
                yield len(part), None
            continue
        with container:
            for packet in _packets(container):
                try:
                    yield packet.size, packet.decode()
                except av.FFmpegError:
                    yield len(bytes(packet).strip(b"\0")), None  # Padding is not damage.


def _split(file: bytes) -> Iterator[bytes]:
    """Yield the files that were joined to make this one. Most often that is the file itself."""
    with _open(file) as container:
        if not container.streams.audio:
            raise _unreadable("it has no sound track")
        header = _HEADERS.get(container.format.name)
    found = re.finditer(header, file, re.DOTALL) if header else ()
    starts = sorted({0, *(match.start() for match in itertools.islice(found, _MAX_JOINED + 1))})
    if len(starts) > _MAX_JOINED:
        raise _unreadable(f"it is more than {_MAX_JOINED} files joined")
    for start, end in itertools.pairwise([*starts, len(file)]):
        yield file[start:end]


def _open(file: bytes) -> InputContainer:
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    try:
        return av.open(io.BytesIO(file), "r", options=options)
    except UnicodeDecodeError:
        # Before version 19, PyAV refuses a tag that is not UTF-8. Later ones lack this argument.
        return av.open(io.BytesIO(file), "r", options=options, metadata_errors="ignore")


def _packets(container: InputContainer) -> Iterator["av.Packet[av.AudioStream]"]:
    """Yield the main sound track's packets, going on past those that PyAV cannot read."""
    track = container.streams.best("audio")
    errors = 0
    while isinstance(track, av.AudioStream) and errors < _MAX_READ_ERRORS:
        try:
            for packet in container.demux(track):
                errors = 0
                yield packet
        except av.FFmpegError:
            errors += 1
        else:
            return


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


def _quietest(window: Samples, rate: int) -> int:
    """Return the index of the sample at which to end the window."""
    tenths = window[-_SEARCHED_SECONDS * rate :].reshape(-1, rate // 10)
    from_end = int(np.square(tenths[::-1]).sum(axis=1).argmin())
    return len(window) - from_end * (rate // 10) - rate // 20


def _unreadable(why: str) -> RequestError:
    reason = f"it cannot be read ({why}). Send flac, m4a, mp3, mp4, ogg, wav or webm."
    return RequestError("file", reason, code="invalid_audio")
