"""Write a blob's folder so that it is whole at every moment: the earlier blob, or the new one."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from nanoaudio import SAMPLE_RATE, plots
from nanoaudio.blobs import identity
from nanoaudio.blobs.blob import INDEX, MANIFEST, VERSION, Blob, read_index
from nanoaudio.blobs.decoding import Stored
from nanoaudio.blobs.shard_writer import ShardWriter
from nanoaudio.blobs.shards import SHARD_NAME
from nanoaudio.console import InputError, OutOfMemory
from nanoaudio.corpora import Author, Corpus
from nanoaudio.storage import LEDGER, guard_outputs, locked, record_outputs, replacing, save_tensors

REPORT = "report.json"
OVERVIEW = "overview.png"
_ORIGIN = ("source", "audio", "start", "end", "speaker", "channel", "model_labelled")  # fields of Clip
_N_PICTURED = 3
_PICTURED_SAMPLES = 20 * SAMPLE_RATE


def _is_unrecorded_blob(folder: Path) -> bool:
    """A blob of format 1, or one that was copied without its hidden files: ours, though no ledger says so."""
    try:
        return read_index(folder)["version"] == 1 or not (folder / LEDGER).exists()
    except InputError:
        return False


def _guard(folder: Path, tables: Collection[Path], overwrite: bool) -> None:
    try:
        str(folder).encode()
    except UnicodeEncodeError:
        raise InputError(f"{folder}: torch cannot map files whose path is not UTF-8; choose another --out") from None
    files = [folder / name for name in (INDEX, MANIFEST, REPORT, OVERVIEW)]
    for file in files:
        if file.exists() and any(map(file.samefile, tables)):
            raise InputError(f"{file} is a source, and would be overwritten; choose another --out")
    if _is_unrecorded_blob(folder):
        record_outputs(files)
    guard_outputs(files, overwrite)


def _remove_stale_shards(shards: ShardWriter) -> None:
    """Those that the index does not name. A run that has them mapped keeps reading."""
    folder = shards.folder
    names = {name for name in os.listdir(folder) if SHARD_NAME.fullmatch(name)}
    try:
        stale = names - set(read_index(folder)["shards"]) if (folder / INDEX).exists() else names
    except OutOfMemory:
        return  # the index may well name the new ones
    except InputError:
        stale = names & set(shards.names)
    for name in stale:
        with suppress(PermissionError):  # Windows keeps a mapped file; it goes the next time
            (folder / name).unlink()


@contextmanager
def writing(folder: Path, tables: Collection[Path], overwrite: bool, wait: bool) -> Iterator[ShardWriter]:
    """Take a folder for a new blob, made from `tables`. However that ends, only one blob's shards remain."""
    _guard(folder, tables, overwrite)
    with locked(folder, wait):
        shards = ShardWriter(folder)
        _remove_stale_shards(shards)  # a killed job's may fill the disk
        try:
            yield shards
        finally:
            shards.close()
            _remove_stale_shards(shards)


def _as_tensor(data: bytes) -> Tensor:
    """It loads far faster than the same in lists and strings."""
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _usual_tier(stored: list[Stored]) -> str:
    """A tier that is named after its speaker gives what comes before the @, if anything."""
    clips = [item.clip for item in stored if item.clip.author == Author.PERSON]
    names = Counter(clip.tier.partition("@")[0] for clip in clips if clip.tier not in ("", clip.speaker))
    return max(names, key=names.__getitem__, default="")


def _index(stored: list[Stored], shards: ShardWriter, corpus: Corpus) -> dict[str, Any]:
    texts = [item.clip.texts for item in stored]
    splits = [item.clip.split for item in stored]
    labels = json.dumps({"texts": texts, "splits": splits}).encode()
    digests = b"".join(item.digest for item in stored)
    origins = [{name: getattr(item.clip, name) for name in _ORIGIN} for item in stored]
    return {
        "kind": "captions" if corpus.captions else "speech" if any(texts) else "audio",
        "rules": {name: choice for name, choice in corpus.rules.items() if choice},
        "tier": _usual_tier(stored),
        "speakers": sorted({item.clip.speaker for item in stored if item.clip.split == "train"} - {""}),
        "shards": shards.names,
        "shard_sizes": shards.sizes,
        "places": torch.tensor([item.place for item in stored]),
        "labels": _as_tensor(labels),
        "digests": _as_tensor(digests).view(len(stored), -1),
        "origins": _as_tensor(json.dumps(origins).encode()),
        "corrected": torch.tensor([i for i, item in enumerate(stored) if item.clip.author == Author.CORRECTED]).long(),
        "sounds": identity.pack(identity.Sounds(item.sound for item in stored)),
        "fingerprint": hashlib.sha1(labels + digests.hex().encode()).hexdigest()[:12],
    }


def _manifest_line(item: Stored, captions: bool) -> bytes:
    clip = item.clip
    row: dict[str, Any] = {
        "audio": clip.audio,
        "text": "".join(clip.texts[:1]),
        "seconds": item.seconds,
        "split": clip.split,
        "start": clip.start,
        "end": clip.end,
        "speaker": clip.speaker,
    }
    if captions:
        row["captions"] = clip.texts
    if clip.channel is not None:
        row["channel"] = clip.channel
    if clip.model_labelled:
        row["model_labelled"] = True
    if clip.author == Author.CORRECTED:
        row["corrected_draft"] = True
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _draw_overview(file: IO[bytes], blob: Blob) -> None:
    ids = np.unique(np.linspace(0, len(blob) - 1, _N_PICTURED, dtype=int))
    pictured = [(blob.audio(i)[:_PICTURED_SAMPLES].numpy(), blob.text(i)) for i in ids]
    n_characters = [len(blob.text(i)) for i in range(len(blob))]
    plots.overview(file, blob.lengths / SAMPLE_RATE, n_characters, pictured)


def publish(corpus: Corpus, stored: list[Stored], shards: ShardWriter, report: dict[str, Any]) -> None:
    """Write the index, the manifest, the report and the picture."""
    folder = shards.folder
    index = _index(stored, shards, corpus)
    with replacing(folder / MANIFEST, record=True) as manifest, replacing(folder / REPORT, record=True) as report_file:
        manifest.writelines(_manifest_line(item, corpus.captions) for item in stored)
        report_file.write(json.dumps(report, indent=1).encode())
        for file in manifest, report_file:
            file.flush()  # a full disk shows now, while the earlier blob still stands
        shards.wait_for_disk()
        save_tensors(folder / INDEX, "blob", VERSION, index, record=True)  # this rename replaces the blob
    with replacing(folder / OVERVIEW, record=True) as picture:  # last, so that its failure costs no work
        _draw_overview(picture, Blob(folder, index))
