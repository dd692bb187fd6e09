"""Find what holds no speech. Networks scale their input up, and small ones then hear words in hiss.

Hiss is faint, in itself or beside the rest of its recording, and steady in every band of the spectrum.
Speech, however quiet, rises and falls.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nanoaudio import SAMPLE_RATE, SILENCE

MIN_SECONDS = 0.1
_BLOCK = 2048  # samples: about a syllable
_FAINT = 10 ** (-50 / 10)  # the power of -50 dBFS
_FAINT_BESIDE_LOUD = 10 ** (-15 / 10)
_LOUD_SHARE = 0.98  # of a recording's blocks are quieter than its loud parts: speech, and not the odd click
_BAND_STARTS_HZ = (100, 400, 1000, 2500)
STEADY = 10 ** (4.5 / 10)  # in a band of noise, no block has this many times the usual power
_STRETCH_BLOCKS = 16  # steadiness is judged over two seconds,
_FEWEST_BLOCKS = 3  # or over a shorter clip as a whole
_MARGIN_BLOCKS = 2  # a quarter of a second of hiss stays on either side of a sound
_CHUNK_BLOCKS = 512  # measured at a time, to bound memory
_STEP_SAMPLES = SAMPLE_RATE // 100  # for a cut, loudness is measured every 10 ms,
_SMOOTHING_STEPS = 25  # and averaged over a quarter of a second


def variances(audio: np.ndarray, size: int) -> np.ndarray:
    """The power of each whole block of so many samples. var() would copy the recording."""
    blocks = audio[: len(audio) // size * size].reshape(-1, size)
    means = blocks @ np.full(size, 1 / size, audio.dtype)
    return np.vecdot(blocks, blocks) / size - means**2


def _faint(audio: np.ndarray) -> np.ndarray:
    """For each whole block, whether it is faint."""
    powers = variances(audio, _BLOCK)
    loud = np.interp(_LOUD_SHARE * (len(powers) - 1), np.arange(len(powers)), np.sort(powers))
    return powers < max(_FAINT, _FAINT_BESIDE_LOUD * loud)


def band_powers(blocks: np.ndarray) -> np.ndarray:
    """(blocks, bands)"""
    size = blocks.shape[1]
    spectra = np.abs(np.fft.rfft(blocks * np.hanning(size))) ** 2
    return np.add.reduceat(spectra, np.array(_BAND_STARTS_HZ) * size // SAMPLE_RATE, axis=1)


def _band_powers(blocks: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """A block that is not `chosen` gets NaN, which no test of steadiness passes."""
    powers = np.full((len(blocks), len(_BAND_STARTS_HZ)), np.nan)
    for first in range(0, len(blocks), _CHUNK_BLOCKS):
        rows = first + np.flatnonzero(chosen[first : first + _CHUNK_BLOCKS])
        powers[rows] = band_powers(blocks[rows])
    return powers


def _hiss(audio: np.ndarray) -> np.ndarray:
    """For each whole block, whether it lies in a faint and steady stretch."""
    n_blocks = len(audio) // _BLOCK
    if n_blocks < _FEWEST_BLOCKS:
        return np.zeros(max(1, n_blocks), bool)
    blocks = audio[: n_blocks * _BLOCK].reshape(n_blocks, _BLOCK)
    faint = _faint(audio)
    width = min(_STRETCH_BLOCKS, n_blocks)
    if np.convolve(faint, np.ones(width), "valid").max() < width:  # as in most clips of speech
        return np.zeros(n_blocks, bool)
    powers = _band_powers(blocks, faint)
    stretches = sliding_window_view(powers, width, axis=0)  # (stretches, bands, width)
    steady = (stretches.max(2) <= STEADY * np.median(stretches, 2)).all(1)
    hiss = np.convolve(steady, np.ones(width)) > 0
    last_whole = audio[(n_blocks - 1) * _BLOCK : n_blocks * _BLOCK]
    if audio[-_BLOCK:].var() > max(_FAINT, STEADY * last_whole.var()):  # a sound starts after the last whole block
        hiss[-1] = False
    return hiss


def is_silent(audio: np.ndarray) -> bool:
    if len(audio) < MIN_SECONDS * SAMPLE_RATE:
        return True
    middle = len(audio) // 2 // _BLOCK * _BLOCK
    if audio[middle : middle + _BLOCK].var() > 2 * _FAINT:  # that usually settles it
        return False
    if np.ptp(audio[:_BLOCK]) < 2 * SILENCE and np.ptp(audio) < 2 * SILENCE:
        return True
    return bool(_hiss(audio).all())


def sounding_spans(audio: np.ndarray, hop: int) -> list[slice]:
    """The parts of a recording between long stretches of hiss or silence. They are cut at multiples of `hop`."""
    sounding = ~_hiss(audio)
    if sounding.all():
        return [slice(0, len(audio))]
    widened = np.convolve(sounding, np.ones(2 * _MARGIN_BLOCKS + 1))[_MARGIN_BLOCKS:-_MARGIN_BLOCKS] > 0
    edges = np.flatnonzero(np.diff(widened, prepend=False, append=False))
    spans = []
    for first, last in edges.reshape(-1, 2).tolist():
        end = len(audio) if last == len(widened) else last * _BLOCK // hop * hop
        spans.append(slice(first * _BLOCK // hop * hop, end))
    return spans


def quiet_spans(audio: np.ndarray, window_samples: int, reach: int = 0, hop: int = 1, gap: int = 0) -> list[slice]:
    """Spans of up to a window, or `reach` samples if that is more. Anything up to two windows long is taken whole.

    They start at multiples of `hop`, and `gap` samples are left out between them.
    """
    if len(audio) <= 2 * window_samples:
        return [slice(0, len(audio))]
    loudness = np.convolve(variances(audio, _STEP_SAMPLES), np.hanning(_SMOOTHING_STEPS), "same")
    longest = max(window_samples, reach)
    shortest = longest // 3
    spans = []
    start = 0
    while len(audio) - start > longest:
        first = (start + shortest) // _STEP_SAMPLES
        last = min(start + longest, len(audio) - shortest) // _STEP_SAMPLES
        quietest = (first + int(loudness[first:last].argmin())) * _STEP_SAMPLES
        cut = max(start + hop + gap, round((quietest + gap / 2) / hop) * hop)
        spans.append(slice(start, cut - gap))
        start = cut
    return [*spans, slice(start, len(audio))]


def join(audio: np.ndarray, spans: list[slice]) -> np.ndarray:
    if len(spans) == 1:  # as most recordings are, and they may be too long to copy
        return audio[spans[0]]
    return np.concatenate([audio[:0], *(audio[span] for span in spans)])
