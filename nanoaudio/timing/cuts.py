"""Where a transcriber would end an utterance: by the pause, the words on either side, and how they are drawn out."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from nanoaudio.alphabet import Vocab
from nanoaudio.search.language_model import LanguageModel
from nanoaudio.timing.words import Word

USUAL_WEIGHTS = (0.0, 2.0, 0.0, 0.0)  # of the cues below: with nothing learnt, a pause of _USUAL_PAUSE decides
_USUAL_PAUSE = 0.3  # seconds
_SHORTEST_PAUSE = 0.05
_USUAL_LETTER = 0.07
_TOLERANCE = 0.3  # a transcriber's cut belongs to the nearest gap between words, within so many seconds
_FEWEST_CUTS = 15  # to learn from
_NEWTON_STEPS = 20
_CUT_ODDS = 0.5  # a missing cut is more work than one too many

Example = tuple[np.ndarray, bool]  # a gap's cues, and whether it was cut


def _textual_odds(words: Sequence[Word], lm: LanguageModel, vocab: Vocab) -> list[float]:
    """For each gap: the log-odds that a sentence ends and another begins, against that it goes on."""
    spelt = [vocab.spell(word["word"]) for word in words]
    odds = []
    state = lm.start
    for word, following in pairwise(spelt):
        _, state = lm.score(state, word)
        odds.append(lm.ending(state) + lm.score(lm.start, following)[0] - lm.score(state, following)[0])
    return odds


def _cues(words: Sequence[Word], lm: LanguageModel | None, vocab: Vocab) -> np.ndarray:
    """(gaps, cues)"""
    textual = _textual_odds(words, lm, vocab) if lm else [0.0] * (len(words) - 1)
    rows = []
    for (before, after), odds in zip(pairwise(words), textual, strict=True):
        pause = (after["start"] - before["end"] + _SHORTEST_PAUSE) / (_USUAL_PAUSE + _SHORTEST_PAUSE)
        lengthening = max(before["end"] - before["start"], 0.01) / (len(before["word"]) + 1) / _USUAL_LETTER
        rows.append([1, math.log(max(pause, 0.01)), odds, math.log(lengthening)])
    return np.array(rows).reshape(-1, len(USUAL_WEIGHTS))


def examples(words: Sequence[Word], times: Sequence[float], lm: LanguageModel | None, vocab: Vocab) -> list[Example]:
    """The gaps of a passage that a person cut at these times."""
    is_cut = [False] * (len(words) - 1)
    for time in times if is_cut else ():
        distances = [max(0, before["end"] - time, time - after["start"]) for before, after in pairwise(words)]
        is_cut[int(np.argmin(distances))] |= min(distances) < _TOLERANCE
    return list(zip(_cues(words, lm, vocab), is_cut, strict=True))


def fit(gaps: Sequence[Example]) -> list[float]:
    """Logistic regression, with a standard normal prior around the usual weights."""
    usual = np.array(USUAL_WEIGHTS)
    if sum(is_cut for _, is_cut in gaps) < _FEWEST_CUTS:
        return usual.tolist()
    x, y = map(np.array, zip(*gaps, strict=True))
    weights = np.zeros_like(usual)
    for _ in range(_NEWTON_STEPS):
        p = (1 + np.tanh(x @ weights / 2)) / 2
        curvature = (x.T * p * (1 - p)) @ x + np.eye(len(usual))
        weights += np.linalg.solve(curvature, x.T @ (y - p) + usual - weights)
    weights[0] -= math.log(_CUT_ODDS)
    return weights.tolist()


def mark(words: Sequence[Word], weights: Sequence[float], lm: LanguageModel | None, vocab: Vocab) -> None:
    """Give `ends_utterance` to the words after which to cut."""
    for word, log_odds in zip(words, _cues(words, lm, vocab) @ weights, strict=False):
        if log_odds > 0:
            word["ends_utterance"] = True
