"""A run's --out: claim it, save to it, and find in it what to resume from. Every rank makes every call."""

import copy
import math
import os
import secrets
import shutil
import time
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from nanoaudio import checkpoints, storage
from nanoaudio.checkpoints import Checkpoint, plain_key
from nanoaudio.console import InputError, say
from nanoaudio.data_record import DataRecord
from nanoaudio.training import ranks, trackers
from nanoaudio.training.history import History
from nanoaudio.training.settings import RunConfig

_FIRST_SAVE = ".first-save"  # while this exists, a best.pt with no last.pt is only a save that was cut short
_MODELS = ["best.pt", "last.pt", "step-????????.pt", "heldout.pt", checkpoints.EARLY]  # the fourth is of release 0.3
_MOST_DIFFERENCES = 6  # that a message names


def new_name(task: str) -> str:
    name = f"runs/{task}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return str(ranks.broadcast(name, source=0))


def _resumed_file(cfg: RunConfig) -> Path:
    path = Path(cfg.resume).expanduser()
    return path / "last.pt" if path.is_dir() else path


def _starts_anew(cfg: RunConfig) -> bool:
    """--overwrite does, but not again when torchrun restarts the job."""
    is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    return cfg.overwrite and not cfg.resume and not is_restart


def _peek(path: Path) -> Checkpoint | None:
    """Any fault in the checkpoint is reported later."""
    with suppress(InputError):
        return checkpoints.read(path, "", verify=False)
    return None


def _settings_in(path: Path) -> dict[str, Any] | None:
    saved = _peek(path)
    return saved and saved.get("settings", {})


def earlier_settings(cfg: RunConfig) -> dict[str, Any]:
    """Those of the run that this command would resume."""
    files = [Path(cfg.out).expanduser() / "last.pt"] if cfg.out and not _starts_anew(cfg) else []
    if cfg.resume:
        files.append(_resumed_file(cfg))
    found = [settings for settings in map(_settings_in, files) if settings is not None]
    return next(iter(ranks.gather(found)), {})


def differences(old: dict[str, Any], new: dict[str, Any], ignored: Collection[str] = ()) -> str:
    """Say how two nested dictionaries differ."""
    found = []
    for key in new | old:
        before, after = old.get(key), new.get(key)
        if before == after or key in ignored:
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            inside = differences(before, after, ignored)
            if inside:
                found.append(f"{key} {inside}")
        else:
            found.append(f"{key} {before!s:.40} -> {after!s:.40}")
    return ", ".join(found[:_MOST_DIFFERENCES])


def own_state(own: dict[str, Any]) -> dict[str, Any]:
    """What to save of a script's own things."""
    return {name: thing.state_dict() if hasattr(thing, "state_dict") else thing for name, thing in own.items()}


def restore_own(own: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    """Restore a script's own things in place. Returns the names of those that the checkpoint lacks."""
    for name in own.keys() & saved.keys():
        thing = own[name]
        if hasattr(thing, "load_state_dict"):
            thing.load_state_dict(saved[name])
        elif isinstance(thing, dict):
            thing.update(saved[name])
        else:
            thing.data.copy_(saved[name])
    return [name for name in own if name not in saved]


class RunFolder:
    """Rank 0 writes. So does one rank of each machine that does not see its folder, to be able to resume."""

    def __init__(
        self, cfg: RunConfig, spec: dict[str, Any], fingerprint: str, frozen: dict[str, Tensor], cleanup: ExitStack
    ) -> None:
        """`frozen` weights are written once, to a file of their own, and left out of the checkpoints."""
        self._unsaved = frozen
        self.frozen_keys = list(frozen)
        self.frozen_name = checkpoints.frozen_name(frozen) if frozen else None
        self.cfg = cfg
        self.spec = spec
        self.fingerprint = fingerprint
        self.path = Path(cfg.out)
        self.writes = self._lock(cleanup)
        self.writers: list[int] = ranks.gather([ranks.rank()] if self.writes else [])
        if len(set(ranks.gather([fingerprint]))) > 1:
            raise InputError("--data differs between machines; copy the same blobs to all of them")
        if self.writes:
            if not cfg.overwrite:
                self._guard_models()
                self._guard_logs()
            self._find_room_for_frozen_weights()
        self._replaces_a_run = _starts_anew(cfg) or not self._goes_on_here()
        self.best_on_disk = [math.inf, math.inf]  # its score and its loss
        self._has_data_record = False

    def _models(self) -> list[Path]:
        names = [*_MODELS, checkpoints.LANGUAGE_MODEL, checkpoints.DATA_RECORD]
        return [file for name in names for file in self.path.glob(name)]

    def _goes_on_here(self) -> bool:
        """Whether the command continues the run that this folder holds."""
        last = self.path / "last.pt"
        if not self.cfg.resume:
            return last.exists()
        is_repeated = (_settings_in(last) or {}).get("resume") == self.cfg.resume
        return is_repeated or _resumed_file(self.cfg).parent.resolve() == self.path.resolve()

    def _guard_models(self) -> None:
        """Neither a new run nor a branch of another replaces a model."""
        models = self._models()
        if models and not self._goes_on_here() and not (self.path / _FIRST_SAVE).exists():
            raise InputError(f"{models[0]} is a trained model; choose another --out, or give --overwrite")

    def _guard_logs(self) -> None:
        """Two of them grow as a run goes, so the ledger knows only config.yaml. A resume keeps an edited one."""
        config, metrics, curves = (self.path / name for name in ("config.yaml", "metrics.jsonl", "curves.png"))
        goes_on = self._goes_on_here()
        has_our_metrics = goes_on and trackers.is_ours(metrics, "peak_memory_mb")
        has_our_config = config.exists() and not storage.foreign_files([config])
        if not has_our_config and not has_our_metrics:
            storage.guard_outputs([metrics, curves] if goes_on else [config, metrics, curves])

    def _find_room_for_frozen_weights(self) -> None:
        if not self.frozen_name or (self.path / self.frozen_name).exists():
            return
        if self.cfg.init and (first_run := checkpoints.folder_of(self.cfg.init)):
            with suppress(OSError):  # a second name for its file takes no room, and either folder can be deleted
                return os.link(first_run / self.frozen_name, self.path / self.frozen_name)
        needed = sum(weight.nbytes for weight in self._unsaved.values())
        free = shutil.disk_usage(self.path).free
        if needed > free:
            raise InputError(
                f"{self.path}: the model needs {needed / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free; "
                "make room, or choose another --out"
            )

    def _lock(self, cleanup: ExitStack) -> bool:
        if ranks.rank() == 0:
            cleanup.enter_context(storage.locked(self.path))
        ranks.wait_for_all()
        if ranks.rank() == 0:
            return True
        if os.environ.get("LOCAL_RANK") == "0":
            with suppress(InputError):  # the folder is shared, and rank 0 has it
                cleanup.enter_context(storage.locked(self.path))
                return True
        return False

    def _keep_frozen_weights(self) -> None:
        """Write them if their file is missing or damaged. Then let go of them: a model in int8 needs the memory."""
        if not self._unsaved:
            return
        path = self.path / str(self.frozen_name)
        try:
            checkpoints.read_frozen(path)
        except InputError:
            if path.exists():
                say(f"{path} was damaged, and is written again")
            checkpoints.write_frozen(path, self._unsaved)
        self._unsaved.clear()

    def _clear_the_earlier_run(self) -> None:
        """Only at the first save, so that a command which fails at once has replaced nothing."""
        for path in self._models():
            path.unlink()
        frozen = set(self.path.glob("frozen-????????????.pt"))
        if frozen == set(self.path.glob("*.pt")) and self.cfg.overwrite:  # no renamed copy of a model needs them
            for path in frozen - {self.path / str(self.frozen_name)}:
                path.unlink()
        self._replaces_a_run = False

    def prepare(self, model: Checkpoint, data_record: DataRecord) -> Checkpoint:
        """Write what a model needs beside it. Returns the rest."""
        self._keep_frozen_weights()
        if self._replaces_a_run:
            self._clear_the_earlier_run()
        if not (self.path / "last.pt").exists():
            (self.path / _FIRST_SAVE).touch()
        if not self._has_data_record:
            checkpoints.write_data_record(self.path, model, data_record)
            self._has_data_record = True
        if not self.frozen_name:
            return model
        learnt = {key: weight for key, weight in model["weights"].items() if plain_key(key) not in self.frozen_keys}
        return model | {"weights": learnt, "frozen": self.frozen_name, "frozen_keys": self.frozen_keys}

    def write(self, model: Checkpoint, training: Checkpoint, is_best: bool) -> None:
        """`model` is enough to apply the network, and `training` is the rest of what resuming needs."""
        step = training["state"]["step"]
        score = training["state"]["best"]  # infinite with no validation
        if is_best and score <= self.best_on_disk:
            checkpoints.write(self.path / "best.pt", model | {"score": score, "step": step})
        elif is_best:
            say(f"{self.path / 'best.pt'} stays, since no validation shows the model in last.pt to be better")
        if self.best_on_disk < score:
            training = training | {"best_on_disk": self.best_on_disk}
        if self.cfg.keep:
            checkpoints.write(self.path / f"step-{step:08}.pt", model | training)
        checkpoints.write(self.path / "last.pt", model | training)  # the last, since a resume redoes what it lacks
        (self.path / _FIRST_SAVE).unlink(missing_ok=True)
        if self.cfg.keep:
            numbered = sorted(self.path.glob("step-????????.pt"), key=os.path.getmtime)
            for old in numbered[: -self.cfg.keep]:
                old.unlink()

    def latest(self) -> Checkpoint | None:
        """The checkpoint to go on from: the newest that any machine has."""
        saved = self._find() if self.writes and not _starts_anew(self.cfg) else None
        if saved and not self._replaces_a_run:
            if "frozen" in saved:
                self._keep_frozen_weights()
            self.best_on_disk = self._score_of_best()
        steps = ranks.gather([saved["state"]["step"] if saved else -1])
        if max(steps) < 0:
            return None
        saved = copy.deepcopy(saved)  # off the mapped file, which is about to be replaced
        return ranks.broadcast(saved, source=steps.index(max(steps)))

    def _score_of_best(self) -> list[float]:
        """A run that goes back or trains on must beat it. One that was never validated cannot be beaten."""
        best = _peek(self.path / "best.pt")
        if not best:
            return self.best_on_disk
        if "run" not in best:  # version 0.2 and before
            last = _peek(self.path / "last.pt") or {}
            return last.get("best_on_disk") or last.get("state", {}).get("best", self.best_on_disk)
        return best["score"] if math.isfinite(best.get("score", [math.inf])[0]) else [-math.inf, -math.inf]

    def _find(self) -> Checkpoint | None:
        last = self._read_last()
        if not self.cfg.resume:
            return last
        if last and last["settings"]["resume"] == self.cfg.resume:
            return last  # the same command again: it has gone back once already
        path = _resumed_file(self.cfg)
        saved = checkpoints.read(path, "give --resume a run folder, or a checkpoint from one")
        self._check(saved, path)
        if path.parent.resolve() != self.path.resolve():  # a branch has a best and a wandb run of its own
            fresh = History()
            saved["state"] |= {"best": fresh.best, "stale": fresh.stale, "tracker_id": fresh.tracker_id}
        return saved

    def _read_last(self) -> Checkpoint | None:
        path = self.path / "last.pt"
        if not path.exists():
            return None
        try:
            saved = checkpoints.read(path, "use --resume with an earlier checkpoint, or another --out")
        except InputError:
            if self.cfg.resume:  # that is the way out of a damaged one
                return None
            raise
        if self.cfg.resume and "state" not in saved:
            return None
        self._check(saved, path)
        return saved

    def _check(self, saved: Checkpoint, path: Path) -> None:
        if "state" not in saved:
            raise InputError(f"{path} holds weights only; start from it with --init, in another --out")
        if saved["data"] != self.fingerprint:
            raise InputError(f"{path} was trained on other data than --data now holds; choose another --out")
        fixed = [name for name in self.cfg.named("fixed") if name in saved["settings"]]
        before = {name: saved["settings"][name] for name in fixed}
        now = {name: getattr(self.cfg, name, None) for name in fixed}
        # The fingerprint shows that the text is the same, whichever rules made it so.
        changes = differences(saved["spec"], self.spec, ignored=["rules"]) or differences(before, now)
        if changes:
            raise InputError(f"{path} has another architecture ({changes}); undo that, or choose another --out")
        if saved.get("frozen", self.frozen_name) != self.frozen_name:
            raise InputError(
                f"{path} was trained over other frozen weights than {self.cfg.init}'s; choose another --out"
            )
