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


@pytest.mark.parametrize("subwords", [0, 40])
def test_hangul_is_spelt_in_letters_and_joined_again(subwords):
    texts = ["한국 말 café", "감사합니다 안녕"]
    vocab = Vocab.build(texts, {"version": 2}, subwords)
    unseen = "만 한국 café"  # 만 is in no text, but its letters are
    assert vocab.decode(vocab.encode(unseen)) == vocab.join(vocab.spell(unseen)) == unseen
    assert "é" in vocab.symbols and "한" not in vocab.symbols
    assert "한" in Vocab.build(texts, {}, subwords).symbols  # the rules of the first release


def test_only_a_huge_alphabet_that_shrinks_is_decomposed():
    def letters(first, last):
        return "".join(filter(str.islower, map(chr, range(first, last))))

    polytonic, vietnamese, russian = letters(0x1F00, 0x1FFF), letters(0xE0, 0x17F) + letters(0x1E00, 0x1EFF), "ёж мой"
    built = [Vocab.build([text], {"version": 2}) for text in (polytonic, vietnamese, russian)]
    assert [vocab.decomposed for vocab in built] == [True, False, False]
