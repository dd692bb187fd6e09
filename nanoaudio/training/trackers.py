"""Where a run's numbers go: the terminal, metrics.jsonl, curves.png, and on request wandb and TensorBoard."""

import json
import math
import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import yaml

import nanoaudio
from nanoaudio import plots
from nanoaudio.console import InputError, needs, say, say_or_count
from nanoaudio.storage import foreign_files, replacing
from nanoaudio.training.history import History
from nanoaudio.training.pacing import UNDECIDED
from nanoaudio.training.settings import RunConfig

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_PICTURES = 120
_WANDB_TIMEOUT_SECONDS = 30
_HEAD_BYTES = 4096
_PACKAGES = "nanoaudio torch torchaudio triton apex numpy av soundfile soxr sentencepiece huggingface_hub".split()


def peak_memory_mb() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    if sys.platform == "win32":
        return math.nan
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 2**20 if sys.platform == "darwin" else peak / 2**10  # bytes there, kilobytes elsewhere


def versions() -> dict[str, Any]:
    """The checkout's commit, whether it has been edited since, and the versions of the packages that shape a result."""
    found: dict[str, Any] = {"commit": None, "edited": None}
    checkout = Path(nanoaudio.__file__).parent.parent
    with suppress(OSError, subprocess.CalledProcessError):
        if (checkout / ".git").exists():
            git = partial(subprocess.check_output, cwd=checkout, stderr=subprocess.DEVNULL, text=True)
            found["commit"] = git(["git", "rev-parse", "HEAD"]).strip()
            found["edited"] = bool(git(["git", "status", "--porcelain", "--", "*.py"]))
    packages = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    return found | {"packages": packages}


def is_metrics_file(path: Path) -> bool:
    """Whether it is as a run writes it, by its first row."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or b'"peak_memory_mb": ' in head


def _status_line(row: dict[str, Any], total_steps: int) -> str:
    parts = [f"step {row['step']}/{total_steps}", f"loss {row['loss']:.3f}"]
    for name, value in row.items():
        if name.startswith("val_"):
            parts.append(f"{name} undefined" if value is None else f"{name} {value:.4g}")
    for name, value in row.items():
        if name.startswith(("n_", "skipped")) and value:
            parts.append(f"{name} {value:.0f}")
    minutes_left = row["seconds"] / row["step"] * (total_steps - row["step"]) / 60
    parts.append(f"{row['audio_seconds_per_second']:.0f} audio-s/s")
    parts.append(f"{minutes_left:.1f} min left")
    return "  ".join(parts)


class Trackers:
    """The rows of metrics.jsonl live in the checkpoint too, so that a resume repeats none.

    Every rank keeps the rows, and only the `active` one shows them.
    """

    def __init__(self, cfg: RunConfig, history: History, active: bool) -> None:
        self.cfg = cfg
        self.rows = history.rows
        self.active = active
        self.out = Path(cfg.out)
        self.wandb: Any = None
        self.board: Any = None
        self.drawn_at = time.monotonic()
        self.printed_at = -math.inf
        if not active:
            return
        if cfg.tensorboard:
            self._open_tensorboard()
        self.write_settings()
        self._note_versions(self.out / "versions.jsonl")
        with replacing(self.out / "metrics.jsonl") as file:
            file.write("".join(self.rows).encode())
        if os.environ.get("WAN", "0") not in ("", "0"):
            with self._surviving_wandb():
                self._open_wandb(history.tracker_id)

    @property
    def settings(self) -> dict[str, Any]:
        superseded = "steps" if self.cfg.steps == UNDECIDED else "minutes"
        return {name: value for name, value in asdict(self.cfg).items() if value is not None and name != superseded}

    def write_settings(self) -> None:
        path = self.out / "config.yaml"
        if not self.active:
            return
        if foreign_files([path]) and not self.cfg.overwrite:
            say(f"{path} is your own or edited, so it stays as it is; the checkpoints hold this run's settings")
            return
        repeatable = self.settings | {"overwrite": False}  # given to --config, it must resume the run
        with replacing(path, record=True) as file:
            file.write(yaml.safe_dump(repeatable, sort_keys=False, allow_unicode=True).encode())

    def _note_versions(self, path: Path) -> None:
        """A line for the start, and one for each resume."""
        if foreign_files([path]):
            return
        step = json.loads(self.rows[-1])["step"] if self.rows else 0
        earlier = path.read_bytes() if self.rows and path.exists() else b""
        with replacing(path, record=True) as file:
            file.write(earlier + json.dumps({"step": step} | versions()).encode() + b"\n")

    def _open_tensorboard(self) -> None:
        with needs("tensorboard", "--tensorboard"):
            from torch.utils.tensorboard import SummaryWriter
        next_step = json.loads(self.rows[-1])["step"] + 1 if self.rows else 0
        self.board = SummaryWriter(self.out / "tensorboard", purge_step=next_step)

    def _open_wandb(self, run_id: str) -> None:
        import wandb

        # It gets numbers and settings. By itself it would also take what is printed, which holds sentences.
        private = {"console": "off", "save_code": False, "disable_git": True, "x_disable_meta": True}
        limits = {"init_timeout", "login_timeout", "finish_timeout"} & wandb.Settings.model_fields.keys()
        self.wandb = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "nanoaudio"),
            name=self.out.name,
            id=run_id,
            resume="allow",
            dir=self.out,
            config={
                name: os.path.basename(value) if isinstance(value, str) else value
                for name, value in self.settings.items()
                if not isinstance(value, list)
            },
            settings=wandb.Settings(**private, **dict.fromkeys(limits, _WANDB_TIMEOUT_SECONDS)),
        )
        self.wandb.define_metric("*", step_metric="step")  # its own counter drops steps that a resume redoes

    @contextmanager
    def _surviving_wandb(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(f"warning: wandb failed ({error}); training goes on without it. Try wandb login or WANDB_MODE=offline")
            self.wandb = None

    def log(self, row: dict[str, Any]) -> None:
        row = row | {"peak_memory_mb": peak_memory_mb()}
        numbers = {name: value for name, value in row.items() if value is not None and math.isfinite(value)}
        line = json.dumps(dict.fromkeys(row) | numbers) + "\n"  # NaN is not JSON, so it becomes null
        self.rows.append(line)
        if not self.active:
            return
        try:
            with open(self.out / "metrics.jsonl", "ab") as file:
                file.write(line.encode())
        except OSError as error:  # no reason to lose the steps since the last save
            say_or_count(f"warning: {self.out / 'metrics.jsonl'}: {error.strerror}; it lacks a row until a resume")
        if "val_loss" in row or time.monotonic() - self.printed_at > _SECONDS_BETWEEN_LINES:
            say(_status_line(row, self.cfg.steps))
            self.printed_at = time.monotonic()
        if self.board:
            for name, value in numbers.items():
                self.board.add_scalar(name, value, row["step"])
        if self.wandb:
            with self._surviving_wandb():
                self.wandb.log(numbers)

    def draw(self, final: bool) -> None:
        due = final or time.monotonic() - self.drawn_at > _SECONDS_BETWEEN_PICTURES
        if self.active and self.rows and due:
            try:
                with replacing(self.out / "curves.png") as file:
                    plots.curves(file, [json.loads(line) for line in self.rows])
            except InputError as error:  # on Windows, a viewer may hold it
                say_or_count(f"warning: {error}")
            self.drawn_at = time.monotonic()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self.board:
            self.board.close()
        if self.wandb:
            with self._surviving_wandb():
                self.wandb.finish(exit_code=0 if kind in (None, SystemExit) else 1)
