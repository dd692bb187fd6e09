import json

import numpy as np
import pytest
import torch
from decoding import emissions_of, random_log_p, seeds
from helpers import prepare
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoaudio import infer, models
from nanoaudio.alphabet import Vocab
from nanoaudio.corpora import Corpus
from nanoaudio.inference import audit


@settings(max_examples=30)
@given(seeds, st.lists(st.integers(1, 3), max_size=5))
def test_the_loss_is_that_of_training(seed, labels):
    log_p = random_log_p(seed, 10)
    expected = models.summed_ctc(torch.tensor(log_p)[None], torch.tensor([10]), [labels])
    assert audit._loss(emissions_of(log_p), labels) == pytest.approx(float(expected))


def test_a_label_that_the_model_hears_is_not_suspect_however_it_spaces_it():
    vocab = Vocab(["", *" ab"])
    emissions = emissions_of(np.log(1e-9 + np.eye(4)[[1, 2, 1, 0, 1, 3, 1]]))
    assert audit.suspicion(emissions, "A b.", vocab) == 0 < audit.suspicion(emissions, "b b", vocab)


def test_wrong_labels_come_first_from_a_table_and_from_its_blob(ctc_run, corpus, tmp_path, capsys):
    clips = Corpus().add(corpus / "speech.csv")
    texts = [clip.texts[0] for clip in clips]
    swapped, cut, endless = [i for i, text in enumerate(texts) if text.count(" ") == 2][:3]
    texts[swapped], texts[cut], texts[endless] = texts[swapped][::-1], texts[cut].rpartition(" ")[0], "ab " * 50 + "a"
    rows = [f"{clip.audio},{text}" for clip, text in zip(clips, texts, strict=True)]
    (tmp_path / "t.csv").write_text("\n".join(["audio,text", *rows]))
    prepare(tmp_path / "t.csv", out=tmp_path / "blob")
    for source in "blob", "t.csv":
        capsys.readouterr()
        infer.main([str(ctc_run), "--audit", str(tmp_path / source)])
        ranked = list(map(json.loads, capsys.readouterr().out.splitlines()))
        assert len(ranked) == 40 and ranked[2]["score"] > 0.3 + ranked[3]["score"]
        assert {(row["audio"], row["text"], row["heard"]) for row in ranked[:3]} == {
            (clips[i].audio, texts[i], clips[i].texts[0]) for i in (swapped, cut, endless)
        }
    assert ranked[0]["source"] == f"{tmp_path / 't.csv'}:{endless + 2}"
