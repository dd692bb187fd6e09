import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio.ngram import END, START, UNKNOWN, NGram


@given(st.lists(st.lists(st.sampled_from("abcd"), max_size=5), min_size=1, max_size=8), st.integers(1, 4))
def test_ngram_probabilities_sum_to_one(sentences, order):
    lm = NGram.build(sentences, order)
    for context in [(START,), (START, "a"), ("a", "b", "c"), (UNKNOWN,)]:
        assert sum(math.exp(lm.score(context, word)[0]) for word in [*lm.words, END, "zebra"]) == pytest.approx(1)
