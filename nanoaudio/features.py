"""Remember what a frozen network makes of each clip: in memory if it is small, and on disk if it is large."""

import copy
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanoaudio import arithmetic, checkpoints, devices, machine, preprocess, ranks, storage
from nanoaudio.audiofiles import SAMPLE_RATE
from nanoaudio.console import InputError, progress
from nanoaudio.layers import Frames
from nanoaudio.randomness import evaluating, seed_from
from nanoaudio.run import Run

Compute = Callable[..., Frames]  # takes the network, audio, lengths and, for a cache in memory, any variant

_ON_DISK_FROM_PARAMETERS = 2e7  # a smaller network is quicker to run again
_FORMAT = 1  # raise it when the same network would give other features
_CPU_BATCH_SECONDS = 20
_GPU_BATCH_SECONDS = 120
_WORKING_BYTES = 1.2e9  # torch itself, and a batch on its way through the network


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "nanoaudio")
    return Path(os.environ.get("NANOAUDIO_CACHE", usual)).expanduser()


def frozen_features(
    run: Run, network: nn.Module, compute: Compute, ids: Sequence[int], recipe: dict[str, Any], n_variants: int = 1
) -> "MemoryCache | DiskCache":
    """A function from a batch to compute(network, audio, lengths). Call it after run.resume.

    `recipe` is plain data: all that the result depends on, besides the audio and the encoder's frozen weights.
    """
    n_frozen = sum(weight.numel() for weight in checkpoints.frozen_weights(network).values())
    if n_frozen < _ON_DISK_FROM_PARAMETERS or n_variants > 1:
        memory = MemoryCache(network, compute, run.cfg.cache_gb, run.cfg.cache_precision)
        run.caches.append((memory, n_variants * len(ids) / run.world))
        return memory
    disk = DiskCache(run, network, compute, recipe)
    if run.first_step < run.cfg.steps:
        disk.fill(ids)
    return disk


def _computes_batches(device: torch.device) -> bool:
    """One clip would leave a GPU idle. On a CPU each is computed alone, so that a resumed run is exact."""
    return device.type != "cpu"


class MemoryCache:
    """Within a bound. Frames are rounded to fp16, so a result is the same, cached or not."""

    def __init__(self, network: nn.Module, compute: Compute, gigabytes: float, precision: str = "fp32") -> None:
        self.precision = precision
        self.network = network
        self.compute = compute
        self.free_bytes = gigabytes * 2**30
        self.kept: dict[tuple[int, ...], Tensor] = {}
        self.seconds_filling = 0.0

    def __call__(self, batch: preprocess.Batch, *variant: int) -> Frames:
        rows = [self.kept.get((i, *variant)) for i in batch.ids]
        missing = [place for place, row in enumerate(rows) if row is None]
        size = len(rows) if _computes_batches(batch.audio.device) else 1
        for first in range(0, len(missing), size):
            places = missing[first : first + size]
            for place, row in zip(places, self._compute(batch, places, variant), strict=True):
                rows[place] = row
        x, lengths = preprocess.pad([row for row in rows if row is not None], batch.audio.device)
        return x.float(), lengths

    def _compute(self, batch: preprocess.Batch, places: list[int], variant: tuple[int, ...]) -> list[Tensor]:
        """The frames of some of a batch's clips. They are kept while there is room."""
        started = time.monotonic()
        keys = [(batch.ids[place], *variant) for place in places]
        lengths = batch.lengths[places]
        audio = batch.audio[places, : int(lengths.max())]
        with evaluating(self.network, seed_from(*keys[0])), devices.autocast(audio.device, self.precision):
            frames, n_frames = self.compute(self.network, audio, lengths, *variant)
        rows = [row[:n].clone() for row, n in zip(frames.half().cpu(), n_frames, strict=True)]
        n_bytes = sum(row.nbytes for row in rows)
        if n_bytes <= self.free_bytes:
            self.kept.update(zip(keys, rows, strict=True))
            self.free_bytes -= n_bytes
            self.seconds_filling += time.monotonic() - started
        return rows


class DiskCache:
    """A file of fp16 frames for each clip, named after its samples, in a folder named after the encoder.

    Any run, rank or blob that has the same audio and the same encoder finds it.
    """

    def __init__(self, run: Run, network: Any, compute: Compute, recipe: dict[str, Any]) -> None:
        self.run = run
        self.network = network
        self.compute = compute
        self.precision = run.cfg.cache_precision
        weights = checkpoints.digest(checkpoints.frozen_weights(network))
        identity = json.dumps([_FORMAT, weights, recipe, self.precision], sort_keys=True)
        self.folder = cache_folder() / "features" / hashlib.sha1(identity.encode()).hexdigest()[:16]
        self.files: dict[int, Path] = {}

    def __call__(self, batch: preprocess.Batch, variant: int = 0) -> Frames:
        x, lengths = preprocess.pad([self.read(i) for i in batch.ids], self.run.device)
        return x.float(), lengths

    def read(self, i: int) -> Tensor:
        try:
            return torch.from_numpy(np.load(self.files[i], allow_pickle=False))
        except (FileNotFoundError, ValueError, EOFError) as error:
            self.files[i].unlink(missing_ok=True)
            raise InputError(
                f"{self.files[i]}: removed or damaged; run the same command to compute it again"
            ) from error

    def fill(self, ids: Sequence[int]) -> None:
        """Batches are formed of all the clips, cached or not, so that an interrupted fill gives the same numbers."""
        run = self.run
        self.files = {i: self.folder / f"{run.data.digest(i)}.npy" for i in ids}
        seconds = _CPU_BATCH_SECONDS if run.device.type == "cpu" else _GPU_BATCH_SECONDS
        groups = preprocess.group(run.data.lengths[list(ids)], seconds * SAMPLE_RATE)
        batches = [[ids[member] for member in members] for members in groups]
        self._compute_missing(batches[run.rank :: run.world])
        ranks.wait_for_all()
        self._compute_missing(batches)  # another machine's share is not on this one's disk
        gigabytes = sum(file.stat().st_size for file in set(self.files.values())) / 1e9
        run.say(f"the features take {gigabytes:.2f} GB in {self.folder}; delete that folder to free them")

    def _compute_missing(self, batches: list[list[int]]) -> None:
        run = self.run
        batches = [ids for ids in batches if not all(self.files[i].exists() for i in ids)]
        if not batches:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        self._check_memory()
        weights = {id(weight): weight for weight in self.network.parameters()}
        twin = copy.deepcopy(self.network, weights).eval()  # it shares the weights, and may be quantised
        how = arithmetic.apply(twin, run.device, self.precision)
        n_samples = sum(int(run.data.lengths[ids].sum()) for ids in batches)
        run.say(f"computing the frozen features of {n_samples / SAMPLE_RATE / 60:.1f} minutes of audio once, in {how}")

        for ids in progress(batches, "features", len(batches)) if run.rank == 0 else batches:
            started = time.monotonic()
            rows = self._rows(twin, ids)
            if ids is batches[0]:
                times_over = n_samples / run.data.lengths[ids].sum()
                self._forecast(times_over * sum(row.nbytes for row in rows), times_over * (time.monotonic() - started))
            for i, row in zip(ids, rows, strict=True):
                if not self.files[i].exists():
                    with storage.replacing(self.files[i]) as file:
                        np.save(file, row)

    def _rows(self, network: nn.Module, ids: list[int]) -> list[np.ndarray]:
        batch = self.run.data.batch(ids, self.run.device)
        with torch.inference_mode(), devices.autocast(self.run.device, self.precision):
            frames, lengths = self.compute(network, batch.audio, batch.lengths)
        frames = frames.half().cpu()
        if not all(row[:length].isfinite().all() for row, length in zip(frames, lengths, strict=True)):
            raise InputError(f"{self.run.cfg.init}: its features are not finite; try --cache-precision fp32")
        return [row[:length].numpy() for row, length in zip(frames, lengths, strict=True)]

    def _check_memory(self) -> None:
        """Mapped fp32 weights can be dropped and read again, so in int8 only their quantised copy counts."""
        if self.run.device.type != "cpu":
            return
        n_bytes = sum(weight.nbytes for weight in self.network.parameters())
        needed = _WORKING_BYTES + (n_bytes / 4 if self.precision == "int8" else n_bytes)
        if needed > machine.memory_bytes():
            raise InputError(
                f"{self.run.cfg.init} needs {needed / 1e9:.1f} GB of memory, and {machine.memory_bytes() / 1e9:.1f} GB "
                "is free; close other programs, or choose a smaller encoder such as openai/whisper-small"
            )

    def _forecast(self, n_bytes: float, seconds: float) -> None:
        free_bytes = shutil.disk_usage(self.folder).free
        if n_bytes > free_bytes:
            raise InputError(
                f"{self.folder}: the features need {n_bytes / 1e9:.2f} GB, and {free_bytes / 1e9:.2f} GB is free; "
                "make room, or set NANOAUDIO_CACHE to a folder on another disk"
            )
        self.run.say(f"that takes about {seconds / 60:.1f} minutes, and {n_bytes / 1e9:.2f} GB in {self.folder}")
