"""--minutes: time a few steps and a validation, and from those fix the run's length in steps.

The script runs twice. Nothing of the rehearsal is kept, so the run equals one that was given --steps.
"""

import copy
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nanoaudio import ranks
from nanoaudio.run import Run, usual_val_every
from nanoaudio.settings import RunConfig

_ENDLESS = 10**6  # steps
_WARM_UP_STEPS = 2  # not timed: they load kernels and take memory
_FEWEST_TIMED_STEPS = 4
_TIMED_SHARE = 0.02  # of the whole time, ...
_MOST_TIMED_SECONDS = 20  # ... but no more than this
_MARGIN = 0.95


class Rehearsal(Run):
    """A run that writes no checkpoint or log, and stops at its first validation."""

    has_timed_enough = False

    def resume(self, optimizer: Optimizer, **own: Any) -> None:
        self.claim_folder()  # a folder that cannot be used is refused before any long work
        self.ready_at = time.monotonic()
        self.marks: list[float] = []  # when each step ended
        self.validation_seconds = 0.0

    def say(self, message: str) -> None:
        if hasattr(self, "ready_at") and not self.marks:  # all else will be said again
            super().say(message)

    def _listen(self) -> None:
        """Signals just end a rehearsal."""

    def _clock(self) -> float:
        """It stands still while a cache fills, which happens only once for each clip."""
        return time.monotonic() - sum(cache.seconds_filling for cache, _ in self.caches)

    def due(self, step: int, every: int) -> bool:
        return self.has_timed_enough

    def show(self, references: Sequence[str], outputs: Sequence[str]) -> None:
        pass

    def end_step(self, grad_norm: Tensor) -> None:
        self._scaler.update()
        if self.has_timed_enough:
            self.validation_seconds = max(0, self._clock() - self.marks[-1] - self.step_seconds())
            self.stop_due = True
            return
        self.marks.append(self._clock())
        timed = self.marks[_WARM_UP_STEPS - 1 :]
        wanted_seconds = min(_MOST_TIMED_SECONDS, _TIMED_SHARE * 60 * (self.cfg.minutes or 0))
        enough = len(timed) > _FEWEST_TIMED_STEPS and timed[-1] - timed[0] >= wanted_seconds
        self.has_timed_enough = ranks.broadcast(enough, source=0)

    def step_seconds(self) -> float:
        timed = self.marks[_WARM_UP_STEPS - 1 :]
        return (timed[-1] - timed[0]) / (len(timed) - 1)

    def filling_seconds(self) -> float:
        """What the caches in memory will cost the real run."""
        return sum(cache.seconds_filling / max(1, len(cache.kept)) * n_clips for cache, n_clips in self.caches)


def steps_that_fit(train: Callable[[Run, Any], None], cfg: RunConfig, device: torch.device) -> int:
    started = time.monotonic()
    trial = copy.copy(cfg)
    trial.steps = _ENDLESS
    with ExitStack() as cleanup:
        rehearsal = Rehearsal(trial, device, cleanup)
        train(rehearsal, trial)
    cfg.out = trial.out

    budget = 60 * (cfg.minutes or 0)
    setting_up_again = rehearsal.ready_at - started
    left = budget - (time.monotonic() - started) - setting_up_again - rehearsal.filling_seconds()
    if left < budget / 2:
        left = budget / 2
        Run.say(rehearsal, f"warning: preparing takes much of --minutes {cfg.minutes:g}; training gets half of it")
    left *= _MARGIN
    most_steps = left / rehearsal.step_seconds()
    val_every = cfg.val_every or usual_val_every(most_steps)
    seconds_a_step = rehearsal.step_seconds() + rehearsal.validation_seconds / val_every
    return int(ranks.broadcast(max(1, math.floor(left / seconds_a_step)), source=0))
