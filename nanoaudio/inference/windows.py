"""Long recordings in pieces: overlapping windows that are joined frame by frame, or cuts at quiet moments."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from nanoaudio import SAMPLE_RATE
from nanoaudio.audiofiles.silence import variances
from nanoaudio.search.beam import BLANK, Emissions

SURE_OF_A_PAUSE = 8 * SAMPLE_RATE  # CTC bears pieces of this length, whatever it was trained on
_STRIDE = 0.85  # of a window, at most
_AGREEMENT_FRAMES = 7  # windows are compared over so many frames about a seam
_EDGE_COST = 2  # a seam at the edge of an overlap is as bad as so many frames that disagree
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


def window_starts(n_frames: int, window_frames: int) -> list[int]:
    """The first frame of each window. Anything up to two windows long is taken whole."""
    last_start = n_frames - window_frames
    if last_start <= window_frames:
        return [0]
    n_windows = math.ceil(last_start / (_STRIDE * window_frames)) + 1
    return np.linspace(0, last_start, n_windows).round().astype(int).tolist()


def cut_windows(audio: np.ndarray, starts: list[int], window_frames: int, hop: int) -> list[np.ndarray]:
    """The audio of each window. The last runs to the end."""
    whole = [audio[start * hop : (start + window_frames) * hop] for start in starts[:-1]]
    return [*whole, audio[starts[-1] * hop :]]


def _seam(left: Emissions, right: Emissions, offset: int) -> int:
    """The frame of `right`, which starts `offset` after `left`, that lies amid their longest agreement."""
    overlap = len(left.ids) - offset
    disagree = left.ids[offset:, 0] != right.ids[:overlap, 0]
    disagreement = np.convolve(disagree, np.ones(_AGREEMENT_FRAMES), "same")
    off_centre = np.abs(np.linspace(-1, 1, overlap))
    return int((disagreement + _EDGE_COST * off_centre).argmin())


def stitch(windows: list[Emissions], starts: list[int]) -> Emissions:
    """Join overlapping windows so that each frame appears once."""
    seams = [0]
    for i, (left, right) in enumerate(pairwise(windows)):
        seam = starts[i + 1] + _seam(left, right, starts[i + 1] - starts[i])
        seams.append(max(seams[-1], seam))
    seams.append(starts[-1] + len(windows[-1].ids))
    parts = []
    for window, start, (first, last) in zip(windows, starts, pairwise(seams), strict=True):
        own = slice(first - start, last - start)
        parts.append(window.part(own))
    return concatenate(parts)


def overlapping(
    recordings: list[np.ndarray], window_samples: int, hop: int, emit: Callable[[list[np.ndarray]], list[Emissions]]
) -> list[Emissions]:
    """Give `emit` the windows of all the recordings at once, and join what it makes of each recording's."""
    window_frames = window_samples // hop
    plans = [window_starts(len(audio) // hop, window_frames) for audio in recordings]
    pieces = []
    for audio, starts in zip(recordings, plans, strict=True):
        pieces += cut_windows(audio, starts, window_frames, hop)
    emissions = iter(emit(pieces))
    return [stitch([next(emissions) for _ in starts], starts) for starts in plans]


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


def cut_where_quiet(audio: np.ndarray, window_samples: int) -> list[np.ndarray]:
    """Pieces of a third of a window to a whole one. Anything up to two windows long is taken whole."""
    if len(audio) <= 2 * window_samples:
        return [audio]
    n_steps = window_samples // _STEP_SAMPLES
    earliest = n_steps // 3
    pieces = []
    while len(audio) > window_samples:
        steps = audio[: n_steps * _STEP_SAMPLES].reshape(n_steps, _STEP_SAMPLES)
        loudness = np.convolve(steps.var(1), np.hanning(_SMOOTHING_STEPS), "valid")
        quietest = earliest + int(loudness[earliest:].argmin()) + _SMOOTHING_STEPS // 2
        cut = quietest * _STEP_SAMPLES
        pieces.append(audio[:cut])
        audio = audio[cut:]
    return [*pieces, audio]
