"""A frozen encoder's features on disk: a file for each clip, which any run, rank, blob or score finds again.

A file is named after the clip's samples, and its folder after the encoder's weights and what its code makes of a test
sound. It is a zip file, and so has a checksum. One that is missing or damaged is simply computed again.
"""

import hashlib
import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nanoaudio import SAMPLE_RATE, cache_folder, storage
from nanoaudio.console import InputError

_TRIM_EVERY_BYTES = 1e8
_TEST_SECONDS = 13  # longer than a passage, so that it shows any edit that a passage would
TEST_SOUND = 40 * "0"  # stands for its digest


def test_sound() -> Tensor:
    """A rising buzz in bursts, over faint noise."""
    t = torch.arange(_TEST_SECONDS * SAMPLE_RATE) / SAMPLE_RATE
    buzz = (100 * t + 6 * t**2).frac() - 0.5
    noise = torch.rand(len(t), generator=torch.Generator().manual_seed(0)) - 0.5
    return 0.5 * buzz * torch.sin(3 * math.pi * t) ** 2 + 0.01 * noise


class FeatureStore:
    def __init__(self, identity: bytes) -> None:
        self.folder = cache_folder.root() / "features" / hashlib.sha1(identity).hexdigest()[:16]
        self.in_use: set[Path] = set()  # by this job
        self.holds_on = True  # to those, even beyond the cache's bound, as training must
        self.n_unchecked_bytes = math.inf  # written since the last trim

    def path(self, digest: str) -> Path:
        return self.folder / f"{digest}.npz"

    def read(self, digest: str) -> Tensor | None:
        path = self.path(digest)
        try:
            with open(path, "rb") as file:
                frames = np.load(file, allow_pickle=False)["frames"]
        except Exception:  # a damaged archive can fail in any way
            return None
        if path not in self.in_use:
            self.in_use.add(path)
            cache_folder.note_use(path)
        return torch.from_numpy(frames)

    def write(self, digest: str, frames: Tensor) -> None:
        """A cache that cannot be written only costs time, so that is no error."""
        path = self.path(digest)
        self.in_use.add(path)
        self.n_unchecked_bytes += frames.nbytes
        if self.n_unchecked_bytes > _TRIM_EVERY_BYTES:
            self.trim()
        with suppress(OSError, InputError):
            self.folder.mkdir(parents=True, exist_ok=True)
            with storage.replacing(path) as file:
                np.savez(file, frames=frames.numpy())

    def trim(self, room_bytes: float = 0) -> None:
        self.n_unchecked_bytes = 0
        cache_folder.trim(set(self.in_use) if self.holds_on else (), room_bytes)  # other threads add to it
