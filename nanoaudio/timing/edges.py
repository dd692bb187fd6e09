"""Where words begin and end. CTC marks only a moment of each letter, so the sound around those decides."""

from collections.abc import Sequence

import numpy as np

from nanoaudio import SAMPLE_RATE
from nanoaudio.timing.words import Word

_STEPS_A_SECOND = 100  # loudness is measured so often, and steps are the unit below
_REACH_STEPS = 60  # the furthest that a word extends beyond its letters: more sound than that is not its own
_PAUSE_STEPS = 8  # a shorter lull is the closure of a stop
_AROUND_STEPS = 150  # on either side of a gap, these show how loud the speech and the room are
_BELOW_SPEECH_DB = 28  # a pause is this much quieter than the speech, ...
_ABOVE_ROOM_DB = 5  # ... or hardly louder than the room
_LEAST_DROP_DB = 10


def loudness(audio: np.ndarray) -> np.ndarray:
    """In decibels, for each step."""
    size = SAMPLE_RATE // _STEPS_A_SECOND
    steps = audio[: len(audio) // size * size].reshape(-1, size)
    powers = np.einsum("ij,ij->i", steps, steps) / size - steps.mean(1) ** 2
    powers = np.pad(powers, (0, 1))
    smoothed = np.convolve(powers, np.ones(3) / 3, "same")
    return 10 * np.log10(smoothed.clip(min=1e-12))


def _part(levels: np.ndarray, first: int, last: int, word_before: bool, word_after: bool) -> tuple[int, int]:
    """Where the sound before the steps from `first` to `last` ends, and where that after them starts."""
    if last <= first:
        return last, last
    around = levels[max(0, first - _AROUND_STEPS) : last + _AROUND_STEPS]
    room, speech = np.percentile(around, [5, 98])
    threshold = min(max(speech - _BELOW_SPEECH_DB, room + _ABOVE_ROOM_DB), speech - _LEAST_DROP_DB)
    lulls = np.flatnonzero(np.diff(levels[first:last] < threshold, prepend=False, append=False)).reshape(-1, 2) + first
    is_at_an_end = (lulls[:, 0] == 0) | (lulls[:, 1] == len(levels))
    pauses = lulls[is_at_an_end | (lulls[:, 1] - lulls[:, 0] >= _PAUSE_STEPS)]
    if len(pauses):
        end, start = int(pauses[0, 0]), int(pauses[-1, 1])
    elif word_before and word_after:
        end = start = first + int(levels[first:last].argmin())
    else:
        end, start = last, first
    return min(end, first + _REACH_STEPS), max(start, last - _REACH_STEPS)


def spread(words: Sequence[Word], audio: np.ndarray) -> list[Word]:
    """The words, each stretched over its sound. With no pause between two, they meet where it is quietest."""
    levels = loudness(audio)
    seconds = len(audio) / SAMPLE_RATE
    words = [dict(word) for word in words]
    for before, after in zip([None, *words], [*words, None], strict=True):
        first = round(before["end"] * _STEPS_A_SECOND) if before else 0
        last = min(round(after["start"] * _STEPS_A_SECOND), len(levels)) if after else len(levels)
        end, start = _part(levels, first, last, bool(before), bool(after))
        if before:
            before["end"] = min(seconds, max(before["start"], end / _STEPS_A_SECOND))
        if after:
            after["start"] = min(start / _STEPS_A_SECOND, after["end"])
    return words
