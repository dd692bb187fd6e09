"""The recipes of configs/paper: their sizes, and that they train."""

import importlib
import math
from contextlib import ExitStack

import pytest
import torch
from helpers import ROOT, SCRIPTS, metrics, train
from released.write import NARROW_DENOISER, NARROW_ENCODERS

from nanoaudio import models, train_diffusion
from nanoaudio.checkpoints import uninitialised
from nanoaudio.training.settings import parse

RECIPES = {path.stem: path for path in sorted((ROOT / "configs/paper").glob("*.yaml"))}
NARROW = {
    "conformer-small": NARROW_ENCODERS["narrow-conformer"],
    "wav2letter": NARROW_ENCODERS["narrow-wav2letter"],
    "wav2vec2-base": NARROW_ENCODERS["narrow-wav2vec2"],
    "musicnn": models.PRESETS["musicnn"] | dict(timbral=1, temporal=1, width=4),
}


def script_of(name):
    (script,) = [script for script in SCRIPTS if f"{script}.py" in RECIPES[name].read_text()]
    return script


def stand_in_for_wavlm(monkeypatch, **sizes):
    """Nothing is downloaded."""
    encoder = models.build_encoder(NARROW_ENCODERS["narrow-wav2vec2"], layers=24, buckets=320, **sizes)
    monkeypatch.setattr(models, "pretrained_encoder", lambda *_: (encoder, {"spec": {"task": "ssl"}}))


def full_size(name, blobs):
    script = importlib.import_module(script_of(name))
    cfg = parse(script.Config, "", ["--config", str(RECIPES[name]), "--data", str(blobs / SCRIPTS[script_of(name)])])
    run = models.Run(cfg, torch.device("cpu"), ExitStack())
    ids = [] if name == "wav2vec2" else [run.data.split("train")]
    with uninitialised():
        return script.build(run, cfg, *ids)


@pytest.mark.parametrize(
    "name, millions, tolerance",
    [("tinyvoice", 8.0, 0.01), ("wav2letter", 23.3, 0.01), ("wav2vec2", 95, 0.01), ("transfusion", 253, 0.035)],
)
def test_the_size_is_the_published_one(name, millions, tolerance, blobs, monkeypatch):
    with uninitialised():
        stand_in_for_wavlm(monkeypatch, dim=1024)
    learning = sum(weight.numel() for weight in full_size(name, blobs).parameters() if weight.requires_grad)
    assert learning / 1e6 == pytest.approx(millions, rel=tolerance)


def test_muscaps_has_the_published_widths(blobs):
    model = full_size("muscaps", blobs)
    assert model.encoder.dim == 753 and model.encoder.hop / 16_000 == pytest.approx(3, abs=0.01)
    assert model.decoder.first.hidden_size == model.decoder.second.hidden_size == model.decoder.key.out_features == 256


@pytest.mark.parametrize("name", RECIPES)
def test_a_narrowed_copy_takes_a_step(name, blobs, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "PRESETS", models.PRESETS | NARROW)
    monkeypatch.setitem(train_diffusion.DENOISERS, "paper", NARROW_DENOISER)
    stand_in_for_wavlm(monkeypatch)
    flags = f"--config {RECIPES[name]} --steps 1" + " --width 8" * (name == "muscaps")
    (row,) = metrics(train(script_of(name), blobs, tmp_path, flags))
    assert row["skipped"] == 0 and row["grad_norm"] > 0 and math.isfinite(row["val_loss"])
