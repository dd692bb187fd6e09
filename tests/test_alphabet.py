"""Text in any script."""

import unicodedata
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio.alphabet import (
    Changes,
    Vocab,
    choose_rules,
    describe_changes,
    error_rates,
    is_unspaced,
    normalise,
    normalise_by,
)
from nanoaudio.console import InputError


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


def labels(*texts, keep="", drop=()):
    """The labels of a corpus, the signs that it loses, and the warnings."""
    rules = choose_rules(texts, False, False, keep, drop)
    changes = [Changes() for _ in texts]
    made = [normalise(text, **rules, changes=change) for text, change in zip(texts, changes, strict=True)]
    removed, warnings = describe_changes(changes, rules)
    return made, removed, " ".join(warnings)


@given(st.text(), st.text(max_size=3))
def test_a_label_is_its_own_label_and_each_lost_sign_is_counted(text, keep):
    (label,), removed, _ = labels(text, keep=keep)
    assert labels(label, keep=keep)[:2] == ([label], {})
    assert all(not sign.isalnum() and sign not in keep for sign in removed)


@pytest.mark.parametrize(
    "text, label, warning",
    [
        ("[noise] go <UNK> on{laugh} ++UM++ !SIL <no speech>", "go on", "[noise] (1)"),
        ('<p id="a"><b>G</b>ood&nbsp;<font color="red">day</font><br/>to \x1b[32myou\x1b[0m', "good day to you", "<b>"),
        ("<v Ann Example>{\\an8}hello <00:00:01.000>there", "hello there", "tags"),
        ("<ruby>漢<rp>(</rp><rt>かん</rt><rp>)</rp></ruby>字《じ》を読（よ）む", "漢字を読む", "tags"),
        ("if x < y then z > w, or a<b and c is>d", "if x y then z w or a b and c is d", "look like letters"),
        ("ﻛﺘﺎﺏ ﻻ ｶﾞﾗｽのｃｄ ⽇ 𝐛𝐨𝐥𝐝 kʰa⁵", "كتاب لا ガラスのcd 日 bold kʰa⁵", "presentation forms"),
        ("le cafÃ© canâ€™t", "le café can't", "encoded twice"),
        ("Привет, мир".encode().decode("cp1251"), "привет мир", "encoded twice"),
        ("NÃO, irmã", "não irmã", ""),
        ("go (coughs) on", "go coughs on", "--drop"),
        ("ANN: go on", "ann go on", "speaker's name"),
    ],
)
def test_only_what_was_said_becomes_a_label(text, label, warning):
    made, _, warnings = labels(text)
    assert made == [label] and warning in warnings
    assert bool(warnings) == bool(warning)


def test_removed_signs_are_counted_and_can_be_kept():
    texts = ["’ae ka', ó:nen.", "ma˥ ma˩˥ well-known."]
    made, removed, warnings = labels(*texts)
    assert made == ["ae ka ó nen", "ma ma well known"]
    assert removed == {"'": 2, ",": 1, ":": 1, ".": 2, "˥": 2, "˩": 1, "-": 1}
    assert warnings.endswith('--keep="\':˥˩"')
    assert labels(*texts, keep="':˥˩")[::2] == (["'ae ka' ó:nen", "ma˥ ma˩˥ well known"], "")
    assert labels("‘a ]^\\ [b]", keep="‘]^\\[")[0] == ["‘a ]^\\ [b]"]
    assert labels("你好，世界。")[2] == ""


def test_drop_comes_before_the_other_rules():
    assert labels("ANN: [so] ma1 (sighs)", drop=[r"^[A-Z]+:", r"[][{}<>]", r"\d|\(.*?\)"])[0] == ["so ma"]
    with pytest.raises(InputError, match="not a regular expression"):
        labels(drop=["("])


def test_a_turkish_name_leaves_the_english_around_it_alone():
    english = "I met Erdoğan In İzmir with Işık"
    assert labels(english)[0] == ["i met erdoğan in izmir with ışık"]
    assert labels("Irmak nerede", "kapıyı açtı")[0][0] == labels("IRMAK NEREDE", "İÇERİ GİR")[0][0] == "ırmak nerede"


def test_rules_without_a_version_work_as_they_did():
    assert normalise_by({}, "I met Erdoğan [noise] ｃｄ cafÃ©") == "ı met erdoğan noise ｃｄ cafã"
