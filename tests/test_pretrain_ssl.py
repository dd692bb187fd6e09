"""Pretraining."""

import pytest
import torch
from foreign import theirs
from helpers import metrics, train, weights
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio import checkpoints, models, preprocess, pretrain_ssl, runs


@torch.no_grad()
def test_losses_equal_transformers(tmp_path):
    peer = theirs(
        "Wav2Vec2", "ForPreTraining", tmp_path, num_codevectors_per_group=6, codevector_dim=8, proj_codevector_dim=8
    )
    encoder, saved = models.pretrained_encoder(str(tmp_path))
    model = pretrain_ssl.Contrastive(encoder, **saved["spec"]["quantiser"]).eval()
    model.load_state_dict(saved["weights"])
    batch = preprocess.Batch([], *preprocess.pad([torch.randn(16_000), torch.randn(16_000)]), [])
    masked = pretrain_ssl.span_mask(torch.tensor([49, 49]), 49, 0.65, 5)
    negatives, flat = pretrain_ssl.sample_negatives(masked.sum(1), 7), torch.zeros(2, 49, 7, dtype=torch.long)
    for i, row in enumerate(masked):
        flat[i, row] = row.nonzero()[:, 0][negatives[i, : row.sum()]] + 49 * i
    cfg = pretrain_ssl.Config(diversity=0.1, feature_penalty=10)
    ours = model(*encoder.features(batch.audio, batch.lengths), masked, negatives, cfg, 1)
    run = dict(input_values=batch.audio, mask_time_indices=masked, sampled_negative_indices=flat)
    torch.testing.assert_close(ours["loss_contrastive"], peer(**run).contrastive_loss, rtol=1e-4, atol=0)
    peer.quantizer.train()  # only then does it use soft probabilities
    torch.testing.assert_close(ours["loss_diversity"], peer(**run).diversity_loss, rtol=1e-4, atol=0)


@given(st.lists(st.integers(4, 300), min_size=1, max_size=4))
def test_masks_and_negatives_stay_inside_their_clip(lengths):
    lengths = torch.tensor(lengths)
    masked = pretrain_ssl.span_mask(lengths, 300, 0.65, 10)
    negatives = pretrain_ssl.sample_negatives(masked.sum(1), 20)
    for row, n, drawn in zip(masked, lengths, negatives, strict=True):
        count = int(row.sum())
        assert count >= 2 and not row[n:].any()
        assert (drawn[:count] < count).all() and (drawn[:count] != torch.arange(count)[:, None]).all()


def test_about_half_is_masked():
    torch.manual_seed(0)
    assert pretrain_ssl.span_mask(torch.full([50], 700), 700, 0.65, 10).float().mean() == pytest.approx(0.49, abs=0.01)


@pytest.mark.slow
def test_wav2vec2_learns_at_its_defaults_without_collapse(blobs, tmp_path):
    last = metrics(train("pretrain_ssl", blobs, tmp_path, "--model wav2vec2-tiny --steps 150 --val-every 150"))[-1]
    assert not last["val_collapsed"] and last["val_accuracy"] > 10 * last["val_chance"]


@pytest.mark.slow
def test_a_partial_collapse_raises_the_alarm_before_any_validation(blobs, tmp_path, capsys):
    peer = theirs("Wav2Vec2", "ForPreTraining", tmp_path / "hf")
    peer.quantizer.weight_proj.bias.data.view(2, 320)[:, :8] = 1e3  # 16 of the 640 codes are left
    peer.save_pretrained(tmp_path / "hf")
    rows = metrics(train("pretrain_ssl", blobs, tmp_path / "run", f"--init {tmp_path}/hf --steps 4 --log-every 1"))
    assert 4 < rows[1]["perplexity"] < 16 and "val_loss" not in rows[1]
    messages = capsys.readouterr().err
    assert "collapsed at step 2" in messages and "collapsed at step 1" not in messages  # that is in the warm-up


@pytest.mark.slow
def test_pretraining_needs_no_validation(corpus, tmp_path):
    preprocess.main([str(corpus / "speech.csv"), "--val-fraction", "0", "--out", str(tmp_path / "speech")])
    assert (train("pretrain_ssl", tmp_path, tmp_path / "run", "--steps 1") / "best.pt").exists()


def test_a_collapsed_model_is_never_best(blobs, tmp_path, capsys):
    peer = theirs("Wav2Vec2", "ForPreTraining", tmp_path / "hf")
    peer.quantizer.weight_proj.bias.data[::320] = 1e4
    peer.save_pretrained(tmp_path / "hf")
    train("pretrain_ssl", blobs, tmp_path / "run", f"--init {tmp_path}/hf --steps 2")
    messages = capsys.readouterr().err
    assert "made new: nothing" in messages and "collapsed" in messages and not (tmp_path / "run/best.pt").exists()
    assert "val_loss" not in runs.read_results([tmp_path / "run"])[0].figures


@pytest.mark.slow
def test_bestrq_learns_and_fine_tunes(blobs, tmp_path):
    last = metrics(train("pretrain_ssl", blobs, tmp_path / "a", "--objective bestrq --steps 60 --overfit"))[-1]
    assert last["val_accuracy"] > 1.5 * last["val_chance"] and not last["val_collapsed"]
    tuned = weights(train("train_ctc", blobs, tmp_path / "b", f"--init {tmp_path}/a --steps 1 --lr 1e-9"))
    pretrained = {key: w for key, w in weights(tmp_path / "a", "best.pt").items() if key.startswith("encoder.")}
    torch.testing.assert_close({key: tuned[key] for key in pretrained}, pretrained)


def test_bestrq_hides_the_masked_frames_and_takes_its_labels_from_them():
    torch.manual_seed(0)
    model, seen = pretrain_ssl.BestRq(models.build_encoder("conformer-tiny"), groups=2, codes=64), []
    model.predict.register_forward_hook(lambda _, inputs, logits: seen.append(logits))
    masked, features = (torch.arange(10) // 3 == 1)[None], torch.randn(1, 40, 80)
    changed = torch.where(masked.repeat_interleave(4, 1)[..., None], -features, features)
    usages = []
    for x in features, changed:
        torch.manual_seed(1)
        usages.append(model(x, torch.tensor([40]), masked)["usage"])
    assert seen[0].equal(seen[1]) and not usages[0].equal(usages[1])


@pytest.mark.slow
def test_the_contrastive_objective_learns_on_a_conformer_and_goes_on_from_its_checkpoint(blobs, tmp_path, capsys):
    flags = "--objective wav2vec2 --model conformer-tiny --steps 50 --overfit"
    last = metrics(train("pretrain_ssl", blobs, tmp_path / "a", flags))[-1]
    assert last["val_accuracy"] > 3 * last["val_chance"] and not last["val_collapsed"]
    train("pretrain_ssl", blobs, tmp_path / "b", f"--init {tmp_path}/a --steps 1")
    assert "made new: nothing" in capsys.readouterr().err


def test_learned_bands_learn_through_the_context_and_not_through_their_targets():
    encoder = models.build_encoder("conformer-lean-waveform")
    x, lengths = encoder.features(torch.randn(2, 8000), torch.tensor([8000, 6000]))
    assert x.requires_grad and not pretrain_ssl.stacked_mels(encoder, x, lengths).requires_grad


@pytest.mark.slow
def test_no_flag_means_the_contrastive_objective_and_a_run_keeps_its_objective(blobs, tmp_path, capsys):
    def spec(out, flags):
        return checkpoints.load_checkpoint(train("pretrain_ssl", blobs, tmp_path / out, flags) / "last.pt")["spec"]

    assert spec("a", "--steps 1")["objective"] == "wav2vec2" and "unlikely" not in capsys.readouterr().err
    assert spec("c", "--objective bestrq --steps 1") == spec("c", "--steps 2")
    started = spec("b", "--model wav2vec2-tiny --steps 1")
    assert started["encoder"]["kind"] == "wav2vec2" and "unlikely" in capsys.readouterr().err
    assert spec("b", "--steps 2") == started
