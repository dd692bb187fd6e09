"""Neighbouring clips, heard as one passage.

People cut a recording loosely, so a word may spill into the next clip, and a short clip gives little context.
Only the clips' own samples are joined: what lies between two may be speech that nobody transcribed.
"""

from collections.abc import Sequence

from nanoaudio import SAMPLE_RATE
from nanoaudio.blobs.identity import UNKNOWN_RECORDING, Sound

USUAL_SECONDS = 12.0
_MOST_OVERLAP = SAMPLE_RATE // 20
_LONGEST_GAP = SAMPLE_RATE


def _follows(sound: Sound, before: Sound) -> bool:
    gap = sound.start - (before.start + before.length)
    return sound.recording == before.recording != UNKNOWN_RECORDING and -_MOST_OVERLAP <= gap <= _LONGEST_GAP


def passages(sounds: Sequence[Sound], max_seconds: float) -> list[list[int]]:
    """The clips' numbers, in runs that follow one another in a recording. Clips with no neighbour keep their order."""
    first_of = {sound.recording: i for i, sound in reversed(list(enumerate(sounds)))}
    runs: list[list[int]] = []
    n_samples = 0
    for i in sorted(range(len(sounds)), key=lambda i: (first_of[sounds[i].recording], sounds[i].start)):
        n_samples += sounds[i].length
        if runs and n_samples <= max_seconds * SAMPLE_RATE and _follows(sounds[i], sounds[runs[-1][-1]]):
            runs[-1].append(i)
        else:
            runs.append([i])
            n_samples = sounds[i].length
    return runs
