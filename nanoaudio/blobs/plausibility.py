"""A last net: labels that cannot be what their audio says, whatever file they came from."""

from collections import defaultdict
from statistics import median

import numpy as np

from nanoaudio.blobs.decoding import Stored
from nanoaudio.blobs.notes import Notes
from nanoaudio.console import InputError

_FASTEST = 40  # characters a second: beyond any speech, in any spelling
_FEWEST_REPEATS = 3  # of a label that may be a mark
_QUIET = 10 ** (-18 / 20)  # of the usual clip's level
_SLOW = 1 / 5  # of the usual characters a second
_FEWEST_TO_CORRELATE = 40
_VARIED = 0.35  # a deviation over a mean
_UNRELATED = 0.15  # a correlation. That of real labels' lengths and their clips' is above 0.6


def rate(item: Stored) -> float:
    """Characters a second."""
    return len(item.clip.texts[0]) / item.seconds


def without_marks(stored: list[Stored], notes: Notes) -> list[Stored]:
    """A mark that is not known gives itself away: it is a whole label again and again, and no word fits its sound."""
    labelled = [item for item in stored if item.clip.texts]
    alone = defaultdict(list)
    phrases = []
    for item in labelled:
        if " " in item.clip.texts[0]:
            phrases.append(item)
        else:
            alone[item.clip.texts[0]].append(item)
    if len(phrases) < max(_FEWEST_REPEATS, len(labelled) / 4):  # a corpus of single words
        return stored
    words = {word for item in phrases for word in item.clip.texts[0].split()}
    usual_level = median(item.level for item in phrases)
    usual_rate = median(map(rate, phrases))
    unwanted = set()
    for label, items in alone.items():
        is_quiet = median(item.level for item in items) < _QUIET * usual_level
        is_drawn_out = label not in words and median(map(rate, items)) < _SLOW * usual_rate
        if len(items) >= _FEWEST_REPEATS and (is_quiet or is_drawn_out):
            why = "there is no sound under it" if is_quiet else "it is far too short for its sound"
            notes.left_out[f"{label!r} is taken for a mark: {why}"] += [item.clip.source for item in items]
            unwanted |= set(map(id, items))
    return [item for item in stored if id(item) not in unwanted]


def _misfit(items: list[Stored]) -> str:
    if median(map(rate, items)) > _FASTEST:
        return f"most have over {_FASTEST} characters a second"
    sizes = np.array([(len(item.clip.texts[0]), item.seconds) for item in items])
    if len(items) < _FEWEST_TO_CORRELATE or (sizes.std(0) < _VARIED * sizes.mean(0)).any():
        return ""
    return "long texts are no likelier on long clips" if np.corrcoef(np.log(sizes).T)[0, 1] < _UNRELATED else ""


def check_fit(stored: list[Stored]) -> None:
    by_source = defaultdict(list)
    for item in stored:
        if item.clip.texts:
            by_source[item.clip.given_as].append(item)
    for source, items in by_source.items():
        if fault := _misfit(items):
            example = items[len(items) // 2].clip.source
            raise InputError(
                f"{source}: its labels do not fit their audio, for {fault}, as at {example}; "
                "check that each text is beside its own audio and times, or keep them with --min-kept 0"
            )
