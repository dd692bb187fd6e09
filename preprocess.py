"""Turn audio and text into a blob, and a blob into batches.

    python preprocess.py                                   # the embedded demo sets
    python preprocess.py SOURCE... --out data/mine [--val SOURCE]

A SOURCE is a table, a folder or a known corpus: see docs/data.md.
"""

import argparse
import hashlib
import json
import os
import secrets
import unicodedata
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nanoaudio import plots
from nanoaudio.alphabet import UNSPACED, Vocab, error_rates, is_unspaced, normalise
from nanoaudio.audiofiles import SAMPLE_RATE, decode, read_audio
from nanoaudio.console import InputError, command, progress, say
from nanoaudio.corpora import MISSING, Clip, Corpus
from nanoaudio.storage import load_tensors, locked, replacing, save_tensors

__all__ = ["SAMPLE_RATE", "InputError", "load", "read_audio"]
__all__ += ["UNSPACED", "Vocab", "error_rates", "is_unspaced", "normalise"]

BLOB_VERSION = 1
DEMOS = {"data/demo": "speech", "data/demo-music": "music"}
MIN_SECONDS = 0.1
SILENCE = 1e-4  # a peak below this, -80 dB, is no sound
_PIECE_SECONDS = 30  # audio with no text is cut into pieces no longer than this
_SHARD_SAMPLES = 1 << 25  # 64 MB, 35 minutes
_FAST_TEXT = 25  # characters a second: the default model's frame rate, and faster than people speak


# ---- Sources to a blob


def cut(clip: Clip, recording: np.ndarray) -> np.ndarray:
    """The part of its recording that a clip names."""
    seconds = len(recording) / SAMPLE_RATE
    if clip.maybe_cut and clip.end and seconds < clip.end - clip.start + 1:
        clip.start, clip.end = 0, None
    if clip.start > seconds or (clip.end or 0) > seconds + (1 if clip.maybe_cut else 0.25):
        raise InputError(f"it lies beyond the end of {clip.audio} ({seconds:.2f} s); give the times in seconds")
    return recording[round(clip.start * SAMPLE_RATE) : None if clip.end is None else round(clip.end * SAMPLE_RATE)]


def in_threads(work: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Iterator[Any]:
    """map(), a bounded distance ahead. The decoders release the GIL, so threads run side by side."""
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@dataclass(slots=True)
class _Stored:
    clip: Clip
    order: int  # of its row in the sources
    length: int
    digest: str
    shard: int = 0
    offset: int = 0


def _decode(rows: list[tuple[int, Clip]], max_seconds: float) -> list[tuple[_Stored, np.ndarray] | tuple[Clip, str]]:
    """Decode one recording, once. Each of its clips comes back with its samples, or with why it is skipped."""
    try:
        recording = decode(Path(rows[0][1].audio), allow_int16=True)
    except InputError as error:
        return [(clip, str(error)) for _, clip in rows]
    results: list[Any] = []
    for order, clip in rows:
        try:
            audio = cut(clip, recording)
        except InputError as error:
            results.append((clip, str(error)))
            continue
        n_pieces = 1 if clip.texts else max(1, -(-len(audio) // int(min(_PIECE_SECONDS, max_seconds) * SAMPLE_RATE)))
        start = clip.start
        for piece in np.array_split(audio, n_pieces):
            seconds = len(piece) / SAMPLE_RATE
            samples = piece if piece.dtype == np.int16 else (piece * 32768).round().clip(-32768, 32767).astype(np.int16)
            part = replace(clip, start=start, end=(start := start + seconds)) if n_pieces > 1 else clip
            if seconds < MIN_SECONDS:
                results.append((part, f"only {seconds:.3f} s long; clips need {MIN_SECONDS} s"))
            elif seconds > max_seconds:
                results.append((part, f"{seconds:.0f} s long; cut it with infer.py --align, or raise --max-seconds"))
            elif int(samples.max()) - int(samples.min()) < 2 * SILENCE * 32768:
                results.append((part, "silent; check the recording"))
            else:
                results.append((_Stored(part, order, len(samples), hashlib.sha1(samples.data).hexdigest()), samples))
    return results


def _store_audio(corpus: Corpus, out: Path, tag: str, args: argparse.Namespace) -> tuple[list[_Stored], list[str]]:
    """Write the clips' samples to shards, holding a few of those in memory at a time."""
    recordings = defaultdict(list)
    for order, clip in enumerate(corpus.clips):
        recordings[clip.audio].append((order, clip))
    stored: list[_Stored] = []
    max_seconds = args.max_seconds or (1800 if corpus.captions else 60)
    decoded = in_threads(lambda rows: _decode(rows, max_seconds), recordings.values(), args.workers)

    def filled() -> Iterator[tuple[int, np.ndarray]]:
        number, used, buffer = -1, 0, np.empty(0, np.int16)
        for item, samples in chain.from_iterable(progress(decoded, "decoding", len(recordings))):
            if isinstance(samples, str):
                corpus.skip(item.source, samples)
                continue
            if used + item.length > len(buffer):
                if used:
                    yield number, buffer[:used]
                number, used, buffer = number + 1, 0, np.empty(max(_SHARD_SAMPLES, item.length), np.int16)
            item.shard, item.offset, used = number, used, used + item.length
            buffer[item.offset : used] = samples
            stored.append(item)
        if used:
            yield number, buffer[:used]

    def write(shard: tuple[int, np.ndarray]) -> str:
        name, audio = f"audio-{tag}-{shard[0]:05}.pt", torch.from_numpy(shard[1])
        save_tensors(out / name, "blob shard", BLOB_VERSION, {"audio": audio})
        return name

    shards = list(in_threads(write, filled(), 1))  # decoding goes on while the disk is busy
    return sorted(stored, key=lambda item: item.order), shards


def merge_captions(clips: list[Clip]) -> list[Clip]:
    """Make one clip of the rows that describe the same audio."""
    merged: dict[tuple[Any, ...], Clip] = {}
    for clip in clips:
        first = merged.setdefault((clip.audio, clip.start, clip.end, clip.split), clip)
        if first is not clip:
            first.texts += clip.texts
    return list(merged.values())


def _read_sources(args: argparse.Namespace, rules: dict[str, bool]) -> Corpus:
    corpus = open_corpus(args)
    for source in args.sources:
        corpus.add(source)
    if corpus.clips and not any(clip.split in ("", "train") for clip in corpus.clips):
        say("warning: the sources have only held-out splits, so those are used for training")
        for clip in corpus.clips:
            clip.split = ""
    for source in args.val:
        for clip in corpus.add(source):
            clip.split = "val"
    corpus.captions = corpus.captions if args.kind is None else args.kind == "captions"
    listed, corpus.clips = merge_captions(corpus.clips) if corpus.captions else corpus.clips, []
    readings = Counter(audio for audio, _ in {(c.audio, c.texts[0]) for c in listed if c.texts and c.end is None})
    if listed and not any(clip.texts for clip in listed) and args.kind != "audio":
        say("warning: found no text, so this blob is for pretraining only; docs/data.md lists the layouts with text")
    for clip in listed:
        labelled, clip.texts = bool(clip.texts), [normalise(text, **rules) for text in clip.texts]
        clip.texts = [] if args.kind == "audio" else [text for text in clip.texts if text]
        if labelled and not clip.texts and args.kind != "audio":
            corpus.skip(clip.source, f"{clip.audio} has no words in its text; fill it in")
        elif clip.end is None and readings[clip.audio] > 2 and not corpus.captions:
            corpus.skip(clip.source, f"{clip.audio} has many transcripts and no end times; name columns start and end")
        else:
            corpus.clips.append(clip)
    return corpus


def _hold_out(stored: list[_Stored], fraction: float, captions: bool) -> None:
    """Split off validation by speaker, else by recording, else by clip. A captioned track is never divided."""
    given = any(item.clip.split == "val" for item in stored)
    for item in stored:
        item.clip.split = item.clip.split or "train"
    train = [item for item in stored if item.clip.split == "train"]
    labelled = [item for item in train if item.clip.texts]
    keys: dict[str, Callable[[_Stored], str]] = {
        "speaker": lambda item: item.clip.speaker or item.clip.audio,
        "recording": lambda item: item.clip.audio,
        "clip": lambda item: item.digest,
    }
    candidates = labelled or train
    wanted = min(fraction * sum(item.length for item in candidates), 3600 * SAMPLE_RATE)
    for unit in [] if given or not wanted else ["recording"] if captions else keys:
        sizes: Counter[str] = Counter()
        for item in candidates:
            sizes[keys[unit](item)] += item.length
        held, total = set[str](), 0
        for name in sorted(sizes, key=lambda name: hashlib.sha1(os.fsencode(os.path.basename(name))).digest()):
            if total < wanted and total + sizes[name] <= 2.5 * wanted and len(held) + 1 < len(sizes):
                held.add(name)
                total += sizes[name]
        if not held and len(sizes) > 1 and (captions or unit == "clip"):
            held = {min(sizes, key=sizes.__getitem__)}
        digests = {item.digest for item in train if keys[unit](item) in held and not captions}  # copies go along
        chosen = [item for item in train if keys[unit](item) in held or item.digest in digests]
        if captions or unit == "clip" or wanted / 3 <= sum(item.length for item in chosen) <= 3 * wanted:
            for item in chosen:
                item.clip.split = "val"
            return


def _warnings(stored: list[_Stored], captions: bool) -> list[str]:
    found: dict[str, list[str]] = defaultdict(list)
    first: dict[str, Clip] = {}
    symbols = Counter(symbol for item in stored for text in item.clip.texts for symbol in text)
    digits = {symbol for symbol in symbols if unicodedata.category(symbol) in ("Nd", "No")}
    rare = {symbol for symbol, count in symbols.items() if count < min(5, symbols.total() / 2000)} - digits
    speech_faults = {
        "hold digits, which a model learns badly; spell numbers out": digits,
        f"hold rare symbols ({' '.join(sorted(rare)[:30])}); check for typing errors": rare,
    }
    for item in stored:
        clip, twin = item.clip, first.setdefault(item.digest, item.clip)
        if twin is not clip:
            fault = "are duplicates" if twin.split == clip.split else "are in both splits, which flatters the scores"
            found[f"{fault}; remove the copies"].append(f"{clip.source} = {twin.source}")
        for text in [] if captions else clip.texts:
            if len(text) > _FAST_TEXT * item.length / SAMPLE_RATE:
                found["have text too long for their audio; check that the two match"].append(clip.source)
            for fault, suspects in speech_faults.items():
                if not suspects.isdisjoint(text):
                    found[fault].append(clip.source)
    if symbols and (bare := [item.clip.source for item in stored if not item.clip.texts]):
        found["have no text; only pretraining will use them"] = bare
    return [f"{len(sources)} clips {fault}: {', '.join(sources[:3])}" for fault, sources in found.items()]


def _manifest_line(item: _Stored, captions: bool) -> bytes:
    clip = item.clip
    row = {"audio": clip.audio, "text": "".join(clip.texts[:1]), "seconds": item.length / SAMPLE_RATE}
    row |= {"split": clip.split, "start": clip.start, "end": clip.end, "speaker": clip.speaker}
    row |= {"captions": clip.texts} if captions else {}
    return (json.dumps(row, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def _write_blob(corpus: Corpus, out: Path, tag: str, rules: dict[str, bool], args: argparse.Namespace) -> None:
    stored, shards = _store_audio(corpus, out, tag, args)
    if corpus.captions:  # a track that the source put on both sides stays on the held-out one
        held = {item.clip.audio for item in stored if item.clip.split in ("val", "test")}
        leaks = {id(item) for item in stored if item.clip.split in ("", "train") and item.clip.audio in held}
        for item in stored:
            if id(item) in leaks:
                corpus.skip(item.clip.source, "its track is also held out; keep each track in one split")
        stored = [item for item in stored if id(item) not in leaks]
    for row in corpus.skipped:
        say(f"skipped {row['source']}: {row['reason']}")
    lost = [row for row in corpus.skipped if not (corpus.captions and row["reason"].endswith(MISSING))]
    if not stored or len(stored) < args.min_kept * (len(stored) + len(lost)):
        fix = "mend the faults above" + (", or accept the loss with --min-kept 0" if stored else "")
        total = len(stored) + len(corpus.skipped)
        raise InputError(f"{', '.join(args.sources)}: only {len(stored)} of {total} clips are usable; {fix}")
    _hold_out(stored, args.val_fraction, corpus.captions)
    clips = [item.clip for item in stored]
    labels = json.dumps({"texts": [clip.texts for clip in clips], "splits": [clip.split for clip in clips]})
    index = {
        "kind": "captions" if corpus.captions else "speech" if any(clip.texts for clip in clips) else "audio",
        "rules": rules,
        "shards": shards,
        "places": torch.tensor([(item.shard, item.offset, item.length) for item in stored]),
        "labels": torch.frombuffer(bytearray(labels.encode()), dtype=torch.uint8),
        "fingerprint": hashlib.sha1((labels + "".join(item.digest for item in stored)).encode()).hexdigest()[:12],
    }
    alphabet = "".join(sorted(set().union(*(text for clip in clips for text in clip.texts))))
    blob, notes = Blob(out, index), _warnings(stored, corpus.captions)
    report = {"kept": len(clips), "hours": blob.hours(range(len(blob))), "alphabet": alphabet, "warnings": notes}
    shown = [
        (blob.audio(i)[: 20 * SAMPLE_RATE].numpy(), blob.text(i))
        for i in np.unique(np.linspace(0, len(blob) - 1, 3, dtype=int))
    ]
    with (
        replacing(out / "manifest.jsonl") as manifest,
        replacing(out / "report.json") as report_file,
        replacing(out / "overview.png") as picture,
    ):
        manifest.writelines(_manifest_line(item, corpus.captions) for item in stored)
        report_file.write(json.dumps(report | {"skipped": corpus.skipped}, indent=1).encode())
        plots.overview(picture, blob.lengths / SAMPLE_RATE, [len(blob.text(i)) for i in range(len(blob))], shown)
        manifest.flush()
        save_tensors(out / "index.pt", "blob", BLOB_VERSION, index)  # this rename is what replaces the blob
    for note in notes:
        say(f"warning: {note}")
    splits = ", ".join(f"{name} {count}" for name, count in Counter(blob.splits).items())
    print(f"{out}: kept {len(blob)} clips, {report['hours']:.2f} hours ({splits}); skipped {len(corpus.skipped)}")
    print(f"alphabet ({len(alphabet)}): {alphabet[:200]!r}{' ...' * (len(alphabet) > 200)}")


def _prepare(args: argparse.Namespace, wait: bool = False) -> None:
    out, tag = Path(args.out).expanduser(), secrets.token_hex(4)
    rules = {"keep_case": args.keep_case, "keep_punctuation": args.keep_punctuation}
    corpus = _read_sources(args, rules)
    for file in (out / name for name in ("manifest.jsonl", "report.json", "overview.png")):
        if file.exists() and (not (out / "index.pt").exists() or any(map(file.samefile, corpus.tables))):
            raise InputError(f"{file} would be overwritten; choose another --out")
    with locked(out, wait):
        if wait and (out / "index.pt").exists():
            return  # another job made it meanwhile
        try:
            _write_blob(corpus, out, tag, rules, args)
        finally:  # drop the shards that the index does not name; a run that has them mapped keeps reading
            try:
                live = load_tensors(out / "index.pt", "blob", BLOB_VERSION, "")["shards"]
                stale = [file for file in out.glob("audio-????????-?????.pt") if file.name not in live]
            except InputError:
                stale = list(out.glob(f"audio-{tag}-*.pt"))
            for file in stale:
                file.unlink()


# ---- A blob to batches


@dataclass
class Batch:
    """B clips. Lengths stay on the CPU, so that shapes are known without waiting for a GPU."""

    ids: list[int]
    audio: Tensor  # (B, samples), zero beyond each length
    lengths: Tensor  # (B,)
    texts: list[str]


class Blob:
    """A preprocessed folder. The audio is mapped, not read, so that ranks share one copy."""

    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self.folder, self.kind, self.rules = folder, index["kind"], index["rules"]
        self.fingerprint: str = index["fingerprint"]
        labels = json.loads(index["labels"].numpy().tobytes())
        self.texts: list[list[str]] = labels["texts"]
        self.splits: list[str] = labels["splits"]
        self._places = index["places"].numpy()
        self.lengths: np.ndarray = self._places[:, 2]  # in samples
        self._shards = [
            load_tensors(folder / name, "blob shard", BLOB_VERSION, "run preprocess.py again", verify=False)["audio"]
            for name in index["shards"]
        ]

    def __len__(self) -> int:
        return len(self.lengths)

    def audio(self, i: int) -> Tensor:
        shard, offset, length = self._places[i]
        return self._shards[shard][offset : offset + length] / 32768

    def text(self, i: int) -> str:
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
        ids = [i for i, split in enumerate(self.splits) if split == name and (self.texts[i] or not kind)]
        if not ids:
            raise InputError(f"{self.folder} has no {name} clips; preprocess more audio, or give preprocess.py --val")
        return ids

    def batch(self, ids: Sequence[int], device: torch.device | str = "cpu", max_samples: int | None = None) -> Batch:
        """Pad clips into a batch. Those longer than `max_samples` are cropped at random."""
        clips = [self.audio(i) for i in ids]
        if max_samples:
            starts = [int(torch.randint(max(1, len(clip) - max_samples + 1), ())) for clip in clips]
            clips = [clip[start : start + max_samples] for clip, start in zip(clips, starts, strict=True)]
        return Batch(list(ids), *pad(clips, device), [self.text(i) for i in ids])


def send(x: Tensor, device: torch.device | str) -> Tensor:
    """Copy to a device; to CUDA, without waiting for it."""
    return x.to(device, non_blocking=torch.device(device).type == "cuda")


def pad(clips: Sequence[Tensor], device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """Stack sequences of any lengths on a device. Returns them and their lengths."""
    padded = torch.nn.utils.rnn.pad_sequence(list(clips), batch_first=True)
    if torch.device(device).type == "cuda" and padded.is_cpu:
        padded = padded.pin_memory()
    return send(padded, device), torch.tensor(list(map(len, clips)))


def group(lengths: np.ndarray, budget: float) -> list[np.ndarray]:
    """Indices in groups of like length, longest first, each within `budget` once padded (or a single item)."""
    order, groups = np.argsort(-lengths, kind="stable"), []
    while len(order):
        size = max(1, int(budget // max(1, lengths[order[0]])))
        groups.append(order[:size])
        order = order[size:]
    return groups


class Plan:
    """Which clips each step trains on: a pure function of seed and step, whatever the number of ranks."""

    JITTER = 1.1  # lengths are blurred this much before sorting, so that batches differ between epochs

    def __init__(self, ids: Sequence[int], lengths: np.ndarray, batch_samples: float, seed: int) -> None:
        self.ids, self.lengths, self.seed = np.array(ids), lengths, seed
        self.sizes = [len(members) for members in group(lengths * self.JITTER, batch_samples)]
        self._epoch: tuple[int, list[np.ndarray]] = -1, []

    def __len__(self) -> int:
        """Steps in an epoch."""
        return len(self.sizes)

    def __getitem__(self, step: int) -> list[int]:
        epoch, position = divmod(step, len(self))
        if epoch != self._epoch[0]:
            rng = np.random.default_rng([self.seed, epoch])
            blurred = self.lengths * rng.uniform(1, self.JITTER, len(self.lengths))
            batches = np.split(np.argsort(-blurred), np.cumsum(self.sizes)[:-1])
            batches = [batches[i] for i in rng.permutation(len(batches))]
            if epoch == 0:  # the largest goes first: better to run out of memory at once
                cost = [len(members) * self.lengths[members].max() ** 1.2 for members in batches]  # attention's share
                batches.insert(0, batches.pop(int(np.argmax(cost))))
            self._epoch = epoch, batches
        return self.ids[self._epoch[1][position]].tolist()


def join_pairs(x: Tensor, lengths: Tensor, batch: Batch, vocab: Vocab) -> tuple[Tensor, Tensor, list[str]]:
    """Join short clips' features two by two: new word sequences, and practice at the pauses of a long recording."""
    texts, gap = batch.texts, " " if " " in vocab.ids else ""
    if len(texts) == 1 or batch.lengths.max() >= 8 * SAMPLE_RATE:
        return x, lengths, texts
    pairs = [(i, (i + 1) % len(texts)) for i in range(0, len(texts), 2)]
    joined = [torch.cat([x[i, : lengths[i]], x[j, : lengths[j]]]) for i, j in pairs]
    return *pad(joined, x.device), [texts[i] + gap + texts[j] for i, j in pairs]


def _resample(x: Tensor, positions: Tensor) -> Tensor:
    """Interpolate (B, T, D) at fractional `positions` (B, new T)."""
    positions, rows = send(positions, x.device), torch.arange(len(x), device=x.device)[:, None]
    left = positions.long().clamp(max=x.shape[1] - 1)
    right = (left + 1).clamp(max=x.shape[1] - 1)
    return x[rows, left].lerp(x[rows, right], positions.frac()[..., None].to(x.dtype))


def change_speed(x: Tensor, lengths: Tensor, speed: float, warp: float, shortest: Tensor) -> tuple[Tensor, Tensor]:
    """Stretch each clip's features by up to `speed` in time, to no less than `shortest`, and `warp` in frequency."""
    if speed:  # every clip aims at about the same length, which also removes most of the padding
        aim = lengths.float().mean() * (1 + speed * (2 * torch.rand(()) - 1 + (torch.rand(len(x)) - 0.5) / 3))
        wanted = aim.clamp(lengths * (1 - speed), lengths * (1 + speed)).long().maximum(shortest.minimum(lengths))
        steps = torch.arange(int(wanted.max())) * ((lengths - 1) / (wanted - 1).clamp(min=1))[:, None]
        x, lengths = _resample(x, steps), wanted
    if warp:
        bins = torch.arange(x.shape[2])
        sources = (bins * (1 + warp * (2 * torch.rand(len(x), 1) - 1))).clamp(max=x.shape[2] - 1)
        x = x @ send((1 - (bins[:, None] - sources[:, None]).abs()).clamp(min=0), x.device).to(x.dtype)
    return x, lengths


def random_spans(lengths: Tensor, size: int, share: float, widest: float) -> Tensor:
    """SpecAugment's masks, drawn for each clip: (B, size), True on about `share` of each length."""
    counts = (2 * share * lengths / widest + torch.rand(len(lengths))).long()[:, None]
    widths = torch.rand(len(lengths), int(counts.max())) * widest
    widths = widths.minimum(lengths[:, None] / 3) * (torch.arange(widths.shape[1]) < counts)
    starts = torch.rand_like(widths) * (lengths[:, None] - widths)
    positions = torch.arange(size)[:, None, None]
    return ((positions >= starts) & (positions < starts + widths)).any(2).T


def load(folder: str | Path) -> Blob:
    """Open a preprocessed folder. A demo set is made on first use."""
    folder = Path(folder).expanduser()
    if folder.as_posix() in DEMOS and not (folder / "index.pt").exists():
        _prepare(_demo_arguments(folder.as_posix()), wait=True)
    fix = f"make the blob with: python preprocess.py SOURCE --out {folder if not folder.is_file() else 'data/NAME'}"
    return Blob(folder, load_tensors(folder / "index.pt", "blob", BLOB_VERSION, fix))


# ---- The command


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    for role in ("audio", "text", "speaker"):
        parser.add_argument(f"--{role}-column", metavar="NAME", help=f"the {role} column, if its name is unusual")
    parser.add_argument("--encoding", help="of text files that are not Unicode, such as cp1251")


def open_corpus(args: argparse.Namespace) -> Corpus:
    return Corpus({role: getattr(args, f"{role}_column") for role in ("audio", "text", "speaker")}, args.encoding)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("sources", nargs="*", metavar="SOURCE")
    add("--out", help="the folder to write, such as data/mine")
    add("--val", action="append", default=[], metavar="SOURCE", help="validation data; by default it is split off")
    add("--val-fraction", type=float, default=0.1, help="the share to split off, an hour at most (0.1)")
    add("--kind", choices=["speech", "captions", "audio"], help="what the text is; audio ignores it (detected)")
    add("--keep-case", action="store_true", help="do not lower-case")
    add("--keep-punctuation", action="store_true", help="keep punctuation and signs")
    add("--max-seconds", type=float, help="skip longer clips (60; 1800 for captions)")
    add("--min-kept", type=float, default=0.5, help="fail if a smaller share of the clips is usable (0.5)")
    add("--workers", type=int, default=min(16, os.cpu_count() or 1), help="files decoded at a time (one a core)")
    add_source_flags(parser)
    return parser


def _demo_arguments(out: str) -> argparse.Namespace:
    return _parser().parse_args(
        [str(Path(__file__).parent / "data/embedded" / DEMOS[out] / "manifest.csv"), "--out", out]
    )


@command
def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_intermixed_args(argv)
    if not args.sources and vars(args) == vars(_parser().parse_args([])):
        for out in DEMOS:
            _prepare(_demo_arguments(out))
    elif not args.sources or not args.out:
        raise InputError("give a SOURCE and --out data/NAME, or no arguments at all for the demo sets")
    elif not 0 <= args.val_fraction < 1 or args.workers < 1 or not (args.max_seconds or 1) >= MIN_SECONDS:
        raise InputError("--val-fraction must lie in [0, 1), and --workers and --max-seconds must be positive")
    else:
        _prepare(args)


if __name__ == "__main__":
    main()
