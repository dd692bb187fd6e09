"""What every decoder shares: the open file, the limits, and how much missing audio is too much."""

import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from nanoaudio.console import InputError

MAX_HOURS = 24
MAX_CHANNELS = 64
MIN_RATE = 1_000
MAX_RATE = 768_000
_HEAD_BYTES = 1024
_HARMLESS_SHARE = 0.01  # of the declared length may be missing, besides each format's own slack


class Block(NamedTuple):
    samples: np.ndarray  # (time, channels)
    rate: int


Blocks = Iterator[Block]


class Source:
    """An open recording, and what its user should be told about it."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.on_disk = not isinstance(file, io.BytesIO)
        self.size = file.seek(0, io.SEEK_END)
        self.head = self.read(0, _HEAD_BYTES)
        self.warnings: list[str] = []

    def read(self, offset: int, n_bytes: int) -> bytes:
        """Look at some bytes, without disturbing a decoder that is reading the same file."""
        position = self.file.tell()
        self.file.seek(offset)
        data = self.file.read(n_bytes)
        self.file.seek(position)
        return data


def check_limits(rate: int, channels: int, seconds: float) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise InputError(f"a sample rate of {rate} Hz is outside {MIN_RATE} to {MAX_RATE}; resample it")
    if channels > MAX_CHANNELS:
        raise InputError(f"{channels} channels are more than {MAX_CHANNELS}; mix them down")
    if seconds > MAX_HOURS * 3600:
        raise InputError(f"longer than {MAX_HOURS} hours; split it")


def check_length(source: Source, seconds: float, declared: float, slack: float) -> None:
    """Of a file that is shorter than its header says: refuse it if it has lost audio, else warn."""
    missing = declared - seconds
    if not seconds or missing > slack + _HARMLESS_SHARE * declared:
        raise InputError(f"truncated: it holds {seconds / declared:.0%} of what its header declares; copy it again")
    source.warnings.append(f"it is {missing:.3f} s shorter than its header says; read as far as it goes")
