"""The files that hold a blob's samples, end to end."""

import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from nanoaudio.blobs.blob import VERSION
from nanoaudio.storage import save_tensors

SHARD_SAMPLES = 1 << 25  # 64 MB, 35 minutes


class Place(NamedTuple):
    shard: int
    offset: int  # in samples
    length: int


class ShardWriter:
    """Fills one shard after another. Their names are new, so an earlier blob in the folder stays whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tag = secrets.token_hex(4)
        self.names: list[str] = []
        self._buffer = np.empty(0, np.int16)
        self._used = 0
        self._disk = ThreadPoolExecutor(1)  # decoding goes on while the disk is busy
        self._saving: Future[None] | None = None

    def append(self, samples: np.ndarray) -> Place:
        if self._used + len(samples) > len(self._buffer):
            self._save()
            self._buffer = np.empty(max(SHARD_SAMPLES, len(samples)), np.int16)
        place = Place(len(self.names), self._used, len(samples))
        self._used += len(samples)
        self._buffer[place.offset : self._used] = samples
        return place

    def finish(self) -> None:
        """Return once every shard is on the disk."""
        self._save()
        self._wait()

    def close(self) -> None:
        self._disk.shutdown()

    def _wait(self) -> None:
        if self._saving:
            self._saving.result()

    def _save(self) -> None:
        if not self._used:
            return
        self._wait()
        self.names.append(f"audio-{self.tag}-{len(self.names):05}.pt")
        content = {"audio": torch.from_numpy(self._buffer[: self._used])}
        self._saving = self._disk.submit(save_tensors, self.folder / self.names[-1], "blob shard", VERSION, content)
        self._used = 0
