"""The two promises: programs written against a release keep working, and its files keep opening."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, contents
from released import write, write_run

from nanoaudio import infer, models, preprocess, train_ctc, train_diffusion
from nanoaudio.corpora import Author, Corpus

RELEASED = ROOT / "tests/released"
VERSIONS = ["v1", "v2"]


@pytest.fixture
def folder(request, tmp_path, monkeypatch):
    """A copy of one release's files, as the working folder."""
    version = getattr(request, "param", "v2")
    monkeypatch.chdir(shutil.copytree(RELEASED / version, tmp_path / version))
    return tmp_path / version


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


each_version = pytest.mark.parametrize("folder", VERSIONS, indirect=True)


@each_version
def test_blobs_open_whole(folder):
    speech, captions = preprocess.load("speech"), preprocess.load("captions")
    assert [speech.text(i) for i in range(len(speech))] == ["ab", "b a", "ab a", "ba", "a b", "aa b"]
    assert [captions.text(i)[-1] for i in range(len(captions))] == list("ababaa")
    for blob in speech, captions:
        assert np.array_equal(blob.audio(0), preprocess.read_audio("0.wav"))
        assert blob.splits == [json.loads(line)["split"] for line in (blob.folder / "manifest.jsonl").open()]


def assert_outputs(model, wanted):
    got = write.outputs(model)
    np.testing.assert_allclose(got["frames"], wanted["frames"], atol=1e-3)
    assert got["text"] == wanted["text"]


@pytest.mark.slow
@each_version
@pytest.mark.parametrize("name", write.RUNS)
def test_checkpoints_give_the_same_outputs(name, folder):
    assert_outputs(f"{name}.pt", expected(folder)["runs"][name])


@pytest.mark.slow
@each_version
@pytest.mark.parametrize("name", write.RUNS)
def test_checkpoints_resume_with_their_optimiser(name, folder, monkeypatch, capsys):
    monkeypatch.setitem(train_diffusion.DENOISERS, "tiny", write.NARROW_DENOISER)
    for preset, config in write.NARROW_ENCODERS.items():
        monkeypatch.setitem(models.PRESETS, preset, config)
    os.mkdir("run")
    shutil.copy(f"{name}.pt", "run/last.pt")
    losses = write.train(name, "run")
    assert losses[:2] == expected(folder)["runs"][name]["losses"][:2]  # the log is whole
    messages = capsys.readouterr().err
    assert "from step 2" in messages
    assert "no longer exact" not in messages
    moments = torch.load("run/last.pt", weights_only=True)["optimizer"]["state"].values()
    assert max(int(moment["step"]) for moment in moments) == 4  # the optimiser went on, and did not start afresh


@pytest.mark.slow
def test_a_head_opens_with_its_frozen_weights_and_resumes(folder, monkeypatch, capsys):
    assert_outputs("head", expected(folder)["head"])
    monkeypatch.setattr(models.Probe, "SIZES", models.Probe.SIZES | write.NARROW_HEAD)
    train_ctc.main(f"{write.HEAD} --steps 3".split())
    assert "from step 2" in capsys.readouterr().err
    assert len(list(folder.glob("head/frozen-*.pt"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["run-0.3"], indirect=True)
def test_a_run_with_a_language_model_and_a_held_out_model_opens_whole(folder, monkeypatch, capsys):
    before = contents(folder / "head")
    for name, wanted in expected(folder).items():
        assert_outputs(name, wanted)
        assert infer.load(name).search.lm.texts[0].words.words == wanted["words"]
    assert infer.load("head/heldout.pt").score("speech")["flattered_by"] == {"validation": 1, "tuning": 1}
    with pytest.raises(preprocess.InputError, match="was trained on 1 clip"):
        infer.load("head").score("speech")
    infer.main("head --audit speech".split())
    train_ctc.main("--data speech --init head/heldout.pt --out next --steps 1 --nonspeech-seconds 0".split())

    monkeypatch.setattr(models.ConvHead, "SIZES", models.ConvHead.SIZES | write_run.SIZES)
    train_ctc.main(write_run.COMMAND.split())
    assert "head has finished" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="has trained on its validation clips"):
        train_ctc.main(write_run.COMMAND.replace("--steps 10", "--steps 12").split())
    assert contents(folder / "head") == before

    weights = infer.load("head").language.weights
    (folder / "book.txt").write_text("bab abba")
    train_ctc.main([*write_run.COMMAND.split(), "--lm-text", "book.txt"])
    language = infer.load("head").language
    assert (language.weights, language.is_tuned, len(language.model.texts)) == (weights, True, 2)

    (clip,) = Corpus().add("drafts")
    assert (clip.texts, clip.author) == (["four stop nine"], Author.CORRECTED)


@pytest.mark.parametrize("kind", ["eaf", "textgrid", "srt", "clips"])
def test_drafts_open_whole(kind, folder):
    shutil.copy("talk.ogg", "drafts-srt")
    (clip,) = Corpus().add(f"drafts-{kind}")
    assert clip.texts == ["four start nine"]
    assert clip.model_labelled


def test_a_corrected_draft_is_known_as_one(folder):
    name = "drafts-eaf/talk.eaf"
    (folder / name).write_text((folder / name).read_text().replace("four start nine", "four stop nine"))
    (clip,) = Corpus().add(name)
    assert (clip.texts, clip.author) == (["four stop nine"], Author.CORRECTED)
