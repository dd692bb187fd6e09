"""Keep validation and test apart from training, and a model's labels apart from people's."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable

from nanoaudio import SAMPLE_RATE
from nanoaudio.blobs.decoding import Stored
from nanoaudio.blobs.identity import Sounds
from nanoaudio.blobs.notes import Notes
from nanoaudio.blobs.passages import USUAL_SECONDS, passages
from nanoaudio.corpora import Author

_USUAL_VAL_SHARES = (0.05, 0.1)  # the second is for a small corpus, until it has ...
_ENOUGH_VAL_SAMPLES = 60 * SAMPLE_RATE  # ... this much
_MAX_VAL_SAMPLES = 3600 * SAMPLE_RATE
_OVERSHOOT = 1.5  # no group is added that would make validation this many times the wanted size
_UNDERSHOOT = 0.6  # less than this share of it sends us to the next, finer unit

GroupOf = Callable[[Stored], str]  # a clip's group; empty if it is in none


def _without(stored: list[Stored], is_unwanted: Callable[[Stored], bool], reason: str, notes: Notes) -> list[Stored]:
    kept = []
    for item in stored:
        if is_unwanted(item):
            notes.left_out[reason].append(item.clip.source)
        else:
            kept.append(item)
    return kept


def prefer_people(stored: list[Stored], notes: Notes) -> list[Stored]:
    """A model's label gives way to a person's of the same audio, and a whole draft to one of the same recording."""
    by_people = Sounds(item.sound for item in stored if item.clip.texts and not item.clip.model_labelled)
    recordings = {sound.recording for sound in by_people}

    def is_outranked(item: Stored) -> bool:
        if item.clip.author == Author.DRAFT and item.sound.recording in recordings:
            return True
        return item.clip.model_labelled and item.sound in by_people

    return _without(stored, is_outranked, "a person's transcript takes the place of a model's", notes)


def without_second_drafts(stored: list[Stored], notes: Notes) -> list[Stored]:
    """Speech that a model has labelled twice, in two formats or two rounds, counts once. The later source wins ties."""
    labelled = [item for item in reversed(stored) if item.clip.model_labelled]
    heard_until: dict[int, dict[str, int]] = defaultdict(dict)  # by recording and speaker
    again = set()
    for item in sorted(labelled, key=lambda item: item.sound.start):
        sound, speaker = item.sound, item.clip.speaker
        ends = heard_until[sound.recording]
        rivals = [ends.get(speaker, 0), ends.get("", 0)] if speaker else ends.values()  # two people may speak at once
        if sound.start + sound.length // 2 < max(rivals, default=0):
            again.add(id(item))
        else:
            ends[speaker] = sound.start + sound.length
    return _without(stored, lambda item: id(item) in again, "another draft has the same speech", notes)


def _apart_from(
    split: str, others: tuple[str, ...], stored: list[Stored], captions: bool, notes: Notes
) -> list[Stored]:
    held = Sounds(item.sound for item in stored if item.clip.split == split)
    tracks = {sound.recording for sound in held} if captions else set()

    def is_copy(item: Stored) -> bool:
        if item.clip.split == "train" and item.sound.recording in tracks:
            return True
        return item.clip.split in others and item.sound in held

    return _without(stored, is_copy, f"the same audio is in the {split} split", notes)


def _n_samples(items: list[Stored]) -> int:
    return sum(item.place.length for item in items)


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


def _wanted_samples(n_samples: int, fraction: float | None) -> float:
    least, most = _USUAL_VAL_SHARES if fraction is None else (fraction, fraction)
    return min(max(least * n_samples, _ENOUGH_VAL_SAMPLES), most * n_samples, _MAX_VAL_SAMPLES)


def _hold_out(stored: list[Stored], fraction: float | None, captions: bool, notes: Notes) -> None:
    """Split off validation by the coarsest unit that gives about the wanted size. Drafts have no part in the choice."""
    own_work = [item for item in stored if item.clip.split == "train" and item.clip.author == Author.PERSON]
    candidates = [item for item in own_work if item.clip.texts] or own_work
    wanted = _wanted_samples(_n_samples(candidates), fraction)
    if not wanted:
        return
    units = _units(candidates, captions)
    for unit, group_of in units.items():
        sizes: Counter[str] = Counter()
        for item in candidates:
            sizes[group_of(item)] += item.place.length
        del sizes[""]
        held = _choose_groups(sizes, wanted)
        notes.held_out_by = unit
        if sum(sizes[name] for name in held) >= _UNDERSHOOT * wanted:
            break
    if not held and len(sizes) > 1:
        held = {min(sizes, key=sizes.__getitem__)}
    for item in own_work:
        if group_of(item) in held:
            item.clip.split = "val"


def settle_splits(stored: list[Stored], fraction: float | None, captions: bool, notes: Notes) -> list[Stored]:
    """Give every clip its split. Audio that would be on two sides stays only on the one that is held out."""
    for item in stored:
        leans_to_a_model = item.clip.split == "val" and item.clip.author == Author.CORRECTED
        if leans_to_a_model or not item.clip.split:
            item.clip.split = "train"
    stored = _apart_from("test", ("train", "val"), stored, captions, notes)
    if not any(item.clip.split == "val" for item in stored):
        _hold_out(stored, fraction, captions, notes)
    return _apart_from("val", ("train",), stored, captions, notes)
