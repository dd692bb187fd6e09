"""The CUDA branches, on a CPU. test_pretended_gpu.py runs this file in a process of its own."""

import copy
import math

import pretend_gpu
import pytest
import torch
from foreign import theirs
from helpers import SCRIPTS, beeps, metrics, train, weights
from pretend_gpu import pretended_gpu

from nanoaudio import infer, models, preprocess, train_ctc
from nanoaudio.nn import convolutions, hardware
from nanoaudio.training import feature_cache, muon

T4 = {"name": "T4", "capability": (7, 5)}
A100 = {"name": "A100", "capability": (8, 0)}
QUICK = "--device cuda --nonspeech-seconds 0 --steps 2 --language-model false"


@pytest.fixture(autouse=True)
def fresh_answers():
    yield
    hardware.cuda_works.cache_clear()


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-3), ("fp16", 0.1)])
@pytest.mark.parametrize("preset", ["conformer-lean", "wav2letter-residual", "wav2vec2-tiny"])
def test_frames_and_gradients_are_those_of_the_cpu(preset, precision, tolerance):
    sizes = {"wav2letter-residual": {"width": 8, "dim": 8}, "wav2vec2-tiny": {"layers": 1, "position_kernel": 64}}
    encoder = models.build_encoder(preset, **sizes.get(preset, {"layers": 1}))
    clips = [torch.tensor(beeps(text)) for text in ("ab cd", "bad", "dac a")]

    def results(encoder, device, precision):
        with hardware.autocast(torch.device(device), precision):
            frames, lengths = encoder.to(device)(*preprocess.pad(clips, device))
        frames = frames.float() * models.valid_mask(frames, lengths)[..., None]
        (frames * torch.arange(encoder.dim, device=device).sin()).sum().backward()
        return frames.detach().cpu(), torch.cat([weight.grad.cpu().flatten() for weight in encoder.parameters()])

    expected = results(copy.deepcopy(encoder), "cpu", "fp32")
    with pretended_gpu(**T4):
        found = results(encoder, "cuda", precision)
    for exact, got in zip(expected, found, strict=True):
        assert (got - exact).norm() < tolerance * exact.norm()


def test_a_block_converts_its_weights_at_once_and_stays_in_half_precision():
    block = models.ConformerBlock(16, 2, 24, 5)
    with pretended_gpu(**A100) as seen, torch.autocast("cuda", torch.bfloat16):
        x, valid = torch.randn(2, 8, 16).bfloat16().cuda(), torch.ones(2, 8, dtype=torch.bool).cuda()
        bias = models.distance_bias(valid, 2)
        block.cuda()
        seen.clear()
        assert block.apply_to(x, valid, bias).dtype == torch.bfloat16
    assert seen["aten._foreach_copy_.default"] == 1
    assert seen["aten._to_copy.default"] <= 6  # the pretended attention's


def test_batches_of_like_size_share_their_convolutions_plans():
    conv = torch.nn.Conv1d(4, 4, 3, padding=1)
    with pretended_gpu(**A100):
        conv.cuda()
        pretend_gpu.planned.clear()
        for n_clips in range(10, 40):
            convolutions.convolve(conv, torch.zeros(n_clips, 2000 // n_clips, 4).cuda())
    assert len(pretend_gpu.planned) <= 2


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_script_trains_and_its_model_is_applied(script, blobs, tmp_path):
    with pretended_gpu(**T4):
        train(script, blobs, tmp_path, "--device cuda --precision fp32 --steps 3")
        if script != "pretrain_ssl":
            text = infer.load(tmp_path, "cuda").transcribe(beeps("ab cd"))
    assert math.isfinite(metrics(tmp_path)[-1]["loss"])
    if script == "train_ctc":
        assert text == infer.load(tmp_path, "cpu").transcribe(beeps("ab cd"))


def test_a_step_waits_only_in_the_ctc_loss_and_still_skips_what_is_not_finite(blobs, tmp_path, monkeypatch):
    waits, heads = [], []

    def ctc(log_probs, *_, **__):
        return log_probs.square().sum() * (math.nan if len(waits) == 2 else 1)

    def batches(run, step, their_batches=models.Run.batches):
        waits.append(seen["wait"])
        heads.append(run._model.head.weight.inner.clone())
        return their_batches(run, step)

    monkeypatch.setattr(models, "summed_ctc", ctc)
    monkeypatch.setattr(train_ctc, "is_early", lambda *_: False)  # saving waits
    monkeypatch.setattr(models.Run, "batches", batches)
    with pretended_gpu(**A100) as seen:
        train("train_ctc", blobs, tmp_path, f"{QUICK} --sizes layers=1,dim=16 --steps 4 --val-every 4")
    assert len(set(waits)) == 1
    assert [a.equal(b) for a, b in zip(heads, heads[1:], strict=False)] == [False, True, False]
    assert metrics(tmp_path)[-1]["skipped"] == 1 and math.isfinite(metrics(tmp_path)[-1]["loss"])


@pytest.mark.parametrize("card, dtype", [(T4, torch.float32), (A100, torch.bfloat16)])
def test_muon_uses_bf16_only_where_it_is_not_emulated(card, dtype, monkeypatch):
    used = set()
    monkeypatch.setattr(torch, "baddbmm", lambda gram, *_, **__: used.add(gram.dtype) or gram)
    with pretended_gpu(**card):
        muon.orthogonalise(torch.randn(1, 4, 4).cuda())
    assert used == {dtype}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    theirs("Wav2Vec2Bert", "Model", folder := tmp_path_factory.mktemp("release"))
    return folder


@pytest.mark.parametrize("card", [T4, A100], ids=["fp16", "bf16"])
def test_the_readmes_job(card, release, blobs, tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "ON_DISK_FROM_PARAMETERS", 0)
    monkeypatch.setattr(train_ctc, "CALIBRATION_CLIPS", 4)
    monkeypatch.setattr(models.ConvHead, "SIZES", dict(components=16, dim=32, hidden=32, kernel=3, pool=2))
    monkeypatch.setattr(torch.amp.GradScaler.__init__, "__defaults__", ("cuda", 1.0, 2.0, 0.5, 2000, True))
    with pretended_gpu(**card):
        head = train("train_ctc", blobs, tmp_path / "head", f"{QUICK} --init {release}")
        adapted = train("train_ctc", blobs, tmp_path / "adapted", f"{QUICK} --init {head} --lora 2 --recompute")
        first, second, third = (infer.load(run) for run in (head, head / "last.pt", adapted / "last.pt"))
        assert first.network.encoder.base is second.network.encoder.base is not third.network.encoder.base
        assert third.score(blobs / "speech")["clips"]
    key = "encoder.base.blocks.0.expand.weight"
    assert not weights(adapted)[key].equal(weights(head)[key])


def test_a_card_that_the_weights_do_not_fit_is_passed_over(blobs, tmp_path, capsys):
    with pretended_gpu(**T4, gigabytes=1.001):
        train("train_ctc", blobs, tmp_path, f"{QUICK} --device auto")
        assert infer.load(tmp_path).device.type == "cpu"
    assert capsys.readouterr().err.count("has no room") == 2
