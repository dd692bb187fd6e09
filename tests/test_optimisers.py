"""Optimisers and schedules."""

import pytest
import torch
from helpers import metrics, train, weights

from nanoaudio import checkpoints, models, preprocess, train_ctc, train_diffusion
from nanoaudio.training import muon
from nanoaudio.training.history import History


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags, kind, last_over_peak",
    [
        ("--optimizer sgd --schedule exponential --lr-decay 0.01", "SGD", (0.01, 0.04)),
        ("--optimizer adadelta --schedule plateau --precision bf16", "Adadelta", (1, 1)),
        ("--optimizer adam --schedule linear --recompute --subwords 12", "Adam", (0.05, 0.15)),
        ("--optimizer muon --consistency 0.2 --time-mask 0.1", "Muon", (0.05, 0.15)),
        ("--warmup 0.0834", "AdamW", (0.05, 0.15)),  # OneCycleLR by itself divides by zero on a one-step warm-up
    ],
)
def test_optimisers_and_schedules(flags, kind, last_over_peak, blobs, tmp_path):
    rows = metrics(train("train_ctc", blobs, tmp_path, f"--steps 12 --log-every 1 --overfit --batch-seconds 1 {flags}"))
    rates = [row["lr"] for row in rows]
    assert rates[0] < rates[1] and last_over_peak[0] <= rates[-1] / max(rates) <= last_over_peak[1]
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert checkpoints.load_checkpoint(tmp_path / "last.pt")["settings"]["optimizer"] == kind


@pytest.mark.slow
def test_each_plateau_lowers_the_rate(blobs, tmp_path, monkeypatch):
    errors = iter([0.5, 0.6, 0.6, 0.4, 0.6, 0.6, 0.6, 0.6])
    monkeypatch.setattr(train_ctc, "validate", lambda *_: {"loss": 1} | dict.fromkeys(["wer", "cer"], next(errors)))
    flags = "--steps 8 --val-every 1 --schedule plateau --plateau-patience 2 --lr 0.08 --lr-decay 0.5 --batch-seconds 1"
    rates = [row["lr"] for row in metrics(train("train_ctc", blobs, tmp_path, flags))]
    assert rates == pytest.approx([0.04, 0.08, 0.08, 0.04, 0.04, 0.04, 0.02, 0.02])


@pytest.mark.parametrize("shape", [(32, 96), (96, 32), (32, 32, 3)])
def test_muon_moves_a_hidden_matrix_equally_in_every_direction(shape):
    torch.manual_seed(0)
    hidden, bias = torch.zeros(shape, requires_grad=True), torch.zeros(3, requires_grad=True)
    hidden.grad, bias.grad = (
        torch.randn(shape) * torch.logspace(0, 1, shape[0]).view(-1, *[1] * len(shape[1:])),
        bias + 5,
    )
    gradient = hidden.grad
    muon.Muon([{"params": [hidden], "hidden": True}, {"params": [bias]}], lr=1).step()
    singular = torch.linalg.svdvals(hidden.detach().flatten(1))
    assert singular.max() < 2 * singular.min() and (hidden * gradient).sum() < 0
    assert 0.15 < hidden.square().mean().sqrt() < 0.25 and bias.tolist() == pytest.approx([-1] * 3)


def test_muon_leaves_the_output_layer_to_adamw():
    options = train_diffusion.DENOISERS["tiny"] | {"noise": "absorbing", "align": True}
    model = train_diffusion.Diffusion(models.build_encoder("conformer-tiny"), preprocess.Vocab([""] * 40), options)
    cfg = train_diffusion.Config(optimizer="muon", lr=1, weight_decay=0)
    hidden = set(models.build_optimizer(model, cfg).param_groups[-1]["params"])
    assert model.layers[0].qkv.weight in hidden and not {model.out[1].weight, model.head.weight} & hidden


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_weight_decay_shrinks_matrices_and_spares_norms(optimizer):
    model = models.CTC(models.build_encoder("conformer-tiny", layers=1), preprocess.Vocab(["", "a"]))
    block = model.encoder.blocks[0]
    before = block.project.weight.detach().clone()
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    models.build_optimizer(model, train_ctc.Config(optimizer=optimizer, lr=0.1, weight_decay=1)).step()
    torch.testing.assert_close(block.project.weight, 0.9 * before)
    assert block.final_norm.weight.eq(1).all()


def test_a_new_best_restores_the_patience():
    history = History()
    for score in 0.5, 0.6, 0.4, 0.6:
        history.add_validation(score, 1, plateau_patience=9)
    assert history.stale == 1


@pytest.mark.slow
def test_a_skipped_step_leaves_the_batch_norms_as_they_were(blobs, tmp_path, monkeypatch):
    may_step = models.Run.may_step
    monkeypatch.setattr(models.Run, "may_step", lambda run, grad_norm: may_step(run, grad_norm * torch.nan))
    saved = weights(train("train_caption", blobs, tmp_path, "--steps 1"))
    assert not any(value.any() for key, value in saved.items() if key.endswith("running_mean"))
