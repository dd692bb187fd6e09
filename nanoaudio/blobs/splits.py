"""Keep validation apart from training."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable

from nanoaudio.audiofiles import SAMPLE_RATE
from nanoaudio.blobs.decoding import Stored
from nanoaudio.corpora import Corpus

_MAX_VAL_SAMPLES = 3600 * SAMPLE_RATE
_OVERSHOOT = 2.5  # no group is added that would make validation this many times the wanted size
_TOLERANCE = 3  # a size further off than this factor sends us to the next, finer unit
_UNITS: dict[str, Callable[[Stored], str]] = {  # the group that a clip belongs to, from coarse to fine
    "speaker": lambda item: item.clip.speaker or item.clip.audio,
    "recording": lambda item: item.clip.audio,
    "clip": lambda item: item.digest.hex(),
}


def drop_leaked_tracks(corpus: Corpus, stored: list[Stored]) -> list[Stored]:
    """A captioned track that the source put on both sides stays on the held-out one."""
    held = {item.clip.audio for item in stored if item.clip.split in ("val", "test")}
    kept = []
    for item in stored:
        if item.clip.split in ("", "train") and item.clip.audio in held:
            corpus.skip(item.clip.source, "its track is also held out; keep each track in one split")
        else:
            kept.append(item)
    return kept


def _n_samples(items: list[Stored]) -> int:
    return sum(item.place.length for item in items)


def _shuffled(name: str) -> bytes:
    """A sort key that looks random, and is the same wherever the corpus lies."""
    return hashlib.sha1(os.fsencode(os.path.basename(name))).digest()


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


def hold_out(stored: list[Stored], fraction: float, captions: bool) -> None:
    """Split off validation by speaker, else by recording, else by clip.

    A captioned track is never divided, and a model's labels are only ever trained on.
    """
    for item in stored:
        item.clip.split = item.clip.split or "train"
    train = [item for item in stored if item.clip.split == "train" and not item.clip.model_labelled]
    candidates = [item for item in train if item.clip.texts] or train
    wanted = min(fraction * _n_samples(candidates), _MAX_VAL_SAMPLES)
    if not wanted or any(item.clip.split == "val" for item in stored):
        return

    units = ["recording"] if captions else list(_UNITS)
    for unit in units:
        group_of = _UNITS[unit]
        is_last_resort = unit == units[-1]
        sizes: Counter[str] = Counter()
        for item in candidates:
            sizes[group_of(item)] += item.place.length
        held = _choose_groups(sizes, wanted)
        if is_last_resort and not held and len(sizes) > 1:
            held = {min(sizes, key=sizes.__getitem__)}
        chosen = [item for item in train if group_of(item) in held]
        if not captions:  # copies go along
            digests = {item.digest for item in chosen}
            chosen = [item for item in train if item.digest in digests]
        if is_last_resort or wanted / _TOLERANCE <= _n_samples(chosen) <= wanted * _TOLERANCE:
            break
    for item in chosen:
        item.clip.split = "val"
