"""Read a blob: a folder of audio shards, and the index that says where each clip lies and what it says."""

import copy
import json
import os
import shlex
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoaudio import SAMPLE_RATE
from nanoaudio.alphabet import Rules
from nanoaudio.blobs import format1, identity, nonspeech
from nanoaudio.blobs.batches import Batch, pad, send
from nanoaudio.blobs.identity import FULL_SCALE, Sound, hash_samples
from nanoaudio.blobs.passages import passages
from nanoaudio.blobs.shards import REBUILD, SHARD_NAME, map_shard
from nanoaudio.console import InputError
from nanoaudio.storage import load_tensors

VERSION = 2
INDEX = "index.pt"
MANIFEST = "manifest.jsonl"
_HOW_TO_GET = {
    "train": "if its sources are held-out sets and you want to train on them, give preprocess.py --ignore-splits",
    "val": "preprocess more audio that was transcribed without a draft, or give preprocess.py --val",
}


def _looks_like_a_source(path: Path) -> bool:
    """A file, or a folder that holds things but no shards: advice must not send a blob there."""
    if not path.is_dir():
        return path.exists()
    names = os.listdir(path)
    is_empty = all(name.startswith(".") for name in names)
    return not is_empty and not any(map(SHARD_NAME.fullmatch, names))


def read_index(folder: Path) -> dict[str, Any]:
    fix = f"make the blob with: python preprocess.py SOURCE --out {shlex.quote(str(folder))}"
    if not (folder / INDEX).exists() and _looks_like_a_source(folder):
        fix = f"if that is your data, first run: python preprocess.py {shlex.quote(str(folder))} --out data/NAME"
    return copy.deepcopy(load_tensors(folder / INDEX, "blob", VERSION, fix))  # off the file, which may be copied over


def open_blob(folder: Path) -> "Blob":
    return Blob(folder, read_index(folder))


def _crop(clip: Tensor, max_samples: int) -> Tensor:
    n_starts = max(1, len(clip) - max_samples + 1)
    start = int(torch.randint(n_starts, ()))
    return clip[start : start + max_samples]


class Blob:
    """A preprocessed folder. The audio is mapped, not read, so that ranks share one copy. It never changes."""

    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        labels = json.loads(index["labels"].numpy().tobytes())
        self.folder = folder
        self.kind: str = index["kind"]  # speech, captions or audio
        self.rules: Rules = index["rules"]
        self.fingerprint: str = index["fingerprint"]
        self.tier: str = index.get("tier", "")  # the usual name of the ELAN or Praat tier that its text is from
        self.texts: list[list[str]] = labels["texts"]
        self.splits: list[str] = labels["splits"]
        self._places = index["places"].numpy()  # a row for each clip: shard, offset, length
        self.lengths: np.ndarray = self._places[:, 2]  # in samples
        self._index = index
        self._paths = [folder / name for name in index["shards"]]
        self.has_sounds = "sounds" in index  # if so, no audio is in two of its splits
        self._is_format1 = "digests" not in index
        self.parts: dict[int, list[int]] = {}  # the clips of each passage; none for a synthetic sound
        self._synthetic: dict[int, Tensor] = {}
        self._checked = np.zeros(len(self), bool)
        self._ahead: dict[tuple[int, ...], Future[Tensor]] = {}  # padded samples, by the ids of a batch to come
        if self._is_format1:
            self._archives = [format1.Shard(path) for path in self._paths]
            self._shards = [archive.samples for archive in self._archives]
        else:
            self._shards = list(map(map_shard, self._paths, index["shard_sizes"]))

    def __len__(self) -> int:
        return len(self.lengths)

    def _samples(self, i: int) -> Tensor:
        """A clip as it is stored. Its first reading checks it, when it has to come from the disk anyway."""
        if i in self._synthetic:
            return self._synthetic[i]
        if i in self.parts:
            return torch.cat([self._samples(part) for part in self.parts[i]])
        shard, offset, length = self._places[i]
        samples = self._shards[shard][offset : offset + length]
        if not self._checked[i]:
            if self._is_format1:
                is_sound = self._archives[shard].is_sound()
            else:
                is_sound = hash_samples(samples.numpy()).hex() == self.digest(i)
            if not is_sound:
                raise InputError(f"{self._paths[shard]}: damaged, for its samples have changed; {REBUILD}")
            self._checked[i] = True
        return samples

    def audio(self, i: int) -> Tensor:
        return self._samples(i) / FULL_SCALE

    def digest(self, i: int) -> str:
        """A hash of a clip's samples: the same in any blob that holds them, whatever its text or split."""
        if self._is_format1 or i in self.parts:
            return hash_samples(self._samples(i).numpy()).hex()
        return self._index["digests"][i].numpy().tobytes().hex()

    @cached_property
    def _sounds(self) -> list[Sound]:
        return identity.unpack(self._index["sounds"])

    def sound(self, i: int) -> Sound:
        """A clip's identity. Blobs of version 0.2 and before do not hold it, and do not know their recordings."""
        if self.has_sounds:
            return self._sounds[i]
        return Sound(
            identity.shorten(bytes.fromhex(self.digest(i))), identity.UNKNOWN_RECORDING, 0, int(self.lengths[i])
        )

    def origins(self) -> list[dict[str, Any]]:
        """Where each clip came from, and who wrote its text. No edit of the manifest changes it."""
        if self._is_format1:
            texts = [self.text(i) for i in range(len(self))]
            return format1.origins(self.folder / MANIFEST, texts, self.splits, self.lengths.tolist())
        origins = json.loads(self._index["origins"].numpy().tobytes())
        for i in self._index.get("corrected", torch.zeros(0)).tolist():
            origins[i]["corrected"] = True
        return origins

    def _extended(self, parts: list[list[int]], lengths: list[int], gap: str = "") -> tuple["Blob", list[int]]:
        """A new blob with further clips, which are in no split, and their ids."""
        ids = list(range(len(self), len(self) + len(parts)))
        blob = copy.copy(self)
        blob.parts = self.parts | dict(zip(ids, parts, strict=True))
        blob.texts = self.texts + [[gap.join(map(self.text, clips))] for clips in parts]
        blob.splits = self.splits + [""] * len(ids)
        blob.lengths = np.append(self.lengths, np.array(lengths, int))
        return blob, ids

    def with_passages(self, ids: Sequence[int], max_seconds: float, gap: str) -> tuple["Blob", list[int]]:
        """A blob in which neighbours among these clips are also joined into passages, and ids for the same audio."""
        if not max_seconds or not self.has_sounds:
            return self, list(ids)
        runs = [[ids[k] for k in run] for run in passages([self.sound(i) for i in ids], max_seconds)]
        joined = [run for run in runs if len(run) > 1]
        blob, new_ids = self._extended(joined, [self.lengths[run].sum() for run in joined], gap)
        return blob, [run[0] for run in runs if len(run) == 1] + new_ids

    def with_nonspeech(self, seconds: float) -> tuple["Blob", list[int]]:
        """A blob that also has synthetic sounds with no words in them, and their ids."""
        sounds = list(map(torch.from_numpy, nonspeech.sounds(seconds)))
        blob, ids = self._extended([[] for _ in sounds], list(map(len, sounds)))
        blob._synthetic = self._synthetic | dict(zip(ids, sounds, strict=True))
        return blob, ids

    def unjoined(self, ids: Sequence[int]) -> list[int]:
        """The clips that these clips and passages are made of."""
        return [part for i in ids for part in self.parts.get(i, [i])]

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
            raise InputError(
                f"{self.folder} has no {name} clips; {_HOW_TO_GET.get(name, 'preprocess a source with some')}"
            )
        return ids

    def batch(self, ids: Sequence[int], device: torch.device | str = "cpu", max_samples: int | None = None) -> Batch:
        """Pad clips into a batch. Those longer than `max_samples` are cropped at random."""
        ahead = self._ahead.pop(tuple(ids), None)
        padded = ahead.result() if ahead else None
        clips = [self._samples(i) for i in ids]
        if max_samples:
            clips = [_crop(clip, max_samples) for clip in clips]
        lengths = torch.tensor([len(clip) for clip in clips])
        longest = self.lengths[list(ids)].max()
        if padded is None or not padded.shape[1] == lengths.max() == longest:  # the thread draws no crops
            padded = pad(clips)[0]
        audio = send(padded, device) / FULL_SCALE  # they travel in 16 bits
        return Batch(list(ids), audio, lengths, [self.text(i) for i in ids])

    def prefetch(self, ids: Sequence[int], max_samples: int | None = None, pinned: bool = False) -> None:
        """Read, check and pad a batch in a thread, for the next call of batch(). It changes no result."""

        def read() -> Tensor:
            padded = pad([self._samples(i)[:max_samples] for i in ids])[0]
            return padded.pin_memory() if pinned else padded

        if ids:
            reader = ThreadPoolExecutor(1)
            self._ahead = {tuple(ids): reader.submit(read)}
            reader.shutdown(wait=False)
