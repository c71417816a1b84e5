"""Cut a recording into windows of samples, and tell which windows cannot hold speech."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from endturn.core.errors import RequestError
from endturn.generation.prepare.media.audio import Samples as Samples
from endturn.generation.prepare.media.audio import measure, read_samples

# A window ends at the quietest tenth of a second in its last seconds, so that no word is split.
_SEARCHED_SECONDS = 5

_SILENCE = 1e-4
_BANDS = 20
_FRAMES_A_SECOND = 10
# Hiss reaches about twice its usual power in a band by chance. A syllable rises far higher.
_RISE = 2.5
# What is 70 dB below the strongest frequency is rounding, or that frequency's leakage.
_FLOOR = 1e-7


def length_of(file: bytes, max_seconds: float) -> float:
    """Return a recording's length in seconds, or refuse it as damaged or too long."""
    length = 0.0

    def count_seconds(more: float) -> None:
        nonlocal length
        length += more
        if length > max_seconds + 0.1:  # Encoders pad a little.
            limit = f"the limit is {max_seconds:g} (--max-audio-seconds)"
            reason = f"it lasts {length:.0f} s or more; {limit}."
            raise RequestError("file", reason, code="limit_exceeded")

    measure(file, count_seconds)
    return round(length, 6)  # Adding up the frames leaves a rounding error.


def read_windows(file: bytes, rate: int, seconds: int) -> Iterator[Samples]:
    """Yield a recording that `length_of` has passed, in mono, in windows of up to `seconds`."""
    pending: list[Samples] = []
    waiting = 0
    for samples in read_samples(file, rate):
        pending.append(samples)
        waiting += len(samples)
        while waiting > seconds * rate:
            joined = np.concatenate(pending)
            cut = _quietest(joined[: seconds * rate], rate)
            yield joined[:cut]
            pending, waiting = [joined[cut:]], waiting - cut
    yield np.concatenate(pending)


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


def _quietest(window: Samples, rate: int) -> int:
    """Return the index of the sample at which to end the window."""
    tenths = window[-_SEARCHED_SECONDS * rate :].reshape(-1, rate // 10)
    from_end = int(np.square(tenths[::-1]).sum(axis=1).argmin())
    return len(window) - from_end * (rate // 10) - rate // 20
