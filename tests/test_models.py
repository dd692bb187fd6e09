import pytest
import torch
from helpers import ROOT, metrics, train

from nanoaudio import infer, models, preprocess
from nanoaudio.inference import loading


@pytest.mark.slow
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


def test_learned_bands_start_in_order_of_pitch_and_ignore_the_phase():
    t = torch.arange(8_000) / 16_000
    tones = torch.sin(2 * torch.pi * torch.tensor([330, 1_030, 4_130])[:, None] * t)
    log_energy = models.LearnedBands(64, anchored=False)(tones, torch.full([3], 8_000))[0][:, 3:-3]
    loudest, bands = log_energy.max(2)
    assert (bands.diff(dim=0) > 10).all() and loudest.std(1).max() < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["wav2letter-residual", "wav2letter-residual-waveform"])
def test_a_residual_wav2letter_learns_a_batch(preset, blobs, tmp_path):
    train("train_ctc", blobs, tmp_path, f"--model {preset} --overfit --steps 70 --precision fp32")
    assert metrics(tmp_path)[-1]["val_cer"] < 0.2


@pytest.mark.parametrize("frozen_layers, frame_seconds", [(0, 0.01), (2, 0.04)])
def test_time_masks_have_one_width_in_seconds(frozen_layers, frame_seconds):
    torch.manual_seed(0)
    encoder = models.build_encoder("conformer-tiny")
    encoder.freeze(frozen_layers)
    masked = encoder.mask(torch.zeros(50, 2000, 6), torch.full([50], 2000), 0.02, 0)[1]
    n_spans = (masked[:, 1:] & ~masked[:, :-1]).sum()
    assert masked.sum() / n_spans * frame_seconds == pytest.approx(0.085, abs=0.02)


def test_a_new_encoder_needs_one_class_and_one_preset(blobs, tmp_path, forget_the_hacks):
    """The example of docs/hacking.md, as it stands there."""
    example = (ROOT / "docs/hacking.md").read_text().split("## Add an encoder")[1].split("```python")[1].split("```")[0]
    namespace = dict(vars(models))
    exec(example, namespace)
    train("train_ctc", blobs, tmp_path, "--model lstm-tiny --steps 12 --log-every 1 --overfit")
    assert metrics(tmp_path)[-1]["loss"] < metrics(tmp_path)[0]["loss"]
    assert type(infer.load(tmp_path).network.encoder) is namespace["Lstm"]


def test_unknown_kinds_are_named():
    with pytest.raises(preprocess.InputError, match="kind 'mamba' is unknown"):
        models.build_encoder({"kind": "mamba"})
    with pytest.raises(preprocess.InputError, match="class, Singer, is unknown"):
        loading.restore_model({"spec": {"task": "sing", "network": "Singer", "encoder": "conformer-tiny"}})


@torch.no_grad()
def test_layer_drop_skips_blocks_only_in_training():
    torch.manual_seed(0)
    encoder = models.build_encoder("wav2vec2-tiny")
    clip = preprocess.pad([torch.randn(4_000)])
    whole = encoder.eval()(*clip)[0]
    encoder.layer_drop = 0.5
    outputs = [encoder.train()(*clip)[0] for _ in range(8)]
    assert len({float(output.sum()) for output in outputs}) > 2
    assert torch.equal(encoder.eval()(*clip)[0], whole)
    encoder.layer_drop = 0
    torch.testing.assert_close(encoder.train()(*clip)[0], whole, atol=1e-4, rtol=0)


def test_a_head_keeps_the_strongest_components():
    head = models.ConvHead.over(models.build_encoder("conformer-tiny"), [1], layers=1, components=4)
    signal = torch.randn(1, 2000, 4) @ torch.randn(4, 128)
    x = signal + 0.1 * torch.randn_like(signal)
    head.calibrate([(x, torch.tensor([2000]))])
    kept = x[0] @ head.components
    residual = signal[0] - kept @ torch.linalg.lstsq(kept, signal[0]).solution
    assert residual.norm() < 0.05 * signal.norm()
