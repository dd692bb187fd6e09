"""Long recordings in pieces, which are cut at quiet moments."""

from itertools import pairwise

import numpy as np

from nanoaudio import SAMPLE_RATE
from nanoaudio.audiofiles.silence import variances
from nanoaudio.search.beam import BLANK, Emissions

SURE_OF_A_PAUSE = 8 * SAMPLE_RATE  # CTC bears pieces of this length, whatever it was trained on
_FURTHEST_MOVE_FRAMES = 25
_STEP_SAMPLES = SAMPLE_RATE // 100  # loudness is measured every 10 ms,
_SMOOTHING_STEPS = 25  # and averaged over a quarter of a second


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


def concatenate(parts: list[Emissions]) -> Emissions:
    log_p = np.concatenate([part.log_p for part in parts])
    ids = np.concatenate([part.ids for part in parts])
    return Emissions(log_p, ids)


def part_between_words(emissions: Emissions, frames: list[int], space: int) -> list[Emissions]:
    """Cut at these frames, but move a cut that falls within a word to the nearer end of that word."""
    path = emissions.ids[:, 0]
    spoken = np.flatnonzero(path != BLANK)
    spaces = np.flatnonzero(path == space)
    edges = [0]
    for frame in frames:
        around = spoken[max(0, spoken.searchsorted(frame) - 1) :][:2]
        if len(spaces) and len(around) == 2 and around[0] < frame and space not in path[around]:
            nearest = int(spaces[np.abs(spaces - frame).argmin()])
            frame = nearest if abs(nearest - frame) <= _FURTHEST_MOVE_FRAMES else frame
        edges.append(max(edges[-1], frame))
    return [emissions.part(slice(a, b)) for a, b in pairwise([*edges, len(path)])]
