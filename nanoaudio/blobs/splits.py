"""Keep validation and test apart from training, and a model's labels apart from people's."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator

from nanoaudio import SAMPLE_RATE
from nanoaudio.blobs.decoding import Stored
from nanoaudio.blobs.identity import Sounds
from nanoaudio.blobs.passages import USUAL_SECONDS, passages
from nanoaudio.corpora import Author, Corpus

_USUAL_VAL_SHARES = (0.05, 0.1)  # the second is for a small corpus, until it has ...
_ENOUGH_VAL_SAMPLES = 60 * SAMPLE_RATE  # ... this much
_MAX_VAL_SAMPLES = 3600 * SAMPLE_RATE
_OVERSHOOT = 1.5  # no group is added that would make validation this many times the wanted size
_UNDERSHOOT = 0.6  # less than this share of it sends us to the next, finer unit
_OVERLAP_SAMPLES = 0.3 * SAMPLE_RATE
_MOST_AT_ONCE = 20  # clips of one recording

GroupOf = Callable[[Stored], str]  # a clip's group; empty if it is in none


def _without(stored: list[Stored], unwanted: list[Stored], reason: str, corpus: Corpus) -> list[Stored]:
    ids = {id(item): item.clip.source for item in unwanted}
    if ids:
        corpus.left_out[reason] += ids.values()
    return [item for item in stored if id(item) not in ids]


def _overlapping(stored: list[Stored]) -> Iterator[tuple[Stored, Stored, int]]:
    """Pairs of labelled clips, and how many samples of a recording they share."""
    labelled = sorted((item for item in stored if item.clip.texts), key=lambda item: item.sound[1:])
    for number, item in enumerate(labelled):
        _, recording, start, length = item.sound
        for later in labelled[number + 1 : number + _MOST_AT_ONCE]:
            if later.sound.recording != recording or later.sound.start >= start + length:
                break
            yield item, later, min(later.sound.length, start + length - later.sound.start)


def once_each(stored: list[Stored], corpus: Corpus) -> list[Stored]:
    """A model's label gives way to a person's. Of speech that is in two drafts or two sources, the later counts."""
    by_people = Sounds(item.sound for item in stored if item.clip.texts and not item.clip.model_labelled)
    outranked = [item for item in stored if item.clip.model_labelled and item.sound in by_people]
    stored = _without(stored, outranked, "a person's transcript takes the place of a model's", corpus)
    again = []
    for a, b, n_shared in [] if corpus.captions else _overlapping(stored):
        is_alike = a.sound == b.sound and a.clip.texts == b.clip.texts and a.clip.split == b.clip.split
        are_drafted = Author.PERSON not in (a.clip.author, b.clip.author)
        is_one_speaker = len({a.clip.speaker, b.clip.speaker} - {""}) < 2  # two people may speak at once
        is_redone = are_drafted and is_one_speaker and 2 * n_shared > min(a.sound.length, b.sound.length)
        is_redone = is_redone and corpus.may("later-drafts", a.clip.source, "two clips", "the later one")
        if is_redone or (is_alike and a.clip.given_as != b.clip.given_as):
            again.append(min(a, b, key=lambda item: item.order))
    return _without(stored, again, "a later draft or source has the same speech", corpus)


def _apart_from(split: str, others: tuple[str, ...], stored: list[Stored], corpus: Corpus) -> list[Stored]:
    held = Sounds(item.sound for item in stored if item.clip.split == split)
    tracks = {sound.recording for sound in held if corpus.captions}
    copies = [item for item in stored if item.clip.split in others and item.sound in held]
    copies += [item for item in stored if item.clip.split == "train" and item.sound.recording in tracks]
    return _without(stored, copies, f"the same audio is in the {split} split", corpus)


def _crosstalk(stored: list[Stored], corpus: Corpus) -> set[int]:
    """The ids of clips that may hold speech which their text lacks."""
    ids = set()
    for a, b, n_shared in [] if corpus.captions else _overlapping(stored):
        is_crosstalk = n_shared > _OVERLAP_SAMPLES and a.sound != b.sound
        if is_crosstalk and corpus.applies("overlaps", b.clip.source, f"with {a.clip.source}", "train", is_text=False):
            ids |= {id(a), id(b)}
    return ids


def _shuffled(name: str) -> bytes:
    """A sort key that looks random, and is the same wherever the corpus lies."""
    return hashlib.sha1(os.path.basename(name).encode(errors="backslashreplace")).digest()


def _choose_groups(sizes: Counter[str], wanted: float) -> set[str]:
    """Groups that add up to about the wanted size. One is always left to train on."""
    held: set[str] = set()
    total = 0
    for name in sorted(sizes, key=_shuffled):
        if total >= wanted or len(held) + 1 == len(sizes):
            break
        if total + sizes[name] <= _OVERSHOOT * wanted:
            held.add(name)
            total += sizes[name]
    return held


def _units(candidates: list[Stored], captions: bool) -> dict[str, GroupOf]:
    """Ways to group clips, from coarse to fine. Copies of a recording go by the name of the first."""
    names = {item.sound.recording: item.clip.audio for item in reversed(candidates)}
    runs = passages([item.sound for item in candidates], USUAL_SECONDS)
    passage_of = {id(candidates[i]): candidates[run[0]].digest.hex() for run in runs for i in run}
    units: dict[str, GroupOf] = {
        "speaker": lambda item: item.clip.speaker,
        "recording": lambda item: names.get(item.sound.recording, ""),
        "passage": lambda item: passage_of.get(id(item), ""),
        "clip": lambda item: item.digest.hex(),
    }
    return {"recording": units["recording"]} if captions else units


def _hold_out(stored: list[Stored], fraction: float | None, corpus: Corpus) -> str:
    """Split off validation by the coarsest unit that gives about the wanted size, and name it. Drafts have no part."""
    own_work = [item for item in stored if item.clip.split == "train" and item.clip.author == Author.PERSON]
    unclear = _crosstalk(own_work, corpus)
    own_work = [item for item in own_work if id(item) not in unclear] or own_work
    candidates = [item for item in own_work if item.clip.texts] or own_work
    n_samples = sum(item.place.length for item in candidates)
    least, most = _USUAL_VAL_SHARES if fraction is None else (fraction, fraction)
    wanted = min(max(least * n_samples, _ENOUGH_VAL_SAMPLES), most * n_samples, _MAX_VAL_SAMPLES)
    for unit, group_of in _units(candidates, corpus.captions).items():  # noqa: B007
        sizes: Counter[str] = Counter()
        for item in candidates:
            sizes[group_of(item)] += item.place.length
        del sizes[""]
        held = _choose_groups(sizes, wanted)
        if sum(sizes[name] for name in held) >= _UNDERSHOOT * wanted:
            break
    if not held and len(sizes) > 1:
        held = {min(sizes, key=sizes.__getitem__)}
    for item in own_work:
        if group_of(item) in held:
            item.clip.split = "val"
    return unit


def settle_splits(stored: list[Stored], fraction: float | None, corpus: Corpus) -> tuple[list[Stored], str]:
    """Give every clip its split, and name the unit of any that is split off. No audio stays on two sides."""
    for item in stored:
        leans_to_a_model = item.clip.split == "val" and item.clip.author == Author.CORRECTED
        if leans_to_a_model or not item.clip.split:
            item.clip.split = "train"
    stored = _apart_from("test", ("train", "val"), stored, corpus)
    is_settled = fraction == 0 or any(item.clip.split == "val" for item in stored)
    unit = "" if is_settled else _hold_out(stored, fraction, corpus)
    return _apart_from("val", ("train",), stored, corpus), unit
