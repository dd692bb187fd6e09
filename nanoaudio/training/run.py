"""All that the training scripts must do alike: divide the batches, average over ranks, log, save and resume.

The clips of a step depend on the seed and the step alone. Ranks and accumulation only divide them.
"""

import hashlib
import math
import os
import shlex
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from nanoaudio import SAMPLE_RATE, blobs, checkpoints
from nanoaudio.checkpoints import Checkpoint
from nanoaudio.console import InputError, counted, say
from nanoaudio.data_record import DataRecord
from nanoaudio.nn import hardware, precisions
from nanoaudio.nn.layers import Block, Dropout
from nanoaudio.nn.randomness import evaluating, seed_from
from nanoaudio.training import optimisers, pacing, ranks, runfolder
from nanoaudio.training.gradients import Gradients
from nanoaudio.training.history import History
from nanoaudio.training.settings import RunConfig
from nanoaudio.training.trackers import Trackers, figures_in_words

Scores = dict[str, Any]  # figures, or the sums that they are made from, by their names

MAX_STREAK = 20  # skipped steps in a row that end a run
OVERFIT_STEPS = 300
_APART_FROM_WEIGHTS = 5e6  # so many frozen ones are saved once, in a file of their own
_MOST_LAPTOP_FRAMES = 800  # whose activations in w2v-BERT fit in memory beside it; longer batches are recomputed


def _running_statistics(model: nn.Module) -> list[Tensor]:
    batch_norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm1d)]
    return [buffer for norm in batch_norms for buffer in norm.buffers()]


def _added(parts: list[Scores]) -> Scores:
    """Numbers are summed, and lists are joined."""
    columns = {name: [part[name] for part in parts] for name in parts[0]}
    return {name: list(chain(*each)) if isinstance(each[0], list) else sum(each) for name, each in columns.items()}


def _of_the_weakest_rank(precision: str) -> str:
    return min(ranks.gather([precision]), key=["fp32", "fp16", "bf16", "int8"].index)


def _teacher_in(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: weight for key, weight in weights.items() if key.startswith(checkpoints.TEACHER)}


class _Step:
    """What happens in one step, from its first batch until it is saved."""

    def __init__(self, statistics: list[Tensor], device: torch.device) -> None:
        self.statistics = [(buffer, buffer.clone()) for buffer in statistics]
        self.is_finite = torch.ones((), dtype=torch.bool, device=device)
        self.scores: Scores = {}  # of its validation
        self.is_best = False


class Run:
    """One rank's part in a run. A script calls the methods in the order in which they stand here."""

    _plan: blobs.Plan  # made by plan(),
    _gradients: Gradients  # by place(),
    _folder: runfolder.RunFolder  # by resume(),
    _trackers: Trackers
    _step: _Step  # and by steps()
    _stop_signals: ranks.StopSignals

    def __init__(self, cfg: RunConfig, device: torch.device, cleanup: ExitStack) -> None:
        self.cfg = cfg
        self.device = device
        self.rank = ranks.rank()
        self.world = ranks.world()
        self.pacer = pacing.Pacer(cfg)
        self.data = blobs.open_blob(*cfg.folders)
        self.history = History()
        self.first_step = 0
        self.save_due = False
        self.notes: dict[str, Any] = {}  # a script's own keys for its checkpoints
        self.row: dict[str, Any] = {}  # of metrics.jsonl, if the last step logged one
        self._stop_due = False
        self._uncounted: list[Tensor] = []  # for each of the latest steps, whether it was finite
        self._training_since = 0.0  # while the clock of the throughput runs
        self._data_record = checkpoints.inherited_record(cfg.init)
        self._val_ids: list[int] = []
        self._cleanup = cleanup
        torch.manual_seed(cfg.seed)

    def say(self, message: str) -> None:
        if self.rank == 0:
            say(message)

    # ---- Before the loop

    def say_left_out(self, saved: Checkpoint, taken: Collection[str] = ()) -> None:
        """Name the parts of --init that are neither its encoder nor `taken`."""
        parts = {key.partition(".")[0] for key in saved.get("weights", ())} - {"encoder", *taken}
        if parts:
            self.say(f"{self.cfg.init}: left out its {', '.join(sorted(parts))}")

    def validation_ids(self, kind: str | None = None, optional: bool = False) -> list[int]:
        """The validation split, less any audio that --init, or any of the blobs, has on the training side."""
        if self.cfg.overfit:
            return []
        if optional and "val" not in self.data.splits:
            self.say("--data has no validation clips, so the last model will be kept")
            self.cfg.only_with("validation clips", False, "patience")
            self.cfg.only_with("validation clips", self.cfg.schedule != "plateau", "schedule")
            self.cfg.only_with("validation clips", False, "best_by", "val_every", "val_epochs", is_fatal=False)
            return []
        ids = self.data.split("val", kind)
        trained = self._data_record.trained
        if not self.data.has_splits_apart:
            trained |= self.data.sounds(self.data.split("train"))
        self._val_ids = [i for i, sound in zip(ids, self.data.sounds(ids), strict=True) if sound not in trained]
        who = f"{self.cfg.init} was" if self._data_record.trained else "the model is"
        if not self._val_ids:
            raise InputError(f"--data: {who} trained on all its validation clips; give preprocess.py another --val")
        if len(self._val_ids) < len(ids):
            self.say(f"{who} trained on {counted(len(ids) - len(self._val_ids), 'validation clip')}; using the others")
        return self._val_ids

    def plan(
        self, ids: list[int], epochs: float, min_steps: int, max_seconds: float | None = None, with_text: bool = True
    ) -> None:
        """Fix the clips to train on, their batches, and whichever of the batches' size and number are still open."""
        cfg = self.cfg
        hours = self.data.hours(ids)
        batch_seconds = float(round(np.clip(28 * hours**0.5, 12, 640)))
        cfg.use_defaults({"batch_seconds": batch_seconds}, f"for {hours:.2f} hours")
        self._max_samples = int(max_seconds * SAMPLE_RATE) if max_seconds else None
        self._lengths = self.data.lengths.clip(min=0, max=self._max_samples)
        self._plan = blobs.Plan(ids, self._lengths[ids], cfg.batch_seconds * SAMPLE_RATE, cfg.seed)
        self.notes["clip_seconds"] = float(np.percentile(self._lengths[ids], 95)) / SAMPLE_RATE
        heard = self.data.sounds(self.data.unjoined(self._plan[0] if cfg.overfit else ids))
        validated = self.data.sounds(self._val_ids)
        with_labels = DataRecord(heard, validated=validated, speakers=self.data.speakers)
        self._data_record |= with_labels if with_text else DataRecord(pretrained=heard)

        per_epoch = len(self._plan)
        if cfg.val_epochs:
            reason = f"for --val-epochs {cfg.val_epochs:g}"
            cfg.use_defaults({"val_every": math.ceil(cfg.val_epochs * per_epoch)}, reason)
            cfg.val_epochs = None
        if cfg.minutes:
            cfg.use_defaults({"steps": pacing.UNDECIDED})
            cfg.reasons.pop("steps", None)
        elif cfg.epochs:
            cfg.use_defaults({"steps": math.ceil(cfg.epochs * per_epoch)}, f"for --epochs {cfg.epochs:g}")
            cfg.epochs = None
        elif cfg.overfit:
            cfg.use_defaults({"steps": OVERFIT_STEPS}, "for --overfit")
        else:
            reason = f"default of {epochs:.3g} epochs, and at least {min_steps} steps"
            cfg.use_defaults({"steps": max(min_steps, round(epochs * per_epoch))}, reason)
        own = self.data.unjoined(ids)  # without any synthetic sounds
        own_hours = self.data.hours(own)
        self.say(f"{counted(len(own), 'clip')}, {own_hours:.2f} hours: {counted(per_epoch, 'step')} an epoch")
        self._warn_of_idle_ranks(self._lengths[ids].max() / SAMPLE_RATE)
        if cfg.steps != pacing.UNDECIDED:
            self._fix_length(cfg.steps)

    def _warn_of_idle_ranks(self, longest_seconds: float) -> None:
        """The batch does not grow with the ranks, since a command learns the same on every machine."""
        sizes = np.array(self._plan.sizes[:-1] or self._plan.sizes)  # the last holds what is left over
        if n_short := (sizes < self.world).sum():
            enough = math.ceil(self.world * longest_seconds * blobs.Plan.JITTER)
            self.say(
                f"warning: {n_short} of {len(self._plan)} batches have fewer clips than the {self.world} ranks, which "
                f"leaves some idle; use fewer ranks, or --batch-seconds {enough} if there is so much audio"
            )

    def _fix_length(self, n_steps: int) -> None:
        cfg = self.cfg
        cfg.steps = n_steps
        log_every = min(100, max(10, n_steps // 100))
        cfg.use_defaults({"val_every": pacing.usual_val_every(n_steps), "log_every": log_every})
        self.say(f"training for {counted(n_steps, 'step')}")
        longest_wait = max(cfg.patience, cfg.plateau_patience if cfg.schedule == "plateau" else 0)
        n_validations = math.ceil(n_steps / cfg.val_every)
        if longest_wait and longest_wait + 1 >= n_validations:
            self.say(
                f"warning: with {counted(n_validations, 'validation')} in all, a patience of {longest_wait} can never "
                "act; lower it, or validate more often with --val-epochs or --val-every"
            )

    @property
    def epochs(self) -> float:
        """Very many, until --minutes has become steps."""
        return self.cfg.steps / len(self._plan)

    def place(self, model: Any) -> None:
        """Move the model to this rank's device, and apply --dropout, --recompute and --compile to it."""
        cfg, encoder = self.cfg, model.encoder
        n_weights = sum(weight.numel() for weight in model.parameters())
        frozen = checkpoints.frozen_weights(model)
        is_large = cfg.init and sum(weight.numel() for weight in frozen.values()) >= _APART_FROM_WEIGHTS
        self._frozen = frozen if is_large or encoder.stays_mapped or encoder.has_lora else {}
        if cfg.device == "auto" and self.world == 1:
            self.device = hardware.roomy(self.device, model)
        if self.device.type == "cpu":  # some of its parallel sums would otherwise add in any order
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
            self._cleanup.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        self._model: Any = model.to(self.device).train()
        self._statistics = _running_statistics(model)
        how = self._choose_precision()
        self._teacher_digest = checkpoints.digest(_teacher_in(model.state_dict()))
        self._gradients = Gradients(model, self.device, cfg)
        blocks = [module for module in model.modules() if isinstance(module, Block)]
        dropouts = [module for module in model.modules() if isinstance(module, Dropout)]
        cfg.only_with("a model that has dropout layers", dropouts, "dropout")
        cfg.only_with("Conformer or Transformer blocks", blocks, "compile")
        cfg.only_with("Conformer or Transformer blocks", blocks, "recompute", is_fatal=False)
        for dropout in dropouts:
            dropout.p = cfg.dropout or 0.0
        for block in blocks:
            if cfg.recompute or (encoder.has_lora and self.device.type == "cpu"):
                block.recompute_from = 0 if cfg.recompute else _MOST_LAPTOP_FRAMES
            if cfg.compile:
                block.compile(dynamic=True)
        if cfg.shard_optimizer and self.world == 1:
            self.say("--shard-optimizer has no effect here, with one process")
        processes = f", in {self.world} processes" if self.world > 1 else ""
        self.say(f"training {self.n_learning / 1e6:.2f}M of {n_weights / 1e6:.2f}M parameters in {how}{processes}")

    @property
    def n_learning(self) -> int:
        return sum(weight.numel() for weight in self._model.parameters() if weight.requires_grad)

    def _choose_precision(self) -> str:
        cfg, encoder = self.cfg, self._model.encoder
        in_a_step = [weight for weight in self._model.parameters() if weight.requires_grad or encoder.has_lora]
        if cfg.precision == "auto":
            fastest = precisions.for_training(self.device, precisions.width_of(in_a_step))
            cfg.precision = _of_the_weakest_rank(fastest)
        if cfg.cache_precision == "auto":
            heavy = list(encoder.heavy_part().parameters())
            fastest = _of_the_weakest_rank(precisions.for_applying(self.device, precisions.width_of(heavy)))
            is_frozen = not any(weight.requires_grad for weight in heavy)
            cfg.cache_precision = fastest if is_frozen or (encoder.has_lora and fastest == "int8") else cfg.precision
        if encoder.has_lora and cfg.cache_precision not in ("int8", cfg.precision):
            raise InputError(f"under --lora, --cache-precision {cfg.cache_precision} needs the same --precision")
        if cfg.cache_precision == "int8" and self.device.type != "cpu":
            raise InputError("--cache-precision int8 is for a CPU; leave it out")
        return precisions.apply(self._model, self.device, cfg.cache_precision if encoder.has_lora else cfg.precision)

    def resume(self, optimizer: Optimizer, **own: Any) -> None:
        """Claim --out, and go on from its checkpoint if it has one.

        `own` is any further state to save and restore: things with state_dict(), tensors, or dictionaries.
        """
        cfg, model = self.cfg, self._model
        self._optimizer = optimizer
        self._own = own
        if not cfg.out:
            cfg.out = runfolder.new_name(model.spec["task"])
            self.say(f"writing to {cfg.out}; to resume, run the same command with --out {cfg.out}")
        cfg.out = os.path.expanduser(cfg.out)
        self._folder = runfolder.RunFolder(cfg, model.spec, self.data.fingerprint, self._frozen, self._cleanup)
        self.notes["release"] = checkpoints.release_under(cfg.init, self._folder.frozen_name)
        if saved := self._folder.latest():
            self._restore(saved)
        had_finished = self.is_finished()
        self.first_step = cfg.steps if had_finished else self.history.step
        if not had_finished:
            self.say(cfg.recipe())
        self._trackers = Trackers(cfg, self.history, active=self.rank == 0 and not had_finished)
        self._cleanup.push(self._trackers.close)

    def _settings(self) -> dict[str, Any]:
        return asdict(self.cfg) | {
            "ranks": self.world,
            "device_type": self.device.type,
            "optimizer": optimisers.name_of(self._optimizer),
        }

    def _restore(self, saved: Checkpoint) -> None:
        weights = _teacher_in(self._model.state_dict()) | saved["weights"]
        self._model.load_state_dict(weights, strict="frozen" not in saved)
        self.history = History(**saved["state"])
        if "experience" in saved:  # --init may have changed since
            self._data_record |= DataRecord.of(saved)
        if saved["scaler"]:
            self._gradients.scaler.load_state_dict(saved["scaler"])
        moments_kept = optimisers.restore(self._optimizer, saved["optimizer"], saved["settings"]["optimizer"])
        new_state = runfolder.restore_own(self._own, saved.get("own", {}))
        now = self._settings()
        before = {name: saved["settings"].get(name, now[name]) for name in now}  # releases differ in their settings
        if self.is_finished():
            ignored = [*self.cfg.named("free", "machine"), "ranks", "device_type"]
            if changes := runfolder.differences(before, now, ignored):
                raise InputError(f"{self.cfg.out} has finished, with other settings ({changes}); choose another --out")
            return
        if saved.get("has_learnt_validation"):
            raise InputError(f"{self.cfg.out} has trained on its validation clips, and cannot go on; see CHANGELOG.md")
        self.say(f"resuming {self.cfg.out} from step {self.history.step}")
        changes = runfolder.differences(before, now, ignored=self.cfg.named("free"))
        if changes:
            self.say(f"no longer exact: {changes}. The schedule is rebuilt from the new settings.")
        for name in new_state if moments_kept else ["the optimiser", *new_state]:
            self.say(f"no longer exact: {name} starts afresh")

    def across_ranks(self, loss: Callable[..., Any], unused: bool = False) -> Callable[..., Any]:
        """`loss(model, ...)` with the model filled in, under DDP if there are several ranks.

        `unused` says that a step may leave some parameters out, as LayerDrop does.
        """
        return self._gradients.across_ranks(loss, unused)

    # ---- A step

    def steps(self) -> Iterator[int]:
        """The steps still to take. A stop signal lets the one in hand end and be saved, and then ends the command."""
        self._stop_signals = self._cleanup.enter_context(ranks.StopSignals())
        self._step_started = self._saved_at = time.monotonic()
        for step in range(self.first_step, self.cfg.steps):
            self._step = _Step(self._statistics, self.device)
            yield step
            if self._stop_due:
                break
        self._stop_signals.close()
        self.say(self._ending())
        if number := self._stop_signals.agreed or self._stop_signals.received:
            raise SystemExit(128 + number)

    def batches(self, step: int) -> Iterator[blobs.Batch]:
        """This rank's share of a step: --accumulate pieces, each with a random seed of its own."""
        cfg, gradients = self.cfg, self._gradients
        self._training_since = self._training_since or time.perf_counter()
        ids = self._plan[0 if cfg.overfit else step]
        n_parts = self.world * cfg.accumulate
        own_parts = range(self.rank, n_parts, self.world)
        for part in own_parts:
            share = ids[part::n_parts]
            gradients.is_last_piece = part == own_parts[-1]
            gradients.piece_weight = 1.0 if share else 0.0  # with no clip left, a stand-in keeps DDP in step
            if not share and not (self.world > 1 and gradients.is_last_piece):
                continue
            torch.manual_seed(seed_from(cfg.seed, step, part))
            batch = self.data.batch(share or ids[:1], self.device, self._max_samples)
            if self.device.type != "cpu":  # or a GPU would idle while the next batch is read
                self.data.prefetch(self._share_after(step, part), self._max_samples, self.device.type == "cuda")
            gradients.count(audio=int(batch.lengths.sum()) / SAMPLE_RATE)
            yield batch

    def _share_after(self, step: int, part: int) -> list[int]:
        """The clips of this rank's next piece."""
        n_parts = self.world * self.cfg.accumulate
        steps_on, part = divmod(part + self.world, n_parts)
        return self._plan[0 if self.cfg.overfit else step + steps_on][part::n_parts]

    def autocast(self) -> Any:
        return hardware.autocast(self.device, self.cfg.precision)

    def backward(self, loss: Any, count: Any, **logged: Any) -> None:
        """Add to the gradients, given a `loss` summed over `count` labels, tokens or frames.

        `logged` sums go to the log divided by the count too, except for names that start with n_, which are totals.
        """
        self._gradients.count(loss=loss, count=count, **logged)
        self._gradients.backward(loss)

    def average_gradients(self) -> None:
        """Make the gradients those of the mean loss over all ranks and pieces."""
        self._gradients.average()

    def may_step(self, grad_norm: Tensor) -> bool:
        """Not if the loss or the gradient is not finite. That is counted, and the batch norms are put back.

        On a GPU, torch's fused Adam skips such a step by itself, so the host need not wait to be told.
        """
        is_finite = (grad_norm + self._gradients.totals["loss"]).isfinite()  # all ranks see the same numbers
        self._step.is_finite = is_finite
        self._uncounted.append(is_finite)
        for buffer, before in self._step.statistics:
            buffer.copy_(buffer.where(is_finite, before))
        in_use = [self._optimizer, *(own for own in self._own.values() if isinstance(own, Optimizer))]
        if is_finite.is_cuda and all(map(optimisers.skips_by_itself, in_use)):
            for optimizer in in_use:
                optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
            return True
        self._count_skipped_steps()
        return not self.history.streak

    def _count_skipped_steps(self) -> None:
        history = self.history
        while self._uncounted:
            is_skipped = not self._uncounted.pop(0)
            history.skipped += is_skipped
            history.streak = history.streak + 1 if is_skipped else 0
            if history.streak >= MAX_STREAK:
                raise self._diverged()

    def _diverged(self) -> InputError:
        return InputError(
            f"{self.cfg.out}: the loss or the weights are no longer finite at step {self.history.step}, and were not "
            "saved; lower --lr, lengthen --warmup or use --precision fp32, then run again"
        )

    # ---- Validating

    def due(self, step: int, every: int) -> bool:
        """True at the end of every so many steps, and of the last."""
        if self.cfg.steps == pacing.UNDECIDED:
            return self.pacer.wants_validation
        n_done = step + 1
        return n_done % every == 0 or n_done == self.cfg.steps

    def evaluate(self, ids: list[int], measure: Callable[[blobs.Batch], list[Any]]) -> list[Any]:
        """All that `measure` returns, over ranks, with each clip seen once and the same randomness every time."""
        cfg = self.cfg
        self._stop_the_clock()
        if self.world > 1:
            for buffer in self._statistics:
                dist.broadcast(buffer, 0)
        if cfg.overfit:
            ids = self._plan[0]
        budget = cfg.batch_seconds * SAMPLE_RATE / cfg.accumulate / self.world
        groups = blobs.group(self._lengths[ids], budget)
        results = []
        for number in range(self.rank, len(groups), self.world):
            with evaluating(self._model, seed=number), self.autocast():
                batch = self.data.batch([ids[i] for i in groups[number]], self.device, self._max_samples)
                results.append((number, measure(batch)))
        by_number = dict(ranks.gather(results))
        return [item for number in range(len(groups)) for item in by_number[number]]

    def validate(
        self, ids: list[int], measure: Callable[[blobs.Batch], list[Scores]], score: Callable[[Scores], Scores]
    ) -> Scores:
        """Add up what `measure` returns, name by name, and `score` that. Each of several blobs gets cer/NAME too."""
        folders = self.cfg.folders
        names = [folder.resolve().name for folder in folders]
        if len(set(names)) < len(names):
            names = [f"{name}-{number}" for number, name in enumerate(names, 1)]
        ids_of = self.data.by_folder(ids) or {folders[0]: []}  # --overfit has none
        sums_of = {names[folders.index(folder)]: _added(self.evaluate(ids_of[folder], measure)) for folder in ids_of}
        sums = _added(list(sums_of.values()))
        if "outputs" in sums:
            middle = len(sums["outputs"]) // 2
            reference, output = sums["references"][middle], sums["outputs"][middle]
            self.say(f"validating, for example\n  transcript: {reference:.110}\n  the model:  {output:.110}")
        scores = score(sums)
        for name in sums_of if len(folders) > 1 and ids else ():
            scores |= {f"{figure}/{name}": value for figure, value in score(sums_of[name]).items()}
        return scores

    def _stop_the_clock(self) -> None:
        """The throughput leaves out validating and saving."""
        if self._training_since:
            hardware.wait_for(self.device)
            self.history.add({"training_seconds": time.perf_counter() - self._training_since})
        self._training_since = 0.0

    @property
    def is_validating(self) -> bool:
        return self.cfg.overfit or bool(self._val_ids)

    def report(self, scores: Scores, score: float) -> None:
        """Record a validation. The lowest finite `score` makes best.pt, and scores["loss"] breaks ties."""
        self._step.scores = {f"val_{name}": value for name, value in scores.items()}
        self._step.is_best = self.history.add_validation(score, scores["loss"], self.cfg.plateau_patience)

    def report_start(self, scores: Scores, score: float) -> None:
        """Before step 0, as `report`: the model that the run starts from is best.pt until it is beaten."""
        self._step = _Step(self._statistics, self.device)
        self.report(scores, score)
        self.say("before training: " + "  ".join(figures_in_words(self._step.scores)))
        self.save()

    # ---- After a step

    def end_step(self, grad_norm: Tensor) -> None:
        """Count and log the step, and agree with the other ranks on whether to save and to stop."""
        cfg, history, scores = self.cfg, self.history, self._step.scores
        sums = self._gradients.totals | {"grad_norm": grad_norm, "steps": torch.ones_like(grad_norm)}
        history.add({name: value.where(self._step.is_finite, 0) for name, value in sums.items()})
        self._gradients.scaler.update()
        history.step += 1
        now = time.monotonic()
        history.seconds += now - self._step_started
        self._step_started = now
        if cfg.steps == pacing.UNDECIDED:
            self._keep_pace()
        self.row = {}
        if scores or self.due(history.step - 1, cfg.log_every) and cfg.steps != pacing.UNDECIDED:
            self._stop_the_clock()
            self._count_skipped_steps()
            self.row = history.take_row(len(self._plan), lr=self._optimizer.param_groups[0]["lr"]) | scores
            self._trackers.log(self.row)

        overdue = now - self._saved_at >= 60 * cfg.save_minutes
        self._stop_signals.agreed, any_overdue = ranks.largest(self._stop_signals.received, overdue)
        self._stop_due = bool(self._stop_signals.agreed) or self.is_finished()
        self.save_due = bool(self._stop_due or any_overdue or scores)

    def _keep_pace(self) -> None:
        if n_more := self.pacer.steps_that_fit():
            if self.pacer.is_short_of_time:
                self.say(f"warning: preparing takes much of --minutes {self.cfg.minutes:g}; training gets half of it")
            self._fix_length(self.history.step + n_more)
            self._trackers.write_settings()

    def is_finished(self) -> bool:
        out_of_patience = 0 < self.cfg.patience <= self.history.stale
        return self.history.step >= self.cfg.steps or out_of_patience

    def save(self) -> None:
        """Write last.pt, and best.pt after a best validation. Weights that are or compute NaN are never saved."""
        self._saved_at = time.monotonic()
        self._stop_the_clock()
        self._count_skipped_steps()
        model = self._model_state()
        keeps_failing = self.history.streak > 1 and self.cfg.precision != "fp16"  # fp16 skips while it finds its scale
        if keeps_failing or not math.isfinite(self._step.scores.get("val_loss", 0)):
            if self.is_finished():
                raise self._diverged()
            self.say(f"step {self.history.step} is not saved: its loss is not finite")
            return
        is_best = self._step.is_best if self.is_validating else self.is_finished()
        for writer in self._folder.writers:
            optimisers.collect(self._optimizer, writer)
            if writer == self.rank:
                self._summarise(is_best and self.history.best <= self._folder.best_on_disk)
                self._folder.write(self._folder.prepare(model, self._data_record), self._training_state(), is_best)
        ranks.wait_for_all()
        self._trackers.draw(final=self._stop_due)

    def _summarise(self, is_best: bool) -> None:
        history = self.history
        best = {"step": history.step} | self._step.scores if is_best else {}
        progress: Scores = {"steps": history.step, "minutes": history.seconds / 60, "finished": self.is_finished()}
        progress |= {"time_limit": self.cfg.minutes} if self.cfg.minutes else {}
        self._trackers.summarise(progress | {f"best_{name}": value for name, value in best.items()})

    def save_model(self, file_name: str) -> None:
        """Write the model as it is now, with nothing for resuming."""
        model = self._model_state()
        if self.writes:
            checkpoints.write(self._folder.path / file_name, self._folder.prepare(model, self._data_record))

    def _model_state(self) -> Checkpoint:
        if not all(weight.isfinite().all() for weight in self._model.parameters() if weight.requires_grad):
            raise self._diverged()
        run_id = hashlib.sha1(self.history.tracker_id.encode()).hexdigest()[:12]  # tells its files from another's
        weights = self._model.state_dict()
        teacher = _teacher_in(weights)
        if teacher and checkpoints.digest(teacher) == self._teacher_digest:  # the script will make it again
            weights = {key: weight for key, weight in weights.items() if key not in teacher}
        return {"spec": self._model.spec, "weights": weights, "run": run_id, **self.notes}

    def _training_state(self) -> Checkpoint:
        return {
            "state": vars(self.history),
            "settings": self._settings(),
            "data": self.data.fingerprint,
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._gradients.scaler.state_dict(),
            "own": runfolder.own_state(self._own),
        }

    # ---- After the loop

    @property
    def writes(self) -> bool:
        """Whether this rank is the one that writes to its machine's --out."""
        return self._folder.writes

    def report_final(self, scores: Scores) -> None:
        """Store the figures that a run closes with. It is for a rank that `writes`."""
        if scores:
            self._trackers.summarise({f"final_{name}": value for name, value in scores.items()})

    def _ending(self) -> str:
        cfg, history = self.cfg, self.history
        summary = f"{cfg.out}, {counted(history.step, 'step')} in {history.seconds / 60:.1f} minutes"
        if "best_step" in self._trackers.summary:
            summary += f", with the best at step {self._trackers.summary['best_step']}"
        if self._val_ids:
            summary += ". Validation chose best.pt, so its figures there are optimistic"
        if self.first_step == cfg.steps:
            advice = "to train for longer, raise --steps or --patience"
            return f"{cfg.resume or cfg.out} has finished, at step {history.step}, and is ready to use; {advice}"
        if history.step >= cfg.steps:
            return f"finished: {summary}"
        if self.is_finished():
            return f"stopped early, {cfg.patience} validations after the best: {summary}"
        but = ", and without --overwrite" if cfg.overwrite and not cfg.resume else ""
        return f"stopped at step {history.step}; to resume, run the same command with --out {shlex.quote(cfg.out)}{but}"
