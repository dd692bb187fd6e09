"""Tell the user what was left out of a blob, and what looks wrong in it."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator

from nanoaudio.blobs.decoding import Stored
from nanoaudio.console import InputError, say_some
from nanoaudio.corpora import MISSING, Clip, Corpus

_FAST_TEXT = 25  # characters a second: the default model's frame rate, and faster than people speak
_RARE_COUNT = 5  # a symbol is rare if it occurs less often than this,
_RARE_SHARE = 1 / 2000  # and makes up less than this share of the text
_N_EXAMPLES = 3
_N_SYMBOLS_SHOWN = 30

Findings = Iterator[tuple[str, str]]  # a fault, and where it is


def check_losses(corpus: Corpus, n_kept: int, min_kept: float, sources: list[str]) -> None:
    """Name what was skipped, and stop if that is too much."""
    say_some(f"skipped {row['source']}: {row['reason']}" for row in corpus.skipped)
    lost = corpus.skipped
    if corpus.captions:  # such sets list videos that can no longer be had
        lost = [row for row in lost if not row["reason"].endswith(MISSING)]
    if n_kept and n_kept >= min_kept * (n_kept + len(lost)):
        return
    fix = "mend the faults above, or accept the loss with --min-kept 0" if n_kept else "mend the faults above"
    raise InputError(f"{', '.join(sources)}: only {n_kept} of {n_kept + len(corpus.skipped)} clips are usable; {fix}")


def _copies(stored: list[Stored]) -> Findings:
    originals: dict[bytes, Clip] = {}
    for item in stored:
        original = originals.setdefault(item.digest, item.clip)
        if original is item.clip:
            continue
        same_split = original.split == item.clip.split
        fault = "are duplicates" if same_split else "are in both splits, which flatters the scores"
        yield f"{fault}; remove the copies", f"{item.clip.source} = {original.source}"


def _odd_transcripts(stored: list[Stored]) -> Findings:
    symbols = Counter("".join(text for item in stored for text in item.clip.texts))
    digits = {symbol for symbol in symbols if unicodedata.category(symbol) in ("Nd", "No")}
    rare_below = min(_RARE_COUNT, _RARE_SHARE * symbols.total())
    rare = {symbol for symbol, count in symbols.items() if count < rare_below} - digits
    shown = " ".join(sorted(rare)[:_N_SYMBOLS_SHOWN])
    for item in stored:
        for text in item.clip.texts:
            if len(text) > _FAST_TEXT * item.seconds:
                yield "have text too long for their audio; check that the two match", item.clip.source
            if not digits.isdisjoint(text):
                yield "hold digits, which a model learns badly; spell numbers out", item.clip.source
            if not rare.isdisjoint(text):
                yield f"hold rare symbols ({shown}); check for typing errors", item.clip.source


def _unlabelled(stored: list[Stored]) -> Findings:
    if any(item.clip.texts for item in stored):
        for item in stored:
            if not item.clip.texts:
                yield "have no text; only pretraining will use them", item.clip.source


def _model_labelled(stored: list[Stored]) -> Findings:
    for item in stored:
        if item.clip.model_labelled:
            yield "are model-labelled; they are trained on, and never validated on", item.clip.source


def find_warnings(stored: list[Stored], captions: bool) -> list[str]:
    """A line for each kind of fault, with its count and its first places."""
    checks = [_copies, _unlabelled, _model_labelled]
    if not captions:
        checks.append(_odd_transcripts)
    found = defaultdict(list)
    for check in checks:
        for fault, place in check(stored):
            found[fault].append(place)
    return [f"{len(places)} clips {fault}: {', '.join(places[:_N_EXAMPLES])}" for fault, places in found.items()]
