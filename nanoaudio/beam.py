"""CTC prefix beam search, with a word n-gram model and hotwords."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nanoaudio.alphabet import UNSPACED
from nanoaudio.ngram import END, START, UNKNOWN, Gram, NGram


def _spelling(word: str) -> float:
    """The log-probability of a word's letters, given that it is one that the language model lacks."""
    return -6.0 - len(word)


class Emissions(NamedTuple):
    """Each frame's likeliest symbols, best first. Hours of frames over thousands of symbols would not fit whole."""

    log_p: np.ndarray  # (T, K)
    ids: np.ndarray  # (T, K)


@dataclass(slots=True, eq=False)
class _Prefix:
    parent: "_Prefix | None"
    label: int
    word: str  # the unfinished one
    context: Gram
    phrase: str  # the finished words that may be the start of a hotword
    bonus: float  # of the finished words
    hope: float  # that, and a guess for the unfinished one; it only steers the pruning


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

    def __post_init__(self) -> None:
        self._hot = set(self.hotwords)
        self._hot_starts = {word[:n]: n / len(word) for word in sorted(self._hot) for n in range(1, len(word) + 1)}
        self._spellings = [UNSPACED.sub(r" \g<0> ", symbol) for symbol in self.symbols]  # such a character is a word

    @cached_property
    def _best_completion(self) -> dict[str, float]:
        ranked = sorted((self.lm.log_p[word,], word) for word in self.lm.words) if self.lm else []
        return {word[:n]: log_p for log_p, word in ranked for n in range(1, len(word) + 1)}

    def _finish(self, context: Gram, phrase: str, word: str) -> tuple[float, Gram, str]:
        """What a finished word earns, and the context and the start of a hotword that it leaves."""
        words = (phrase + word).split(" ")
        endings = [" ".join(words[i:]) for i in range(len(words))] if self._hot else []
        bonus = self.hotword_bonus * any(ending in self._hot for ending in endings)
        phrase = next((ending + " " for ending in endings if ending + " " in self._hot_starts), "")
        if self.lm:
            log_p, context = self.lm.score(context, word)
            known = word in self.lm.words or bonus or phrase
            bonus += self.weight * (log_p + (0 if known else _spelling(word))) + self.word_bonus
        return bonus, context, phrase

    def _extend(self, prefix: _Prefix, label: int) -> _Prefix:
        *finished, word = (prefix.word + self._spellings[label]).split(" ")
        context, phrase, bonus = prefix.context, prefix.phrase, prefix.bonus
        for whole in filter(None, finished):
            gain, context, phrase = self._finish(context, phrase, whole)
            bonus += gain
        warmth = self._hot_starts.get(phrase + word) or self._hot_starts.get(word, 0)
        hope = bonus + self.hotword_bonus * warmth
        if self.lm and word:
            unknown = self.lm.log_p[UNKNOWN,] + (0 if warmth else _spelling(word))
            hope += self.weight * self._best_completion.get(word, unknown) + self.word_bonus
        return _Prefix(prefix, label, word, context, phrase, bonus, hope)

    def _final_bonus(self, prefix: _Prefix) -> float:
        gain, context, _ = (
            self._finish(prefix.context, prefix.phrase, prefix.word) if prefix.word else (0, prefix.context, "")
        )
        return prefix.bonus + gain + (self.weight * self.lm.score(context, END)[0] if self.lm else 0)

    def _prune(self, beams: dict[_Prefix, list[float]]) -> dict[_Prefix, list[float]]:
        """Keep the best, and rescale their probabilities so that they never underflow."""
        ranks = {prefix: math.log(total) + prefix.hope for prefix, (a, b) in beams.items() if (total := a + b) > 0}
        order = sorted(ranks, key=ranks.__getitem__, reverse=True)
        scale, lowest, crowded = sum(beams[order[0]]), ranks[order[0]] - self.margin, len(order) > self.width
        kept: dict[_Prefix, list[float]] = {}
        futures = set()
        for prefix in order:
            if len(kept) == self.width or ranks[prefix] < lowest:
                break
            future = prefix.context, prefix.phrase, prefix.word, prefix.label
            if not crowded or future not in futures:  # prefixes that differ only in the far past would fill the beam
                futures.add(future)
                kept[prefix] = [beams[prefix][0] / scale, beams[prefix][1] / scale]
        return kept

    def __call__(self, emissions: Emissions) -> list[int]:
        beams = {_Prefix(None, 0, "", (START,), "", 0, 0): [1.0, 0.0]}  # P(ending in a blank), P(ending in its label)
        n_tried = (emissions.log_p >= self.min_log_p).sum(1).clip(min=1)
        only_blank = (n_tried == 1) & (emissions.ids[:, 0] == 0)
        for t in np.flatnonzero(~(only_blank & np.append(False, only_blank[:-1]))):  # a run of those acts as one
            tried = zip(emissions.ids[t, : n_tried[t]].tolist(), emissions.log_p[t, : n_tried[t]].tolist(), strict=True)
            known = {(prefix.parent, prefix.label): prefix for prefix in beams}
            grown = {prefix: [0.0, 0.0] for prefix in beams}
            for label, log_p in tried:
                p = math.exp(log_p)
                for prefix, (blank, voiced) in beams.items():
                    if label == 0:
                        grown[prefix][0] += p * (blank + voiced)
                        continue
                    if label == prefix.label:  # a repeat is the same label, unless a blank came between
                        grown[prefix][1] += p * voiced
                        voiced = 0
                    if blank + voiced > 0:
                        child = known.get((prefix, label)) or self._extend(prefix, label)
                        grown.setdefault(child, [0.0, 0.0])[1] += p * (blank + voiced)
            beams = self._prune(grown)
        best, labels = max(beams, key=lambda prefix: math.log(sum(beams[prefix])) + self._final_bonus(prefix)), []
        while best.parent:
            labels.append(best.label)
            best = best.parent
        return labels[::-1]
