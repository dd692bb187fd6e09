"""These need a GPU, which the other tests hide: CUDA_VISIBLE_DEVICES=0 pytest tests/test_cuda.py"""

import math

import pytest
import torch
from helpers import SCRIPTS, beeps, metrics, train

from nanoaudio import infer, models, preprocess
from nanoaudio.nn import spectra

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("preset", ["conformer-tiny", "wav2letter-tiny", "wav2vec2-base", "musicnn-tiny"])
@torch.no_grad()
def test_encoders_agree_with_the_cpu(preset):
    torch.manual_seed(0)
    encoder, clips = models.build_encoder(preset).eval(), [0.1 * torch.randn(n) for n in (20_000, 7_000)]
    expected, lengths = encoder(*preprocess.pad(clips))
    valid = models.valid_mask(expected, lengths)
    frames = encoder.cuda()(*preprocess.pad(clips, "cuda"))[0].cpu()
    assert (frames - expected)[valid].norm() < 0.01 * expected[valid].norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("script", SCRIPTS)
def test_every_script_learns_resumes_and_moves_to_a_cpu(script, precision, blobs, tmp_path):
    flags = f"--overfit --log-every 10 --precision {precision} --device"
    rows = metrics(train(script, blobs, tmp_path, f"{flags} cuda --steps 60"))
    assert rows[-1]["loss"] < 0.95 * rows[1]["loss"] and rows[-1]["skipped"] < 15
    train(script, blobs, tmp_path, f"{flags} cuda --steps 62")
    assert metrics(train(script, blobs, tmp_path, f"{flags} cpu --precision fp32 --steps 63"))[-1]["step"] == 63
    if script != "pretrain_ssl":
        texts = [infer.load(tmp_path, "cuda", precision=p).transcribe(beeps("ab cd")) for p in ("fp32", precision)]
        assert texts[0] == infer.load(tmp_path, "cpu").transcribe(beeps("ab cd"))
        assert preprocess.error_rates(texts[:1], texts[1:])["cer"] <= 0.25


@pytest.mark.parametrize("flags", ["--optimizer muon", "--recompute --accumulate 2", "--compile"])
def test_a_recogniser_overfits(flags, blobs, tmp_path):
    train("train_ctc", blobs, tmp_path, f"--device cuda --overfit --steps 150 {flags}")
    assert metrics(tmp_path)[-1]["val_wer"] == 0


def test_augmentation_runs(blobs, tmp_path):
    flags = "--device cuda --precision fp32 --steps 20 --shuffle 1 --distort 1 --consistency 0.2 --dropout 0.1"
    last = metrics(train("train_ctc", blobs, tmp_path, flags))[-1]
    assert math.isfinite(last["loss"]) and not last["skipped"]


def test_fine_tuning_through_the_cache(blobs, tmp_path):
    train("pretrain_ssl", blobs, tmp_path / "a", "--device cuda --objective bestrq --steps 20")
    flags = f"--device cuda --init {tmp_path}/a --freeze-layers 1 --overfit --steps 250"
    assert metrics(train("train_ctc", blobs, tmp_path / "b", flags))[-1]["val_wer"] == 0


def test_lora_overfits(blobs, tmp_path):
    train("train_ctc", blobs, tmp_path / "a", "--device cuda --steps 100")
    flags = f"--device cuda --init {tmp_path}/a --lora 8 --lora-lr 0.01 --overfit --steps 250"
    assert metrics(train("train_ctc", blobs, tmp_path / "b", flags))[-1]["val_wer"] == 0


def test_the_filterbank_of_narrow_band_audio_agrees_with_the_cpu():
    spectrum = torch.fft.rfft(0.1 * torch.randn(32_000, generator=torch.Generator().manual_seed(0)))
    spectrum[len(spectrum) // 2 :] *= 1e-4
    audio = torch.fft.irfft(spectrum)
    expected, _ = spectra.KaldiLogMel(80)(*preprocess.pad([audio]))
    found, _ = spectra.KaldiLogMel(80).cuda()(*preprocess.pad([audio], "cuda"))
    assert (found.cpu() - expected).abs().max() < 0.05
