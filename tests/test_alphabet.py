"""Text in any script."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio.alphabet import Vocab, error_rates, is_unspaced, normalise


@given(st.text(), st.booleans(), st.booleans())
def test_normalising_twice_changes_nothing_in_either_unicode_form(text, keep_case, keep_punctuation):
    once = normalise(text, keep_case, keep_punctuation)
    assert normalise(once, keep_case, keep_punctuation) == once == unicodedata.normalize("NFC", once) == once.strip()
    assert normalise(unicodedata.normalize("NFD", text), keep_case, keep_punctuation) == once


@pytest.mark.parametrize(
    "text, expected",
    [
        ("Don’t ‘stop’ — well-known!", "don't stop well known"),
        ("İSTANBUL Straße ΟΔΟΣ", "istanbul straße οδος"),
        ("हिन्दी। می\u200cخواهم؟", "हिन्दी می\u200cخواهم"),
        ("col·legi пʼять ﬁn", "col·legi п'ять fin"),
        ("Işık haʼ ʼyan", "ışık haʼ ʼyan"),
        ("你好，世界。", "你好 世界"),
    ],
)
def test_normalise(text, expected):
    assert normalise(text) == expected


def test_vocabularies_and_rates():
    chinese = ["".join(map(chr, range(0x4E00 + i, 0x4E00 + i + 10))) for i in range(0, 3000, 10)]
    assert is_unspaced(chinese) and not is_unspaced(["ab cd"]) and len(Vocab.build(chinese, {})) == 3001
    pieces = Vocab.build(["the cat sat", "the hat"] * 5, {}, subwords=20)
    assert pieces.decode(pieces.encode("the cat hat")) == "the cat hat" and len(pieces.encode("the cat")) < 5
    assert error_rates(["a b c d", "e", ""], ["a b c d", "x", "y"])["wer"] == 2 / 5
