"""Text in any script."""

import unicodedata
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio.alphabet import Vocab, error_rates, is_unspaced, normalise, normalise_by


@pytest.mark.slow
@given(st.text(), st.booleans(), st.booleans())
def test_normalising_twice_changes_nothing_in_either_unicode_form(text, keep_case, keep_punctuation):
    by_rules = partial(normalise_by, {"keep_case": keep_case, "keep_punctuation": keep_punctuation})  # with no repairs
    once = by_rules(text)
    assert by_rules(once) == once == unicodedata.normalize("NFC", once) == once.strip()
    assert by_rules(unicodedata.normalize("NFD", text)) == once


@pytest.mark.parametrize(
    "text, expected",
    [
        ("Don’t ‘stop’ — well-known!", "don't stop well known"),
        ("İSTANBUL Straße ΟΔΟΣ", "istanbul straße οδος"),
        ("हिन्दी। می\u200cخواهم؟", "हिन्दी می\u200cخواهم"),
        ("col·legi пʼять ﬁn", "col·legi пʼять fin"),
        ("Işık haʼ ʼyan", "ışık haʼ ʼyan"),
        ("takʼ takʼa ma˥˩ ɚ˞ ᠠ\u180eᠠ ᠭ\u180b ❤\ufe0f", "takʼ takʼa ma˥˩ ɚ˞ ᠠ\u180eᠠ ᠭ\u180b"),
        ("s<um>ulat ha<b>ku un<b>mark</b>ed <um>akyat wo[r]d", "sumulat habku unmarked umakyat word"),
        ("[noise] go <UNK> on{laugh} ++UM++ !SIL <no speech> [a " + "long " * 40 + "[note]]", "go on"),
        ('<p id="a"><b>G</b>ood&nbsp;<font color="red">day</font><br/>to \x1b[32myou\x1b[0m', "good day to you"),
        ("<v Ann Example>{\\an8}<i>hello <00:00:01.000>there", "hello there"),
        ("<ruby>漢<rp>(</rp><rt>かん</rt><rp>)</rp></ruby>字《じ》を読（よ）む", "漢字を読む"),
        ("if x < y then z > w, or a<b and c is>d", "if x y then z w or a b and c is d"),
        ("ﻛﺘﺎﺏ ﻻ ｶﾞﾗｽのｃｄ ⽇ 𝐛𝐨𝐥𝐝 kʰa⁵", "كتاب لا ガラスのcd 日 bold kʰa⁵"),
        ("le cafÃ© canâ€™t NÃO", "le café can't não"),
        ("Привет, мир".encode().decode("cp1251"), "привет мир"),
        ("I met Erdoğan In İzmir with Işık", "i met erdoğan in izmir with ışık"),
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


def test_a_kept_sign_is_a_letter_and_opens_no_tag():
    assert normalise("‘a ]^\\ [b]", keep="‘]^\\[") == "‘a ]^\\ [b]"


def test_drop_comes_before_the_other_rules():
    assert normalise("ANN: [so] ma1 (sighs)", drop=[r"^[A-Z]+:", r"[][{}<>]", r"\d|\(.*?\)"]) == "so ma"


def test_a_space_between_han_characters_is_no_error():
    said = ["go 左我方他他 white"]
    assert error_rates(said, ["go 左我方他 他white"]) == {"wer": 0, "cer": 0}
    assert error_rates(said, ["go 左我方他我 white"])["wer"] == 1 / 7


def test_a_model_of_version_2_is_scored_in_the_letters_that_it_learnt():
    assert normalise_by({"version": 2}, "takʼ takʼa ma˥ don´t") == "takʼ tak'a ma don't"


def test_rules_without_a_version_work_as_they_did():
    assert normalise_by({}, "I met Erdoğan [noise] ｃｄ cafÃ©") == "ı met erdoğan noise ｃｄ cafã"
