"""Let scoring and auditing use the features that training has cached, and keep those that they compute."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from nanoaudio import blobs, models
from nanoaudio.blobs.identity import hash_samples
from nanoaudio.checkpoints import Checkpoint
from nanoaudio.nn import hardware
from nanoaudio.nn.layers import Frames
from nanoaudio.training import feature_cache
from nanoaudio.training.feature_store import FeatureStore


class CachedEncoder:
    def __init__(self, encoder: models.Encoder, weights_digest: str, device: torch.device, precision: str) -> None:
        self.encoder = encoder
        self.compute = encoder.lower
        self.weights_digest = weights_digest
        self.device = device
        self.precision = precision
        self.store: FeatureStore | None = None  # opened at its first use

    @classmethod
    def for_model(cls, network: Any, saved: Checkpoint, device: torch.device, precision: str) -> Self | None:
        """None unless the model is a head on a large frozen encoder."""
        encoder = network.encoder
        is_large = saved.get("n_frozen", 0) >= feature_cache.ON_DISK_FROM_PARAMETERS
        if not (encoder.has_frozen_bottom and is_large):
            return None
        return cls(encoder, saved["frozen"].removeprefix("frozen-").removesuffix(".pt"), device, precision)

    def _rows(self, clips: list[Tensor]) -> list[Tensor]:
        with torch.inference_mode(), hardware.autocast(self.device, self.precision):
            frames, lengths = self.compute(*blobs.pad(clips, self.device))
        return [row[:length] for row, length in zip(frames.half().cpu(), lengths, strict=True)]

    def lower(self, store: FeatureStore, audio: Tensor, lengths: Tensor) -> Frames:
        clips = [clip[:length] for clip, length in zip(audio, lengths, strict=True)]
        digests = [hash_samples(clip.cpu().numpy()).hex() for clip in clips]
        rows: list[Any] = list(map(store.read, digests))
        for batch in feature_cache.batches_of([i for i, row in enumerate(rows) if row is None], self.device):
            for i, row in zip(batch, self._rows([clips[i] for i in batch]), strict=True):
                store.write(digests[i], row)
                rows[i] = row
        x, lengths = blobs.pad(rows, self.device)
        return x.float(), lengths

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.store = self.store or FeatureStore(self.weights_digest, lambda audio: self._rows([audio[0]])[0])
        self.encoder.lower = partial(self.lower, self.store)  # type: ignore[method-assign]
        try:
            yield
        finally:
            del self.encoder.lower
