"""--minutes: time a run's first steps and a validation, and from those fix its length in steps."""

import math
import time
from typing import Any

from nanoaudio.training import ranks
from nanoaudio.training.settings import RunConfig

UNDECIDED = 10**9  # the steps of a run that is still being timed
_WARM_UP_STEPS = 2  # not timed: they load kernels and take memory
_FEWEST_TIMED_STEPS = 4
_TIMED_SHARE = 0.02  # of the whole time, ...
_MOST_TIMED_SECONDS = 20  # ... but no more than this
_MARGIN = 0.95


def usual_val_every(n_steps: float) -> int:
    return min(5000, max(50, math.ceil(n_steps / 10)))


class Pacer:
    def __init__(self, cfg: RunConfig) -> None:
        self.cfg = cfg
        self.budget = 60 * (cfg.minutes or 0)
        self.started = time.monotonic()
        self.caches: dict[Any, float] = {}  # those that fill as the run goes, and how many clips each will meet
        self.marks: list[float] = []  # when each step ended
        self.wants_validation = False
        self.is_short_of_time = False

    def _clock(self) -> float:
        """It stands still while a cache fills, which happens only once for each clip."""
        return time.monotonic() - sum(cache.seconds_filling for cache in self.caches)

    def steps_that_fit(self) -> int | None:
        """Call it after each step, until it says how many more there is time for."""
        timed = self.marks[_WARM_UP_STEPS - 1 :]
        if not self.wants_validation:
            self.marks.append(self._clock())
            wanted_seconds = min(_MOST_TIMED_SECONDS, _TIMED_SHARE * self.budget)
            enough = len(timed) >= _FEWEST_TIMED_STEPS and self.marks[-1] - timed[0] >= wanted_seconds
            self.wants_validation = ranks.broadcast(enough, source=0)
            return None
        self.wants_validation = False
        step_seconds = (timed[-1] - timed[0]) / (len(timed) - 1)
        validation_seconds = max(0, self._clock() - timed[-1] - step_seconds)

        left = self.budget - (time.monotonic() - self.started)
        for cache, n_clips in self.caches.items():
            left -= cache.seconds_filling * max(0, n_clips / max(1, len(cache.kept)) - 1)
        self.is_short_of_time = left < self.budget / 2
        left = _MARGIN * max(left, self.budget / 2)
        val_every = self.cfg.val_every or usual_val_every(left / step_seconds)
        left -= validation_seconds  # one more may follow the last step, to tune a language model
        n_steps = left / (step_seconds + validation_seconds / val_every)
        return int(ranks.broadcast(max(1, math.floor(n_steps)), source=0))
