"""Tell the user what was left out of a blob, and what looks wrong in it."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median

from nanoaudio.blobs.decoding import Stored
from nanoaudio.blobs.notes import Notes
from nanoaudio.blobs.plausibility import rate
from nanoaudio.console import InputError, counted, some
from nanoaudio.corpora import AudioNotFound, Author, Clip, Corpus

_FAST_TEXT = 25  # characters a second, which few reach, ...
_FASTER_THAN_USUAL = 2  # ... and so many times the corpus's own
_RARE_COUNT = 5  # a symbol is rare if it occurs less often than this,
_RARE_SHARE = 1 / 2000  # and makes up less than this share of the text
_N_EXAMPLES = 3
_N_SYMBOLS_SHOWN = 30

Findings = Iterator[tuple[str, str]]  # a fault, and where it is


def check_losses(corpus: Corpus, n_kept: int, min_kept: float, sources: list[str]) -> None:
    """Name what was skipped, and stop if that is too much."""
    corpus.say_skipped()
    lost = corpus.skipped
    if corpus.captions:  # such sets list videos that can no longer be had
        lost = [item for item in lost if not isinstance(item.reason, AudioNotFound)]
    if n_kept and n_kept >= min_kept * (n_kept + len(lost)):
        return
    if not n_kept and not corpus.skipped:
        raise InputError(f"{', '.join(sources)}: every label marks a pause or speech not understood; transcribe some")
    fix = "mend the faults above, or accept the loss with --min-kept 0" if n_kept else "mend the faults above"
    raise InputError(f"{', '.join(sources)}: only {n_kept} of {n_kept + len(corpus.skipped)} clips are usable; {fix}")


def _copies(stored: list[Stored]) -> Findings:
    originals: dict[bytes, Clip] = {}
    for item in stored:
        original = originals.setdefault(item.digest, item.clip)
        if original is not item.clip:
            yield "duplicated; remove the copies", f"{item.clip.source} = {original.source}"


def _odd_transcripts(stored: list[Stored]) -> Findings:
    symbols = Counter("".join(text for item in stored for text in item.clip.texts))
    digits = {symbol for symbol in symbols if unicodedata.category(symbol) in ("Nd", "No")}
    rare_below = min(_RARE_COUNT, _RARE_SHARE * symbols.total())
    rare = {symbol for symbol, count in symbols.items() if count < rare_below} - digits
    fastest = max(_FAST_TEXT, _FASTER_THAN_USUAL * median([rate(item) for item in stored if item.clip.texts] or [0]))
    shown = " ".join(sorted(rare)[:_N_SYMBOLS_SHOWN])
    for item in stored:
        for text in item.clip.texts:
            if len(text) > fastest * item.seconds:
                yield "with text too long for the audio; check that the two match", item.clip.source
            if not digits.isdisjoint(text):
                yield "with digits, which a model learns badly; spell numbers out", item.clip.source
            if not rare.isdisjoint(text):
                yield f"with rare symbols ({shown}); check for typing errors", item.clip.source


def _unlabelled(stored: list[Stored]) -> Findings:
    if any(item.clip.texts for item in stored):
        for item in stored:
            if not item.clip.texts:
                yield "with no text, which only pretraining uses", item.clip.source


def _drafted(stored: list[Stored]) -> Findings:
    for item in stored:
        if item.clip.model_labelled:
            yield "model-labelled, so trained on and never validated on", item.clip.source
        elif item.clip.author == Author.CORRECTED and item.clip.split == "train":
            yield "corrected from a draft, so trained on and never validated on", item.clip.source


def find_faults(stored: list[Stored], captions: bool, notes: Notes) -> dict[str, list[str]]:
    """Each kind of fault, and all its places."""
    checks = [_copies, _unlabelled, _drafted]
    if not captions:
        checks.append(_odd_transcripts)
    found = defaultdict(list, {f"left out, since {reason}": places for reason, places in notes.left_out.items()})
    for check in checks:
        for fault, place in check(stored):
            found[fault].append(place)
    return found


def summarise(found: dict[str, list[str]]) -> list[str]:
    return [f"{counted(len(places), 'clip')} {fault}: {some(places, _N_EXAMPLES)}" for fault, places in found.items()]


def describe_validation(stored: list[Stored], captions: bool, notes: Notes) -> str:
    """Who or what is held out, and whether training has the same voices."""
    train, val = ([item.clip for item in stored if item.clip.split == split] for split in ("train", "val"))
    if not val:
        return "none"
    speakers = sorted({clip.speaker for clip in val} - {""})
    recordings = sorted({os.path.basename(clip.audio) for clip in val})
    what = {
        "speaker": f"all of the speech of {some(speakers)}",
        "recording": f"the whole of {some(recordings)}",
        "": f"as the sources give them, of {some(speakers or recordings)}",
    }.get(notes.held_out_by, f"drawn at random from {some(recordings)}")
    summary = f"{counted(len(val), 'clip')}, {what}"
    shared = sorted({clip.speaker for clip in train}.intersection(speakers))
    if shared:
        return f"{summary}. It shares speakers with training ({some(shared)}), so new voices will have more errors"
    if train and not captions and not all(clip.speaker for clip in train + val):
        return f"{summary}. Not every clip names its speaker, so it may share speakers with training"
    return summary
