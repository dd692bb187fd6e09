"""Read a blob: a folder of audio shards, and the index that says where each clip lies and what it says."""

import copy
import json
import os
import re
import shlex
import sys
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoaudio import SAMPLE_RATE
from nanoaudio.alphabet import Rules
from nanoaudio.blobs import format1, identity, nonspeech
from nanoaudio.blobs.batches import Batch, pad, send
from nanoaudio.blobs.identity import FULL_SCALE, Sound, Sounds, hash_samples
from nanoaudio.blobs.passages import passages
from nanoaudio.blobs.shards import REBUILD, SHARD_NAME, map_shard
from nanoaudio.console import InputError
from nanoaudio.storage import load_tensors

VERSION = 3  # only its text rules are new since 2
INDEX = "index.pt"
MANIFEST = "manifest.jsonl"
_SHARED_FROM_BYTES = 16_000_000  # a larger index is mapped, and so shared by the ranks
_MOST_MAPPED_SHARDS = 8192  # Linux lets a process map 65,530 things, and a run opens its data more than once
_JSON_STRINGS = re.compile(rb'\[(?:"(?:[^"\\]++|\\.)*+",? ?)*+\]')  # a list of them
_parse = json.JSONDecoder().raw_decode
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
    index = load_tensors(folder / INDEX, "blob", VERSION, fix)
    is_small = (folder / INDEX).stat().st_size < _SHARED_FROM_BYTES
    return copy.deepcopy(index) if is_small else index  # off the file, which may be copied over


def open_blob(*folders: Path) -> "Blob":
    """Several folders make one corpus."""
    first, *others = [(folder, read_index(folder)) for folder in folders]
    return Blob(*first, others)


def _crop(clip: Tensor, max_samples: int) -> Tensor:
    n_starts = max(1, len(clip) - max_samples + 1)
    start = int(torch.randint(n_starts, ()))
    return clip[start : start + max_samples]


class _Chain(Sequence[Any]):
    """Sequences end to end, with no copy."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts
        self.starts = [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, i: int) -> tuple[Any, int]:
        i = i + len(self) if i < 0 else i
        number = bisect_right(self.starts, i) - 1
        return self.parts[number], i - self.starts[number]

    def __getitem__(self, i: Any) -> Any:
        part, place = self.locate(i)
        return part[place]


class _Folder:
    """The clips that one run of preprocess.py stored. As a sequence it gives their texts, parsed only when read."""

    def __init__(self, path: Path, index: dict[str, Any], n_mapped: int) -> None:
        """Shards beyond the first `n_mapped` are mapped anew for each clip."""
        self.path = path
        self.index = index
        self.places = index["places"].numpy()  # a row for each clip: shard, offset, length
        self.is_format1 = "digests" not in index
        self._labels = index["labels"].numpy().data
        self._checked = np.full(len(self), self.is_format1)  # a shard of that is checked whole, when it is first read
        n_mapped = 0 if self.is_format1 else min(n_mapped, len(index["shards"]))
        self._shards = {shard: self._map(shard) for shard in range(n_mapped)}

    def __len__(self) -> int:
        return len(self.places)

    def _map(self, shard: int) -> Tensor:
        file = self.path / self.index["shards"][shard]
        if self.is_format1:
            self._shards[shard] = load_tensors(file, "blob shard", 1, REBUILD, permanent=True)["audio"]
            return self._shards[shard]
        return map_shard(file, self.index["shard_sizes"][shard])

    @cached_property
    def spans(self) -> Any:
        """The start and end of each list of strings in the labels' JSON: each clip's texts, then all the splits."""
        found = _JSON_STRINGS.finditer(self._labels)
        return np.fromiter((match.span() for match in found), (np.int64, 2)).data  # quick to read one by one

    def __getitem__(self, i: int) -> list[str]:
        return _parse(str(self._labels[self.spans[i, 0] : self.spans[i, 1]], "utf-8"))[0]

    def samples(self, i: int) -> Tensor:
        """A clip's first reading checks it, when it has to come from the disk anyway."""
        shard, offset, length = self.places[i]
        samples = (self._shards[shard] if shard in self._shards else self._map(shard))[offset : offset + length]
        if not self._checked[i] and hash_samples(samples.numpy()) != self.digest(i):
            file = self.path / self.index["shards"][shard]
            raise InputError(f"{file}: damaged, for its samples have changed; {REBUILD}")
        self._checked[i] = True
        return samples

    def digest(self, i: int) -> bytes:
        return hash_samples(self.samples(i).numpy()) if self.is_format1 else self.index["digests"][i].numpy().tobytes()

    def sounds(self, ids: np.ndarray) -> np.ndarray:
        """Blobs of version 0.2 and before do not hold their clips' identities, and do not know their recordings."""
        if "sounds" in self.index:
            return identity.unpack(self.index["sounds"])[ids]
        unknown = identity.UNKNOWN_RECORDING
        return Sounds(Sound(identity.shorten(self.digest(i)), unknown, 0, self.places[i, 2]) for i in ids).rows


class Blob:
    """One or more preprocessed folders. They are mapped, not read, so that ranks share one copy. It never changes."""

    def __init__(self, folder: Path, index: dict[str, Any], others: Sequence[tuple[Path, dict[str, Any]]] = ()) -> None:
        n_mapped = _MOST_MAPPED_SHARDS // (1 + len(others))
        self._folders = [_Folder(*each, n_mapped) for each in [(folder, index), *others]]
        self._stored = _Chain(self._folders)
        self.texts: Sequence[list[str]] = self._stored
        self.folder = folder  # the first
        self.kind: str = index["kind"]  # speech, captions or audio
        self.tier: str = index.get("tier", "")  # the usual name of the ELAN or Praat tier that its text is from
        self.speakers = frozenset(name for each in self._folders for name in each.index.get("speakers", ()))
        fingerprints = [each.index["fingerprint"] for each in self._folders]
        if len(set(fingerprints)) < len(fingerprints):
            raise InputError("two of --data hold the same clips; give each blob once")
        self.fingerprint = "+".join(fingerprints)
        self.lengths = np.concatenate([each.places[:, 2] for each in self._folders])  # in samples
        self.has_splits_apart = "sounds" in index and not others  # whether no audio is in two of its splits
        self.parts: dict[int, list[int]] = {}  # the clips of each passage; none for a synthetic sound
        self._synthetic: dict[int, Tensor] = {}
        self._ahead: dict[tuple[int, ...], Future[Tensor]] = {}  # padded samples, by the ids of a batch to come

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def splits(self) -> list[str]:
        return [sys.intern(split) for each in self._folders for split in each[-1]]

    @cached_property
    def rules(self) -> Rules:
        """A model has one spelling. It keeps the signs that any of its blobs keeps."""
        rules = dict(self._folders[0].index["rules"])
        for folder in self._folders[1:]:
            for name in rules | folder.index["rules"]:
                ours, theirs = rules.get(name), folder.index["rules"].get(name)
                if name == "keep":
                    rules[name] = "".join(sorted({*(ours or ""), *(theirs or "")}))
                elif name == "tier":  # two could name the same speech
                    rules[name] = ours if ours == theirs else []
                elif name == "remove":
                    rules[name] = "".join(sorted({*(ours or "")} & {*(theirs or "")}))
                elif name in ("version", "turkish"):
                    rules[name] = max(ours or False, theirs or False)
                elif (ours or theirs) and ours != theirs:
                    flag = f"--{name.replace('_', '-')}"
                    raise InputError(f"{self.folder} and {folder.path} differ in {flag}; preprocess them with the same")
        return rules

    def by_folder(self, ids: Sequence[int]) -> dict[Path, list[int]]:
        """These clips and passages, under the folder that each is from."""
        found: dict[Path, list[int]] = {}
        for i in ids:
            found.setdefault(self._stored.locate(self.unjoined([i])[0])[0].path, []).append(i)
        return found

    def place(self, i: int) -> str:
        """Where a user can look up a stored clip."""
        folder, number = self._stored.locate(i)
        return f"{folder.path / MANIFEST}:{number + 1}"

    def _samples(self, i: int) -> Tensor:
        if i in self._synthetic:
            return self._synthetic[i]
        if i in self.parts:
            return torch.cat([self._samples(part) for part in self.parts[i]])
        folder, number = self._stored.locate(i)
        return folder.samples(number)

    def audio(self, i: int) -> Tensor:
        return self._samples(i) / FULL_SCALE

    def digest(self, i: int) -> str:
        """A hash of a clip's samples: the same in any blob that holds them, whatever its text or split."""
        if i in self.parts:
            return hash_samples(self._samples(i).numpy()).hex()
        folder, number = self._stored.locate(i)
        return folder.digest(number).hex()

    def sounds(self, ids: Sequence[int]) -> Sounds:
        """The identities of stored clips, in their order."""
        wanted = np.array(ids, int)
        rows = np.empty((len(wanted), len(Sound._fields)), np.int64)
        for folder, first in zip(self._folders, self._stored.starts, strict=False):
            is_here = (first <= wanted) & (wanted < first + len(folder))
            rows[is_here] = folder.sounds(wanted[is_here] - first)
        return Sounds(rows)

    def sound(self, i: int) -> Sound:
        return next(iter(self.sounds([i])))

    def origins(self) -> list[dict[str, Any]]:
        """Where each clip of one folder came from, and who wrote its text. No edit of the manifest changes it."""
        (folder,) = self._folders
        if folder.is_format1:
            texts = [self.text(i) for i in range(len(self))]
            return format1.origins(self.folder / MANIFEST, texts, self.splits, self.lengths.tolist())
        origins = json.loads(folder.index["origins"].numpy().tobytes())
        for i in folder.index.get("corrected", torch.zeros(0)).tolist():
            origins[i]["corrected"] = True
        return origins

    def _extended(self, parts: list[list[int]], lengths: list[int], gap: str = "") -> tuple["Blob", list[int]]:
        """A new blob with further clips, which are in no split, and their ids."""
        ids = list(range(len(self), len(self) + len(parts)))
        if not ids:
            return self, ids
        blob = copy.copy(self)
        blob.parts = self.parts | dict(zip(ids, parts, strict=True))
        blob.texts = _Chain([self.texts, [[gap.join(map(self.text, clips))] for clips in parts]])
        blob.splits = self.splits + [""] * len(ids)
        blob.lengths = np.append(self.lengths, np.array(lengths, int))
        return blob, ids

    def with_passages(self, ids: Sequence[int], max_seconds: float, gap: str) -> tuple["Blob", list[int]]:
        """A blob in which neighbours among these clips are also joined into passages, and ids for the same audio."""
        if not max_seconds:
            return self, list(ids)
        runs = [[ids[k] for k in run] for run in passages(list(self.sounds(ids)), max_seconds)]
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
        ids = [i for i, split in enumerate(self.splits) if split == name]
        if kind:
            for folder in self._folders:
                if kind != folder.index["kind"]:
                    raise InputError(
                        f"{folder.path} holds {folder.index['kind']}, and this script needs {kind}; give preprocess.py "
                        f"a source with text, and --kind {kind} if it mistakes what the text is"
                    )
            has_text = np.concatenate([np.diff(each.spans)[:-1, 0] > len("[]") for each in self._folders])
            ids = np.array(ids, int)[has_text[ids]].tolist()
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
