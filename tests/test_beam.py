import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
from decoding import LM, SYMBOLS, doubtful, emissions_of, model_of, random_log_p, seeds
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoaudio.alphabet import Vocab
from nanoaudio.search.beam import BeamSearch


@settings(max_examples=60)
@given(seeds, st.integers(1, 5), st.booleans())
def test_beam_search_equals_exhaustive_search(seed, n_frames, with_lm):
    log_p, totals = random_log_p(seed, n_frames), defaultdict(float)
    for path in itertools.product(range(4), repeat=n_frames):
        totals[tuple(k for k, _ in itertools.groupby(path) if k)] += math.exp(log_p[range(n_frames), path].sum())

    def score(labels):
        words = "".join(SYMBOLS[i] for i in labels).split()
        total = math.log(totals[labels]) + 1.5 * words.count("b")
        if with_lm:
            state = LM.start
            for word in words:
                value, state = LM.score(state, word, 0.1 if word == "b" else 0)
                total += 0.7 * (value + BeamSearch.letter_bonus * len(word)) + 2
            total += 0.7 * LM.ending(state)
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
    lm = model_of("\n".join([a + b + c for a in ("ka", "ti", "ma") for b in ("na", "ki") for c in ("ta", "mi")][1:]))
    search = BeamSearch(vocab.symbols, lm)
    assert "kanata" not in lm.texts[0].words.words
    assert vocab.decode(search(doubtful(vocab, "kanata", "kanatk", 0.7))) == "kanata"
    emissions = doubtful(vocab, "kanata kanata", "kanatankanata", 0.6)
    assert vocab.decode(search(emissions)) == "kanata kanata"


@pytest.mark.parametrize("possible, impossible", [("കാലം", "കാിം"), ("മാല", "ിാല"), ("한국", "한\u116e\u116e\u11a8")])
def test_letters_that_the_script_cannot_have_lose_even_when_they_sound_likelier(possible, impossible):
    text = "മലം കലി പാലം" if "ാ" in possible else "항구 각"
    vocab = Vocab.build([text, possible], {"version": 2})
    search = BeamSearch(vocab.symbols, model_of(vocab.spell(text)), weight=0.05)
    assert vocab.decode(search(doubtful(vocab, possible, impossible, 0.95))) == possible


def test_a_long_list_of_hotwords_does_not_outweigh_what_is_heard():
    vocab = Vocab(["", *" abcd"])
    many = ["".join(letters) for letters in itertools.product("abcd", repeat=5)]
    emissions = doubtful(vocab, "bad", "bcd", 0.15)
    assert vocab.decode(BeamSearch(vocab.symbols, hotwords=["bcd"])(emissions)) == "bcd"
    assert vocab.decode(BeamSearch(vocab.symbols, hotwords=["bcd", *many])(emissions)) == "bad"
