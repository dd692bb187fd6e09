"""Read a blob: a folder of audio shards, and the index that says where each clip lies and what it says."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoaudio.alphabet import Rules
from nanoaudio.audiofiles import SAMPLE_RATE
from nanoaudio.blobs.batches import Batch, pad
from nanoaudio.console import InputError
from nanoaudio.storage import load_tensors

VERSION = 1
INDEX = "index.pt"
FULL_SCALE = 32768  # of 16-bit samples


def read_index(folder: Path) -> dict[str, Any]:
    out = "data/NAME" if folder.is_file() else folder
    return load_tensors(folder / INDEX, "blob", VERSION, f"make the blob with: python preprocess.py SOURCE --out {out}")


def open_blob(folder: Path) -> "Blob":
    return Blob(folder, read_index(folder))


def _crop(clip: Tensor, max_samples: int) -> Tensor:
    n_starts = max(1, len(clip) - max_samples + 1)
    start = int(torch.randint(n_starts, ()))
    return clip[start : start + max_samples]


class Blob:
    """A preprocessed folder. The audio is mapped, not read, so that ranks share one copy."""

    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        labels = json.loads(index["labels"].numpy().tobytes())
        self.folder = folder
        self.kind: str = index["kind"]  # speech, captions or audio
        self.rules: Rules = index["rules"]
        self.fingerprint: str = index["fingerprint"]
        self.texts: list[list[str]] = labels["texts"]
        self.splits: list[str] = labels["splits"]
        self._places = index["places"].numpy()  # a row for each clip: shard, offset, length
        self.lengths: np.ndarray = self._places[:, 2]  # in samples
        self._shards = [
            load_tensors(folder / name, "blob shard", VERSION, "run preprocess.py again", verify=False)["audio"]
            for name in index["shards"]
        ]

    def __len__(self) -> int:
        return len(self.lengths)

    def audio(self, i: int) -> Tensor:
        shard, offset, length = self._places[i]
        return self._shards[shard][offset : offset + length] / FULL_SCALE

    def text(self, i: int) -> str:
        """The transcript, the first caption, or nothing."""
        return "".join(self.texts[i][:1])

    def hours(self, ids: Sequence[int]) -> float:
        return float(self.lengths[list(ids)].sum()) / SAMPLE_RATE / 3600

    def split(self, name: str, kind: str | None = None) -> list[int]:
        """The ids of a split. With a `kind`, "speech" or "captions", only those that have such text."""
        if kind and kind != self.kind:
            raise InputError(
                f"{self.folder} holds {self.kind}, and this script needs {kind}; give preprocess.py a source "
                f"with text, and --kind {kind} if it mistakes what the text is"
            )
        ids = [i for i, split in enumerate(self.splits) if split == name]
        if kind:
            ids = [i for i in ids if self.texts[i]]
        if not ids:
            raise InputError(f"{self.folder} has no {name} clips; preprocess more audio, or give preprocess.py --val")
        return ids

    def batch(self, ids: Sequence[int], device: torch.device | str = "cpu", max_samples: int | None = None) -> Batch:
        """Pad clips into a batch. Those longer than `max_samples` are cropped at random."""
        clips = [self.audio(i) for i in ids]
        if max_samples:
            clips = [_crop(clip, max_samples) for clip in clips]
        audio, lengths = pad(clips, device)
        return Batch(list(ids), audio, lengths, [self.text(i) for i in ids])
