"""A back-off n-gram model in sorted arrays, and how to estimate one. Its tokens are words or letters.

Scores are natural logs. An n-gram is known by its place in its level, and its key is made of its last token and the
place of its first n - 1 tokens in the level below.
"""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

SPECIALS = START, END, UNKNOWN = "<s>", "</s>", "<unk>"
START_ID, END_ID, UNKNOWN_ID = range(len(SPECIALS))
MAX_ORDER = 20
NEVER = -99 * np.log(10)  # ARPA's log of zero
ABSENT = -1
QUOTATION = 6  # words in a row that two texts do not share by chance

Context = tuple[int, ...]  # the places of the last token, the last two, and so on
_DISCOUNTS = (0.3, 0.95)  # the bounds of each count's, as a share of that count: little text makes estimates wild


class Level(NamedTuple):
    """The n-grams of one length."""

    keys: np.ndarray  # int64, sorted
    log_p: np.ndarray  # float32
    backoff: np.ndarray


class NGram:
    def __init__(self, words: list[str], levels: list[Level]) -> None:
        """`words` are sorted, and their ids follow those of the SPECIALS."""
        self.words = words
        self.levels = levels
        self.order = len(levels)
        self.n_tokens = len(SPECIALS) + len(words)
        self.start: Context = (START_ID,)[: self.order - 1]
        self._levels: Any = [[column.data for column in level] for level in levels]  # quick to read one by one

    def id_of(self, word: str) -> int:
        place = bisect_left(self.words, word)
        return len(SPECIALS) + place if self.words[place : place + 1] == [word] else UNKNOWN_ID

    def score(self, context: Context, token: int) -> tuple[float, Context]:
        """log P(token | context), and the next token's context."""
        log_p: float = self._levels[0][1][token]
        places = [token]
        for n, before in enumerate(context, 1):
            place = ABSENT
            if before != ABSENT:
                keys, log_ps, _ = self._levels[n]
                key = before * self.n_tokens + token
                place = bisect_left(keys, key)
                if place < len(keys) and keys[place] == key:
                    log_p = log_ps[place]
                else:
                    log_p += self._levels[n - 1][2][before]
                    place = ABSENT
            places.append(place)
        return log_p, tuple(places[: self.order - 1])

    def holds(self, sentence: Sequence[str]) -> bool:
        """Whether its text had this sentence, as far as n-grams can tell. One word is no sentence."""
        tokens = list(map(self.id_of, sentence))
        if len(tokens) < 2 or self.order == 1 or UNKNOWN_ID in tokens:
            return False
        if len(tokens) < QUOTATION:
            tokens = [START_ID, *tokens, END_ID]
        n_grams = max(1, len(tokens) - self.order + 1)
        return all(self._lists(tokens[i : i + self.order]) for i in range(n_grams))

    def _lists(self, gram: list[int]) -> bool:
        place = gram[0]
        for (keys, _, _), token in zip(self._levels[1:], gram[1:], strict=False):
            key = place * self.n_tokens + token
            place = bisect_left(keys, key)
            if place == len(keys) or keys[place] != key:
                return False
        return True

    def grams(self) -> Iterator[np.ndarray]:
        """For each level, the ids of its n-grams: (n-grams, n)."""
        ids = np.zeros((1, 0), np.int32)
        for level in self.levels:
            before, last = np.divmod(level.keys, self.n_tokens)
            ids = np.column_stack([ids[before], last.astype(np.int32)])
            yield ids

    @classmethod
    def build(cls, sentences: Iterable[Sequence[str]], order: int = 3) -> "NGram":
        """Interpolated, modified Kneser-Ney. Unseen tokens get the share of those that were seen once (Good-Turing).

        Chen and Goodman 1998, section 3.
        """
        words, tokens = _numbered(sentences)
        n_tokens = len(SPECIALS) + len(words)
        counted = _count(tokens, n_tokens, order)

        seen = counted[0].counts
        p_unknown = ((seen == 1).sum() + 0.5) / (2 + seen.sum() + np.count_nonzero(seen))  # smoothed, for little text
        counts = _kneser_ney_counts(counted, 0)
        p = (1 - p_unknown) * counts / counts.sum()
        p[UNKNOWN_ID] = p_unknown
        levels = [_level(counted[0].keys, p)]
        for n, grams in enumerate(counted[1:], 1):
            counts = _kneser_ney_counts(counted, n)
            discounts = _discounts(counts)[counts.clip(max=3)]
            contexts = grams.keys // n_tokens
            totals = np.bincount(contexts, counts, len(p))
            spared = np.divide(np.bincount(contexts, discounts, len(p)), totals, np.ones(len(p)), where=totals > 0)
            p = (counts - discounts) / totals[contexts] + spared[contexts] * p[grams.endings]
            levels[-1].backoff[:] = np.log(spared)
            levels.append(_level(grams.keys, p))
        return cls(words, levels)


class _Counted(NamedTuple):
    """The n-grams of one length, as they occur in a text."""

    keys: np.ndarray
    counts: np.ndarray
    endings: np.ndarray  # the place of each one's last n - 1 tokens
    is_first: np.ndarray  # whether it starts a sentence


def _numbered(sentences: Iterable[Sequence[str]]) -> tuple[list[str], np.ndarray]:
    """The sorted words, and the ids of the whole text, with START and END around each sentence."""
    numbers: dict[str, int] = defaultdict(count(len(SPECIALS)).__next__)
    text = array("i")
    for sentence in sentences:
        text.extend([START_ID, *map(numbers.__getitem__, sentence), END_ID])
    words = sorted(numbers)
    ids = np.arange(len(SPECIALS) + len(words), dtype=np.int32)
    ids[[numbers[word] for word in words]] = ids[len(SPECIALS) :].copy()
    return words, ids[np.frombuffer(text, np.int32)]


def _count(tokens: np.ndarray, n_tokens: int, order: int) -> list[_Counted]:
    ids = np.arange(n_tokens)
    counts = np.bincount(tokens[tokens != START_ID], minlength=n_tokens)  # that one is never predicted
    counted = [_Counted(ids, counts, ids, ids == START_ID)]
    places = tokens  # of the n-gram that ends at each token
    for _ in range(1, order):
        ends = 1 + np.flatnonzero((places[:-1] != ABSENT) & (tokens[1:] != START_ID)).astype(np.int32)
        keys = places[ends - 1].astype(np.int64) * n_tokens + tokens[ends]
        keys, found, counts = np.unique(keys, return_inverse=True, return_counts=True)
        endings = np.empty(len(keys), np.int32)
        endings[found] = places[ends]
        counted.append(_Counted(keys, counts.astype(np.int32), endings, counted[-1].is_first[keys // n_tokens]))
        places = np.full(len(tokens), ABSENT, np.int32)
        places[ends] = found
        del ends, found  # they are as long as the text
    return counted


def _kneser_ney_counts(counted: list[_Counted], n: int) -> np.ndarray:
    """Below the top order, an n-gram counts once for each different token that comes before it."""
    grams = counted[n]
    if n + 1 == len(counted):
        return grams.counts
    n_before = np.bincount(counted[n + 1].endings, minlength=len(grams.keys))
    return np.where(grams.is_first, grams.counts, n_before)


def _discounts(counts: np.ndarray) -> np.ndarray:
    """What is taken from a count of 0, 1, 2, and 3 or more."""
    n_seen = np.bincount(counts.clip(max=5), minlength=5) + 1e-9
    k = np.arange(1, 4)
    single_discount = n_seen[1] / (n_seen[1] + 2 * n_seen[2])
    estimates = k - (k + 1) * single_discount * n_seen[k + 1] / n_seen[k]
    least, most = _DISCOUNTS
    return np.append(0, estimates.clip(least * k, most * k))


def _level(keys: np.ndarray, p: np.ndarray) -> Level:
    log_p = np.log(p, where=p > 0, out=np.full(len(p), NEVER))
    return Level(keys.astype(np.int64, copy=False), log_p.astype(np.float32), np.zeros(len(p), np.float32))
