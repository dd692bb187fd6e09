"""The frames at which each label is emitted: on the greedy path, or on the best path of given labels."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nanoaudio.search.beam import BLANK, Emissions

BAND = 2048  # states kept at each frame: about 500 characters either side of the best
_UNWRITTEN = 2.5  # the cost of a frame of speech between sentences
_UNSPOKEN = 15.0  # the cost of skipping a sentence

# How a state was reached: from 0, 1 or 2 states back, or from the gap before a skipped sentence.
_STAY, _STEP, _HOP, _LEAP = range(4)
_PAD = 2  # the score of state s is at s + _PAD, so that every state has two before it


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


class _Trellis:
    """Viterbi search in a band of states that follows the best one. A move takes two bits."""

    def __init__(self, labels: Sequence[int], breaks: Sequence[int], n_frames: int) -> None:
        self.states = np.full(2 * len(labels) + 1, BLANK)  # a blank before each label and after the last
        self.states[1::2] = labels
        self.gaps = 2 * np.unique(np.array(breaks, int))  # the blanks between sentences
        self.width = min(BAND, len(self.states))
        may_hop = (self.states != BLANK) & (self.states != np.roll(self.states, 2))  # over the blank before it
        self.hop_bonus = np.where(may_hop, 0, -np.inf)
        self.scores = np.full(len(self.states) + _PAD, -np.inf)
        self.scores[_PAD] = 0
        self.lows = np.empty(n_frames, int)  # the first state of each frame's band
        self.moves = np.empty((n_frames, 2, (self.width + 7) // 8), np.uint8)

    def fill(self, emissions: Emissions) -> None:
        largest_id = max(int(emissions.ids.max(initial=0)), self.states.max())
        gap_column = largest_id + 1
        frame = np.empty(gap_column + 1, np.float32)  # log P of every symbol, then that of a gap
        columns = self.states.copy()
        columns[self.gaps] = gap_column
        last_low = len(self.states) - self.width
        low = previous_low = 0
        for t, (log_p, ids) in enumerate(zip(emissions.log_p, emissions.ids, strict=True)):
            frame[:] = log_p[-1]
            frame[ids] = log_p
            frame[gap_column] = max(frame[BLANK], log_p[0] - _UNWRITTEN)
            high = low + self.width
            best, move = self._best_arrivals(low, high)
            self.scores[previous_low : low + _PAD] = -np.inf  # the states that the band has left
            previous_low = low
            self.scores[low + _PAD : high + _PAD] = best + frame[columns[low:high]]
            self.lows[t] = low
            self.moves[t] = np.packbits([move & 1, move >> 1], axis=1)
            centred = low + int(best.argmax()) - self.width // 2
            low = max(low, min(centred, last_low))

    def _best_arrivals(self, low: int, high: int) -> tuple[np.ndarray, np.ndarray]:
        """For each state of the band, the best score on arriving there, and the move that gives it."""
        stay = self.scores[low + 2 : high + 2]
        step = self.scores[low + 1 : high + 1]
        hop = self.scores[low:high] + self.hop_bonus[low:high]
        best = np.maximum(stay, step)
        move = np.where(step > stay, _STEP, _STAY)
        move[hop > best] = _HOP
        best = np.maximum(best, hop)
        gaps = self.gaps[self.gaps.searchsorted(low) : self.gaps.searchsorted(high)] - low
        if len(gaps) > 1:
            leap = stay[gaps[:-1]] - _UNSPOKEN
            better = leap > best[gaps[1:]]
            landings = gaps[1:][better]
            best[landings] = leap[better]
            move[landings] = _LEAP
        return best, move

    def _last_state(self) -> int:
        scores = self.scores[_PAD:]
        state = len(scores) - 2 + int(self.scores[-2:].argmax())  # the last label, or the blank after it
        if not len(self.gaps) and scores[state] > -np.inf:
            return state
        # The recording may stop before the text does.
        gaps_passed = self.gaps.searchsorted(np.arange(len(scores)) + 1, "right")
        sentences_left = len(self.gaps) - gaps_passed
        return int((scores - _UNSPOKEN * sentences_left).argmax())

    def best_path(self) -> np.ndarray:
        """The state at each frame."""
        path = np.empty(len(self.lows), int)
        state = self._last_state()
        for t in reversed(range(len(path))):
            path[t] = state
            byte, bit = divmod(state - int(self.lows[t]), 8)
            ones, twos = self.moves[t, :, byte].tolist()
            shift = 7 - bit  # packbits puts the first bit highest
            move = (ones >> shift & 1) + 2 * (twos >> shift & 1)
            if move == _LEAP:
                state = int(self.gaps[self.gaps.searchsorted(state) - 1])
            else:
                state -= move
        return path


def align(emissions: Emissions, labels: Sequence[int], breaks: Sequence[int] = ()) -> dict[int, Token]:
    """The Viterbi path of `labels`, by their index. It searches a moving band, so memory is 512 bytes a frame.

    `breaks` index the labels that start a sentence, and the end. There, speech that is not in the text may be
    passed over, and so may a sentence that is not in the speech: its labels are then missing from the result.
    """
    trellis = _Trellis(labels, breaks, len(emissions.ids))
    trellis.fill(emissions)
    path = trellis.best_path()
    on_path = emissions.ids == trellis.states[path, None]  # (T, K)
    p = (np.exp(emissions.log_p) * on_path).max(1)
    tokens = {}
    for start, end in pairwise(_edges(path).tolist()):
        index, is_label = divmod(int(path[start]), 2)
        if is_label:
            tokens[index] = Token(int(labels[index]), start, end, float(p[start:end].max()))
    return tokens
