"""Forced alignment of a text that may lack some of the speech, and have words that are not spoken.

The model may not know the language, so a wrong letter has a bounded cost. Before each word the path may step outside
the text. There any sound is accepted, at about the cost of a text that does not fit, and words may be passed over.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nanoaudio.search import viterbi
from nanoaudio.search.beam import BLANK, Emissions
from nanoaudio.search.viterbi import LEAP, PAD, Token, Trellis, bit_pair, tokens_on

ANY = -1  # a label that takes whatever sound lies there
BAND = 8192  # states kept at each frame: about 1,000 letters behind the best, and 3,000 ahead

_SHARPNESS = 0.7  # the power of the model's probabilities: it is too sure of a language that it does not know

# Costs, in nats. With the first two, an English model tells the right text from a wrong one in five other languages.
_UNWRITTEN = 0.8  # for a frame of speech outside the text
_UNSPOKEN = 2.4  # for each letter that is passed over
_ANY = 1.0  # for a frame of speech within the label ANY
_WRONG = 8.0  # the most for a frame that holds another symbol
_AT_SENTENCE = 8.0  # for leaving the text, or coming back, between two sentences
_AT_WORD = 20.0  # and within one
_HESITATION = 0.05  # for a blank frame within a word
_LEAST_GAIN = 0.3  # of a text's path over staying outside, for each letter. Those of other recordings get about 0.15
_LEAST_SHARE = 0.25  # of its letters are counted in that, however few were placed
_HEAD_START = 0.99  # of what a letter saves by not being passed over counts when the band is moved

_NO_STATE = -2  # it is even, as a blank's is
_STAY, _LEAVE, _PASS = range(3)  # how the path came to be outside the text before a word


class Spelt(NamedTuple):
    labels: list[int]  # with any space after it
    starts_sentence: bool


def _bounded(emissions: Emissions, labels: list[int]) -> tuple[Emissions, list[int], np.ndarray]:
    """With a symbol for ANY; the labels with that; and the log-probability of each frame outside the text."""
    any_id = 1 + max(int(emissions.ids.max()), *labels)
    p = np.exp(_SHARPNESS * emissions.log_p)
    p /= p.sum(1, keepdims=True)
    p_speech = (p * (emissions.ids != BLANK)).sum(1)
    log_p = np.column_stack([-_ANY * p_speech - _HESITATION, np.log(p + math.exp(-_WRONG))])
    ids = np.column_stack([np.full(len(log_p), any_id, np.int32), emissions.ids])
    return Emissions(log_p, ids), [any_id if label == ANY else label for label in labels], -_UNWRITTEN * p_speech


class _LooseTrellis(Trellis):
    """Beside the blank before each word, and that after the last, there is a state outside the text."""

    def __init__(self, words: Sequence[Spelt], labels: list[int], log_p_outside: np.ndarray) -> None:
        super().__init__(labels, len(log_p_outside), BAND, share_behind=1 / 4)
        self.log_p_outside = log_p_outside
        self.gaps = 2 * np.cumsum([0, *(len(word.labels) for word in words)])
        self.tolls = np.where([*(word.starts_sentence for word in words), True], _AT_SENTENCE, _AT_WORD)
        self.tolls[[0, -1]] = 0
        self.passing = _UNSPOKEN * self.gaps / 2
        self.head_starts = _HEAD_START * _UNSPOKEN * np.arange(self.width) / 2
        self.outside = -self.passing
        self.outside_moves: list[tuple[int, np.ndarray]] = []
        self.hesitation = np.where(self.states == BLANK, _HESITATION, 0)
        self.hesitation[self.gaps] = self.hesitation[self.gaps[1:] - 2] = 0

    def arrivals(self, t: int, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
        best, move = super().arrivals(t, low, high)
        near = slice(*self.gaps.searchsorted([low, high]))
        gaps, outside, passing = self.gaps[near], self.outside[near], self.passing[near]
        returning = outside - self.tolls[near]
        returns = returning > best[gaps - low]
        best[gaps[returns] - low] = returning[returns]
        move[gaps[returns] - low] = LEAP

        leaving = self.scores[gaps + PAD] - self.tolls[near]
        here = np.maximum(outside, leaving) + passing
        furthest = np.maximum.accumulate(here)
        how = np.where(furthest > here, _PASS, np.where(leaving > outside, _LEAVE, _STAY))
        self.outside_moves.append((near.start, np.packbits([how & 1, how >> 1], axis=1)))
        self.outside[near] = furthest - passing + self.log_p_outside[t]
        self.outside[: near.start] = self.outside[near.stop :] = -np.inf
        return best - self.hesitation[low:high], move

    def leader(self, scores: np.ndarray) -> int:
        return int((scores + self.head_starts).argmax())

    def _totals(self) -> tuple[float, np.ndarray]:
        """The score of ending at the text's end, and of ending outside it before each word."""
        return self.scores[-2:].max(), self.outside + self.passing - self.passing[-1]

    def gain(self) -> float:
        """Of the best path over one that never enters the text."""
        inside, outside = self._totals()
        return max(inside, outside.max()) - (self.log_p_outside.sum() - self.passing[-1])

    def path(self) -> np.ndarray:
        """The state at each frame, or _NO_STATE outside the text."""
        path = np.full(len(self.lows), _NO_STATE)
        inside, outside = self._totals()
        is_outside = inside < outside.max()
        gap = int(outside.argmax())
        state = len(self.states) - 2 + int(self.scores[-2:].argmax())
        for t in reversed(range(len(path))):
            if is_outside:
                first_gap, moves = self.outside_moves[t]
                while (how := bit_pair(moves, gap - first_gap)) == _PASS:
                    gap -= 1
                is_outside = how == _STAY
                state = int(self.gaps[gap])
            else:
                path[t] = state
                move = self.move(t, state)
                is_outside = move == LEAP
                gap = int(self.gaps.searchsorted(state)) if is_outside else gap
                state -= move
        return path


def align(emissions: Emissions, words: Sequence[Spelt]) -> tuple[dict[int, Token], np.ndarray]:
    """The labels that were placed, by their index among all; and for each frame, whether it is outside the text.

    None are placed if the text fits no better than one of another recording would.
    """
    bounded, labels, log_p_outside = _bounded(emissions, [label for word in words for label in word.labels])
    trellis = _LooseTrellis(words, labels, log_p_outside)
    trellis.fill(bounded)
    path = trellis.path()
    tokens = tokens_on(path, trellis.states, emissions)
    fits = trellis.gain() >= _LEAST_GAIN * max(len(tokens), _LEAST_SHARE * len(labels))
    return tokens if fits else {}, path == _NO_STATE


def align_all(emissions: Emissions, labels: list[int]) -> dict[int, Token]:
    """For a text that is known to be that of these frames."""
    if not (labels and len(emissions.ids)):
        return {}
    bounded, labels, _ = _bounded(emissions, labels)
    return viterbi.align(emissions, labels, searched=bounded)
