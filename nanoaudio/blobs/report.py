"""Check the labels against their audio, and tell the user what the rules did and what looks wrong."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from statistics import median
from typing import Any

import numpy as np

from nanoaudio.blobs.decoding import Stored
from nanoaudio.console import InputError, counted, printable, say, say_or_count, some
from nanoaudio.corpora import AudioNotFound, Corpus

_FASTEST = 40  # characters a second: beyond any speech, in any spelling
_FASTER_THAN_USUAL = 2
_LOOSE_CUT_SECONDS = 0.25
_FEWEST_TO_CORRELATE = 40
_VARIED = 0.35  # a deviation over a mean
_UNRELATED = 0.15  # a correlation. That of real labels' lengths and their speech's is above 0.6
_RARE_COUNT = 5  # a symbol is rare if it occurs less often than this,
_RARE_SHARE = 1 / 2000  # and makes up less than this share of the text
_N_SYMBOLS_SHOWN = 200


def check_losses(corpus: Corpus, n_kept: int, min_kept: float, sources: list[str]) -> None:
    """Name what was skipped, and stop if that is too much. Caption sets list videos that can no longer be had."""
    corpus.say_skipped()
    lost = [item for item in corpus.skipped if not (corpus.captions and isinstance(item.reason, AudioNotFound))]
    if not n_kept and not corpus.skipped:
        raise InputError(f"{', '.join(sources)}: every clip is left out, since {' or '.join(corpus.left_out)}")
    if not n_kept or n_kept < min_kept * (n_kept + len(lost)):
        fix = "mend the faults above" + ", or accept the loss with --min-kept 0" * bool(n_kept)
        raise InputError(
            f"{', '.join(sources)}: only {n_kept} of {n_kept + len(corpus.skipped)} clips are usable; {fix}"
        )


def _are_unrelated(items: list[Stored]) -> bool:
    """Whether a text's length tells nothing of its clip's, nor of the time for which that sounds."""
    sizes = np.array([(len(item.clip.texts[0]), item.seconds, item.sounding_seconds) for item in items])
    if len(items) < _FEWEST_TO_CORRELATE or (sizes.std(0) < _VARIED * sizes.mean(0)).any():
        return False
    return np.corrcoef(np.log(sizes).T)[0, 1:].max() < _UNRELATED


def fitting(stored: list[Stored], corpus: Corpus) -> list[Stored]:
    """Stop if a source's labels cannot be what its audio says, and leave out single clips with far too much text."""
    by_source = defaultdict(list)
    for item in stored:
        if item.clip.texts:
            by_source[item.clip.given_as].append(item)
    unwanted = set()
    for source, items in by_source.items():
        usual = median(len(item.clip.texts[0]) / item.seconds for item in items)
        if corpus.is_on("fit-check") and (usual > _FASTEST or _are_unrelated(items)):
            too_fast = f"most have over {_FASTEST} characters a second"
            fault = too_fast if usual > _FASTEST else "long texts are no likelier on long speech"
            fix = "check that each text is beside its own audio and times, or keep them with --without fit-check"
            raise InputError(f"{source}: its labels do not fit their audio, for {fault}; {fix}")
        for item in items:
            most = max(_FASTEST, _FASTER_THAN_USUAL * usual) * (item.seconds + _LOOSE_CUT_SECONDS)
            is_too_long = len(item.clip.texts[0]) > most
            if is_too_long and corpus.leaves_out("too-much-text", item.clip, "the text is too long for the audio"):
                unwanted.add(id(item))
    return [item for item in stored if id(item) not in unwanted]


def _legible(symbols: Iterable[str]) -> str:
    """Each stands apart: a mark on a dotted circle, and what cannot be seen as its code."""
    shown = []
    for symbol in sorted(symbols):
        circle = "\u25cc" * unicodedata.category(symbol).startswith("M")
        shown.append(circle + symbol.replace(" ", "␣") if symbol.isprintable() else f"U+{ord(symbol):04X}")
    return " ".join(shown[:_N_SYMBOLS_SHOWN]) + " ..." * (len(shown) > _N_SYMBOLS_SHOWN)


def _faults(stored: list[Stored], corpus: Corpus) -> Iterator[tuple[str, str]]:
    """What is kept and may be wrong, and where it is."""
    symbols = Counter("" if corpus.captions else "".join(text for item in stored for text in item.clip.texts))
    digits = {symbol for symbol in symbols if symbol.isdigit() and symbol not in corpus.rules["keep"]}
    rare_below = min(_RARE_COUNT, _RARE_SHARE * symbols.total())
    rare = {symbol for symbol, count in symbols.items() if count < rare_below} - digits
    words = {word for item in stored for text in item.clip.texts for word in text.split()} if rare else ()
    examples = some(sorted(word[:30] for word in words if not rare.isdisjoint(word)))
    with_rare = f"with rare symbols ({_legible(rare)}, as in {examples}); check for typing errors"
    originals: dict[bytes, str] = {}
    for item in stored:
        clip = item.clip
        if item.digest in originals:
            yield "duplicated; remove the copies", f"{clip.source} = {originals[item.digest]}"
        originals.setdefault(item.digest, clip.source)
        if symbols and not clip.texts:
            yield "with no text, which only pretraining uses", clip.source
        if not digits.isdisjoint("".join(clip.texts)):
            yield "with digits; spell numbers out, or give --keep those that are letters", clip.source
        if not rare.isdisjoint("".join(clip.texts)):
            yield with_rare, clip.source


def _describe_validation(stored: list[Stored], captions: bool, held_out_by: str) -> str:
    """Who or what is held out, and whether training has the same voices."""
    train, val = ([item.clip for item in stored if item.clip.split == split] for split in ("train", "val"))
    if not val:
        return "none"
    speakers = sorted({clip.speaker for clip in val} - {""})
    recordings = sorted({os.path.basename(clip.audio) for clip in val})
    what = {
        "speaker": f"all of the speech of {some(speakers)}",
        "recording": f"the whole of {some(recordings)}",
        "": f"as the corpus splits them, from {some(speakers or recordings)}",
    }.get(held_out_by, f"passages drawn at random from {some(recordings)}")
    summary = f"{counted(len(val), 'clip')}, {what}"
    if shared := sorted({clip.speaker for clip in train}.intersection(speakers)):
        return f"{summary}. It shares speakers with training ({some(shared)}), so new voices will have more errors"
    if train and not captions and not all(clip.speaker for clip in train + val):
        return f"{summary}. Not every clip names its speaker, so it may share speakers with training"
    return summary


def make_report(stored: list[Stored], corpus: Corpus, held_out_by: str) -> dict[str, Any]:
    """The content of report.json."""
    faults = defaultdict(list, {f"left out, since {reason}": places for reason, places in corpus.left_out.items()})
    for fault, place in _faults(stored, corpus):
        faults[fault].append(place)
    warnings = [f"{counted(len(places), 'clip')} {fault}: {some(places, 3)}" for fault, places in faults.items()]
    trained = set().union(*(text for item in stored if item.clip.split == "train" for text in item.clip.texts))
    in_any_split = set().union(*(text for item in stored for text in item.clip.texts))
    if trained and not corpus.captions and (lacking := in_any_split - trained - {" "}):
        warnings.append(f"only held-out clips have {_legible(lacking)}, so no model will write those")
    if n_by_model := sum(item.clip.model_labelled for item in stored):
        corpus.remarks.append(f"{counted(n_by_model, 'clip')} model-labelled, so trained on and never validated on")
    account = corpus.account()
    signs = [Counter(account[name]["removed"]) for name in ("remove", "punctuation") if name in account]
    return {
        "kept": len(stored),
        "hours": sum(item.seconds for item in stored) / 3600,
        "splits": Counter(item.clip.split for item in stored),
        "alphabet": "".join(sorted(trained or in_any_split)),
        "rules": account,
        "removed_signs": {sign: n for sign, n in sum(signs, Counter()).most_common() if not sign.isspace()},
        "validation": _describe_validation(stored, corpus.captions, held_out_by),
        "remarks": corpus.remarks,
        "warnings": warnings,
        "warnings_on_reading": list(corpus.warnings),
        "skipped": [{"source": item.source, "reason": str(item.reason)} for item in corpus.skipped],
        "faults": faults,
        "left_out": corpus.left_out,
    }


def print_report(report: dict[str, Any], folder: object) -> None:
    if report["rules"]:
        say(f"rules that acted on {folder} (--without RULE turns one off):")
    for name, acts in report["rules"].items():
        place, before, after = acts["examples"][0].values()
        first = max(0, len(os.path.commonprefix([before, after])) - 20)
        shown = slice(first, first + 60)
        say(f"  {name} ({acts['count']}): {acts['does']}\n    {place}: {before[shown]!r} -> {after[shown]!r}")
    if report["removed_signs"]:
        say("removed signs: " + "  ".join(f"{_legible(sign)} ({n})" for sign, n in report["removed_signs"].items()))
    for line in report["remarks"] + [f"warning: {warning}" for warning in report["warnings"]]:
        say_or_count(line)
    splits = ", ".join(f"{name} {count}" for name, count in report["splits"].items())
    kept = f"kept {counted(report['kept'], 'clip')}, {report['hours']:.2f} hours ({splits})"
    print(f"{folder}: {kept}; skipped {len(report['skipped'])}")
    print(f"validation: {printable(report['validation'])}")
    print(f"alphabet ({len(report['alphabet'])}): {_legible(report['alphabet'])}")
