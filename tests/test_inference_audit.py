import json

import numpy as np
import pytest
import torch
from decoding import emissions_of, random_log_p, seeds
from helpers import prepare, train, weights
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoaudio import infer, models, preprocess
from nanoaudio.alphabet import Vocab
from nanoaudio.corpora import Corpus
from nanoaudio.inference import audit


@settings(max_examples=30)
@given(seeds, st.lists(st.integers(1, 3), max_size=5))
def test_the_loss_is_that_of_training(seed, labels):
    log_p = random_log_p(seed, 10)
    expected = models.summed_ctc(torch.tensor(log_p)[None], torch.tensor([10]), [labels])
    assert -audit.log_likelihood(emissions_of(log_p), labels) == pytest.approx(float(expected))


def test_a_label_that_the_model_hears_is_not_suspect_however_it_spaces_it():
    vocab = Vocab(["", *" ab"])
    emissions = emissions_of(np.log(1e-9 + np.eye(4)[[1, 2, 1, 0, 1, 3, 1]]))
    assert audit.misfit(emissions, "A b.", vocab) == (0, 0)
    assert audit.misfit(emissions, "b b", vocab).mismatch > 1


def test_a_missing_word_is_an_omission_and_a_wrong_letter_is_not():
    vocab = Vocab(["", *" abc"])
    emissions = emissions_of(np.log(1e-4 + np.eye(5)[[2, 3, 1, 4, 2, 4, 1, 3, 2]]))  # ab cac ba
    assert audit.misfit(emissions, "ab ba", vocab).omission > 20
    assert audit.misfit(emissions, "ab cac", vocab).omission > 20
    assert audit.misfit(emissions, "ab cbc ba", vocab).omission < 1


def test_each_kind_of_clip_is_ranked_among_its_own():
    rng = np.random.default_rng(0)
    is_trained_on = np.arange(100) < 80
    misfits = rng.uniform(0, 1, (100, 2)) * np.where(is_trained_on[:, None], [3, 0.2], [30, 2])
    misfits[0], misfits[99] = [12, 0], [120, 0]  # the first fits better than most of the clips that are new
    assert set(np.argsort(-audit.suspicions(misfits, is_trained_on))[:2]) == {0, 99}


@pytest.mark.slow
def test_an_early_model_hears_what_the_best_has_learnt_by_heart(blobs, tmp_path, capsys):
    run = train("train_ctc", blobs, tmp_path / "run", "--steps 10 --val-every 3 --keep 9")
    torch.testing.assert_close(weights(run, "early.pt"), weights(run, "step-00000003.pt"))

    def scores():
        capsys.readouterr()
        infer.main([str(run), "--audit", str(blobs / "speech"), "--report", str(tmp_path / "page.html")])
        rows = map(json.loads, capsys.readouterr().out.splitlines())
        return {row["source"]: row["score"] for row in rows if row["trained_on"]}

    with_early = scores()
    assert len(with_early) == len(preprocess.load(blobs / "speech").split("train"))
    assert "<bdi>trained on</bdi>" in (tmp_path / "page.html").read_text()
    (run / "early.pt").unlink()
    assert scores() != with_early


@pytest.mark.slow
def test_wrong_labels_come_first_from_a_table_and_from_its_blob(ctc_run, corpus, tmp_path, capsys):
    clips = Corpus().add(corpus / "speech.csv")
    texts = [clip.texts[0] for clip in clips]
    swapped, cut, endless = [i for i, text in enumerate(texts) if text.count(" ") == 2][:3]
    texts[swapped], texts[cut], texts[endless] = texts[swapped][::-1], texts[cut].rpartition(" ")[0], "ab " * 50 + "a"
    rows = [f"{clip.audio},{text}" for clip, text in zip(clips, texts, strict=True)]
    (tmp_path / "t.csv").write_text("\n".join(["audio,text", *rows]))
    prepare(tmp_path / "t.csv", "--without", "too-much-text", out=tmp_path / "blob")
    for source in "blob", "t.csv":
        capsys.readouterr()
        infer.main([str(ctc_run), "--audit", str(tmp_path / source)])
        ranked = list(map(json.loads, capsys.readouterr().out.splitlines()))
        assert len(ranked) == 40 and ranked[2]["score"] > 0.3 + ranked[3]["score"]
        assert {(row["audio"], row["text"], row["heard"]) for row in ranked[:3]} == {
            (clips[i].audio, texts[i], clips[i].texts[0]) for i in (swapped, cut, endless)
        }
    assert ranked[0]["source"] == f"{tmp_path / 't.csv'}:{endless + 2}"
