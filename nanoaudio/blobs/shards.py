"""The files that hold a blob's samples: 16-bit and little-endian, end to end, with no header."""

import os
import re
from pathlib import Path

import torch
from torch import Tensor

from nanoaudio.console import MEMORY_FIX, InputError, OutOfMemory, is_out_of_memory

SHARD_SAMPLES = 1 << 25  # 64 MB, 35 minutes
SHARD_NAME = re.compile(r"audio-[0-9a-f]{8}-\d{5,}\.(pcm|pt)")  # format 1 wrote them with torch.save
REBUILD = "copy the blob again, or run preprocess.py again"


def map_shard(path: Path, n_samples: int) -> Tensor:
    if not path.is_file():
        raise InputError(f"{path}: no such file; {REBUILD}")
    with open(path, "rb") as file:  # torch's own error would not tell a lack of permission from damage
        if file.seek(0, os.SEEK_END) < 2 * n_samples:
            raise InputError(f"{path}: damaged, for it is cut short; {REBUILD}")
    try:
        return torch.from_file(str(path), shared=False, size=n_samples, dtype=torch.int16)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise OutOfMemory(f"{path}: not enough memory to open it; {MEMORY_FIX}") from error
        raise
