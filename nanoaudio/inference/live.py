"""Audio as it arrives, cut into utterances at its pauses. Only the utterance under way is held."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nanoaudio import SAMPLE_RATE
from nanoaudio.audiofiles.silence import STEADY, band_powers

_STEP = SAMPLE_RATE // 10  # loudness is measured in tenths of a second, which are the unit below
_PAUSE_STEPS = 5
_MARGIN_STEPS = 2  # of a pause, kept on either side of an utterance
_FLOOR_STEPS = 50  # the room's noise is the quietest tenth of these last ones
_BELOW_PEAK = 10 ** (-30 / 10)  # of an utterance's loudest moment: fainter is a pause, however quiet the room


class Utterance(NamedTuple):
    start: float  # seconds since the stream began
    audio: np.ndarray


def _steps(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The same samples, a step at a time. The last may be shorter."""
    waiting = np.zeros(0, np.float32)
    for block in blocks:
        waiting = np.concatenate([waiting, block])
        while len(waiting) >= _STEP:
            yield waiting[:_STEP]
            waiting = waiting[_STEP:]
    if len(waiting) > 1:
        yield waiting


def utterances(blocks: Iterable[np.ndarray], max_samples: int) -> Iterator[Utterance]:
    """Yield each utterance half a second into the pause after it. One with no pause is cut where it is quietest.

    As in a file, a pause is steady in every band, so speech that stands out in just one is kept.
    """
    steps: list[np.ndarray] = []  # since the last cut
    powers: list[np.ndarray] = []  # of their bands
    recent: deque[np.ndarray] = deque(maxlen=_FLOOR_STEPS)
    n_done = 0  # steps before those
    max_steps = max(2 * _PAUSE_STEPS, max_samples // _STEP)

    def sounding() -> np.ndarray:
        room = np.sort(recent, 0)[: 1 + len(recent) // 10].mean(0)
        bands = np.array(powers)
        return (bands > 2 * STEADY * room).any(1) & (bands.sum(1) > _BELOW_PEAK * bands.sum(1).max())

    for step in _steps(blocks):
        steps.append(step)
        powers.append(band_powers(np.pad(step, (0, _STEP - len(step)))[None])[0])
        recent.append(powers[-1])
        is_sounding = sounding()
        if len(steps) >= _PAUSE_STEPS and not is_sounding[-_PAUSE_STEPS:].any():
            cut = len(steps) - _PAUSE_STEPS + _MARGIN_STEPS
        elif len(steps) >= max_steps:
            cut = max_steps // 2 + int(np.sum(powers[max_steps // 2 :], 1).argmin())
        else:
            continue
        if is_sounding.any():
            yield Utterance(n_done * _STEP / SAMPLE_RATE, np.concatenate(steps[:cut]))
        n_done += cut
        del steps[:cut], powers[:cut]
    if steps and sounding().any():
        yield Utterance(n_done * _STEP / SAMPLE_RATE, np.concatenate(steps))
