"""Where a transcriber would end an utterance: by the pause, the words on either side, and the utterances' lengths."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from nanoaudio.alphabet import Vocab
from nanoaudio.search.language_model import LanguageModel
from nanoaudio.timing import logistic
from nanoaudio.timing.words import Word

USUAL_WEIGHTS = (0.0, 2.0, 0.0, 0.0)  # of the cues below: with nothing learnt, a pause of _USUAL_PAUSE decides
_USUAL_PAUSE = 0.3  # seconds
_SHORTEST_PAUSE = 0.05
_USUAL_LETTER = 0.07
_FEWEST_CUTS = 15  # to learn from
_MOST_WORDS = 100  # in an utterance
_LEAST_SPREAD = 0.3  # of the logarithms of utterances' lengths
_EAGERNESS = 0.7  # in log-odds: the likeliest cuts are fewer than the transcriber's


def _textual_odds(words: Sequence[Word], lm: LanguageModel, vocab: Vocab) -> list[float]:
    """For each gap: the log-odds that a sentence ends and another begins, against that it goes on."""
    spelt = [vocab.spell(word["word"]) for word in words]
    odds = []
    state = lm.start
    for word, following in pairwise(spelt):
        _, state = lm.score(state, word)
        odds.append(lm.ending(state) + lm.score(lm.start, following)[0] - lm.score(state, following)[0])
    return odds


def cues(words: Sequence[Word], lm: LanguageModel | None, vocab: Vocab) -> np.ndarray:
    """(gaps, cues)"""
    textual = _textual_odds(words, lm, vocab) if lm else [0.0] * (len(words) - 1)
    rows = []
    for (before, after), odds in zip(pairwise(words), textual, strict=True):
        pause = (after["start"] - before["end"] + _SHORTEST_PAUSE) / (_USUAL_PAUSE + _SHORTEST_PAUSE)
        lengthening = max(before["end"] - before["start"], 0.01) / (len(before["word"]) + 1) / _USUAL_LETTER
        rows.append([1, math.log(max(pause, 0.01)), odds, math.log(lengthening)])
    return np.array(rows).reshape(-1, len(USUAL_WEIGHTS))


def fit(gap_cues: np.ndarray, is_cut: np.ndarray, seconds: np.ndarray) -> tuple[list[float], list[float]]:
    """The weights of the cues, and the mean and spread of the logarithms of the utterances' `seconds`.

    The lengths say how often to cut, so the weights give only how much likelier a gap's cues are at a cut.
    """
    if min(is_cut.sum(), (~is_cut).sum()) < _FEWEST_CUTS:
        return list(USUAL_WEIGHTS), []
    weights = logistic.fit(gap_cues, is_cut, np.array(USUAL_WEIGHTS), firmness=1)
    seconds_a_word = seconds.mean() * is_cut.mean()
    weights[0] += math.log(seconds_a_word * (~is_cut).sum() / is_cut.sum()) + _EAGERNESS
    log_seconds = np.log(seconds)
    return weights.tolist(), [float(log_seconds.mean()), max(float(log_seconds.std()), _LEAST_SPREAD)]


def _likeliest(words: Sequence[Word], log_odds: np.ndarray, mean: float, spread: float) -> list[int]:
    """The words after which to cut, if utterances' lengths are log-normal: by dynamic programming."""
    starts = np.array([word["start"] for word in words])
    best = np.zeros(len(words) + 1)  # the score of cutting after so many words, ...
    previous = np.zeros(len(words) + 1, int)  # ... and the cut before that
    for n, (word, odds) in enumerate(zip(words, [*log_odds, 0], strict=False), 1):
        first = max(0, n - _MOST_WORDS)
        log_seconds = np.log(word["end"] - starts[first:n] + _USUAL_PAUSE)
        scores = best[first:n] - ((log_seconds - mean) / spread) ** 2 / 2 - log_seconds
        previous[n] = first + scores.argmax()
        best[n] = scores.max() + odds - math.log(spread * math.sqrt(2 * math.pi))
    cuts = [len(words)]
    while previous[cuts[-1]]:
        cuts.append(previous[cuts[-1]])
    return [n - 1 for n in cuts[1:]]


def mark(
    words: Sequence[Word], weights: Sequence[float], lengths: Sequence[float], lm: LanguageModel | None, vocab: Vocab
) -> None:
    """Give `ends_utterance` to the words after which to cut."""
    log_odds = cues(words, lm, vocab) @ weights
    for i in _likeliest(words, log_odds, *lengths) if lengths else np.flatnonzero(log_odds > 0).tolist():
        words[i]["ends_utterance"] = True
