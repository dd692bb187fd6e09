"""Where a run's numbers go: the terminal, the files of its folder, and on request wandb and TensorBoard."""

import hashlib
import inspect
import json
import math
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import yaml

import nanoaudio
from nanoaudio import plots
from nanoaudio.console import InputError, needs, say, say_or_count
from nanoaudio.storage import foreign_files, replacing
from nanoaudio.training import ranks
from nanoaudio.training.history import History
from nanoaudio.training.pacing import UNDECIDED
from nanoaudio.training.settings import RunConfig

SUMMARY = "summary.json"
_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_PICTURES = 120
_WANDB_TIMEOUT_SECONDS = 30
_LONGEST_WANDB_NAME = 128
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


def _checkout() -> Path:
    return Path(nanoaudio.__file__).parent.parent


def _git(*words: str) -> bytes:
    """Its output, in the checkout. Nothing, in an installed package or with no git."""
    checkout = _checkout()
    if not (checkout / ".git").exists() or not shutil.which("git"):
        return b""
    return subprocess.run(["git", *words], cwd=checkout, capture_output=True, check=False).stdout


def edits() -> bytes:
    """How the code differs from its commit, as `git apply` takes it. A new script counts only if it is in use."""
    code = [":(glob)*.py", "nanoaudio/*.py"]
    diff = ["diff", "--no-ext-diff", "--no-color"]
    new_files = os.fsdecode(_git("ls-files", "-z", "--others", "--exclude-standard", *code)).split("\0")[:-1]
    modules = list(sys.modules.values()) if new_files else []
    in_use = {os.path.realpath(inspect.getattr_static(module, "__file__", "") or "") for module in modules}
    new_files = [name for name in new_files if "/" in name or os.path.realpath(_checkout() / name) in in_use]
    of_new_files = [_git(*diff, "--no-index", "--", "/dev/null", name) for name in new_files]
    return b"".join([_git(*diff, "HEAD", "--", *code), *of_new_files])


def versions() -> dict[str, Any]:
    """The checkout's commit, the name for any edit of it, and the versions of the packages that shape a result."""
    packages = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    diff = edits()
    edited = f"edit-{hashlib.sha1(diff).hexdigest()[:8]}.diff" if diff else False
    return {"commit": _git("rev-parse", "HEAD").decode().strip() or None, "edited": edited, "packages": packages}


def _without_paths(value: Any) -> Any:
    if isinstance(value, list):
        return ",".join(map(_without_paths, value))
    return Path(value).name if isinstance(value, str) else value


def is_ours(path: Path, key: str) -> bool:
    """Whether a log is as a run writes it: empty, or with this key near its start."""
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or f'"{key}": '.encode() in head


@contextmanager
def _or_warn() -> Iterator[None]:
    """A log that cannot be written is no reason to lose the steps since the last save."""
    try:
        yield
    except (InputError, OSError) as error:
        say_or_count(f"warning: a log is incomplete until a resume: {error}")


def figures_in_words(row: dict[str, Any]) -> Iterator[str]:
    """Those that are worth watching. metrics.jsonl has all."""
    several_losses = sum(name.startswith("loss_") for name in row) > 1
    for name, value in row.items():
        if name.startswith("val_blank"):
            continue
        if name.startswith(("val_wer", "val_cer")):
            yield f"{name} {value:.1%}"
        elif name.startswith(("perplexity", "val_")) or (several_losses and name.startswith("loss_")):
            yield f"{name} undefined" if value is None else f"{name} {value:.4g}"
        elif name.startswith(("n_", "skipped")) and value:
            yield f"{name} {value:.0f}"


def _status_line(row: dict[str, Any], total_steps: int) -> str:
    parts = [f"step {row['step']}/{total_steps}", f"loss {row['loss']:.3f}", *figures_in_words(row)]
    minutes_left = row["seconds"] / row["step"] * (total_steps - row["step"]) / 60
    parts.append(f"{row['audio_seconds_per_second']:.1f} audio-s/s")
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
        self.summary: dict[str, Any] = {}
        if history.step and is_ours(self.out / SUMMARY, "finished"):
            with suppress(ValueError):
                self.summary = json.loads((self.out / SUMMARY).read_bytes())
        self.wandb: Any = None
        self.board: Any = None
        self.drawn_at = time.monotonic()
        self.printed_at = -math.inf
        if not active:
            return
        if cfg.tensorboard:
            self._open_tensorboard()
        self.write_settings()
        self.versions = versions()
        self._note_versions(self.out / "versions.jsonl")
        self.summary = {name: value for name, value in self.summary.items() if name.startswith("best_")}
        with replacing(self.out / "metrics.jsonl") as file:
            file.write("".join(self.rows).encode())
        if os.environ.get("WAN", "0") not in ("", "0") or "WANDB_SWEEP_ID" in os.environ:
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
            file.write(earlier + json.dumps({"step": step} | self.versions).encode() + b"\n")
        if self.versions["edited"]:
            with replacing(self.out / self.versions["edited"]) as file:
                file.write(edits())

    def _open_tensorboard(self) -> None:
        with needs("tensorboard", "--tensorboard"):
            from torch.utils.tensorboard import SummaryWriter
        next_step = json.loads(self.rows[-1])["step"] + 1 if self.rows else 0
        self.board = SummaryWriter(self.out / "tensorboard", purge_step=next_step)

    def _open_wandb(self, run_id: str) -> None:
        import wandb

        # It gets numbers and settings. By itself it would also take what is printed, which holds sentences.
        private = {"console": "off", "save_code": False, "disable_git": True, "x_disable_meta": True}
        private |= {"host": "hidden", "x_save_requirements": False}
        limits = {"init_timeout", "login_timeout", "finish_timeout"} & wandb.Settings.model_fields.keys()
        flags = [f"{name}={_without_paths(value)}" for name, value in self.cfg.flags.items() if name != "out"]
        code = {"commit": self.versions["commit"], "edited": self.versions["edited"], "ranks": ranks.world()}
        self.wandb = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "nanoaudio"),
            name=os.environ.get("WANDB_NAME") or " ".join([self.out.name, *flags])[:_LONGEST_WANDB_NAME],
            id=os.environ.get("WANDB_RUN_ID", run_id),  # a sweep's agent chooses it
            resume="allow",
            dir=self.out,
            config={name: _without_paths(value) for name, value in self.settings.items()} | code,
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
        with _or_warn(), open(self.out / "metrics.jsonl", "ab") as file:
            file.write(line.encode())
        if "val_loss" in row or time.monotonic() - self.printed_at > _SECONDS_BETWEEN_LINES:
            say(_status_line(row, self.cfg.steps))
            self.printed_at = time.monotonic()
        if self.board:
            for name, value in numbers.items():
                self.board.add_scalar(name, value, row["step"])
        if self.wandb:
            with self._surviving_wandb():
                self.wandb.log(numbers)

    def summarise(self, results: dict[str, Any]) -> None:
        """Add to what summary.json and wandb's summary say of the whole run."""
        self.summary = {"finished": True} | self.summary | results  # that key comes first, and marks the file as ours
        path = self.out / SUMMARY
        if self.cfg.overwrite or not path.exists() or is_ours(path, "finished"):
            with _or_warn(), replacing(path) as file:
                file.write(json.dumps(self.summary, indent=1).encode())
        if self.wandb:
            with self._surviving_wandb():
                self.wandb.summary.update(self.summary)

    def draw(self, final: bool) -> None:
        due = final or time.monotonic() - self.drawn_at > _SECONDS_BETWEEN_PICTURES
        if self.active and self.rows and due:
            with _or_warn(), replacing(self.out / "curves.png") as file:
                plots.curves(file, {"": [list(map(json.loads, self.rows))]})
            self.drawn_at = time.monotonic()

    def close(self, kind: type[BaseException] | None, *_: object) -> None:
        if self.board:
            self.board.close()
        if self.wandb:
            with self._surviving_wandb():
                self.wandb.finish(exit_code=0 if kind in (None, SystemExit) else 1)
