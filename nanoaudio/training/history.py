"""What a run remembers of its past, beside weights and optimiser."""

import math
import secrets
from dataclasses import dataclass, field
from typing import Any


@dataclass
class History:
    """Checkpoints store these fields by name."""

    step: int = 0  # steps done
    seconds: float = 0.0
    best: list[float] = field(default_factory=lambda: [math.inf, math.inf])  # the score, then the loss for ties
    stale: int = 0  # validations since the best
    plateaus: int = 0
    skipped: int = 0  # steps whose loss or gradient was not finite
    streak: int = 0  # of those, in a row
    rows: list[str] = field(default_factory=list)  # of metrics.jsonl
    sums: dict[str, Any] = field(default_factory=dict)  # since the last row; tensors, so that no step waits for them
    tracker_id: str = field(default_factory=lambda: secrets.token_hex(4))

    def add(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self.sums[name] = self.sums.get(name, 0) + value

    def add_validation(self, score: float, loss: float, plateau_patience: int) -> bool:
        """Returns whether it is the best so far."""
        candidate = [score, loss]
        if math.isfinite(score + loss) and candidate < self.best:
            self.best = candidate
            self.stale = 0
            return True
        self.stale += 1
        if self.stale % plateau_patience == 0:
            self.plateaus += 1
        return False

    def take_row(self, steps_per_epoch: int, lr: float) -> dict[str, Any]:
        """Turn the sums into a row of metrics, and start them again. Names that start with n_ stay totals."""
        sums = {"loss": 0.0} | {name: float(value) for name, value in self.sums.items()}
        self.sums = {}
        count = sums.pop("count", 0) or math.nan
        n_steps = sums.pop("steps", 0) or math.nan
        audio_seconds = sums.pop("audio", 0)
        grad_norm = sums.pop("grad_norm", 0)
        training_seconds = sums.pop("training_seconds", 0) or math.nan

        row = {"step": self.step, "epoch": self.step / steps_per_epoch}
        for name, total in sums.items():
            row[name] = total if name.startswith("n_") else total / count
        return row | {
            "lr": lr,
            "grad_norm": grad_norm / n_steps,
            "skipped": self.skipped,
            "seconds": self.seconds,
            "audio_seconds_per_second": audio_seconds / training_seconds,
        }
