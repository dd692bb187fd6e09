"""The recipes of configs/paper: their sizes, their schedules, and that they train."""

import importlib
import math
from contextlib import ExitStack

import pytest
import torch
from helpers import ROOT, SCRIPTS, metrics, train
from released.write import NARROW_DENOISER, NARROW_ENCODERS

from nanoaudio import models, train_diffusion
from nanoaudio.checkpoints import uninitialised
from nanoaudio.training.history import History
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


def settings_of(name, *flags):
    return parse(importlib.import_module(script_of(name)).Config, "", ["--config", str(RECIPES[name]), *flags])


def full_size(name, blobs):
    script = importlib.import_module(script_of(name))
    cfg = settings_of(name, "--data", str(blobs / SCRIPTS[script_of(name)]))
    run = models.Run(cfg, torch.device("cpu"), ExitStack())
    ids = [] if name == "wav2vec2" else [run.data.split("train")]
    with uninitialised():
        return script.build(run, cfg, *ids)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_narrowed_copy_takes_a_step(name, blobs, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "PRESETS", models.PRESETS | NARROW)
    monkeypatch.setitem(train_diffusion.DENOISERS, "paper", NARROW_DENOISER)
    stand_in_for_wavlm(monkeypatch)
    flags = f"--config {RECIPES[name]} --steps 1" + " --width 8" * (name == "muscaps")
    (row,) = metrics(train(script_of(name), blobs, tmp_path, flags))
    assert row["skipped"] == 0 and row["grad_norm"] > 0 and math.isfinite(row["val_loss"])


@pytest.mark.slow
def test_tinyvoice_has_adams_own_constants_and_torchs_cycle():
    cfg, layer = settings_of("tinyvoice", "--steps", "5000"), torch.nn.Linear(1, 1)
    ours, theirs = models.build_optimizer(layer, cfg), torch.optim.Adam(layer.parameters())
    cycle = torch.optim.lr_scheduler.OneCycleLR(theirs, 2e-3, 5000, pct_start=0.2, anneal_strategy="linear")
    schedule = models.Schedule(ours, cfg, History())
    for _ in range(4999):
        a, b = ours.param_groups[0], theirs.param_groups[0]
        assert a["betas"] == pytest.approx(b["betas"], abs=1e-4) and a["eps"] == b["eps"]
        assert a["lr"] == pytest.approx(b["lr"], abs=1e-6)
        for each in ours, theirs, schedule, cycle:
            each.step()


@pytest.mark.parametrize("name, factor, patience", [("wav2letter", 0.1, 10), ("muscaps", 0.5, 5)])
def test_plateaus_fall_where_torchs_do(name, factor, patience):
    cfg, layer, history = settings_of(name, "--steps", "99"), torch.nn.Linear(1, 1), History()
    ours, theirs = models.build_optimizer(layer, cfg), torch.optim.SGD(layer.parameters(), cfg.lr)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(theirs, factor=factor, patience=patience)
    schedule = models.Schedule(ours, cfg, history)
    for loss in [3, 4, 2, *[5] * 13, 1, *[5] * 23]:
        assert ours.param_groups[0]["lr"] == pytest.approx(theirs.param_groups[0]["lr"])
        ours.step()
        history.add_validation(loss, loss, cfg.plateau_patience)
        schedule.step()
        plateau.step(loss)
    assert history.plateaus >= 3


@pytest.mark.slow
def test_muscaps_validates_each_epoch_and_stops_by_its_loss(blobs, tmp_path, monkeypatch, capsys):
    losses = iter([3, 2, *[2.5] * 99])
    monkeypatch.setattr(models, "PRESETS", models.PRESETS | NARROW)
    monkeypatch.setattr("train_caption.validate", lambda run, *_: {"loss": next(losses), "rouge_l": run.history.step})
    flags = f"--config {RECIPES['muscaps']} --width 8 --batch-seconds 20 --log-every 999"
    rows = metrics(train("train_caption", blobs, tmp_path, flags))
    assert [row["epoch"] for row in rows] == list(range(1, 14))
    assert torch.load(tmp_path / "best.pt")["step"] == rows[1]["step"] and rows[-1]["lr"] == 0.5e-4
    assert "can never act" not in capsys.readouterr().err


@pytest.mark.slow
def test_a_patience_that_can_never_act_is_named(blobs, tmp_path, capsys):
    train("train_ctc", blobs, tmp_path, "--steps 2 --val-every 1 --patience 1 --sizes layers=1")
    assert "with 2 validations in all, a patience of 1 can never act" in capsys.readouterr().err


def test_adam_is_apexs_too_with_its_decay_in_the_gradient(monkeypatch):
    monkeypatch.setattr("nanoaudio.training.optimisers.apex_fused_adam", lambda _: lambda groups, **options: options)
    options = models.build_optimizer(torch.nn.Linear(1, 1), settings_of("tinyvoice"))
    assert options == {"lr": 2e-3, "betas": (0.9, 0.999), "eps": 1e-8, "adam_w_mode": False}
