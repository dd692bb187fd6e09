"""The frames of a long recording, in pieces."""

from itertools import pairwise

import numpy as np

from nanoaudio import SAMPLE_RATE
from nanoaudio.search.beam import BLANK, Emissions

SURE_OF_A_PAUSE = 8 * SAMPLE_RATE  # CTC bears pieces of this length, whatever it was trained on
_FURTHEST_MOVE_FRAMES = 25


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
