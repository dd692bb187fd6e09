"""Training with CTC, from scratch and from a checkpoint."""

import pytest
import torch
from helpers import lay_out, metrics, train, weights

from nanoaudio import checkpoints, models, preprocess, train_ctc
from nanoaudio.training.settings import parse


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["conformer-tiny", "wav2letter-tiny", "wav2letter-tiny-waveform"])
def test_overfits_one_batch(preset, blobs, tmp_path):
    train("train_ctc", blobs, tmp_path, f"--model {preset} --overfit --steps 120 --batch-seconds 2.5 --precision fp32")
    assert metrics(tmp_path)[-1]["val_wer"] == 0


def test_learns_and_logs(ctc_run):
    assert metrics(ctc_run)[-1]["val_cer"] < 0.05
    assert {"loss", "val_loss", "val_cer", "val_blank", "lr", "grad_norm"} <= metrics(ctc_run)[-1].keys()
    assert parse(train_ctc.Config, "", ["--config", str(ctc_run / "config.yaml")]).steps == 200


def test_consistency_charges_only_for_disagreement(blobs):
    data = preprocess.load(blobs / "speech")
    model = models.CTC(models.build_encoder("conformer-tiny"), preprocess.Vocab.build(["abcd "], data.rules))

    def loss(consistency, mask):
        torch.manual_seed(0)
        cfg = train_ctc.Config(speed=0, warp=0, time_mask=mask, channel_mask=mask, join=0, consistency=consistency)
        lower = lambda batch: model.encoder.lower(batch.audio, batch.lengths)  # noqa: E731
        return train_ctc.ctc_loss(model, data.batch(range(4)), lower, cfg, 1, {})[0].item()

    assert loss(5, 0) == pytest.approx(loss(0, 0), rel=1e-5)
    assert loss(5, 0.3) > loss(1, 0.3) + 1


@pytest.mark.slow
def test_clips_too_short_for_their_text_are_reported(corpus, tmp_path, capsys):
    wordy = lay_out(tmp_path / "wordy", {"a.txt": "ab " * 40, "b.txt": "ab " * 40, "a.wav": None, "b.wav": None})
    held = lay_out(tmp_path / "held", {"a.wav": None, "a.txt": "ab"})
    flags = [
        "--out",
        str(tmp_path / "speech"),
        "--val",
        str(held),
        "--without",
        "fit-check",
        "--without",
        "too-much-text",
    ]
    preprocess.main([str(corpus / "speech.csv"), str(wordy), *flags])
    train("train_ctc", tmp_path, tmp_path / "run", "--steps 1")
    manifest = tmp_path / "speech/manifest.jsonl"
    assert f"2 of 42 clips are too short for their text ({manifest}:41, {manifest}:42)" in capsys.readouterr().err


@pytest.mark.slow
def test_init_keeps_rows_by_symbol_and_freezes(ctc_run, corpus, tmp_path, capsys):
    (corpus / "upper.csv").write_text((corpus / "speech.csv").read_text().replace("bad", "BAÐ"))
    preprocess.main([str(corpus / "upper.csv"), "--keep-case", "--out", str(tmp_path / "speech")])
    train("train_ctc", tmp_path, tmp_path / "run", f"--init {ctc_run} --steps 2 --lr 1e-7 --freeze-layers 2")
    assert "new: 'Ð'" in capsys.readouterr().err
    old, new = checkpoints.load_checkpoint(ctc_run), checkpoints.load_checkpoint(tmp_path / "run")
    rows = [c["weights"]["head.weight"][c["spec"]["vocab"]["symbols"].index(s)] for c, s in ((old, "b"), (new, "B"))]
    torch.testing.assert_close(*rows, atol=1e-5, rtol=0)
    changed = {
        key.split(".")[2] for key, w in new["weights"].items() if "blocks" in key and not w.equal(old["weights"][key])
    }
    assert changed == {"2", "3"}


@pytest.mark.slow
def test_freeze_steps_train_only_the_head(ctc_run, blobs, tmp_path):
    train("train_ctc", blobs, tmp_path, f"--init {ctc_run} --steps 2 --freeze-steps 2 --optimizer sgd")
    before = weights(ctc_run, "best.pt")
    assert {key for key, w in weights(tmp_path).items() if not w.equal(before[key])} == {"head.weight", "head.bias"}
    train("train_ctc", blobs, tmp_path, f"--init {ctc_run} --steps 4 --freeze-steps 2 --optimizer sgd")
    assert not weights(tmp_path)["encoder.project.weight"].equal(before["encoder.project.weight"])


@pytest.mark.slow
def test_freeze_convs_freezes_a_conformers_convolutions_and_nothing_else(ctc_run, blobs, tmp_path):
    train("train_ctc", blobs, tmp_path, f"--init {ctc_run} --steps 2 --freeze-convs")
    before = weights(ctc_run, "best.pt")
    unchanged = {key.split(".")[1] for key, w in weights(tmp_path).items() if w.equal(before[key])}
    assert unchanged == {"convs", "log_mel"}


def test_freezing_takes_in_the_learned_bands():
    encoder = models.build_encoder("conformer-lean-waveform")
    encoder.freeze(0)
    assert not encoder.log_mel.filters.requires_grad


@pytest.mark.slow
def test_anchored_bands_learn_and_yet_keep_their_tuning(blobs, tmp_path):
    flags = "--model conformer-lean-waveform --sizes layers=1 --steps 12 --lr 0.1 --weight-decay 1"
    trained = models.pretrained_encoder(str(train("train_ctc", blobs, tmp_path, f"{flags} --language-model false")))[0]
    noise = torch.randn(1, 8000, generator=torch.Generator().manual_seed(0)), torch.tensor([8000])
    change = trained.log_mel(*noise)[0] - models.LearnedBands(40, anchored=False)(*noise)[0]
    assert 0 < change[..., 20:].abs().mean() < 0.1


@pytest.mark.slow
def test_noise_and_rooms_change_training_and_not_validation(blobs, tmp_path):
    flags = "--steps 1 --lr 1e-12"
    (clean,) = metrics(train("train_ctc", blobs, tmp_path / "clean", flags))
    for flag in "--noise", "--rooms":
        (changed,) = metrics(train("train_ctc", blobs, tmp_path / flag[2:], f"{flags} {flag} generated --disturb 1"))
        assert changed["loss"] != clean["loss"]
        assert changed["val_loss"] == pytest.approx(clean["val_loss"])


@pytest.mark.slow
def test_the_best_checkpoint_is_chosen_by_cer(blobs, tmp_path, monkeypatch):
    rates = iter([{"wer": 0.97, "cer": 0.66}, {"wer": 0.99, "cer": 0.45}, {"wer": 0.98, "cer": 0.5}])
    monkeypatch.setattr(preprocess, "error_rates", lambda *_: next(rates))
    train("train_ctc", blobs, tmp_path, "--steps 3 --val-every 1 --keep 3")
    torch.testing.assert_close(weights(tmp_path, "best.pt"), weights(tmp_path, "step-00000002.pt"))


@pytest.mark.parametrize("labels", [[1, 2, 3], [1, 1, 2], [1, 1, 1]])
def test_the_frames_needed_are_the_fewest_with_a_loss(labels):
    n_frames = models.frames_needed(labels)
    log_probs = torch.zeros(1, n_frames, 4).log_softmax(2)
    assert models.summed_ctc(log_probs, torch.tensor([n_frames]), [labels]) > 0
    assert models.summed_ctc(log_probs, torch.tensor([n_frames - 1]), [labels]) == 0
