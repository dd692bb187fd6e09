"""A dictionary gives its headwords, or a refusal; never its glosses."""

import pytest

from nanoaudio import infer
from nanoaudio.console import InputError

SENSE = "<sense><gloss><text>ddd</text></gloss></sense>"
ENTRY = "<entry><lexical-unit><form><text>{}</text></form></lexical-unit>" + SENSE + "</entry>"
DICTIONARIES = {
    "words.txt": "abba\ncab\n",
    "a.db": "\\_sh v3.0\n\n\\lx abba\n\\ps b\n\\ge ddd\n\n\\lx cab\n\\ge ddd\nddd\n",
    "a.lift": f'<?xml version="1.0"?>\n<lift>{ENTRY.format("abba")}\n{ENTRY.format("cab")}</lift>',
    "a.csv": 'Gloss,Headword\n"ddd, ddd",abba\nddd,cab\n',
    "a.tsv": "lexeme\tgloss\nabba\tddd\ncab\tddd\n",
}
REFUSED = {
    "a.csv": "abba,b,ddd\ncab,b,ddd\n",
    "a.txt": "abba\tddd\ncab\tddd\n",
    "a.db": "\\ref a\n\\tx abba\n\\ft ddd\n",
    "a.xml": '<?xml version="1.0"?>\n<words><a>abba</a></words>',
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DICTIONARIES)
def test_only_headwords_are_read(name, ctc_run, tmp_path):
    (tmp_path / name).write_text(DICTIONARIES[name])
    model = infer.load(ctc_run)
    model.use_search(tmp_path / name, hotwords=[tmp_path / name])
    assert model.search.lm.texts[0].words.words == model.search.hotwords == ["abba", "cab"]


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_says_how_to_export_them(name, ctc_run, tmp_path):
    (tmp_path / name).write_text(REFUSED[name])
    with pytest.raises(InputError, match="export only its headwords"):
        infer.load(ctc_run).use_search(tmp_path / name)


def test_a_list_adds_to_the_runs_own_unless_none_is_given(ctc_run, blobs, tmp_path):
    model = infer.load(ctc_run)
    model.use_search(blobs / "speech")
    model.language.model = model.search.lm  # whether a run keeps its own depends on how well it has learnt
    (tmp_path / "words.txt").write_text("abba\ncab\n")
    model.use_search(tmp_path / "words.txt")
    assert model.search.lm.knows("abba") and model.search.lm.knows("dac")
    model.use_search(["none", tmp_path / "words.txt"])
    assert model.search.lm.knows("abba") and not model.search.lm.knows("dac")


def test_a_file_of_hotwords_with_no_commas_is_refused(ctc_run, tmp_path):
    (tmp_path / "words.txt").write_text("abba cab " * 20)
    with pytest.raises(InputError, match="put commas"):
        infer.load(ctc_run).use_search(hotwords=[tmp_path / "words.txt"])
