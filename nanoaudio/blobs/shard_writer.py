"""Fill a new blob's shards."""

import os
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from nanoaudio.blobs import shards
from nanoaudio.storage import write_error


class Place(NamedTuple):
    shard: int
    offset: int  # in samples
    length: int


def _sync_and_close(file: BinaryIO) -> None:
    with file:
        os.fsync(file.fileno())


class ShardWriter:
    """Fills one shard after another, from any thread. Their names are new, so an earlier blob stays whole."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names: list[str] = []
        self.sizes: list[int] = []  # in samples
        self._tag = secrets.token_hex(4)
        self._file: BinaryIO | None = None
        self._turn = threading.Lock()
        self._disk = ThreadPoolExecutor(1)  # decoding goes on while a full shard is synced
        self._syncs: list[Future[None]] = []

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_error(self.folder, error) from error

    def append(self, samples: np.ndarray) -> Place:
        with self._turn, self._naming_faults():
            if self._file is None or self.sizes[-1] + len(samples) > shards.SHARD_SAMPLES:
                self.end()
                self.names.append(f"audio-{self._tag}-{len(self.names):05}.pcm")
                self.sizes.append(0)
                self._file = open(self.folder / self.names[-1], "xb")
            self._file.write(samples.data)
            place = Place(len(self.names) - 1, self.sizes[-1], len(samples))
            self.sizes[-1] += len(samples)
            return place

    def end(self) -> None:
        """End the shard in hand. It can now be read, though it may not be on the disk yet."""
        if self._file:
            with self._naming_faults():
                self._file.flush()
            self._syncs.append(self._disk.submit(_sync_and_close, self._file))
        self._file = None

    def wait_for_disk(self) -> None:
        with self._naming_faults():
            for sync in self._syncs:
                sync.result()

    def close(self) -> None:
        """Let go of the files, finished or not."""
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._disk.shutdown()
