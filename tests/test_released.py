"""The two promises: programs written against a release keep working, and its files keep opening."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT
from released import write

from nanoaudio import models, preprocess, train_diffusion

RELEASED = ROOT / "tests/released"
EXPECTED = json.loads((RELEASED / "v1/expected.json").read_text())["runs"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "v1", tmp_path / "v1"))
    return tmp_path / "v1"


def test_blobs_open_whole(folder):
    speech, captions = preprocess.load("speech"), preprocess.load("captions")
    assert [speech.text(i) for i in range(len(speech))] == ["ab", "b a", "ab a", "ba", "a b", "aa b"]
    assert [captions.text(i)[-1] for i in range(len(captions))] == list("ababaa")
    for blob in speech, captions:
        assert np.array_equal(blob.audio(0), preprocess.read_audio("0.wav"))
        assert blob.splits == [json.loads(line)["split"] for line in (blob.folder / "manifest.jsonl").open()]


@pytest.mark.parametrize("name", write.RUNS)
def test_checkpoints_give_the_same_outputs(name, folder):
    got = write.outputs(f"{name}.pt")
    np.testing.assert_allclose(got["frames"], EXPECTED[name]["frames"], atol=1e-3)
    assert got["text"] == EXPECTED[name]["text"]


@pytest.mark.parametrize("name", write.RUNS)
def test_checkpoints_resume_as_the_release_would(name, folder, monkeypatch, capsys):
    monkeypatch.setitem(train_diffusion.DENOISERS, "tiny", write.NARROW_DENOISER)
    for preset, config in write.NARROW_ENCODERS.items():
        monkeypatch.setitem(models.PRESETS, preset, config)
    os.mkdir("run")
    shutil.copy(f"{name}.pt", "run/last.pt")
    assert write.train(name, "run") == pytest.approx(EXPECTED[name]["losses"], rel=1e-3)
    messages = capsys.readouterr().err
    assert "from step 2" in messages and "no longer exact" not in messages
    moments = torch.load("run/last.pt", weights_only=True)["optimizer"]["state"].values()
    assert max(int(moment["step"]) for moment in moments) == 4  # the optimiser went on, and did not start afresh


def test_a_program_written_against_the_release_runs_in_a_checkout(folder):
    command = [sys.executable, RELEASED / "program.py", folder]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.stdout.endswith("kept\n"), done.stderr
