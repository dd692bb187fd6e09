import numpy as np
import pytest
import torch
from helpers import metrics, train, weights

from nanoaudio import models, optimisers, preprocess, train_ctc
from nanoaudio.settings import parse


@pytest.mark.parametrize("preset", models.PRESETS)
def test_shapes_lengths_and_padding(preset):
    torch.manual_seed(0)
    encoder = models.build_encoder(preset, **{"layers": 2} if "layers" in models.PRESETS[preset] else {}).eval()
    clips = [0.1 * torch.randn(n) for n in (9_000, 5_121, 1_600)]
    with torch.no_grad():
        frames, lengths = encoder(*preprocess.pad(clips))
        assert frames.shape == (3, lengths.max(), encoder.dim)
        assert lengths.tolist() == encoder.n_frames(torch.tensor([9_000, 5_121, 1_600])).tolist()
        assert abs(lengths[0] - 9_000 / encoder.hop) < 2
        for clip, row, n in zip(clips, frames, lengths, strict=True):
            torch.testing.assert_close(encoder(*preprocess.pad([clip]))[0][0], row[:n], atol=2e-4, rtol=1e-4)


def test_batch_norm_ignores_padding_in_training():
    encoder, audio, lengths = (
        models.build_encoder("musicnn-tiny"),
        0.1 * torch.randn(2, 8_000),
        torch.tensor([8_000] * 2),
    )
    padded = encoder(torch.nn.functional.pad(audio, (0, 9_000)), lengths)[0]
    frames = encoder(audio, lengths)[0]
    torch.testing.assert_close(padded[:, : frames.shape[1]], frames, atol=1e-3, rtol=1e-3)


def test_wav2letter_has_the_published_size():
    model = models.CTC(models.build_encoder("wav2letter"), preprocess.Vocab([""] * 29))
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == 23.3


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    dropout = models.Dropout()
    dropout.p = 0.25
    out = dropout(torch.ones(10_000, 8))
    assert ((out == 0).float().mean(0) - 0.25).abs().max() < 0.02 and abs(out.mean() - 1) < 0.01


@pytest.mark.parametrize("preset", ["conformer-tiny", "wav2letter-tiny", "wav2letter-tiny-waveform"])
def test_overfits_one_batch(preset, blobs, tmp_path):
    train("train_ctc", blobs, tmp_path, f"--model {preset} --overfit --steps 120 --batch-seconds 2.5")
    assert metrics(tmp_path)[-1]["val_wer"] == 0


def test_learns_and_logs(ctc_run):
    assert metrics(ctc_run)[-1]["val_wer"] == 0
    assert {"loss", "val_loss", "val_cer", "val_blank", "lr", "grad_norm"} <= metrics(ctc_run)[-1].keys()
    assert (ctc_run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert parse(train_ctc.Config, "", ["--config", str(ctc_run / "config.yaml")]).steps == 200


@pytest.mark.parametrize(
    "flags, last_over_peak",
    [
        ("--optimizer sgd --schedule exponential --lr-decay 0.01", (0.01, 0.04)),
        ("--optimizer adadelta --schedule plateau --precision bf16", (1, 1)),
        ("--optimizer adam --schedule linear --recompute --subwords 12", (0.05, 0.15)),
        ("--optimizer muon --consistency 0.2", (0.05, 0.15)),
        ("--warmup 0.0834", (0.05, 0.15)),  # OneCycleLR by itself divides by zero on a one-step warm-up
    ],
)
def test_optimisers_and_schedules(flags, last_over_peak, blobs, tmp_path):
    rows = metrics(train("train_ctc", blobs, tmp_path, f"--steps 12 --log-every 1 --overfit --batch-seconds 1 {flags}"))
    rates = [row["lr"] for row in rows]
    assert rates[0] < rates[1] and last_over_peak[0] <= rates[-1] / max(rates) <= last_over_peak[1]
    assert rows[-1]["loss"] < rows[0]["loss"]


@pytest.mark.parametrize("shape", [(32, 96), (96, 32), (32, 32, 3)])
def test_muon_moves_a_hidden_matrix_equally_in_every_direction(shape):
    torch.manual_seed(0)
    hidden, bias = torch.zeros(shape, requires_grad=True), torch.zeros(3, requires_grad=True)
    hidden.grad, bias.grad = (
        torch.randn(shape) * torch.logspace(0, 1, shape[0]).view(-1, *[1] * len(shape[1:])),
        bias + 5,
    )
    gradient = hidden.grad
    optimisers.Muon([{"params": [hidden], "hidden": True}, {"params": [bias]}], lr=1).step()
    singular = torch.linalg.svdvals(hidden.detach().flatten(1))
    assert singular.max() < 2 * singular.min() and (hidden * gradient).sum() < 0
    assert 0.15 < hidden.square().mean().sqrt() < 0.25 and bias.tolist() == pytest.approx([-1] * 3)


def test_consistency_charges_only_for_disagreement(blobs):
    data = preprocess.load(blobs / "speech")
    model = models.CTC(models.build_encoder("conformer-tiny"), preprocess.Vocab.build(["abcd "], data.rules))

    def loss(consistency, mask):
        torch.manual_seed(0)
        cfg = train_ctc.Config(speed=0, warp=0, time_mask=mask, channel_mask=mask, join=0, consistency=consistency)
        lower = lambda batch: model.encoder.lower(batch.audio, batch.lengths)  # noqa: E731
        return train_ctc.ctc_loss(model, data.batch(range(4)), lower, cfg, 1)[0].item()

    assert loss(5, 0) == pytest.approx(loss(0, 0), rel=1e-5)
    assert loss(5, 0.3) > loss(1, 0.3) + 1


@pytest.mark.parametrize("kernel, n_frames", [(32, 1), (33, 33), (32, 100)])
def test_convolving_by_fft_changes_nothing(kernel, n_frames):
    torch.manual_seed(0)
    conv, x = torch.nn.Conv1d(8, 8, kernel, padding=kernel // 2, groups=2), torch.randn(2, n_frames, 8)
    valid = models.valid_mask(x, torch.tensor([n_frames, n_frames // 2]))
    torch.testing.assert_close(*(f(conv, x, valid)[:, :n_frames] for f in (models.convolve, models._convolve_by_fft)))


@pytest.mark.parametrize("norm", ["group", "layer"])
def test_waveform_pieces_change_nothing(norm, monkeypatch):
    torch.manual_seed(0)
    encoder = models.build_encoder("wav2vec2-tiny", conv_norm=norm)
    batch = preprocess.pad([torch.randn(9_999), torch.randn(6_480)])
    whole = encoder.features(*batch)
    monkeypatch.setattr(models, "_PIECE", 1)
    torch.testing.assert_close(encoder.features(*batch), whole, atol=1e-4, rtol=0)


def test_clips_too_short_for_their_text_are_reported(corpus, tmp_path, capsys):
    table = (corpus / "speech.csv").read_text() + f"\n0.wav,{'ab ' * 40},s1\n1.wav,{'ab ' * 40},s2"
    (corpus / "wordy.csv").write_text(table)
    preprocess.main([str(corpus / "wordy.csv"), "--out", str(tmp_path / "speech"), "--val", str(corpus / "speech.csv")])
    train("train_ctc", tmp_path, tmp_path / "run", "--steps 1")
    assert "2 of 42 clips are too short for their text (manifest.jsonl lines 41, 42)" in capsys.readouterr().err


def test_init_keeps_rows_by_symbol_and_freezes(ctc_run, corpus, tmp_path, capsys):
    (corpus / "upper.csv").write_text((corpus / "speech.csv").read_text().replace("bad", "BAÐ"))
    preprocess.main([str(corpus / "upper.csv"), "--keep-case", "--out", str(tmp_path / "speech")])
    train("train_ctc", tmp_path, tmp_path / "run", f"--init {ctc_run} --steps 2 --lr 1e-7 --freeze-layers 2")
    assert "new: 'Ð'" in capsys.readouterr().err
    old, new = models.load_checkpoint(ctc_run), models.load_checkpoint(tmp_path / "run")
    rows = [c["weights"]["head.weight"][c["spec"]["vocab"]["symbols"].index(s)] for c, s in ((old, "b"), (new, "B"))]
    torch.testing.assert_close(*rows, atol=1e-5, rtol=0)
    changed = {
        key.split(".")[2] for key, w in new["weights"].items() if "blocks" in key and not w.equal(old["weights"][key])
    }
    assert changed == {"2", "3"}


def test_freeze_steps_train_only_the_head(ctc_run, blobs, tmp_path):
    train("train_ctc", blobs, tmp_path, f"--init {ctc_run} --steps 2 --freeze-steps 2 --optimizer sgd")
    before = weights(ctc_run, "best.pt")
    assert {key for key, w in weights(tmp_path).items() if not w.equal(before[key])} == {"head.weight", "head.bias"}
    train("train_ctc", blobs, tmp_path, f"--init {ctc_run} --steps 4 --freeze-steps 2 --optimizer sgd")
    assert not weights(tmp_path)["encoder.project.weight"].equal(before["encoder.project.weight"])


def test_cache_is_bounded_and_changes_nothing(blobs):
    encoder, batch = models.build_encoder("wav2vec2-tiny"), preprocess.load(blobs / "speech").batch(range(6))
    full, small = (models.FrozenCache(encoder, encoder.lower, gigabytes) for gigabytes in (1, 2e4 / 2**30))
    assert full(batch)[0].equal(small(batch)[0]) and full(batch)[0].equal(small(batch)[0])
    assert len(full.kept) == 6 and 0 < sum(row.nbytes for row in small.kept.values()) <= 2e4


def test_augmentation_differs_by_clip_and_respects_lengths():
    torch.manual_seed(0)
    lengths = torch.tensor([200] * 30 + [50])
    masks = preprocess.random_spans(lengths, 200, 0.2, 16)
    assert len({tuple(row.tolist()) for row in masks}) == 31 and not masks[-1, 50:].any()
    assert 0.15 < masks[:30].float().mean() < 0.22
    ramp = torch.arange(200.0)[None, :, None].expand(31, -1, 4)
    x, new = preprocess.change_speed(ramp, lengths, 0.2, 0, shortest=torch.tensor([198] + [0] * 30))
    assert new[0] >= 198 and len(set(new.tolist())) > 3 and ((new / lengths - 1).abs() <= 0.21).all()
    np.testing.assert_allclose(x[torch.arange(31), new - 1, 0], lengths - 1, atol=1e-3)


@pytest.mark.parametrize("frozen_layers, frame_seconds", [(0, 0.01), (2, 0.04)])
def test_time_masks_have_one_width_in_seconds(frozen_layers, frame_seconds):
    torch.manual_seed(0)
    encoder = models.build_encoder("conformer-tiny")
    encoder.freeze(frozen_layers)
    masked = models.augment(encoder, torch.zeros(50, 2000, 6), torch.full([50], 2000), 0.02, 0)[1]
    n_spans = (masked[:, 1:] & ~masked[:, :-1]).sum()
    assert masked.sum() / n_spans * frame_seconds == pytest.approx(0.085, abs=0.02)


def test_freeze_convs_freezes_a_conformers_convolutions_and_nothing_else(ctc_run, blobs, tmp_path):
    train("train_ctc", blobs, tmp_path, f"--init {ctc_run} --steps 2 --freeze-convs")
    before = weights(ctc_run, "best.pt")
    unchanged = {key.split(".")[1] for key, w in weights(tmp_path).items() if w.equal(before[key])}
    assert unchanged == {"convs", "log_mel"}
