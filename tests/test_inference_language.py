import gzip
import json

import pytest
from decoding import LM, doubtful

from nanoaudio import infer, preprocess
from nanoaudio.alphabet import Vocab
from nanoaudio.console import InputError
from nanoaudio.corpora import Corpus
from nanoaudio.inference import language
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.search.beam import BeamSearch
from nanoaudio.search.ngram import NGram


@pytest.fixture(scope="module")
def model(ctc_run):
    return infer.load(ctc_run)


def test_arpa_files(model, tmp_path, capsys):
    (tmp_path / "lm.gz").write_bytes(gzip.compress(LM.arpa().replace("ab", "AB").encode()))
    lm, _ = language.open_model(tmp_path / "lm.gz", model.network.vocab, 3, Corpus())
    assert lm.log_p == pytest.approx(LM.log_p, abs=1e-5) and lm.backoff == pytest.approx(LM.backoff, abs=1e-5)
    assert "AB to ab" in capsys.readouterr().err
    for name, content, message in ("cut.arpa", LM.arpa()[:-30], r"cut.arpa:\d+"), ("ru.txt", "да нет", "alphabet"):
        (tmp_path / name).write_bytes(content.encode())
        with pytest.raises(InputError, match=message):
            language.open_model(tmp_path / name, model.network.vocab, 3, Corpus())


def test_the_command_builds_and_tunes_on_the_right_splits(ctc_run, blobs, capsys):
    blob = str(blobs / "speech")
    infer.main([str(ctc_run), "--score", blob, "--lm", blob, "--tune", blob, "--details"])
    out, err = capsys.readouterr()
    n_val = len(preprocess.load(blob).split("val"))
    assert json.loads(out)["wer"] == 0 and "train split" in err and f"tuned on {n_val} clips" in err


def test_the_language_model_and_its_weight_reach_the_text(ctc_run, corpus, tmp_path, monkeypatch, capsys):
    vocab = infer.load(ctc_run).network.vocab
    monkeypatch.setattr(CtcModel, "emissions", lambda _, audios: [doubtful(vocab, "bad", "bcd", 0.8) for _ in audios])
    (tmp_path / "lm.txt").write_text("bad\n" * 20 + "bcd\n")
    (tmp_path / "t.csv").write_text(f"audio,text\n{corpus / '0.wav'},bad")
    search = ["--lm", str(tmp_path / "lm.txt"), "--lm-weight"]
    for flags in [], [*search, "0.1"], [*search, "1"], [*search, "0.1", "--tune", str(tmp_path / "t.csv")]:
        infer.main([str(ctc_run), str(corpus / "0.wav"), *flags])
    assert capsys.readouterr().out.split() == ["bcd", "bcd", "bad", "bad"]


@pytest.mark.parametrize(("said", "p_rare", "helps"), [("bad", 0.95, True), ("bcd", 0.51, False)])
def test_tuning_beats_the_defaults_and_no_model(said, p_rare, helps):
    vocab = Vocab(["", *" abcd"])
    search = BeamSearch(vocab.symbols, NGram.build([["bad"]] * 20 + [["bcd"]]))
    emissions = doubtful(vocab, "bad", "bcd", p_rare)
    assert vocab.decode(search(emissions)) != said
    chosen = language.tune(search, vocab, [language.Example(emissions, said)])
    assert vocab.decode(search(emissions)) == said and chosen["weight"] == search.weight
    assert search.weight > BeamSearch.weight if helps else chosen == {"weight": 0, "word_bonus": 0}


def test_hangul_text_and_hotwords_are_spelt_as_the_model_spells(tmp_path):
    vocab = Vocab.build(["한국 항국"], {"version": 2})
    (tmp_path / "lm.txt").write_text("한국\n" * 20, "utf-8")
    built, _ = language.open_model(tmp_path / "lm.txt", vocab, 2, Corpus())
    (tmp_path / "lm.arpa").write_text(vocab.join(built.arpa()), "utf-8")
    read, _ = language.open_model(tmp_path / "lm.arpa", vocab, 2, Corpus())
    emissions = doubtful(vocab, "한국", "항국", 0.6)
    for options in {"lm": built}, {"lm": read}, {"hotwords": language.spell_hotwords("한국", vocab)}:
        assert vocab.decode(BeamSearch(vocab.symbols, **options)(emissions)) == "한국"


def test_a_table_named_txt_gives_a_language_model_of_its_transcripts(ctc_run, corpus, tmp_path):
    (tmp_path / "list.txt").write_text(f"{corpus}/0.wav|ab cd\n{corpus}/1.wav|bad\n")
    model = infer.load(ctc_run)
    model.use_search(tmp_path / "list.txt")
    assert model.search.lm.words == {"ab", "cd", "bad"}


def test_one_string_of_hotwords_is_words_and_not_letters(ctc_run):
    model = infer.load(ctc_run)
    model.use_search(hotwords="bad,ab cd")
    assert list(model.search.hotwords) == ["bad", "ab cd"]
