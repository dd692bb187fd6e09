"""Where words begin and end. CTC marks only a moment of each letter, so the sound around those decides."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nanoaudio import SAMPLE_RATE
from nanoaudio.audiofiles.silence import variances
from nanoaudio.timing.words import Word

_STEPS_A_SECOND = 100  # loudness is measured so often, and steps are the unit below
_REACH_STEPS = 60  # the furthest that a word extends beyond its letters: more sound than that is not its own
_PAUSE = bytes([True] * 8)  # so many quiet steps; a shorter lull is the closure of a stop
_JUDGED_STEPS = 50  # share a threshold
_AROUND_STEPS = 150  # on either side of them, these show how loud the speech and the room are
_BELOW_SPEECH_DB = 28  # a pause is this much quieter than the speech, ...
_ABOVE_ROOM_DB = 5  # ... or hardly louder than the room
_LEAST_DROP_DB = 10


def loudness(audio: np.ndarray) -> np.ndarray:
    """In decibels, for each step."""
    powers = np.append(variances(audio, SAMPLE_RATE // _STEPS_A_SECOND), np.float32(0))
    smoothed = np.convolve(powers, np.full(3, 1 / 3, np.float32), "same")
    return 10 * np.log10(smoothed.clip(min=1e-12))


def _quiet(levels: np.ndarray) -> bytes:
    """For each step, whether it is as quiet as a pause."""
    width = min(len(levels), _JUDGED_STEPS + 2 * _AROUND_STEPS)
    starts = np.arange(0, len(levels), _JUDGED_STEPS) - _AROUND_STEPS
    around = np.sort(sliding_window_view(levels, width)[starts.clip(0, len(levels) - width)])
    room = around[:, int(0.05 * width)]
    speech = around[:, int(0.98 * width)]
    thresholds = np.minimum(np.maximum(speech - _BELOW_SPEECH_DB, room + _ABOVE_ROOM_DB), speech - _LEAST_DROP_DB)
    return (levels < thresholds.repeat(_JUDGED_STEPS)[: len(levels)]).tobytes()


def _part(levels: np.ndarray, quiet: bytes, first: int, last: int, is_between_words: bool) -> tuple[int, int]:
    """Where the sound before the steps from `first` to `last` ends, and where that after them starts."""
    if last <= first:
        return last, last
    if (end := quiet.find(_PAUSE, first, last)) >= 0:
        start = quiet.rfind(_PAUSE, first, last) + len(_PAUSE)
    elif is_between_words:
        end = start = first + int(levels[first:last].argmin())
    else:
        end, start = last, first
    return min(end, first + _REACH_STEPS), max(start, last - _REACH_STEPS)


def spread(words: Sequence[Word], audio: np.ndarray) -> list[Word]:
    """The words, each stretched over its sound. With no pause between two, they meet where it is quietest."""
    levels = loudness(audio)
    quiet = _quiet(levels)
    seconds = len(audio) / SAMPLE_RATE
    words = [dict(word) for word in words]
    for before, after in zip([None, *words], [*words, None], strict=True):
        first = round(before["end"] * _STEPS_A_SECOND) if before else 0
        last = min(round(after["start"] * _STEPS_A_SECOND), len(levels)) if after else len(levels)
        end, start = _part(levels, quiet, first, last, bool(before and after))
        if before:
            before["end"] = min(seconds, max(before["start"], end / _STEPS_A_SECOND))
        if after:
            after["start"] = min(start / _STEPS_A_SECOND, after["end"])
    return words
