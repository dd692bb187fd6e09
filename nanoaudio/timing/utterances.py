"""Cut timed words into utterances, where a transcriber would."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from statistics import fmean
from typing import Any

import numpy as np

from nanoaudio.corpora import Clip
from nanoaudio.timing.words import Word, text_of

Utterance = dict[str, Any]  # start, end, text, score and words
Span = tuple[float, float]

_LONGEST_PAUSE = 3.0  # seconds. One so long ends an utterance, whatever the words
_SHORTEST_PAUSE = 0.001  # so that, with no pause anywhere, the middle is still the best place to cut
REACH_SECONDS = 0.1  # of the pause on either side
_LOOSENESS = 0.3  # seconds by which a word may miss its segment
MAX_SECONDS = 15.0
NOWHERE = -1


def between_cuts(words: Sequence[Word], longest_pause: float = _LONGEST_PAUSE) -> list[list[Word]]:
    groups = [[word] for word in words[:1]]
    for before, word in pairwise(words):
        if before.get("ends_utterance") or word["start"] - before["end"] >= longest_pause:
            groups.append([])
        groups[-1].append(word)
    return groups


def best_cut(words: Sequence[Word]) -> int:
    """The word before which to cut. Long pauses are better, and so are those near the middle."""

    def merit(i: int) -> float:
        pause = max(words[i]["start"] - words[i - 1]["end"], _SHORTEST_PAUSE)
        return pause * min(i, len(words) - i) ** 0.5

    return max(range(1, len(words)), key=merit)


def _shorten(words: list[Word], max_seconds: float) -> list[list[Word]]:
    """Cut again and again, until each part is short enough or is one word."""
    if len(words) == 1 or words[-1]["end"] - words[0]["start"] <= max_seconds:
        return [words]
    cut = best_cut(words)
    return _shorten(words[:cut], max_seconds) + _shorten(words[cut:], max_seconds)


def utterance_of(words: list[Word]) -> Utterance:
    """Its `score` is the mean probability of the letters."""
    lengths = [len(word["word"]) for word in words]
    score = round(fmean([word["score"] for word in words], weights=lengths), 3)
    return {"start": words[0]["start"], "end": words[-1]["end"], "text": text_of(words), "score": score, "words": words}


def _reach_into_pauses(rows: Sequence[Utterance], seconds: float, reach: float) -> None:
    """Move each row's start and end outwards, to the middle of the pause or by `reach`, whichever is less."""
    previous_ends = [-2 * reach] + [row["end"] for row in rows]
    next_starts = [row["start"] for row in rows[1:]] + [seconds + 2 * reach]
    for row, previous_end, next_start in zip(rows, previous_ends, next_starts, strict=False):
        start = max(0, row["start"] - reach, (previous_end + row["start"]) / 2)
        end = min(row["end"] + reach, (row["end"] + next_start) / 2)
        row["start"] = round(start, 3)
        row["end"] = min(seconds, round(end, 3))


def utterances(
    words: Sequence[Word], seconds: float, max_seconds: float = MAX_SECONDS, reach: float = REACH_SECONDS
) -> list[Utterance]:
    """Each word is in exactly one."""
    rows = [utterance_of(part) for group in between_cuts(words) for part in _shorten(group, max_seconds - 2 * reach)]
    _reach_into_pauses(rows, seconds, reach)
    return rows


def hosts_of(words: Sequence[Word], spans: Sequence[Span], pauses: Sequence[bool] | None = None) -> list[int]:
    """For each word, the shortest span that holds its middle, or else one that is near, or else NOWHERE.

    A span that may be only one of a speaker's `pauses` gets what no other is near to.
    """
    starts, ends = np.array(spans).reshape(-1, 2).T
    handicaps = _LOOSENESS * np.array(pauses or 0)
    hosts = []
    for word in words:
        middle = (word["start"] + word["end"]) / 2
        distances = np.maximum(starts - middle, middle - ends).clip(min=0) + handicaps
        nearest = np.flatnonzero(distances <= distances.min(initial=_LOOSENESS))
        hosts.append(int(nearest[(ends - starts)[nearest].argmin()]) if len(nearest) else NOWHERE)
    return hosts


def in_turns(words: Sequence[Word], turns: Sequence[Clip], seconds: float, max_seconds: float) -> list[Utterance]:
    """Utterances within speakers' turns. Words that lie in no turn make utterances with no speaker."""
    hosts = hosts_of(words, [(turn.start, turn.end or 0) for turn in turns])
    shares: dict[int, list[Word]] = defaultdict(list)
    rows = []
    for host, run in groupby(zip(hosts, words, strict=True), key=itemgetter(0)):
        shares[host] += [word for _, word in run]
        if host == NOWHERE:
            rows += utterances(shares.pop(host), seconds, max_seconds)
    for host, share in shares.items():
        turn = turns[host]
        own: list[Utterance] = [row | {"speaker": turn.speaker} for row in utterances(share, seconds, max_seconds)]
        if 0 < own[0]["end"] - turn.start <= max_seconds:
            own[0]["start"] = turn.start
        if 0 < (turn.end or 0) - own[-1]["start"] <= max_seconds:
            own[-1]["end"] = turn.end
        rows += own
    return sorted(rows, key=itemgetter("start"))
