"""CTC prefix beam search (Hannun et al. 2014, arxiv.org/abs/1408.2873), with a language model and hotwords."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nanoaudio.alphabet import space_out
from nanoaudio.console import InputError
from nanoaudio.search.language_model import LanguageModel, State

BLANK = 0
TOP_SYMBOLS = 32  # kept of each frame
_IMPOSSIBLE = -12.0  # for two characters that the script never puts side by side
_FEW_HOTWORDS = 10  # a longer list shares what so many would get


class Emissions(NamedTuple):
    """Each frame's likeliest symbols, best first. Hours of frames over thousands of symbols would not fit whole."""

    log_p: np.ndarray  # (T, K)
    ids: np.ndarray  # (T, K)

    def part(self, frames: slice) -> "Emissions":
        return Emissions(self.log_p[frames], self.ids[frames])


def emissions_of(log_probs: Tensor, lengths: Tensor) -> list[Emissions]:
    """Of each clip in a batch, (B, T, V). They are filled in only when a GPU is done."""
    top = log_probs.topk(min(TOP_SYMBOLS, log_probs.shape[2]))
    log_p = top.values.to("cpu", non_blocking=log_probs.is_cuda).numpy()
    ids = top.indices.int().to("cpu", non_blocking=log_probs.is_cuda).numpy()
    return [Emissions(log_p[i, :n], ids[i, :n]) for i, n in enumerate(lengths.tolist())]


class _History(NamedTuple):
    """What a prefix's finished words leave behind."""

    context: State  # for the language model
    phrase: str  # the words that may be the start of a hotword, each with a space after it
    bonus: float  # all that they have earned


@dataclass(slots=True, eq=False)
class _Prefix:
    parent: "_Prefix | None"
    label: int
    word: str  # the unfinished one
    history: _History
    look_ahead: float  # the history's bonus, and a guess for the unfinished word; it only steers the pruning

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
    lm: LanguageModel | None = None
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
        self._hot_bonus = max(0, self.hotword_bonus - math.log(max(1, len(self._hot) / _FEW_HOTWORDS)))
        self._hot_spelling = 1 / max(_FEW_HOTWORDS, len(self._hot)) if self._hot_bonus else 0
        self._hot_prefixes = {}  # each start of a hotword, and how much of it that is
        for hotword in sorted(self._hot):
            for n in range(1, len(hotword) + 1):
                self._hot_prefixes[hotword[:n]] = n / len(hotword)
        self._letters = [space_out(symbol) for symbol in self.symbols]

    @property
    def is_off(self) -> bool:
        """With no weight on anything, it decodes greedily."""
        return bool(self.lm) and not (self.weight or self.word_bonus or any(self._hot))

    def __call__(self, emissions: Emissions) -> list[int]:
        if self.is_off:
            return [label for label, _ in groupby(emissions.ids[:, 0].tolist()) if label != BLANK]
        root = _Prefix(None, BLANK, "", _History(self.lm.start if self.lm else (), "", 0), 0)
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
                ranks[prefix] = math.log(total) + prefix.look_ahead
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
        letters = self._letters[label]
        *finished, word = (prefix.word + letters).split(" ")
        history = prefix.history
        if self.lm and (n_impossible := self.lm.n_impossible((prefix.word[-1:] or " ") + letters)):
            history = history._replace(bonus=history.bonus + _IMPOSSIBLE * n_impossible)
        for whole in finished:
            if whole:
                history = self._finish(history, whole)
        hot_share = self._hot_prefixes.get(history.phrase + word) or self._hot_prefixes.get(word, 0)
        look_ahead = history.bonus + self._hot_bonus * hot_share
        if self.lm and word:
            log_p = self.lm.starting(word)
            if hot_share:
                log_p = max(log_p, self.lm.score(history.context, word, self._hot_spelling)[0])
            look_ahead += self._gain(word, log_p)
        return _Prefix(prefix, label, word, history, look_ahead)

    def _finish(self, history: _History, word: str) -> _History:
        context, phrase, bonus = history
        is_hot = False
        if self._hot:
            words = (phrase + word).split(" ")
            endings = [" ".join(words[i:]) for i in range(len(words))]  # longest first
            unfinished = [ending + " " for ending in endings if ending + " " in self._hot_prefixes]
            phrase = unfinished[0] if unfinished else ""
            is_hot = not self._hot.isdisjoint(endings)
        if is_hot:
            bonus += self._hot_bonus
        if self.lm:
            log_p, context = self.lm.score(context, word, self._hot_spelling if is_hot or phrase else 0)
            bonus += self._gain(word, log_p)
        return _History(context, phrase, bonus)

    def _gain(self, word: str, log_p: float) -> float:
        return self.weight * (log_p + self.letter_bonus * len(word)) + self.word_bonus

    def _final_bonus(self, prefix: _Prefix) -> float:
        history = self._finish(prefix.history, prefix.word) if prefix.word else prefix.history
        if not self.lm:
            return history.bonus
        last_edge = _IMPOSSIBLE * self.lm.n_impossible(prefix.word[-1:] + " ")
        return history.bonus + last_edge + self.weight * self.lm.ending(history.context)
