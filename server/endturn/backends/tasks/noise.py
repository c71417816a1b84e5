"""Tell silence and steady noise from sound that may be speech, without a model."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from endturn.backends.tasks.audio import Samples

_SILENCE = 1e-4
_BANDS = 20
_FRAMES_A_SECOND = 10
# Chance lifts a band of hiss to about twice its usual power. A syllable lifts it far higher.
_RISE = 2.5
# What is 70 dB below the strongest frequency is rounding, or that frequency's leakage.
_FLOOR = 1e-7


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
