"""Write a blob's folder so that it is whole at every moment: the earlier blob, or the new one."""

import hashlib
import json
import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from nanoaudio import SAMPLE_RATE, plots
from nanoaudio.alphabet import Rules, list_counts
from nanoaudio.blobs import identity
from nanoaudio.blobs.blob import INDEX, MANIFEST, VERSION, Blob, read_index
from nanoaudio.blobs.decoding import Stored
from nanoaudio.blobs.notes import Notes
from nanoaudio.blobs.report import describe_validation, find_faults, summarise
from nanoaudio.blobs.shards import SHARD_NAME, ShardWriter
from nanoaudio.console import InputError, OutOfMemory, counted, printable, say, say_or_count
from nanoaudio.corpora import Author, Corpus
from nanoaudio.storage import LEDGER, guard_outputs, locked, record_outputs, replacing, save_tensors

REPORT = "report.json"
OVERVIEW = "overview.png"
_ORIGIN = ("source", "audio", "start", "end", "speaker", "channel", "model_labelled")  # fields of Clip
_N_PICTURED = 3
_PICTURED_SAMPLES = 20 * SAMPLE_RATE
_N_SYMBOLS_PRINTED = 200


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


def _kind(stored: list[Stored], captions: bool) -> str:
    if captions:
        return "captions"
    return "speech" if any(item.clip.texts for item in stored) else "audio"


def _as_tensor(data: bytes) -> Tensor:
    """It loads far faster than the same in lists and strings."""
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _usual_tier(stored: list[Stored]) -> str:
    """A tier that is named after its speaker gives what comes before the @, if anything."""
    clips = [item.clip for item in stored if item.clip.author == Author.PERSON]
    names = Counter(clip.tier.partition("@")[0] for clip in clips if clip.tier not in ("", clip.speaker))
    return max(names, key=names.__getitem__, default="")


def _index(stored: list[Stored], shards: ShardWriter, kind: str, rules: Rules) -> dict[str, Any]:
    texts = [item.clip.texts for item in stored]
    splits = [item.clip.split for item in stored]
    labels = json.dumps({"texts": texts, "splits": splits}).encode()
    digests = b"".join(item.digest for item in stored)
    origins = [{name: getattr(item.clip, name) for name in _ORIGIN} for item in stored]
    return {
        "kind": kind,
        "rules": rules,
        "tier": _usual_tier(stored),
        "shards": shards.names,
        "shard_sizes": shards.sizes,
        "places": torch.tensor([item.place for item in stored]),
        "labels": _as_tensor(labels),
        "digests": _as_tensor(digests).view(len(stored), -1),
        "origins": _as_tensor(json.dumps(origins).encode()),
        "corrected": torch.tensor([i for i, item in enumerate(stored) if item.clip.author == Author.CORRECTED]).long(),
        "sounds": identity.pack(item.sound for item in stored),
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


def _legible(symbols: Sequence[str]) -> str:
    """Each stands apart: a mark on a dotted circle, and what cannot be seen as its code."""

    def shown(symbol: str) -> str:
        if unicodedata.category(symbol).startswith("M"):
            return f"\u25cc{symbol}"
        if symbol == " ":
            return "␣"
        return symbol if symbol.isprintable() else f"U+{ord(symbol):04X}"

    more = " ..." if len(symbols) > _N_SYMBOLS_PRINTED else ""
    return " ".join(map(shown, symbols[:_N_SYMBOLS_PRINTED])) + more


def _print_summary(blob: Blob, report: dict[str, Any]) -> None:
    if report["removed_signs"]:
        say(f"removed signs: {list_counts(Counter(report['removed_signs']))}")
    for warning in report["warnings"]:
        say_or_count(f"warning: {warning}")
    splits = ", ".join(f"{name} {count}" for name, count in Counter(blob.splits).items())
    kept = f"kept {counted(len(blob), 'clip')}, {report['hours']:.2f} hours ({splits})"
    print(f"{blob.folder}: {kept}; skipped {len(report['skipped'])}")
    print(f"validation: {printable(report['validation'])}")
    alphabet = report["alphabet"]
    print(f"alphabet ({len(alphabet)}): {_legible(alphabet)}")


def publish(corpus: Corpus, stored: list[Stored], shards: ShardWriter, rules: Rules, notes: Notes) -> None:
    """Write the index, the manifest, the report and the picture, and print what the blob holds."""
    folder = shards.folder
    index = _index(stored, shards, _kind(stored, corpus.captions), rules)
    blob = Blob(folder, index)
    faults = find_faults(stored, corpus.captions, notes)
    trained = set().union(*(text for item in stored if item.clip.split == "train" for text in item.clip.texts))
    in_any_split = set().union(*(text for texts in blob.texts for text in texts))
    lacking = in_any_split - trained - {" "}
    if trained and lacking and not corpus.captions:
        notes.warnings.append(f"only held-out clips have {_legible(sorted(lacking))}, so no model will write those")
    symbols = trained or in_any_split
    report = {
        "kept": len(blob),
        "hours": blob.hours(range(len(blob))),
        "alphabet": "".join(sorted(symbols)),
        "removed_signs": dict(notes.removed_signs.most_common()),
        "validation": describe_validation(stored, corpus.captions, notes),
        "warnings": notes.warnings + summarise(faults),
        "warnings_on_reading": list(corpus.warnings),
        "skipped": [{"source": item.source, "reason": str(item.reason)} for item in corpus.skipped],
        "faults": faults,
        "left_out": notes.left_out,
    }
    with (
        replacing(folder / MANIFEST, record=True) as manifest,
        replacing(folder / REPORT, record=True) as report_file,
        replacing(folder / OVERVIEW, record=True) as picture,
    ):
        manifest.writelines(_manifest_line(item, corpus.captions) for item in stored)
        report_file.write(json.dumps(report, indent=1).encode())
        _draw_overview(picture, blob)
        for file in manifest, report_file, picture:
            file.flush()  # a full disk shows now, while the earlier blob still stands
        shards.wait_for_disk()
        save_tensors(folder / INDEX, "blob", VERSION, index, record=True)  # this rename replaces the blob
    _print_summary(blob, report)
