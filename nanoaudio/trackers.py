"""Where a run's numbers go: the terminal, metrics.jsonl, curves.png, and on request wandb and TensorBoard."""

import json
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml

from nanoaudio import plots
from nanoaudio.console import needs, say
from nanoaudio.storage import replacing


def peak_memory_mb() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    if sys.platform == "win32":
        return math.nan
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


class Trackers:
    """`rows` are the lines of metrics.jsonl. They live in the checkpoint too, so that a resume repeats none."""

    def __init__(self, settings: dict[str, Any], rows: list[str], run_id: str, active: bool) -> None:
        self.settings, self.rows, self.active, self.out = settings, rows, active, Path(settings["out"])
        self.wandb: Any = None
        self.board: Any = None
        self.drawn_at, self.printed_at = time.monotonic(), -math.inf
        if not active:
            return
        if settings["tensorboard"]:
            with needs("tensorboard", "--tensorboard"):
                from torch.utils.tensorboard import SummaryWriter
            self.board = SummaryWriter(
                self.out / "tensorboard", purge_step=json.loads(rows[-1])["step"] + 1 if rows else 0
            )
        with replacing(self.out / "config.yaml") as config, replacing(self.out / "metrics.jsonl") as metrics:
            config.write(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())
            metrics.write("".join(rows).encode())
        if os.environ.get("WAN", "0") not in ("", "0"):
            with self._sparing_training():
                import wandb

                self.wandb = wandb.init(
                    project=os.environ.get("WANDB_PROJECT", "nanoaudio"), name=self.out.name, id=run_id, resume="allow",
                    dir=self.out, config=settings, settings=wandb.Settings(init_timeout=30, login_timeout=30),
                )  # fmt: skip
                self.wandb.define_metric("*", step_metric="step")  # its own counter drops steps that a resume redoes

    @contextmanager
    def _sparing_training(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(f"warning: wandb failed ({error}); training goes on without it. Try wandb login or WANDB_MODE=offline")
            self.wandb = None

    def log(self, row: dict[str, Any]) -> None:
        row = row | {"peak_memory_mb": peak_memory_mb()}
        numbers = {name: value for name, value in row.items() if value is not None and math.isfinite(value)}
        self.rows.append(json.dumps(dict.fromkeys(row) | numbers) + "\n")  # NaN is not JSON
        if not self.active:
            return
        with open(self.out / "metrics.jsonl", "a") as file:
            file.write(self.rows[-1])
        self._print(row)
        for name, value in numbers.items() if self.board else []:
            self.board.add_scalar(name, value, row["step"])
        if self.wandb:
            with self._sparing_training():
                self.wandb.log(numbers)

    def _print(self, row: dict[str, Any]) -> None:
        scores = [f"{k} {'undefined' if v is None else f'{v:.4g}'}" for k, v in row.items() if k.startswith("val_")]
        if scores or time.monotonic() - self.printed_at > 10:
            step, steps, self.printed_at = row["step"], self.settings["steps"], time.monotonic()
            parts = [f"step {step}/{steps}", f"loss {row['loss']:.3f}", *scores]
            parts += [f"{name} {value:.0f}" for name, value in row.items() if name.startswith(("n_", "skip")) and value]
            left = row["seconds"] / step * (steps - step) / 60
            say("  ".join([*parts, f"{row['audio_seconds_per_second']:.0f} audio-s/s", f"{left:.1f} min left"]))

    def draw(self, final: bool) -> None:
        if self.active and self.rows and (final or time.monotonic() - self.drawn_at > 120):
            with replacing(self.out / "curves.png") as file:
                plots.curves(file, list(map(json.loads, self.rows)))
            self.drawn_at = time.monotonic()

    def close(self) -> None:
        if self.board:
            self.board.close()
        if self.wandb:
            with self._sparing_training():
                self.wandb.finish()
