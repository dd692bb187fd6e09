"""CTC prefix beam search (Hannun et al. 2014, arxiv.org/abs/1408.2873), with a word n-gram model and hotwords."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from nanoaudio.alphabet import space_out
from nanoaudio.console import InputError
from nanoaudio.search.ngram import END, START, UNKNOWN, Gram, NGram
from nanoaudio.search.spelling import Speller

BLANK = 0


class Emissions(NamedTuple):
    """Each frame's likeliest symbols, best first. Hours of frames over thousands of symbols would not fit whole."""

    log_p: np.ndarray  # (T, K)
    ids: np.ndarray  # (T, K)


class _History(NamedTuple):
    """What a prefix's finished words leave behind."""

    context: Gram  # for the language model
    phrase: str  # the words that may be the start of a hotword, each with a space after it
    bonus: float  # all that they have earned


@dataclass(slots=True, eq=False)
class _Prefix:
    parent: "_Prefix | None"
    label: int
    word: str  # the unfinished one
    history: _History
    hope: float  # the history's bonus, and a guess for the unfinished word; it only steers the pruning

    def labels(self) -> list[int]:
        backwards = []
        prefix = self
        while prefix.parent:
            backwards.append(prefix.label)
            prefix = prefix.parent
        return backwards[::-1]


@dataclass(slots=True)
class _Mass:
    """The probability of a prefix's paths, by how they end."""

    in_blank: float = 0.0
    in_label: float = 0.0


_Beam = dict[_Prefix, _Mass]


@dataclass
class BeamSearch:
    """Finds the labels with the best log P(labels | audio) + weight * log P(words) + bonuses for each word."""

    symbols: Sequence[str]
    lm: NGram | None = None
    width: int = 32
    weight: float = 0.5
    word_bonus: float = 1.0
    hotwords: Iterable[str] = ()  # each a word, or several with single spaces between
    hotword_bonus: float = 5.0
    min_log_p: float = -5.0  # less likely symbols are not tried
    margin: float = 10.0  # prefixes this far behind the best are dropped
    letter_bonus: float = 1.0  # added to log P(words): each letter costs, and dropping letters must not pay

    def __post_init__(self) -> None:
        if not (self.width >= 1 and math.isfinite(self.weight + self.word_bonus + self.hotword_bonus)):
            raise InputError("the search's width must be at least 1, and its weight and bonuses finite")
        self._hot = set(self.hotwords)
        self._warmth = {}  # each start of a hotword, and how much of it that is
        for hotword in sorted(self._hot):
            for n in range(1, len(hotword) + 1):
                self._warmth[hotword[:n]] = n / len(hotword)
        self._letters = [space_out(symbol) for symbol in self.symbols]

    def __call__(self, emissions: Emissions) -> list[int]:
        if self.lm and not (self.weight or self.word_bonus or any(self._hot)):  # switched off: as with no search
            return [label for label, _ in groupby(emissions.ids[:, 0].tolist()) if label != BLANK]
        root = _Prefix(None, BLANK, "", _History((START,), "", 0), 0)
        beam = {root: _Mass(in_blank=1.0)}
        n_tried = (emissions.log_p >= self.min_log_p).sum(1).clip(min=1)
        only_blank = (n_tried == 1) & (emissions.ids[:, 0] == BLANK)
        changes_nothing = only_blank & np.append(False, only_blank[:-1])  # a run of blanks acts as one
        for t in np.flatnonzero(~changes_nothing):
            labels = emissions.ids[t, : n_tried[t]].tolist()
            log_ps = emissions.log_p[t, : n_tried[t]].tolist()
            beam = self._prune(self._grow(beam, labels, log_ps))

        def final_score(prefix: _Prefix) -> float:
            mass = beam[prefix]
            return math.log(mass.in_blank + mass.in_label) + self._final_bonus(prefix)

        return max(beam, key=final_score).labels()

    # ---- The search

    def _grow(self, beam: _Beam, labels: list[int], log_ps: list[float]) -> _Beam:
        """Every prefix, after one more frame that holds any of these labels."""
        children = {(prefix.parent, prefix.label): prefix for prefix in beam}
        grown = {prefix: _Mass() for prefix in beam}
        for label, log_p in zip(labels, log_ps, strict=True):
            p = math.exp(log_p)
            for prefix, mass in beam.items():
                moving = mass.in_blank + mass.in_label
                if label == BLANK:
                    grown[prefix].in_blank += p * moving
                    continue
                if label == prefix.label:  # a repeat is the same label, unless a blank came between
                    grown[prefix].in_label += p * mass.in_label
                    moving = mass.in_blank
                if moving == 0:
                    continue
                child = children.get((prefix, label))
                if child:
                    grown[child].in_label += p * moving
                else:
                    grown[self._extend(prefix, label)] = _Mass(0.0, p * moving)
        return grown

    def _prune(self, beam: _Beam) -> _Beam:
        """Keep the best, and rescale their probabilities so that they never underflow."""
        ranks = {}
        for prefix, mass in beam.items():
            total = mass.in_blank + mass.in_label
            if total > 0:
                ranks[prefix] = math.log(total) + prefix.hope
        order = sorted(ranks, key=ranks.__getitem__, reverse=True)
        best = order[0]
        scale = beam[best].in_blank + beam[best].in_label
        lowest = ranks[best] - self.margin
        crowded = len(order) > self.width
        kept: _Beam = {}
        futures = set()
        for prefix in order:
            if len(kept) == self.width or ranks[prefix] < lowest:
                break
            future = prefix.history.context, prefix.history.phrase, prefix.word, prefix.label
            if crowded and future in futures:
                continue  # prefixes that differ only in the far past would fill the beam
            futures.add(future)
            mass = kept[prefix] = beam[prefix]
            mass.in_blank /= scale
            mass.in_label /= scale
        return kept

    # ---- What the words earn

    def _extend(self, prefix: _Prefix, label: int) -> _Prefix:
        *finished, word = (prefix.word + self._letters[label]).split(" ")
        history = prefix.history
        for whole in finished:
            if whole:
                history = self._finish(history, whole)
        warmth = self._warmth.get(history.phrase + word) or self._warmth.get(word, 0)
        hope = history.bonus + self.hotword_bonus * warmth
        if self.lm and word:
            as_unknown = self.lm.log_p[UNKNOWN,] + (0 if warmth else self._speller.starting(word))
            hope += self._gain(word, max(as_unknown, self._best_completion.get(word, -math.inf)))
        return _Prefix(prefix, label, word, history, hope)

    def _finish(self, history: _History, word: str) -> _History:
        context, phrase, bonus = history
        is_hot = False
        if self._hot:
            words = (phrase + word).split(" ")
            endings = [" ".join(words[i:]) for i in range(len(words))]  # longest first
            unfinished = [ending + " " for ending in endings if ending + " " in self._warmth]
            phrase = unfinished[0] if unfinished else ""
            is_hot = not self._hot.isdisjoint(endings)
        if is_hot:
            bonus += self.hotword_bonus
        if self.lm:
            log_p, context = self.lm.score(context, word)
            if not (word in self.lm.words or is_hot or phrase):
                log_p += self._speller.whole(word)
            bonus += self._gain(word, log_p)
        return _History(context, phrase, bonus)

    def _gain(self, word: str, log_p: float) -> float:
        return self.weight * (log_p + self.letter_bonus * len(word)) + self.word_bonus

    def _final_bonus(self, prefix: _Prefix) -> float:
        history = self._finish(prefix.history, prefix.word) if prefix.word else prefix.history
        if not self.lm:
            return history.bonus
        log_p, _ = self.lm.score(history.context, END)
        return history.bonus + self.weight * log_p

    @cached_property
    def _speller(self) -> Speller:
        assert self.lm
        return Speller(self.lm.words)

    @cached_property
    def _best_completion(self) -> dict[str, float]:
        """For each start of a word, the log-probability of the commonest word that has it."""
        assert self.lm
        best = {}
        for log_p, word in sorted((self.lm.log_p[word,], word) for word in self.lm.words):
            for n in range(1, len(word) + 1):
                best[word[:n]] = log_p
        return best
