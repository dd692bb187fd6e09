"""The frames at which each label is emitted: on the greedy path, or on the best path of given labels."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nanoaudio.search.beam import BLANK, Emissions

BAND = 2048  # states kept at each frame: about 500 characters either side of the best

# How a state was reached: from 0, 1 or 2 states back, or from outside the text.
_STAY, _STEP, _HOP, LEAP = range(4)
PAD = 2  # the score of state s is at s + PAD, so that every state has two before it


class Token(NamedTuple):
    label: int
    start: int  # frames
    end: int
    p: float


def _edges(path: np.ndarray) -> np.ndarray:
    """Where each run of equal values starts, and where the last one ends."""
    bounded = np.concatenate([[-1], path, [-1]])
    return np.flatnonzero(bounded[1:] != bounded[:-1])


def greedy(emissions: Emissions) -> list[Token]:
    path = emissions.ids[:, 0]
    edges = _edges(path)
    starts, ends = edges[:-1], edges[1:]
    p = np.exp(np.maximum.reduceat(emissions.log_p[:, 0], starts))
    spoken = path[starts] != BLANK
    columns = (column[spoken].tolist() for column in (path[starts], starts, ends, p))
    return list(map(Token, *columns))


def bit_pair(planes: np.ndarray, index: int) -> int:
    """A number of two bits, from what packbits made of all the low bits and of all the high ones."""
    byte, bit = divmod(index, 8)
    ones, twos = planes[:, byte].tolist()
    return (ones >> 7 - bit & 1) + 2 * (twos >> 7 - bit & 1)


class Trellis:
    """Viterbi search in a band of states that follows the best one. A move takes two bits."""

    def __init__(self, labels: Sequence[int], n_frames: int, band: int = BAND, share_behind: float = 1 / 2) -> None:
        self.states = np.full(2 * len(labels) + 1, BLANK)  # a blank before each label and after the last
        self.states[1::2] = labels
        self.width = min(band, len(self.states))
        self.n_behind = int(share_behind * self.width)
        may_hop = (self.states != BLANK) & (self.states != np.roll(self.states, 2))  # over the blank before it
        self.hop_bonus = np.where(may_hop, 0, -np.inf)
        self.scores = np.full(len(self.states) + PAD, -np.inf)
        self.scores[PAD] = 0
        self.lows = np.empty(n_frames, int)  # the first state of each frame's band
        self.moves = np.empty((n_frames, 2, (self.width + 7) // 8), np.uint8)

    def fill(self, emissions: Emissions) -> None:
        frame = np.empty(1 + max(int(emissions.ids.max(initial=0)), self.states.max()), np.float32)
        last_low = len(self.states) - self.width
        low = previous_low = 0
        for t, (log_p, ids) in enumerate(zip(emissions.log_p, emissions.ids, strict=True)):
            frame[:] = log_p[-1]
            frame[ids] = log_p
            high = low + self.width
            best, move = self.arrivals(t, low, high)
            self.scores[previous_low : low + PAD] = -np.inf  # the states that the band has left
            previous_low = low
            self.scores[low + PAD : high + PAD] = best + frame[self.states[low:high]]
            self.lows[t] = low
            self.moves[t] = np.packbits([move & 1, move >> 1], axis=1)
            low = max(low, min(low + self.leader(best) - self.n_behind, last_low))

    def arrivals(self, t: int, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
        """For each state of the band, the best score on arriving there, and the move that gives it."""
        stay = self.scores[low + 2 : high + 2]
        step = self.scores[low + 1 : high + 1]
        hop = self.scores[low:high] + self.hop_bonus[low:high]
        best = np.maximum(stay, step)
        move = (step > stay).astype(np.uint8)
        move[hop > best] = _HOP
        return np.maximum(best, hop), move

    def leader(self, scores: np.ndarray) -> int:
        """The state of the band that the band follows."""
        return int(scores.argmax())

    def move(self, t: int, state: int) -> int:
        return bit_pair(self.moves[t], state - int(self.lows[t]))

    def path(self) -> np.ndarray:
        """The state at each frame."""
        path = np.empty(len(self.lows), int)
        state = len(self.states) - 2 + int(self.scores[-2:].argmax())  # the last label, or the blank after it
        if self.scores[state + PAD] == -np.inf:  # there are too few frames
            state = int(self.scores.argmax()) - PAD
        for t in reversed(range(len(path))):
            path[t] = state
            state -= self.move(t, state)
        return path


def tokens_on(path: np.ndarray, states: np.ndarray, emissions: Emissions) -> dict[int, Token]:
    """The labels that a path of states goes through, by their index."""
    p = (np.exp(emissions.log_p) * (emissions.ids == states[path, None])).max(1)
    tokens = {}
    for start, end in pairwise(_edges(path).tolist()):
        index, is_label = divmod(int(path[start]), 2)
        if is_label:
            tokens[index] = Token(int(states[path[start]]), start, end, float(p[start:end].max()))
    return tokens


def align(emissions: Emissions, labels: Sequence[int], searched: Emissions | None = None) -> dict[int, Token]:
    """The Viterbi path of `labels`, by their index, in 512 bytes a frame. It is sought in `searched`, if given."""
    trellis = Trellis(labels, len(emissions.ids), BAND)
    trellis.fill(searched or emissions)
    return tokens_on(trellis.path(), trellis.states, emissions)
