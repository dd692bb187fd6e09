"""Made-up emissions, for the tests of decoding and timing."""

import numpy as np
from hypothesis import strategies as st

from nanoaudio.search import arpa
from nanoaudio.search.beam import Emissions
from nanoaudio.search.language_model import LanguageModel, TextLm
from nanoaudio.search.ngram import NGram

SYMBOLS = ["", " ", "a", "b"]
WORDS = NGram.build([["a", "ab"], ["ab", "b", "a"], ["a", "a"]])
LM = LanguageModel([TextLm(WORDS)])
seeds = st.integers(0, 10_000)


def model_of(*texts):
    """Each text has a sentence on each line."""
    return LanguageModel([TextLm(NGram.build(line.split() for line in text.splitlines())) for text in texts])


def as_arpa(model):
    return "\n".join(arpa.lines_of(model)) + "\n"


def emissions_of(log_p):
    return Emissions(-np.sort(-log_p, 1), np.argsort(-log_p, 1))


def random_log_p(seed, n_frames):
    return np.log(np.random.default_rng(seed).dirichlet([0.7] * 4, n_frames))


def doubtful(vocab, first, second, p_second):
    """A frame for each symbol of two texts of one length. Where they differ, the second's has `p_second`."""
    one_hot = np.eye(len(vocab))
    p = (1 - p_second) * one_hot[vocab.encode(first)] + p_second * one_hot[vocab.encode(second)]
    return emissions_of(np.log(p + 1e-9))
