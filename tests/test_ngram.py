import gzip
import math
import re

import pytest
from decoding import LM
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoaudio.console import InputError
from nanoaudio.search.ngram import END, START, UNKNOWN, NGram, is_arpa


@given(st.lists(st.lists(st.sampled_from("abcd"), max_size=5), min_size=1, max_size=8), st.integers(1, 4))
def test_ngram_probabilities_sum_to_one(sentences, order):
    lm = NGram.build(sentences, order)
    for context in [(START,), (START, "a"), ("a", "b", "c"), (UNKNOWN,)]:
        assert sum(math.exp(lm.score(context, word)[0]) for word in [*lm.words, END, "zebra"]) == pytest.approx(1)


@settings(max_examples=30)
@given(st.lists(st.lists(st.text("až北\\-\xa0", min_size=1), max_size=4), min_size=1, max_size=5), st.integers(1, 4))
def test_arpa_files_read_back(tmp_path, sentences, order):
    lm = NGram.build(sentences, order)
    specimen = "The format is:\n\\1-grams:\np_1 wd_1 bo_wt_1\nafter a line \\data\\\n" + "more notes\n" * 1000
    (tmp_path / "a.lm").write_text(specimen + lm.arpa(), "utf-8", newline="\r\n")
    again = NGram.read(tmp_path / "a.lm")
    assert is_arpa(tmp_path / "a.lm") and again.log_p == pytest.approx(lm.log_p, abs=1e-5)
    assert again.backoff == pytest.approx(lm.backoff, abs=1e-5)


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_arpa_file_is_refused_or_gives_finite_scores(tmp_path, data):
    cells = re.split(r"(\s)", LM.arpa())
    damage = st.sampled_from(["", "\n", "nan", "inf", "-inf", "1e308", "\\0-grams:", "\\-1-grams:", "\\end\\", "ngram"])
    for i, cell in data.draw(st.dictionaries(st.integers(0, len(cells) - 1), damage, min_size=1, max_size=3)).items():
        cells[i] = cell
    (tmp_path / "a.arpa").write_text("".join(cells))
    try:
        lm = NGram.read(tmp_path / "a.arpa")
    except InputError as error:
        assert re.search(r"a\.arpa:\d+", str(error))
    else:
        assert all(math.isfinite(lm.score((START, "a"), word)[0]) for word in [*lm.words, END, "zebra"])


@pytest.mark.parametrize(
    ("start", "limit"), [("ngram 1=900000000\n", "prune it"), ("x" * 10**6, "characters long")], ids=["size", "line"]
)
def test_an_arpa_file_past_a_limit_is_refused(start, limit, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(f"\\data\\\n{start}".encode()))
    with pytest.raises(InputError, match=limit):
        NGram.read(tmp_path / "a.gz")
