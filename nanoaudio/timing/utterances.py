"""Cut timed words into utterances, at their pauses."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from nanoaudio.timing.sentences import REACH_SECONDS, cut_merit, reach_into_pauses
from nanoaudio.timing.words import Word, text_of

Utterance = dict[str, Any]  # start, end, text, score and words

PAUSE_SECONDS = 0.6  # CTC marks only a moment of each letter, so this is a little less silence than it seems
MAX_SECONDS = 15.0


def _between_pauses(words: Sequence[Word]) -> list[list[Word]]:
    groups = [[word] for word in words[:1]]
    for before, word in pairwise(words):
        if word["start"] - before["end"] >= PAUSE_SECONDS:
            groups.append([])
        groups[-1].append(word)
    return groups


def _shorten(words: list[Word], max_seconds: float) -> list[list[Word]]:
    """Cut again and again, until each part is short enough or is one word."""
    if len(words) == 1 or words[-1]["end"] - words[0]["start"] <= max_seconds - 2 * REACH_SECONDS:
        return [words]

    def merit(i: int) -> float:
        return cut_merit(words[i]["start"] - words[i - 1]["end"], i, len(words))

    cut = max(range(1, len(words)), key=merit)
    return _shorten(words[:cut], max_seconds) + _shorten(words[cut:], max_seconds)


def utterances(words: Sequence[Word], seconds: float, max_seconds: float = MAX_SECONDS) -> list[Utterance]:
    """Each word is in exactly one. `score` is the mean probability of the letters."""
    rows = []
    for group in _between_pauses(words):
        for part in _shorten(group, max_seconds):
            lengths = [len(word["word"]) for word in part]
            score = round(fmean([word["score"] for word in part], weights=lengths), 3)
            row = {"start": part[0]["start"], "end": part[-1]["end"], "text": text_of(part), "score": score}
            rows.append(row | {"words": part})
    reach_into_pauses(rows, seconds)
    return rows
