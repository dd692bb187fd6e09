import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
from decoding import LM, SYMBOLS, doubtful, emissions_of, random_log_p, seeds
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoaudio.alphabet import Vocab
from nanoaudio.search.beam import BeamSearch
from nanoaudio.search.ngram import END, START, NGram
from nanoaudio.search.spelling import Speller


@settings(max_examples=60)
@given(seeds, st.integers(1, 5), st.booleans())
def test_beam_search_equals_exhaustive_search(seed, n_frames, with_lm):
    log_p, totals = random_log_p(seed, n_frames), defaultdict(float)
    for path in itertools.product(range(4), repeat=n_frames):
        totals[tuple(k for k, _ in itertools.groupby(path) if k)] += math.exp(log_p[range(n_frames), path].sum())

    speller = Speller(LM.words)

    def score(labels):
        words = "".join(SYMBOLS[i] for i in labels).split()
        total, history = math.log(totals[labels]) + 1.5 * words.count("b"), (START,)
        for word in [*words, END] if with_lm else []:
            value, history = LM.score(history, word)
            if word not in {*LM.words, END}:
                value += speller.whole(word)
            total += 0.7 * value
            if word != END:
                total += 0.7 * BeamSearch.letter_bonus * len(word) + 2
        return total

    search = BeamSearch(SYMBOLS, LM if with_lm else None, 10**6, 0.7, 2, ["b"], 1.5, -math.inf, math.inf)
    assert score(tuple(search(emissions_of(log_p)))) == pytest.approx(max(map(score, totals)))


def test_hotwords_raise_whole_words_only():
    a_or_b, b = [0.01, 0.01, 0.38, 0.6], [1e-6, 1e-6, 1e-6, 1]
    search = BeamSearch(SYMBOLS, hotwords=["a"])
    assert search(emissions_of(np.log([a_or_b]))) == [2]
    assert search(emissions_of(np.log([a_or_b, b[::-1], b]))) == [3, 3]
    for symbols, frames in (SYMBOLS, [a_or_b, [1e-6, 1, 1e-6, 1e-6], b]), (["", "x", "北", "京"], [a_or_b, b[::-1], b]):
        search = BeamSearch(symbols, hotwords=[f"{symbols[2]} {symbols[3]}"])
        assert search(emissions_of(np.log(frames)))[0] == 2 and search(emissions_of(np.log(frames[:1]))) == [3]


def test_unknown_words_are_spelt_like_known_ones_and_stay_apart():
    vocab = Vocab(["", *" aikmnt"])
    lm = NGram.build([[a + b + c] for a in ("ka", "ti", "ma") for b in ("na", "ki") for c in ("ta", "mi")][1:])
    search = BeamSearch(vocab.symbols, lm)
    assert "kanata" not in lm.words
    assert vocab.decode(search(doubtful(vocab, "kanata", "kanatk", 0.7))) == "kanata"
    emissions = doubtful(vocab, "kanata kanata", "kanatankanata", 0.6)
    assert vocab.decode(search(emissions)) == "kanata kanata"
