import math

import pytest

from nanoaudio.search.spelling import Speller


def test_a_start_is_as_likely_as_all_that_can_follow_it():
    speller = Speller(["abba", "bab", "a"])
    for start in "", "ab", "bbz":
        longer = sum(math.exp(speller.starting(start + letter)) for letter in "abz")  # z stands for any other
        assert longer + math.exp(speller.whole(start)) == pytest.approx(math.exp(speller.starting(start)))
