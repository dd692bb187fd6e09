import gzip
import json

import pytest
from decoding import WORDS, as_arpa, doubtful, model_of
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio import infer, preprocess
from nanoaudio.alphabet import Vocab
from nanoaudio.console import InputError
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.language import texts, tuning
from nanoaudio.search.beam import BeamSearch
from nanoaudio.search.language_model import LanguageModel

VOCAB = Vocab(["", *" abcd"], {"version": 2})


def test_arpa_files(tmp_path, capsys):
    (tmp_path / "lm.gz").write_bytes(gzip.compress(as_arpa(WORDS).replace("ab", "AB").encode()))
    text = texts.from_file(tmp_path / "lm.gz", VOCAB, 3)
    assert text.words.levels[1].log_p == pytest.approx(WORDS.levels[1].log_p, abs=1e-5)
    assert "AB to ab" in capsys.readouterr().err
    for name, content, message in ("cut.arpa", as_arpa(WORDS)[:-30], r"cut.arpa:\d+"), ("ru.txt", "да нет", "alphabet"):
        (tmp_path / name).write_bytes(content.encode())
        with pytest.raises(InputError, match=message):
            texts.from_file(tmp_path / name, VOCAB, 3)


def test_an_arpa_word_that_the_model_writes_as_two_is_left_out(tmp_path, capsys):
    (tmp_path / "lm.arpa").write_text(as_arpa(WORDS).replace("ab", "a-b"))
    assert texts.from_file(tmp_path / "lm.arpa", VOCAB, 3).words.words == ["a", "b"]
    assert "left out 1 word" in capsys.readouterr().err


def test_several_texts_make_one_model(ctc_run, tmp_path):
    for name, text in {"a.txt": "ab cd", "b.txt": "bad dac"}.items():
        (tmp_path / name).write_text(text)
    infer.main([str(ctc_run), f"--lm={tmp_path}/a.txt", f"--lm={tmp_path}/b.txt", f"--save-lm={tmp_path}/ab.arpa"])
    assert texts.from_file(tmp_path / "ab.arpa", VOCAB, 3).words.words == ["ab", "bad", "cd", "dac"]


def test_a_list_of_words_does_not_end_sentences(tmp_path):
    words = [a + b + c for a in "abcd" for b in "abcd" for c in "abcd"]
    listed = LanguageModel([texts.from_lines(words, VOCAB, 3, tmp_path)])
    _, state = listed.score(listed.start, "abc")
    assert listed.ending(state) < -2


def test_text_is_spelt_alike_word_by_word_and_line_by_line():
    lines = ["Ab, CD! b'ad [door slams] a-b", "Dac;  <no speech> AB", "cafÃ© ab"]
    assert list(texts.sentences_of(lines, VOCAB)) == [texts.words_of(line, VOCAB) for line in lines]


def test_a_file_of_hotwords_is_read(tmp_path, capsys):
    (tmp_path / "names.txt").write_text("Bad\nab cd, dac\nxyz\n")
    assert texts.spell_hotwords([str(tmp_path / "names.txt"), "a,b"], VOCAB) == ["bad", "ab cd", "dac", "a", "b"]
    assert "xyz" in capsys.readouterr().err
    with pytest.raises(FileNotFoundError):
        texts.spell_hotwords("bad.txt", VOCAB)


def test_the_command_builds_and_tunes_on_the_right_splits(ctc_run, blobs, capsys):
    blob = str(blobs / "speech")
    infer.main([str(ctc_run), "--score", blob, "--lm", blob, "--tune", blob, "--details"])
    out, err = capsys.readouterr()
    n_val = len(preprocess.load(blob).split("val"))
    assert json.loads(out)["wer"] == 0 and "train split" in err and f"tuned on {n_val} clips" in err


@pytest.mark.slow
def test_the_language_model_and_its_weight_reach_the_text(ctc_run, corpus, tmp_path, monkeypatch, capsys):
    vocab = infer.load(ctc_run).network.vocab
    monkeypatch.setattr(CtcModel, "emissions", lambda _, audios: [doubtful(vocab, "bad", "bcd", 0.8) for _ in audios])
    (tmp_path / "lm.txt").write_text("bad\n" * 20 + "bcd\n")
    (tmp_path / "t.csv").write_text(f"audio,text\n{corpus / '0.wav'},bad")
    search = ["--lm", str(tmp_path / "lm.txt"), "--lm-weight"]
    for flags in (
        ["--lm", "none"],
        [*search, "0.1"],
        [*search, "1"],
        [*search, "0.1", "--tune", str(tmp_path / "t.csv")],
    ):
        infer.main([str(ctc_run), str(corpus / "0.wav"), *flags])
    assert capsys.readouterr().out.split() == ["bcd", "bcd", "bad", "bad"]


@pytest.mark.parametrize(("said", "p_rare", "helps"), [("bad", 0.95, True), ("bcd", 0.51, False)])
def test_tuning_beats_the_defaults_and_no_model(said, p_rare, helps):
    vocab = Vocab(["", *" abcd"])
    search = BeamSearch(vocab.symbols, model_of("bad\n" * 20 + "bcd"))
    emissions = doubtful(vocab, "bad", "bcd", p_rare)
    assert vocab.decode(search(emissions)) != said
    chosen = tuning.tune(search, vocab, [tuning.Example(emissions, said)])
    assert vocab.decode(search(emissions)) == said and chosen.weight == search.weight
    assert search.weight > BeamSearch.weight if helps else chosen == tuning.OFF


@pytest.mark.slow
def test_a_little_text_moves_the_weights_a_little():
    def tuned(n_copies):
        search = BeamSearch(VOCAB.symbols, model_of("bad\n" * 20 + "bcd"))
        examples = [tuning.Example(doubtful(VOCAB, "bad", "bcd", 0.95), "bad")] * n_copies
        return tuning.tune(search, VOCAB, examples, prior_characters=30).weight

    assert tuned(1) <= BeamSearch.weight < tuned(500)


def test_tuning_an_unsure_model_tries_its_weights_on_fewer_clips(monkeypatch):
    vocab = Vocab(["", *" abcd"])
    search = BeamSearch(vocab.symbols, model_of("bad"))

    def clips_searched(p_other):
        sizes = []
        monkeypatch.setattr(tuning, "cost", lambda _, search, vocab, examples: sizes.append(len(examples)) or 0)
        monkeypatch.setattr(tuning, "rates_with", lambda *_: {"cer": 0.5})
        emissions = doubtful(vocab, "ab" * 500, "cd" * 500, p_other)
        tuning.tune(search, vocab, [tuning.Example(emissions, "bad")] * 90)
        return min(sizes), max(sizes)

    assert clips_searched(p_other=0.001) == (90, 90)
    assert clips_searched(p_other=0.4) == (30, 90)  # the choice is still checked on all


def test_hangul_text_and_hotwords_are_spelt_as_the_model_spells(tmp_path):
    vocab = Vocab.build(["한국 항국"], {"version": 2})
    (tmp_path / "lm.txt").write_text("한국\n" * 20, "utf-8")
    built = texts.from_file(tmp_path / "lm.txt", vocab, 2)
    (tmp_path / "lm.arpa").write_text(vocab.join(as_arpa(built.words)), "utf-8")
    read = texts.from_file(tmp_path / "lm.arpa", vocab, 2)
    emissions = doubtful(vocab, "한국", "항국", 0.6)
    for options in (
        {"lm": LanguageModel([built])},
        {"lm": LanguageModel([read])},
        {"hotwords": texts.spell_hotwords("한국", vocab)},
    ):
        assert vocab.decode(BeamSearch(vocab.symbols, **options)(emissions)) == "한국"


def test_a_table_named_txt_gives_a_language_model_of_its_transcripts(ctc_run, corpus, tmp_path):
    (tmp_path / "list.txt").write_text(f"{corpus}/0.wav|ab cd\n{corpus}/1.wav|bad\n")
    model = infer.load(ctc_run)
    model.use_search(tmp_path / "list.txt")
    assert model.search.lm.texts[0].words.words == ["ab", "bad", "cd"]


def test_one_string_of_hotwords_is_words_and_not_letters(ctc_run):
    model = infer.load(ctc_run)
    model.use_search(hotwords="bad,ab cd")
    assert list(model.search.hotwords) == ["bad", "ab cd"]


BOOK_WORDS = [a + b + c for a in "ab" for b in "abcd" for c in "abcd"]
HELD_OUT = [["ca", "cb"], ["da", "db", "dc", "dd"], ["c", "d", "cc", "cd", "ccc", "ccd", "cdc", "cdd"]]


@pytest.mark.slow
@given(st.lists(st.sampled_from([*HELD_OUT, *([word] for word in BOOK_WORDS)]), max_size=30), st.integers(2, 99))
def test_a_book_loses_the_held_out_sentences_and_nothing_else_however_its_lines_break(pieces, width):
    words = ["aaa", *(word for piece in pieces for word in piece)]
    lines = [" ".join(words[i : i + width]) for i in range(0, len(words), width)]
    model = texts.from_lines(lines, VOCAB, 3, "book.txt", HELD_OUT).words
    assert model.words == sorted(set(words) & set(BOOK_WORDS))


@pytest.mark.parametrize("vocab", [VOCAB, Vocab(["", *" abcd-"], {"version": 2, "keep": "-"})])
@pytest.mark.parametrize("broken", ["d-\nc", "d- \n  c", "d\xad\nc"])
def test_a_sentence_that_the_book_has_with_another_ending_or_a_hyphen_is_left_out(vocab, broken):
    lines = f"aaa c d cc cd ccc ccd aab\naac da db {broken} dd aad".split("\n")
    assert texts.from_lines(lines, vocab, 3, "book.txt", HELD_OUT).words.words == ["aaa", "aab", "aac", "aad"]
