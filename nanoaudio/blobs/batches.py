"""Which clips make a batch, and how they reach a device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoaudio.console import is_out_of_memory


@dataclass
class Batch:
    """B clips. Lengths stay on the CPU, so that shapes are known without waiting for a GPU."""

    ids: list[int]
    audio: Tensor  # (B, samples), zero beyond each length
    lengths: Tensor  # (B,)
    texts: list[str]


def send(x: Tensor, device: torch.device | str) -> Tensor:
    """Copy to a device; to CUDA, without waiting for it, which is only possible from pinned memory."""
    to_cuda = torch.device(device).type == "cuda"
    if to_cuda and x.is_cpu:
        x = x.contiguous().pin_memory()
    return x.to(device, non_blocking=to_cuda)


def pad_samples(clips: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    """As pad, for audio in arrays. It is copied just once on its way to a GPU."""
    lengths = torch.tensor([len(clip) for clip in clips])
    padded = torch.empty(len(clips), int(lengths.max()), pin_memory=device.type == "cuda")
    for row, clip in zip(padded.numpy(), clips, strict=True):
        row[: len(clip)] = clip
        row[len(clip) :] = 0
    return send(padded, device), lengths


def in_halves_if_need_be(compute: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
    """compute(items), which gives a result for each. A batch that runs out of memory is divided."""
    try:
        return compute(items)
    except (RuntimeError, MemoryError) as error:
        if len(items) == 1 or not is_out_of_memory(error):
            raise
    half = len(items) // 2  # out here, the failed attempt's tensors have been freed
    return in_halves_if_need_be(compute, items[:half]) + in_halves_if_need_be(compute, items[half:])


def pad(clips: Sequence[Tensor], device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """Stack sequences of any lengths on a device. Returns them and their lengths."""
    padded = torch.nn.utils.rnn.pad_sequence(list(clips), batch_first=True)
    lengths = torch.tensor([len(clip) for clip in clips])
    return send(padded, device), lengths


def group(lengths: np.ndarray, budget: float) -> list[np.ndarray]:
    """Indices in groups of like length, longest first, each within `budget` once padded (or a single item)."""
    remaining = np.argsort(-lengths, kind="stable")
    groups = []
    while len(remaining):
        longest = max(1, lengths[remaining[0]])
        size = max(1, int(budget // longest))
        groups.append(remaining[:size])
        remaining = remaining[size:]
    return groups


class Plan:
    """Which clips each step trains on: a pure function of seed and step, whatever the number of ranks."""

    JITTER = 1.1  # lengths are blurred this much before sorting, so that batches differ between epochs
    MEMORY_EXPONENT = 1.2  # with attention, memory grows a little faster than length

    def __init__(self, ids: Sequence[int], lengths: np.ndarray, batch_samples: float, seed: int) -> None:
        self.ids = np.array(ids)
        self.lengths = lengths
        self.seed = seed
        self.sizes = [len(members) for members in group(lengths * self.JITTER, batch_samples)]
        self._latest: dict[int, list[np.ndarray]] = {}  # one epoch's batches, by its number

    def __len__(self) -> int:
        """Steps in an epoch."""
        return len(self.sizes)

    def __getitem__(self, step: int) -> list[int]:
        epoch, position = divmod(step, len(self))
        batches = self._latest.get(epoch) or self._deal(epoch)
        self._latest = {epoch: batches}
        return self.ids[batches[position]].tolist()

    def _deal(self, epoch: int) -> list[np.ndarray]:
        rng = np.random.default_rng([self.seed, epoch])
        blurred = self.lengths * rng.uniform(1, self.JITTER, len(self.lengths))
        longest_first = np.argsort(-blurred)
        batches = np.split(longest_first, np.cumsum(self.sizes)[:-1])
        batches = [batches[i] for i in rng.permutation(len(batches))]
        if epoch == 0:  # the largest goes first: better to run out of memory at once
            largest = int(np.argmax([self._memory(members) for members in batches]))
            batches.insert(0, batches.pop(largest))
        return batches

    def _memory(self, members: np.ndarray) -> float:
        return len(members) * self.lengths[members].max() ** self.MEMORY_EXPONENT
