"""Checkpoints: opening one, and keeping those of a run so that it can resume."""

import copy
import math
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from nanoaudio import huggingface, storage
from nanoaudio.alphabet import Vocab
from nanoaudio.console import InputError, say

if TYPE_CHECKING:
    from nanoaudio.models import Run

CHECKPOINT_VERSION = 1


def load_checkpoint(name: str | Path) -> dict[str, Any]:
    """The `spec` and `weights` of a checkpoint file, a run folder's best, or a Hugging Face name or folder."""
    path = Path(name).expanduser()
    if (path / "config.json").is_file() or not path.exists() and huggingface.is_hub_name(str(name)):
        return huggingface.read(str(path) if path.exists() else str(name))
    if path.is_dir():
        if not (path / "best.pt").exists() and (path / "last.pt").exists():
            say(f"{path} has no best.pt; using last.pt")
        path /= "last.pt" if (path / "last.pt").exists() and not (path / "best.pt").exists() else "best.pt"
    fix = "give a run folder, a whole checkpoint from one, or a Hugging Face name"
    return storage.load_tensors(path, "checkpoint", CHECKPOINT_VERSION, fix)


@dataclass
class State:
    """What a checkpoint needs, beside weights and optimiser, to continue exactly."""

    step: int = 0
    best: list[float] = field(default_factory=lambda: [math.inf, math.inf])  # the score, then the loss for ties
    stale: int = 0  # validations since the best
    plateaus: int = 0
    seconds: float = 0.0
    rows: list[str] = field(default_factory=list)  # of metrics.jsonl
    sums: dict[str, Any] = field(default_factory=dict)  # since the last row; tensors, so that no step waits for them
    skipped: Any = 0
    streak: Any = 0  # of skipped steps
    tracker_id: str = field(default_factory=lambda: secrets.token_hex(4))


class RunFolder:
    """Claims a run's --out, then saves to it and restores from it. Every rank makes every call."""

    def __init__(self, run: "Run", cleanup: ExitStack) -> None:
        self.run = run
        self._claim(cleanup)

    def save(self, best: bool) -> None:
        run = self.run
        for rank in self._writers:
            if hasattr(run.optimizer, "consolidate_state_dict"):
                run.optimizer.consolidate_state_dict(rank)
            if rank == run.rank:
                self._write(best)
        if run.world > 1:
            dist.all_reduce(torch.zeros(1))  # nobody leaves before it is written

    def _write(self, best: bool) -> None:
        run, cfg, out = self.run, self.run.cfg, Path(self.run.cfg.out)
        model = {"spec": run.model.spec, "weights": run.model.state_dict(), "clip_seconds": run.clip_seconds}
        training = {
            "state": vars(run.state), "settings": self._settings(), "data": run.data.fingerprint,
            "optimizer": run.optimizer.state_dict(), "scaler": run.scaler.state_dict(),
        }  # fmt: skip
        files: dict[str, Any] = {"best.pt": {}} if best else {}
        files |= {f"step-{run.state.step:08}.pt": training} if cfg.keep else {}
        for name, extra in (files | {"last.pt": training}).items():  # last.pt last: a resume redoes what it lacks
            storage.save_tensors(out / name, "checkpoint", CHECKPOINT_VERSION, model | extra)
        for old in sorted(out.glob("step-????????.pt"), key=os.path.getmtime)[: -cfg.keep or 0]:
            old.unlink()

    def _settings(self) -> dict[str, Any]:
        run = self.run
        return asdict(run.cfg) | {"ranks": run.world, "optimizer": type(run.local_optimizer).__name__}

    def _claim(self, cleanup: ExitStack) -> None:
        """Rank 0 writes. So does one rank of each machine that does not see its folder, to be able to resume."""
        run, cfg = self.run, self.run.cfg
        if not cfg.out:
            name = f"runs/{run.model.spec['task']}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
            cfg.out = run.gather([name])[0]
            run.say(f"writing to {cfg.out}; to resume, run the same command with --out {cfg.out}")
        cfg.out, writes = os.path.expanduser(cfg.out), run.rank == 0
        if writes:
            cleanup.enter_context(storage.locked(Path(cfg.out)))
        run.gather([])
        if run.rank and os.environ.get("LOCAL_RANK") == "0":
            with suppress(InputError):
                cleanup.enter_context(storage.locked(Path(cfg.out)))
                writes = True
        self._writers = run.gather([run.rank] * writes)
        if len(set(run.gather([run.data.fingerprint]))) > 1:
            raise InputError(f"{cfg.data} differs between machines; copy one blob to all of them")

    def restore(self) -> None:
        run, cfg, path, saved = self.run, self.run.cfg, Path(self.run.cfg.out) / "last.pt", None
        if run.rank in self._writers:
            fix = "use --resume with an earlier checkpoint, --init with best.pt, or another --out"
            with suppress(InputError) if cfg.resume else nullcontext():  # --resume is the way out of a damaged one
                saved = storage.load_tensors(path, "checkpoint", CHECKPOINT_VERSION, fix) if path.exists() else None
            if saved and "state" in saved:
                self._check(saved, path)
            if cfg.resume and (not saved or saved.get("settings", {}).get("resume") != cfg.resume):
                path = Path(cfg.resume) / "last.pt" if os.path.isdir(cfg.resume) else Path(cfg.resume)
                saved = load_checkpoint(path)
            if saved:
                self._check(saved, path)
                if path.parent.resolve() != Path(cfg.out).resolve():  # a branch has a best and a wandb run of its own
                    saved["state"] |= {key: vars(run.state)[key] for key in ("best", "stale", "tracker_id")}
        step, source = max(run.gather([(saved["state"]["step"] if saved else -1, -run.rank)]))
        if step < 0:
            return
        shared: list[Any] = [copy.deepcopy(saved)]  # off the mapped file, which is about to be replaced
        if run.world > 1:
            dist.broadcast_object_list(shared, -source)
        saved, now = shared[0], self._settings()
        run.model.load_state_dict(saved["weights"])
        run.state = State(**saved["state"])
        if saved["scaler"]:
            run.scaler.load_state_dict(saved["scaler"])
        groups = saved["optimizer"]["param_groups"]
        same_parameters = [len(g["params"]) for g in groups] == [len(g["params"]) for g in run.optimizer.param_groups]
        if same_optimizer := same_parameters and saved["settings"]["optimizer"] == now["optimizer"]:
            for group, fresh in zip(groups, run.optimizer.param_groups, strict=True):
                group.update({key: value for key, value in fresh.items() if key != "params"}, initial_lr=cfg.lr)
            run.optimizer.load_state_dict(saved["optimizer"])
            if run.local_optimizer is not run.optimizer:  # sharded: it leaves step counts on the CPU, and a copy
                run.local_optimizer.load_state_dict(run.local_optimizer.state_dict())
                run.optimizer.state.clear()
        if not run.finished():
            run.say(f"resuming {cfg.out} from step {step}")
            changes = _differences(saved["settings"], now, ignored=cfg.HARMLESS)
            if changes:
                moments = "" if same_optimizer else " The optimiser starts afresh."
                run.say(f"no longer exact: {changes}. The schedule is rebuilt from the new settings.{moments}")

    def _check(self, saved: dict[str, Any], path: Path) -> None:
        run = self.run
        if "state" not in saved:
            raise InputError(f"{path} holds weights only; start from it with --init, in another --out")
        if saved["data"] != run.data.fingerprint:
            raise InputError(
                f"{path} was trained on other data ({saved['settings']['data']}, fingerprint {saved['data']}) than "
                f"{run.cfg.data} now holds ({run.data.fingerprint}); choose another --out, and --init from this one"
            )
        frozen = {key: value for key, value in self._settings().items() if key in run.cfg.FIXED}
        if "vocab" in saved["spec"]:  # fields added since have their defaults
            saved["spec"]["vocab"] = asdict(Vocab(**saved["spec"]["vocab"]))
        changes = _differences(saved["spec"], run.model.spec)
        if changes := changes or _differences(saved["settings"], saved["settings"] | frozen):
            raise InputError(f"{path} has another architecture ({changes}); undo that, or choose another --out")


def _differences(old: dict[str, Any], new: dict[str, Any], ignored: Sequence[str] = ()) -> str:
    """Say how two nested dictionaries differ."""
    found = []
    for key in new | old:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict) and before != after:
            found.append(f"{key} {_differences(before, after)}")
        elif before != after and key not in ignored:
            found.append(f"{key} {before!s:.40} -> {after!s:.40}")
    return ", ".join(found[:6])
