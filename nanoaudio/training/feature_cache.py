"""Remember what a frozen network makes of each clip: in memory if it is small, and on disk if it is large."""

import copy
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from nanoaudio import blobs, checkpoints
from nanoaudio.audiofiles import SAMPLE_RATE
from nanoaudio.console import InputError, counted, progress
from nanoaudio.nn import hardware, precisions
from nanoaudio.nn.layers import Frames
from nanoaudio.nn.randomness import evaluating, seed_from
from nanoaudio.training import ranks
from nanoaudio.training.feature_store import FeatureStore
from nanoaudio.training.run import Run

Compute = Callable[..., Frames]  # takes the network, audio, lengths and, for a cache in memory, any variant

ON_DISK_FROM_PARAMETERS = 2e7  # a smaller network is quicker to run again
_GPU_BATCH_SHARE = 1 / 8  # of what a recogniser takes at once: these encoders are larger
_WORKING_BYTES = 1.2e9  # torch itself, and a batch on its way through the network


def frozen_features(
    run: Run,
    network: Any,
    compute: Compute,
    ids: Sequence[int],
    n_variants: int = 1,
    settings: str = "",
    only_heavy_part: bool = False,
) -> "MemoryCache | DiskCache":
    """A function from a batch to compute(network, audio, lengths). Call it after run.resume.

    The cache notices any change that shows on a two-second clip. `settings` names those that show only on longer ones.
    """
    frozen = checkpoints.frozen_weights(network)
    if only_heavy_part:  # `compute` uses no other
        heavy = {weight.data_ptr() for weight in network.encoder.heavy_part().parameters()}
        frozen = {key: weight for key, weight in frozen.items() if weight.data_ptr() in heavy}
    n_frozen = sum(weight.numel() for weight in frozen.values())
    if n_frozen < ON_DISK_FROM_PARAMETERS or n_variants > 1:
        n_clips = n_variants * len(ids) / run.world
        memory = MemoryCache(network, compute, run.cfg.cache_gb, run.cfg.cache_precision, n_clips)
        run.pacer.caches.append(memory)
        return memory
    disk = DiskCache(run, network, compute, checkpoints.digest(frozen) + settings)
    if run.first_step < run.cfg.steps:
        disk.fill(ids)
    return disk


def _computes_batches(device: torch.device) -> bool:
    """One clip would leave a GPU idle. On a CPU each is computed alone, so that a resumed run is exact."""
    return device.type != "cpu"


def batches_of(items: list[int], device: torch.device) -> list[list[int]]:
    return [items] if items and _computes_batches(device) else [[item] for item in items]


class MemoryCache:
    """Within a bound. Frames are rounded to fp16, so a result is the same, cached or not."""

    def __init__(self, network: nn.Module, compute: Compute, gigabytes: float, precision: str, n_clips: float) -> None:
        self.n_clips = n_clips  # that this rank will meet
        self.precision = precision
        self.network = network
        self.compute = compute
        self.free_bytes = gigabytes * 2**30
        self.kept: dict[tuple[int, ...], Tensor] = {}
        self.seconds_filling = 0.0

    @property
    def seconds_to_fill(self) -> float:
        return self.seconds_filling * max(0, self.n_clips / max(1, len(self.kept)) - 1)

    def __call__(self, batch: blobs.Batch, *variant: int) -> Frames:
        rows = [self.kept.get((i, *variant)) for i in batch.ids]
        missing = [place for place, row in enumerate(rows) if row is None]
        for places in batches_of(missing, batch.audio.device):
            for place, row in zip(places, self._compute(batch, places, variant), strict=True):
                rows[place] = row
        x, lengths = blobs.pad([row for row in rows if row is not None], batch.audio.device)
        return x.float(), lengths

    def _compute(self, batch: blobs.Batch, places: list[int], variant: tuple[int, ...]) -> list[Tensor]:
        """The frames of some of a batch's clips. They are kept while there is room."""
        started = time.monotonic()
        keys = [(batch.ids[place], *variant) for place in places]
        lengths = batch.lengths[places]
        audio = batch.audio[places, : int(lengths.max())]
        with evaluating(self.network, seed_from(*keys[0])), hardware.autocast(audio.device, self.precision):
            frames, n_frames = self.compute(self.network, audio, lengths, *variant)
        rows = [row[:n].clone() for row, n in zip(frames.half().cpu(), n_frames, strict=True)]
        n_bytes = sum(row.nbytes for row in rows)
        if n_bytes <= self.free_bytes:
            self.kept.update(zip(keys, rows, strict=True))
            self.free_bytes -= n_bytes
            self.seconds_filling += time.monotonic() - started
        return rows


class DiskCache:
    """In a FeatureStore, and as much as --cache-gb allows in memory too."""

    def __init__(self, run: Run, network: Any, compute: Compute, identity: str) -> None:
        self.run = run
        self.network = network
        self.compute = compute
        self.identity = identity
        self.precision = run.cfg.cache_precision
        self.free_bytes = min(run.cfg.cache_gb * 2**30, hardware.memory_bytes() / 8)
        self.kept: dict[int, Tensor] = {}

    @cached_property
    def twin(self) -> nn.Module:
        """The network as it computes features. It shares the weights, and may be quantised."""
        self._check_memory()
        weights = {id(weight): weight for weight in self.network.parameters()}
        with torch.random.fork_rng(devices=[]):
            twin = copy.deepcopy(self.network, weights).eval()
            self.how = precisions.apply(twin, self.run.device, self.precision)
        return twin

    @cached_property
    def store(self) -> FeatureStore:
        twin = self.twin

        def features_of(audio: Tensor) -> Tensor:
            return self._rows(twin, audio.to(self.run.device), torch.tensor([audio.shape[1]]))[0]

        return FeatureStore(self.identity, features_of)

    def __call__(self, batch: blobs.Batch, variant: int = 0) -> Frames:
        rows = []
        for i in batch.ids:
            row = self._read(i)
            if row is None:  # the cache has been deleted or damaged meanwhile
                ((row,),) = self._computed([[i]])
            rows.append(row)
        x, lengths = blobs.pad(rows, self.run.device)
        return x.float(), lengths

    def _read(self, i: int) -> Tensor | None:
        if i in self.kept:
            return self.kept[i]
        row = self.store.read(self.run.data.digest(i))
        if row is not None:
            self._keep(i, row)
        return row

    def _keep(self, i: int, row: Tensor) -> None:
        if row.nbytes <= self.free_bytes:
            self.kept[i] = row
            self.free_bytes -= row.nbytes

    def fill(self, ids: Sequence[int]) -> None:
        self._compute_missing(ids[self.run.rank :: self.run.world])
        if self.run.world > 1:
            ranks.wait_for_all()
            self._compute_missing(ids)  # another machine's share is not on this one's disk
        self.store.trim()
        del self.twin  # it is large, and seldom needed again
        hardware.give_memory_back()
        self.run.say(f"the features are in {self.store.folder}; that may be deleted at any time")

    def _compute_missing(self, ids: Sequence[int]) -> None:
        run = self.run
        missing = [i for i in ids if self._read(i) is None]
        if not missing:
            return
        n_samples = int(run.data.lengths[missing].sum())
        minutes = n_samples / SAMPLE_RATE / 60
        n_damaged = sum(self.store.path(run.data.digest(i)).exists() for i in missing)
        if n_damaged:
            run.say(f"{self.store.folder}: the features of {counted(n_damaged, 'clip')} were damaged")
        run.say(f"computing the frozen features of {minutes:.1f} minutes of audio once, in {self.how}")

        batch_seconds = _GPU_BATCH_SHARE * hardware.batch_seconds(run.device) if _computes_batches(run.device) else 0
        budget = batch_seconds * SAMPLE_RATE
        batches = [[missing[k] for k in members] for members in blobs.group(run.data.lengths[missing], budget)]
        n_at_once = min(len(batches), hardware.n_workers(run.device))
        started = time.monotonic()
        computed = self._computed(batches)
        for number, rows in enumerate(progress(computed, "features", len(batches)) if run.rank == 0 else computed):
            if number == 0:
                share = run.data.lengths[batches[0]].sum() / n_samples
                seconds = (time.monotonic() - started) / n_at_once
                self._forecast(sum(row.nbytes for row in rows) / share, seconds / share)

    def _computed(self, batches: list[list[int]]) -> Iterator[list[Tensor]]:
        """The features of each batch, which are stored on the way."""
        twin, store, data = self.twin, self.store, self.run.data

        def compute(ids: list[int]) -> list[Tensor]:
            batch = data.batch(ids, self.run.device)
            return self._rows(twin, batch.audio, batch.lengths)

        answers = hardware.side_by_side(partial(blobs.in_halves_if_need_be, compute), batches, self.run.device)
        for ids, rows in zip(batches, answers, strict=True):
            for i, row in zip(ids, rows, strict=True):
                store.write(data.digest(i), row)
                self._keep(i, row)
            yield rows

    def _rows(self, twin: nn.Module, audio: Tensor, lengths: Tensor) -> list[Tensor]:
        with torch.no_grad(), hardware.autocast(self.run.device, self.precision):
            frames, lengths = self.compute(twin, audio, lengths)
        rows = [row[:length].clone() for row, length in zip(frames.half().cpu(), lengths, strict=True)]
        if not all(row.isfinite().all() for row in rows):
            raise InputError(f"{self.run.cfg.init}: its features are not finite; try --cache-precision fp32")
        return rows

    def _check_memory(self) -> None:
        """Mapped fp32 weights can be dropped and read again, so in int8 only their quantised copy counts."""
        if self.run.device.type != "cpu":
            return
        n_bytes = sum(weight.nbytes for weight in self.network.parameters())
        needed = _WORKING_BYTES + (n_bytes / 4 if self.precision == "int8" else n_bytes)
        if needed > (free := hardware.memory_bytes()):
            raise InputError(
                f"{self.run.cfg.init} needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB "
                "is free; close other programs, or choose a smaller encoder such as openai/whisper-small"
            )

    def _forecast(self, n_bytes: float, seconds: float) -> None:
        folder = self.store.folder
        self.store.trim(room_bytes=n_bytes)
        folder.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(folder).free
        if n_bytes > free_bytes:
            raise InputError(
                f"{folder}: the features need {n_bytes / 1e9:.2f} GB, and {free_bytes / 1e9:.2f} GB is free; "
                "make room, or set NANOAUDIO_CACHE to a folder on another disk"
            )
        self.run.say(f"that takes about {seconds / 60:.1f} minutes, and {n_bytes / 1e9:.2f} GB in {folder}")
