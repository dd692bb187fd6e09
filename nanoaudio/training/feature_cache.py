"""Remember what a frozen network makes of each clip: in memory if it is small, and on disk if it is large."""

import copy
import math
import shutil
import time
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor

from nanoaudio import SAMPLE_RATE, blobs, checkpoints
from nanoaudio.console import InputError, progress_bar
from nanoaudio.nn import hardware, precisions
from nanoaudio.nn.layers import Frames
from nanoaudio.nn.randomness import evaluating, seed_from
from nanoaudio.training import ranks
from nanoaudio.training.feature_store import TEST_SOUND, FeatureStore, test_sound
from nanoaudio.training.run import Run

Compute = Callable[..., Frames]

ON_DISK_FROM_PARAMETERS = 2e7  # a smaller network is quicker to run again
_GPU_BATCH_SHARE = 1 / 8  # of what a recogniser takes at once: these encoders are larger
_WORKING_BYTES = 1.2e9  # torch itself, and a batch on its way through the network


class FeatureCache:
    """Each clip's frames by its key: in memory up to `n_bytes`, and on disk too if the weights have an `identity`.

    compute(audio, lengths, first key) makes what is missing. It is rounded to fp16, so caching changes no result.
    """

    def __init__(self, compute: Compute, device: torch.device, precision: str, n_bytes: float, identity: str) -> None:
        self.compute = compute
        self.device = device
        self.precision = precision
        self.free_bytes = n_bytes
        self.identity = identity
        self.making = ""  # all else that decides the frames, if it is known; the test sound is then heard only once
        self.kept: dict[Any, Tensor] = {}
        self.seconds_filling = 0.0

    @cached_property
    def store(self) -> FeatureStore:
        """It is named after the frames of a test sound, so an edit that changes those changes the folder."""
        answers = FeatureStore(f"{self.identity} {self.making}".encode())
        answer = answers.read(TEST_SOUND) if self.making else None
        if answer is None:
            with hardware.using_threads(1):  # threads may round differently
                (answer,) = self.rows(*blobs.pad([test_sound()], self.device))
            if self.making:
                answers.write(TEST_SOUND, answer)
        return FeatureStore(f"{self.identity} {tuple(answer.shape)}".encode() + answer.numpy().tobytes())

    def rows(self, audio: Tensor, lengths: Tensor, key: Any = None) -> list[Tensor]:
        with torch.no_grad(), hardware.autocast(self.device, self.precision):
            frames, lengths = self.compute(audio, lengths, key)
        rows = [row[:length].clone() for row, length in zip(frames.half().cpu(), lengths, strict=True)]
        if not all(row.isfinite().all() for row in rows):
            raise InputError("the frozen encoder's output is not finite; check its weights, or compute in fp32")
        return rows

    def find(self, key: Any) -> Tensor | None:
        if key in self.kept or not self.identity:
            return self.kept.get(key)
        row = self.store.read(key)
        if row is not None:
            self._keep(key, row)
        return row

    def _keep(self, key: Any, row: Tensor) -> None:
        if row.nbytes <= self.free_bytes:
            self.kept[key] = row
            self.free_bytes -= row.nbytes

    def add(self, audio: Tensor, lengths: Tensor, keys: list[Any]) -> list[Tensor]:
        started = time.monotonic()
        rows = self.rows(audio[:, : int(lengths.max())], lengths, keys[0])
        for key, row in zip(keys, rows, strict=True):
            self._keep(key, row)
            if self.identity:
                self.store.write(key, row)
        if keys[-1] in self.kept:
            self.seconds_filling += time.monotonic() - started
        return rows

    def __call__(self, audio: Tensor, lengths: Tensor, keys: list[Any]) -> Frames:
        """One clip would leave a GPU idle. On a CPU each is computed alone, so that a resumed run is exact."""
        rows: list[Any] = list(map(self.find, keys))
        missing = [i for i, row in enumerate(rows) if row is None]
        for places in [missing] if missing and not audio.is_cpu else [[i] for i in missing]:
            added = self.add(audio[places], lengths[places], [keys[i] for i in places])
            for i, row in zip(places, added, strict=True):
                rows[i] = row
        x, lengths = blobs.pad(rows, self.device)
        return x.float(), lengths


def frozen_features(
    run: Run,
    network: Any,
    compute: Compute,
    ids: Sequence[int],
    n_variants: int = 1,
    settings: str = "",
    only_heavy_part: bool = False,
) -> Compute:
    """A function from a batch, and any variant, to compute(network, audio, lengths, variant). Call it after run.resume.

    The cache notices any change that shows on its test sound. `settings` names those that show only on longer clips.
    """
    cfg = run.cfg
    frozen = checkpoints.frozen_weights(network)
    if only_heavy_part:  # `compute` uses no other
        heavy = {weight.data_ptr() for weight in network.encoder.heavy_part().parameters()}
        frozen = {key: weight for key, weight in frozen.items() if weight.data_ptr() in heavy}
    is_large = sum(weight.numel() for weight in frozen.values()) >= ON_DISK_FROM_PARAMETERS and n_variants == 1
    twin = cache(partial(_twin, run, network))
    digest_of = cache(run.data.digest)

    def with_the_twin(audio: Tensor, lengths: Tensor, _: str) -> Frames:
        return compute(twin(), audio, lengths)

    def with_a_seed(audio: Tensor, lengths: Tensor, key: tuple[int, ...]) -> Frames:
        with evaluating(network, seed_from(*key)):
            return compute(network, audio, lengths, *key[1:])

    def features(batch: blobs.Batch, *variant: int) -> Frames:
        if batch.lengths.tolist() != run.data.lengths[batch.ids].tolist():
            raise InputError("frozen_features keeps whole clips, and these are cropped; compute their features afresh")
        keys = [digest_of(i) if is_large else (i, *variant) for i in batch.ids]
        return kept(batch.audio, batch.lengths, keys)

    n_bytes = min(cfg.cache_gb * 2**30, hardware.memory_bytes() / 8) if is_large else cfg.cache_gb * 2**30
    identity = checkpoints.digest(frozen) + settings if is_large else ""
    kept = FeatureCache(with_the_twin if is_large else with_a_seed, run.device, cfg.cache_precision, n_bytes, identity)
    if not is_large:
        run.pacer.caches[kept] = n_variants * len(ids) / run.world
    elif run.first_step < cfg.steps:
        _fill(run, kept, ids[run.rank :: run.world])
        ranks.wait_for_all()
        _fill(run, kept, ids if run.world > 1 else [])  # another machine's share is not on this one's disk
        kept.store.trim()
        twin.cache_clear()  # it is large, and seldom needed again
        hardware.give_memory_back()
    return features


def _twin(run: Run, network: Any) -> Any:
    """The network as it computes features. It shares the weights, and may be quantised."""
    n_bytes = sum(weight.nbytes for weight in network.parameters())
    needed = _WORKING_BYTES + (n_bytes / 4 if run.cfg.cache_precision == "int8" else n_bytes)  # the rest is mapped
    if run.device.type == "cpu" and needed > (free := hardware.memory_bytes()):
        raise InputError(
            f"{run.cfg.init} needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB "
            "is free; close other programs, or choose a smaller encoder such as openai/whisper-small"
        )
    weights = {id(weight): weight for weight in network.parameters()}
    with torch.random.fork_rng(devices=[]), torch.autocast(run.device.type, enabled=False):
        twin = copy.deepcopy(network, weights).eval()
        precisions.apply(twin, run.device, run.cfg.cache_precision)
    return twin


def _fill(run: Run, kept: FeatureCache, ids: Sequence[int]) -> None:
    """Compute whatever is missing or damaged, on all the cores."""
    data = run.data
    missing = [i for i in ids if kept.find(data.digest(i)) is None]
    if not missing:
        return
    batch_seconds = 0 if run.device.type == "cpu" else _GPU_BATCH_SHARE * hardware.batch_seconds(run.device)
    groups = blobs.group(data.lengths[missing], batch_seconds * SAMPLE_RATE)
    batches = [[missing[k] for k in members] for members in groups]

    def add(ids: list[int]) -> list[Tensor]:
        batch = data.batch(ids, run.device)
        return kept.add(batch.audio, batch.lengths, list(map(data.digest, ids)))

    seconds = [math.ceil(data.lengths[ids].sum() / SAMPLE_RATE) for ids in batches]
    added = hardware.side_by_side(partial(blobs.in_halves_if_need_be, add), batches, run.device)
    with progress_bar("seconds heard", sum(seconds), hidden=run.rank > 0) as bar:
        for number, rows in enumerate(added):
            if number == 0:
                share = data.lengths[batches[0]].sum() / data.lengths[missing].sum()
                _make_room(run, kept.store, sum(row.nbytes for row in rows) / share)
            bar.update(seconds[number])


def _make_room(run: Run, store: FeatureStore, n_bytes: float) -> None:
    store.trim(room_bytes=n_bytes)
    store.folder.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(store.folder).free
    if n_bytes > free_bytes:
        raise InputError(
            f"{store.folder}: the features need {n_bytes / 1e9:.2f} GB, and {free_bytes / 1e9:.2f} GB is free; "
            "make room, or set NANOAUDIO_CACHE to a folder on another disk"
        )
    run.say("first the encoder hears all the audio, once")
    run.say(f"its features take {n_bytes / 1e9:.2f} GB in {store.folder}, which you may delete later")
