"""Each fast kernel against plain float64 torch, forward and backward, on every shape that a preset uses."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nanoaudio import kernels, models, train_diffusion


def convolutions_of_every_preset():
    """The distinct shapes: in, out, kernel, stride, padding and groups, by the class that holds them."""
    with models.uninitialised():
        networks = [models.build_encoder(name) for name in models.PRESETS]
        for size in train_diffusion.DENOISERS.values():
            networks.append(models.PositionalConv(size["dim"], size["kernel"], size["groups"]))
    shapes = {"plain": set(), "strided": set(), "positional": set()}
    for conv in (module for network in networks for module in network.modules() if isinstance(module, nn.Conv1d)):
        kind = "plain"
        if isinstance(conv, kernels.StridedConv):
            kind = "strided"
        elif nn.utils.parametrize.is_parametrized(conv):
            kind = "positional"
        shape = conv.in_channels, conv.out_channels, *conv.kernel_size, *conv.stride, *conv.padding, 1, conv.groups
        shapes[kind].add(shape)
    return {kind: sorted(found) for kind, found in shapes.items()}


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


@pytest.mark.parametrize("shape", SHAPES["plain"] + SHAPES["positional"][:2] + [(250, 500, 32, 1, 16)], ids=str)
def test_convolve(shape):
    conv = nn.Conv1d(*shape)
    for n_clips, n_outputs in (1, 6), (3, 29):
        assert_agrees(kernels.convolve, plain_convolution, conv, input_for(conv, n_clips, n_outputs))


@pytest.mark.parametrize("shape", SHAPES["strided"], ids=str)
def test_strided_convolution(shape):
    conv = kernels.StridedConv(*shape)
    assert_agrees(lambda conv, x: conv(x), plain_convolution, conv, input_for(conv, 2, 17))


@pytest.mark.parametrize("shape", SHAPES["positional"], ids=str)
def test_convolving_by_fft(shape):
    conv = nn.Conv1d(*shape)
    x = input_for(conv, 1, conv.kernel_size[0] // 2 + 3)
    assert_agrees(kernels.convolve_wide, lambda conv, x: plain_convolution(conv, x)[:, : x.shape[1]], conv, x)


@pytest.mark.parametrize("preset", [name for name in models.PRESETS if name.startswith("wav2vec2")])
def test_waveform_convolutions_in_pieces_and_their_group_norm(preset, monkeypatch):
    torch.manual_seed(0)
    front = models.build_encoder(preset, layers=0, position_kernel=2).front
    monkeypatch.setattr(kernels, "_PIECE_SIZE", 1)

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
