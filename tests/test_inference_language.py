import gzip
import json

import pytest
from decoding import LM

from nanoaudio import infer
from nanoaudio.console import InputError
from nanoaudio.corpora import Corpus
from nanoaudio.inference import language


@pytest.fixture(scope="module")
def model(ctc_run):
    return infer.load(ctc_run)


def test_arpa_files(model, tmp_path, capsys):
    (tmp_path / "lm.gz").write_bytes(gzip.compress(LM.arpa().replace("ab", "AB").encode()))
    lm = language.open_model(tmp_path / "lm.gz", model.network.vocab, 3, Corpus())
    assert lm.log_p == pytest.approx(LM.log_p, abs=1e-5) and lm.backoff == pytest.approx(LM.backoff, abs=1e-5)
    assert "AB to ab" in capsys.readouterr().err
    for name, content, message in ("cut.arpa", LM.arpa()[:-30], r"cut.arpa:\d+"), ("ru.txt", "да нет", "alphabet"):
        (tmp_path / name).write_bytes(content.encode())
        with pytest.raises(InputError, match=message):
            language.open_model(tmp_path / name, model.network.vocab, 3, Corpus())


def test_score_with_a_tuned_language_model(ctc_run, blobs, capsys):
    blob = str(blobs / "speech")
    infer.main([str(ctc_run), "--score", blob, "--lm", blob, "--tune", blob, "--details"])
    out, err = capsys.readouterr()
    assert json.loads(out)["wer"] == 0 and "train split" in err and "tuned on" in err


def test_a_table_named_txt_gives_a_language_model_of_its_transcripts(ctc_run, corpus, tmp_path):
    (tmp_path / "list.txt").write_text(f"{corpus}/0.wav|ab cd\n{corpus}/1.wav|bad\n")
    model = infer.load(ctc_run)
    model.use_search(tmp_path / "list.txt")
    assert model.search.lm.words == {"ab", "cd", "bad"}


def test_one_string_of_hotwords_is_words_and_not_letters(ctc_run):
    model = infer.load(ctc_run)
    model.use_search(hotwords="bad,ab cd")
    assert list(model.search.hotwords) == ["bad", "ab cd"]
