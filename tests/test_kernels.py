"""Each fast kernel against plain float64 torch, forward and backward, on every shape that a preset uses."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from nanoaudio import checkpoints, models, preprocess, train_diffusion
from nanoaudio.nn import convolutions, kernels

with checkpoints.uninitialised():
    NETWORKS = [models.build_encoder(name) for name in models.PRESETS]
    for size in train_diffusion.DENOISERS.values():
        NETWORKS.append(models.PositionalConv(size["dim"], size["kernel"], size["groups"]))


def convolutions_of_every_preset():
    """The distinct shapes: in, out, kernel, stride, padding and groups, by the class that holds them."""
    shapes = {"plain": set(), "strided": set(), "positional": set()}
    for conv in (module for network in NETWORKS for module in network.modules() if isinstance(module, nn.Conv1d)):
        kind = "plain"
        if isinstance(conv, convolutions.StridedConv):
            kind = "strided"
        elif nn.utils.parametrize.is_parametrized(conv):
            kind = "positional"
        shape = conv.in_channels, conv.out_channels, *conv.kernel_size, *conv.stride, *conv.padding, 1, conv.groups
        shapes[kind].add(shape)
    return {kind: sorted(found) for kind, found in shapes.items()}


def linear_layers_of_every_preset():
    layers = (module for network in NETWORKS for module in network.modules() if isinstance(module, nn.Linear))
    return sorted({(layer.in_features, layer.out_features) for layer in layers})


SHAPES = convolutions_of_every_preset()


def assert_agrees(fast, plain, module, x):
    """Compare the output, and the gradients of the input and of every parameter."""
    results = []
    for function, dtype in (plain, torch.float64), (fast, torch.float32):
        copied, leaf = copy.deepcopy(module).to(dtype), x.to(dtype).clone().requires_grad_()
        y = function(copied, leaf)
        upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
        results.append([y, *torch.autograd.grad(y, [leaf, *copied.parameters()], upstream)])
    for exact, got in zip(*results, strict=True):
        assert got.shape == exact.shape
        assert (got - exact).abs().max() <= 1e-4 * exact.abs().max()


def plain_convolution(conv, x):
    return nn.Conv1d.forward(conv, x.mT).mT


def input_for(conv, n_clips, n_outputs):
    torch.manual_seed(0)
    n_frames = max(1, (n_outputs - 1) * conv.stride[0] + conv.kernel_size[0] - 2 * conv.padding[0])
    return torch.randn(n_clips, n_frames, conv.in_channels)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES["plain"] + SHAPES["positional"][:2] + [(250, 500, 32, 1, 16)], ids=str)
def test_convolve(shape):
    conv = nn.Conv1d(*shape)
    for n_clips, n_outputs in (1, 6), (3, 29):
        assert_agrees(convolutions.convolve, plain_convolution, conv, input_for(conv, n_clips, n_outputs))


@pytest.mark.parametrize("has_onednn", [True, False])
@pytest.mark.parametrize("n_outputs", [1, 128, 129, 300])
def test_depthwise_gradients_over_several_stretches(n_outputs, has_onednn, monkeypatch):
    conv = nn.Conv1d(20, 20, 15, padding=7, groups=20)
    if not has_onednn:  # torch would run a convolution for each channel
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
        monkeypatch.delattr(F, "conv2d")
    assert_agrees(convolutions.convolve, plain_convolution, conv, input_for(conv, 5, n_outputs))


def test_casting_together_passes_gradients_to_what_learns():
    used, unused, frozen = torch.randn(3, requires_grad=True), torch.randn(2, requires_grad=True), torch.randn(3)
    halves = kernels.cast_together([used, unused, frozen], torch.bfloat16)
    assert halves[0].equal(used.bfloat16()) and not halves[2].requires_grad
    (halves[0] * halves[2]).sum().backward()
    assert used.grad.equal(frozen.bfloat16().float()) and unused.grad is None


@pytest.mark.parametrize("shape", SHAPES["strided"], ids=str)
def test_strided_convolution(shape):
    conv = convolutions.StridedConv(*shape)
    assert_agrees(lambda conv, x: conv(x), plain_convolution, conv, input_for(conv, 2, 17))


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES["positional"], ids=str)
def test_convolving_by_fft(shape):
    conv = nn.Conv1d(*shape)
    x = input_for(conv, 1, conv.kernel_size[0] // 2 + 3)
    assert_agrees(convolutions.convolve_wide, lambda conv, x: plain_convolution(conv, x)[:, : x.shape[1]], conv, x)


@pytest.mark.slow
@pytest.mark.parametrize("preset", [name for name in models.PRESETS if name.startswith("wav2vec2")])
def test_waveform_convolutions_in_pieces_and_their_group_norm(preset, monkeypatch):
    torch.manual_seed(0)
    front = models.build_encoder(preset, layers=0, position_kernel=2).front
    monkeypatch.setattr(convolutions, "_PIECE_SIZE", 1)

    def plain(front, x):
        for i, conv in enumerate(front.convs):
            x = plain_convolution(conv, x)
            if front.norm == "layer":
                x = front.norms[i](x)
            elif i == 0:
                x = F.group_norm(x.mT, x.shape[2], front.norms[0].weight, front.norms[0].bias).mT
            x = F.gelu(x)
        return x

    assert_agrees(lambda front, x: front(x, torch.tensor([4_000])), plain, front, torch.randn(1, 4_000, 1))


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("shape", linear_layers_of_every_preset(), ids=str)
def test_multiplying_through_onednn(shape):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(*shape))
    kernels.multiply_through_onednn(network)
    (layer,) = network
    assert isinstance(layer, kernels.OnednnLinear)
    assert_agrees(lambda layer, x: layer(x), nn.Linear.forward, layer, torch.randn(2, 7, shape[0]))


def test_depthwise_convolutions_stay_in_fp32_on_a_cpu():
    conv = nn.Conv1d(144, 144, 31, padding=15, groups=144)
    with torch.autocast("cpu", torch.bfloat16):
        assert_agrees(convolutions.convolve, plain_convolution, conv, input_for(conv, 2, 40))


@pytest.mark.parametrize("mask_kind", ["none hidden", "padding", "bias"])
def test_attention_in_bf16(mask_kind, monkeypatch):
    torch.manual_seed(0)
    qkv = torch.randn(3, 2, 4, 19, 36, dtype=torch.float64, requires_grad=True)
    upstream = torch.randn(2, 4, 19, 36)
    mask = torch.arange(19) < torch.tensor([19, 19 if mask_kind == "none hidden" else 7]).view(2, 1, 1, 1)
    if mask_kind == "bias":
        mask = torch.where(mask, torch.randn(4, 19, 19), -torch.inf)

    exact = F.scaled_dot_product_attention(*qkv, mask.double() if mask_kind == "bias" else mask)
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    with torch.autocast("cpu", torch.bfloat16):
        fast = kernels.attention(*qkv.float(), mask)
    gradients = [torch.autograd.grad((y * upstream).sum(), qkv)[0] for y in (exact, fast)]
    for expected, got in (exact, fast), gradients:
        assert (got - expected).norm() < 0.02 * expected.norm()


def test_bf16_attention_is_not_harmed_by_what_all_keys_share():
    q, k, v = torch.randn(3, 1, 2, 30, 64, generator=torch.Generator().manual_seed(0))
    k = k + 100
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double())
    with torch.autocast("cpu", torch.bfloat16):
        fast = kernels.attention(q, k, v, torch.ones(30, dtype=torch.bool))
    assert (fast - exact).norm() < 0.02 * exact.norm()


@pytest.mark.slow
@pytest.mark.parametrize("n_frames", [1, 9, 10, 11, 40])
@pytest.mark.parametrize("left", [0, 6, 9])
def test_a_bias_by_distance(n_frames, left):
    by_distance = torch.randn(2, 3, n_frames, 10, generator=torch.Generator().manual_seed(0), requires_grad=True)
    valid = torch.arange(n_frames) < torch.tensor([[n_frames], [1 + n_frames // 2]])
    plain = torch.empty(2, 3, n_frames, n_frames)
    for query in range(n_frames):
        for key in range(n_frames):
            plain[..., query, key] = by_distance[..., query, min(9, max(0, key - query + left))]
    plain = plain.masked_fill(~valid[:, None, None], -torch.inf)
    for on_a_cpu in True, False:  # each has its own way
        with patch.object(kernels, "on_plain_cpu", return_value=on_a_cpu):
            weights = [
                bias.softmax(3) for bias in (kernels.relative_bias(by_distance, torch.eye(10), left, valid), plain)
            ]
        torch.testing.assert_close(*weights)
        gradients = [torch.autograd.grad(each.square().sum(), by_distance, retain_graph=True) for each in weights]
        torch.testing.assert_close(*gradients)


def test_what_follows_from_frozen_weights_follows_their_change():
    conv = convolutions.StridedConv(4, 4, 3, 2, bias=False).requires_grad_(False)
    x = torch.randn(1, 9, 4)
    before = conv(x)
    conv.weight *= 2
    torch.testing.assert_close(conv(x), 2 * before)


@given(st.integers(1, 10**6), st.integers(1, 32))
def test_sizes_are_rounded_up_by_little(size, multiple):
    rounded = kernels.round_up(size, multiple)
    assert rounded % multiple == 0
    assert size <= rounded <= 1.125 * (size + multiple)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["conformer-tiny", "wav2vec2-tiny", "wav2letter-tiny", "musicnn-tiny"])
def test_padding_to_few_shapes_changes_nothing(preset):
    torch.manual_seed(0)
    encoder = models.build_encoder(preset)
    x, lengths = encoder.lower(*preprocess.pad([torch.randn(25_000 - 700 * i) for i in range(17)]))
    shapes = []
    stem = encoder.stem
    encoder.stem = lambda x, *others: shapes.append(x.shape) or stem(x, *others)
    padded, n_frames = encoder.upper(x, lengths)
    with torch.no_grad():
        plain, _ = encoder.upper(x, lengths)
    assert [shape[0] for shape in shapes] == [18 if encoder.blocks else 17, 17]
    valid = models.valid_mask(plain[-1], n_frames)
    torch.testing.assert_close(padded[-1][valid], plain[-1][valid], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_compiled_block_serves_every_length():
    graphs = []
    block = models.ConformerBlock(16, 2, 24, 5)
    block.compile(dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for n_clips, n_frames in (3, 20), (17, 31):
        x, valid = torch.randn(n_clips, n_frames, 16), torch.ones(n_clips, n_frames, dtype=torch.bool)
        inputs = x, valid, models.distance_bias(valid, 2)
        with torch.no_grad():  # validating must not use up torch's few versions
            plain = block.apply_to(*inputs)
        torch.testing.assert_close(block.apply_to(*inputs), plain)
    assert len(graphs) == 1
