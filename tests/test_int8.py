"""int8 gives what floats give, or is not used."""

import copy
import gc
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, beeps, needs_int8
from torch import nn

from nanoaudio import checkpoints, infer, models, preprocess
from nanoaudio.nn import hardware, int8, int8_product, precisions
from nanoaudio.nn.int8_product import Channels, Product, Quantised

pytestmark = needs_int8
SIZES = dict(kind="conformer", dim=256, layers=2, heads=4, hidden=256, kernel=3, planes=4)


def relative_error(rough, exact):
    return float((rough - exact).norm() / (exact - exact.mean(-2, keepdim=True)).norm())


def product_for(layer, sample):
    return Product(Quantised.of(layer.weight, layer.bias, Channels.of(sample), int8_product.top_level()))


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("shape", [(512, 768), (768, 3072), (4096, 1024), (1280, 5120)], ids=str)
def test_products(shape):
    torch.manual_seed(0)
    layer = nn.Linear(*shape)
    layer.weight[0] = 0.03  # with loud frames, the largest sums that there can be
    x = F.gelu(torch.randn(2, 5, shape[0])) * torch.logspace(-0.5, 2, 5)[:, None]
    x[0, 4, 1:] = 100
    exact = F.linear(x.double(), layer.weight.double(), layer.bias.double())
    rough = product_for(layer, F.gelu(torch.randn(200, shape[0])))(x)
    assert ((rough - exact).norm(dim=2) < 0.03 * exact.norm(dim=2)).all()


@torch.no_grad()
def test_a_few_huge_channels_do_not_drown_the_rest():
    torch.manual_seed(0)
    layer = nn.Linear(512, 512)
    x = torch.randn(400, 512)
    x[:, :4] = 1000 * x[:, :4] + 5000
    layer.weight[:, :4] /= 1000
    assert relative_error(product_for(layer, x[:200])(x[200:]), layer(x[200:])) < 0.03


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    return models.build_encoder(SIZES).requires_grad_(False).eval()


def frames_of(encoder):
    speech = preprocess.read_audio(ROOT / "data/embedded/speech/test.opus")[500_000:540_000]
    return encoder(*preprocess.pad([torch.tensor(speech)]))[0]


@pytest.mark.slow
def test_a_layer_that_takes_small_differences_stays_in_floats(encoder, monkeypatch):
    tolerance = int8.ENCODER_TOLERANCE
    monkeypatch.setattr(int8, "ENCODER_TOLERANCE", math.inf)  # or that check would cover for the layer's own
    first, _, second = encoder.blocks[0].before
    first.weight[1::2] = 1.001 * first.weight[::2]
    first.bias[1::2] = first.bias[::2]
    second.weight[:, 1::2] = -second.weight[:, ::2]
    second.weight *= 1000
    exact = frames_of(encoder)
    n_changed, n_large = int8.quantise(encoder)
    assert encoder.blocks[0].before[2] is second
    assert n_large / 2 < n_changed < n_large
    assert relative_error(frames_of(encoder), exact) < tolerance


@pytest.mark.slow
def test_layers_go_back_to_floats_until_the_whole_encoder_passes(encoder, monkeypatch):
    assert int8.quantise(copy.deepcopy(encoder)) == (16, 16)
    monkeypatch.setattr(int8, "ENCODER_TOLERANCE", 1e-9)
    assert int8.quantise(encoder) == (0, 16)


@pytest.mark.slow
def test_the_result_is_cached_by_the_weights_and_mended(encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("NANOAUDIO_CACHE", str(tmp_path))
    monkeypatch.setattr(int8, "CACHED_FROM_WEIGHTS", 0)
    prepared, prepare = [], int8._prepare
    monkeypatch.setattr(int8, "_prepare", lambda *arguments: prepared.append(1) or prepare(*arguments))

    def quantised_frames():
        int8.quantise(twin := copy.deepcopy(encoder))
        return frames_of(twin)

    first = quantised_frames()
    assert torch.equal(quantised_frames(), first)
    assert len(prepared) == 1
    (file,) = tmp_path.glob("int8/*.pt")
    file.write_bytes(file.read_bytes()[:9999])
    assert torch.equal(quantised_frames(), first)
    encoder.blocks[1].project.weight[3, 3] += 1
    assert not torch.equal(quantised_frames(), first)


@pytest.mark.slow
def test_a_clip_gives_the_same_whatever_it_is_given_with(encoder, tmp_path):
    network = models.CTC(encoder, preprocess.Vocab(["", " ", "a", "b"]))
    checkpoints.write(tmp_path / "best.pt", {"spec": network.spec, "weights": network.state_dict(), "clip_seconds": 2})
    model = infer.load(tmp_path, precision="int8")
    clips = [beeps("ab cd " * n) for n in (1, 3, 2)]
    with hardware.using_threads(2):
        together = model.emissions(clips)
        for clip, emissions in zip(clips, together, strict=True):
            assert (model.emissions([clip])[0].log_p == emissions.log_p).all()


def test_a_torch_without_the_private_operators_computes_in_floats(monkeypatch):
    for space in "onednn", "mkldnn", "quantized":
        monkeypatch.setattr(torch.ops, space, object())
    monkeypatch.setattr(hardware, "cpu_name", lambda: "AMD")
    monkeypatch.setattr(hardware, "cpu_has", lambda *_: True)
    monkeypatch.setattr(int8_product, "top_level", int8_product.top_level.__wrapped__)
    monkeypatch.setattr(int8_product, "is_available", int8_product.is_available.__wrapped__)
    network = models.CTC(models.build_encoder("conformer-large", layers=1), preprocess.Vocab(["", "a"])).eval()
    batch = preprocess.pad([torch.randn(8000)])
    expected, _ = network(*batch)
    assert precisions.for_applying(torch.device("cpu"), width=1024) != "int8"
    precisions.apply(network, torch.device("cpu"), "fp32")
    torch.testing.assert_close(network(*batch)[0], expected)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it reads Linux's list of mapped files")
def test_an_encoder_in_int8_lets_go_of_the_file_of_its_floats(tmp_path):
    encoder = models.build_encoder("conformer-medium", layers=1, hidden=256).eval().requires_grad_(False)
    torch.save(encoder.state_dict(), tmp_path / "floats.pt")
    encoder.load_state_dict(torch.load(tmp_path / "floats.pt", mmap=True), assign=True)
    assert "floats.pt" in Path("/proc/self/maps").read_text()
    int8.quantise(encoder)
    gc.collect()
    assert "floats.pt" not in Path("/proc/self/maps").read_text()
