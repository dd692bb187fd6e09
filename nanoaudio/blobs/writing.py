"""Write a blob's folder so that it is whole at every moment: the earlier blob, or the new one."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from nanoaudio import plots
from nanoaudio.alphabet import Rules
from nanoaudio.audiofiles import SAMPLE_RATE
from nanoaudio.blobs.blob import INDEX, VERSION, Blob, read_index
from nanoaudio.blobs.decoding import Stored
from nanoaudio.blobs.report import find_warnings
from nanoaudio.blobs.shards import ShardWriter
from nanoaudio.console import InputError, say
from nanoaudio.corpora import Corpus
from nanoaudio.storage import locked, replacing, save_tensors

MANIFEST = "manifest.jsonl"
REPORT = "report.json"
OVERVIEW = "overview.png"
_N_PICTURED = 3
_PICTURED_SAMPLES = 20 * SAMPLE_RATE
_N_SYMBOLS_PRINTED = 200


def _guard(folder: Path, tables: list[Path]) -> None:
    is_blob = (folder / INDEX).exists()
    for name in MANIFEST, REPORT, OVERVIEW:
        file = folder / name
        if file.exists() and (not is_blob or any(map(file.samefile, tables))):
            raise InputError(f"{file} would be overwritten; choose another --out")


def _remove_stale_shards(folder: Path, tag: str) -> None:
    """Those that the index does not name. A run that has them mapped keeps reading."""
    try:
        live = read_index(folder)["shards"]
        stale = [file for file in folder.glob("audio-????????-?????.pt") if file.name not in live]
    except InputError:
        stale = list(folder.glob(f"audio-{tag}-*.pt"))
    for file in stale:
        file.unlink()


@contextmanager
def writing(folder: Path, tables: list[Path], wait: bool = False) -> Iterator[ShardWriter]:
    """Take a folder for a new blob, made from `tables`. However that ends, only one blob's shards remain."""
    _guard(folder, tables)
    with locked(folder, wait):
        shards = ShardWriter(folder)
        try:
            yield shards
        finally:
            shards.close()
            _remove_stale_shards(folder, shards.tag)


def _kind(stored: list[Stored], captions: bool) -> str:
    if captions:
        return "captions"
    return "speech" if any(item.clip.texts for item in stored) else "audio"


def _index(stored: list[Stored], shards: list[str], kind: str, rules: Rules) -> dict[str, Any]:
    texts = [item.clip.texts for item in stored]
    splits = [item.clip.split for item in stored]
    labels = json.dumps({"texts": texts, "splits": splits}).encode()
    digests = "".join(item.digest for item in stored).encode()
    return {
        "kind": kind,
        "rules": rules,
        "shards": shards,
        "places": torch.tensor([item.place for item in stored]),
        "labels": torch.frombuffer(bytearray(labels), dtype=torch.uint8),  # a tensor loads far faster than lists
        "fingerprint": hashlib.sha1(labels + digests).hexdigest()[:12],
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
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _draw_overview(file: IO[bytes], blob: Blob) -> None:
    ids = np.unique(np.linspace(0, len(blob) - 1, _N_PICTURED, dtype=int))
    pictured = [(blob.audio(i)[:_PICTURED_SAMPLES].numpy(), blob.text(i)) for i in ids]
    n_characters = [len(blob.text(i)) for i in range(len(blob))]
    plots.overview(file, blob.lengths / SAMPLE_RATE, n_characters, pictured)


def _print_summary(blob: Blob, report: dict[str, Any]) -> None:
    for warning in report["warnings"]:
        say(f"warning: {warning}")
    splits = ", ".join(f"{name} {count}" for name, count in Counter(blob.splits).items())
    kept = f"kept {len(blob)} clips, {report['hours']:.2f} hours ({splits})"
    print(f"{blob.folder}: {kept}; skipped {len(report['skipped'])}")
    alphabet = report["alphabet"]
    more = " ..." if len(alphabet) > _N_SYMBOLS_PRINTED else ""
    print(f"alphabet ({len(alphabet)}): {alphabet[:_N_SYMBOLS_PRINTED]!r}{more}")


def publish(corpus: Corpus, stored: list[Stored], shards: ShardWriter, rules: Rules) -> None:
    """Write the index, the manifest, the report and the picture, and print what the blob holds."""
    folder = shards.folder
    index = _index(stored, shards.names, _kind(stored, corpus.captions), rules)
    blob = Blob(folder, index)
    symbols = set().union(*(text for texts in blob.texts for text in texts))
    report = {
        "kept": len(blob),
        "hours": blob.hours(range(len(blob))),
        "alphabet": "".join(sorted(symbols)),
        "warnings": find_warnings(stored, corpus.captions),
        "skipped": corpus.skipped,
    }
    with (
        replacing(folder / MANIFEST) as manifest,
        replacing(folder / REPORT) as report_file,
        replacing(folder / OVERVIEW) as picture,
    ):
        manifest.writelines(_manifest_line(item, corpus.captions) for item in stored)
        report_file.write(json.dumps(report, indent=1).encode())
        _draw_overview(picture, blob)
        manifest.flush()  # a full disk shows now, while the earlier blob still stands
        save_tensors(folder / INDEX, "blob", VERSION, index)  # this rename is what replaces the blob
    _print_summary(blob, report)
