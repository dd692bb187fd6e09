import gzip
import math
import re

import pytest
from decoding import WORDS, as_arpa, model_of
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoaudio.console import InputError
from nanoaudio.search import arpa
from nanoaudio.search.language_model import LanguageModel, TextLm
from nanoaudio.search.ngram import END_ID, NGram

texts = st.lists(st.lists(st.sampled_from("abcd"), max_size=5), min_size=1, max_size=8)


def next_probabilities(model, words):
    context = model.start
    for word in words:
        _, context = model.score(context, model.id_of(word))
    return [math.exp(model.score(context, token)[0]) for token in range(END_ID, model.n_tokens)]


@given(texts, st.integers(1, 4), st.text("abcz", max_size=4))
def test_ngram_probabilities_sum_to_one(sentences, order, context):
    assert sum(next_probabilities(NGram.build(sentences, order), context)) == pytest.approx(1, abs=1e-5)


def test_a_word_is_likelier_where_it_was_seen():
    model = NGram.build([["a", "b", "c"], ["x", "b", "d"]] * 3)
    c = model.id_of("c") - END_ID
    assert next_probabilities(model, "ab")[c] > next_probabilities(model, "zb")[c] > next_probabilities(model, "xb")[c]


@settings(max_examples=30)
@given(texts, texts, st.text("abcz", max_size=3))
def test_a_mixture_made_into_one_model_sums_to_one(first, second, context):
    mixture = LanguageModel([TextLm(NGram.build(text)) for text in (first, second)], [0.8, 0.2])
    one = mixture.as_one()
    assert set(one.words) == {word for sentence in first + second for word in sentence}
    assert sum(next_probabilities(one, context)) == pytest.approx(1, abs=1e-4)


def test_a_start_is_as_likely_as_all_that_can_follow_it():
    text = TextLm(NGram.build([["abba", "bab", "a"]], order=1))
    for start in "a", "ab", "bbz":
        longer = sum(text.p_starting(start + letter) for letter in "abz")  # z stands for any other
        assert longer + text.p_word((), start)[0] == pytest.approx(text.p_starting(start), rel=1e-5)


def test_the_text_that_fits_gets_the_larger_share():
    mixture = model_of("red green blue\nblue red", "one two three\nthree one")
    shares = mixture.fitted([["two", "one"], ["three", "one", "red"]]).shares
    assert shares == pytest.approx([0.2, 0.8], abs=0.02)


@settings(max_examples=30)
@given(st.lists(st.lists(st.text("až北\\-\xa0", min_size=1), max_size=4), min_size=1, max_size=5), st.integers(1, 4))
def test_arpa_files_read_back(tmp_path, sentences, order):
    model = NGram.build(sentences, order)
    specimen = "The format is:\n\\1-grams:\np_1 wd_1 bo_wt_1\nafter a line \\data\\\n" + "more notes\n" * 1000
    (tmp_path / "a.lm").write_text(specimen + as_arpa(model), "utf-8", newline="\r\n")
    again = arpa.read(tmp_path / "a.lm")
    assert arpa.is_arpa(tmp_path / "a.lm")
    assert again.words == model.words
    for sentence in sentences:
        assert next_probabilities(again, sentence) == pytest.approx(next_probabilities(model, sentence), abs=1e-4)


def test_kenlms_binary_form_is_named(tmp_path):
    (tmp_path / "5gram.bin").write_bytes(b"mmap lm http://kheafield.com/code format version 5\n\0\xff")
    with pytest.raises(InputError, match="give the ARPA file"):
        arpa.is_arpa(tmp_path / "5gram.bin")


@pytest.mark.slow
@settings(max_examples=150)
@given(st.data())
def test_a_damaged_arpa_file_is_refused_or_gives_finite_scores(tmp_path, data):
    cells = re.split(r"(\s)", as_arpa(WORDS))
    damage = st.sampled_from(["", "\n", "nan", "inf", "-inf", "1e308", "\\0-grams:", "\\-1-grams:", "\\end\\", "ngram"])
    for i, cell in data.draw(st.dictionaries(st.integers(0, len(cells) - 1), damage, min_size=1, max_size=3)).items():
        cells[i] = cell
    (tmp_path / "a.arpa").write_text("".join(cells))
    try:
        lm = arpa.read(tmp_path / "a.arpa")
    except InputError as error:
        assert re.search(r"a\.arpa:\d+", str(error))
    else:
        assert all(math.isfinite(lm.score(lm.start, token)[0]) for token in range(lm.n_tokens))


@pytest.mark.parametrize(
    ("start", "limit"), [("ngram 1=900000000\n", "prune it"), ("x" * 10**6, "characters long")], ids=["size", "line"]
)
def test_an_arpa_file_past_a_limit_is_refused(start, limit, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(f"\\data\\\n{start}".encode()))
    with pytest.raises(InputError, match=limit):
        arpa.read(tmp_path / "a.gz")
