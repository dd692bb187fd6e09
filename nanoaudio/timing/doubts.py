"""Which of a model's words are likely to be wrong: by how sure it was, and by what its language model knows."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from rapidfuzz.distance import Levenshtein

from nanoaudio.alphabet import Vocab
from nanoaudio.search.beam import Emissions
from nanoaudio.search.language_model import LanguageModel
from nanoaudio.timing import logistic
from nanoaudio.timing.words import Word

USUAL_WEIGHTS = (0.2, -1.6, 1.0, -1.4, 1.6, 0.9)  # of the cues below, from heads on two field corpora
_SURE = 0.9  # with no language model, a word of less confidence is doubted
_AROUND_FRAMES = 3  # beside a word, where its spaces are
_FIRMNESS = 5


def cues(
    words: Sequence[Word], emissions: Emissions, frame_seconds: float, lm: LanguageModel, vocab: Vocab
) -> np.ndarray:
    """(words, cues)"""
    unsure = np.append(0, np.cumsum(1 - np.exp(emissions.log_p[:, 0])))
    rows = []
    state = lm.start
    for word in words:
        first = max(0, round(word["start"] / frame_seconds) - _AROUND_FRAMES)
        last = min(round(word["end"] / frame_seconds) + _AROUND_FRAMES, len(emissions.ids))
        spelt = vocab.spell(word["word"])
        log_p, state = lm.score(state, spelt)
        hesitation = np.log(max(0, unsure[last] - unsure[first]) + 0.02)
        surprise = np.log(max(0, -log_p) + 0.1)
        rows.append([1, word["confidence"], hesitation, np.log(len(spelt)), not lm.knows(spelt), surprise])
    return np.array(rows, float).reshape(-1, len(USUAL_WEIGHTS))


def wrong_words(words: Sequence[Word], reference: list[str], vocab: Vocab) -> np.ndarray:
    is_wrong = np.ones(len(words), bool)
    for block in Levenshtein.opcodes(reference, [vocab.spell(word["word"]) for word in words]):
        is_wrong[block.dest_start : block.dest_end] = block.tag != "equal"
    return is_wrong


def fit(word_cues: np.ndarray, is_wrong: np.ndarray) -> list[float]:
    return logistic.fit(word_cues, is_wrong, np.array(USUAL_WEIGHTS), _FIRMNESS).tolist()


def mark(
    words: Sequence[Word],
    weights: Sequence[float],
    emissions: Emissions,
    frame_seconds: float,
    lm: LanguageModel | None,
    vocab: Vocab,
) -> None:
    """Give `doubted` to the words that are likelier wrong than right."""
    if lm:
        doubted = list(compress(words, cues(words, emissions, frame_seconds, lm, vocab) @ weights > 0))
    else:
        doubted = [word for word in words if word["confidence"] < _SURE]
    for word in doubted:
        word["doubted"] = True
