"""Remember what a frozen network makes of each clip."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nanoaudio import preprocess
from nanoaudio.layers import Frames
from nanoaudio.randomness import evaluating, seed_from


class FrozenCache:
    """In memory, within a bound. `compute` takes audio, lengths and whatever `variant` a call names.

    Clips are computed alone, in fp32, and kept in fp16, so a result is the same whether it was cached or not.
    """

    def __init__(self, network: nn.Module, compute: Callable[..., Frames], gigabytes: float) -> None:
        self.network = network
        self.compute = compute
        self.free_bytes = gigabytes * 2**30
        self.kept: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, batch: preprocess.Batch, *variant: int) -> Frames:
        clips = zip(batch.ids, batch.audio, batch.lengths, strict=True)
        rows = [self._clip(i, audio, length, variant) for i, audio, length in clips]
        x, lengths = preprocess.pad(rows, batch.audio.device)
        return x.float(), lengths

    def _clip(self, i: int, audio: Tensor, length: Tensor, variant: tuple[int, ...]) -> Tensor:
        key = (i, *variant)
        if key in self.kept:
            return self.kept[key]
        with evaluating(self.network, seed_from(*key)), torch.autocast(audio.device.type, enabled=False):
            frames, _ = self.compute(audio[None, :length], length[None], *variant)
        row = frames[0].half().cpu()
        if row.nbytes <= self.free_bytes:
            self.kept[key] = row
            self.free_bytes -= row.nbytes
        return row
