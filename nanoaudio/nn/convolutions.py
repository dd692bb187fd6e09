"""Faster ways to convolve. tests/test_kernels.py compares each with the obvious version, in float64.

Sequences are (B, T, D): clips, frames, channels.
"""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanoaudio.nn import kernels
from nanoaudio.nn.kernels import on_plain_cpu, round_up

_FFT_FROM_KERNEL = {"cpu": 32, "cuda": 64}  # narrower convolutions are faster done directly
_WIDEST_KERNEL = 128  # oneDNN writes code for every tap
_PIECE_SIZE = 50_000  # output frames times channels of a stack of convolutions that fit a CPU's cache
_MIN_PIECE_FRAMES = 10  # in shorter pieces, the overlap costs more than the cache saves

_DERIVED: WeakKeyDictionary[nn.Module, tuple[Any, Tensor]] = WeakKeyDictionary()


def _derived(layer: nn.Module, compute: Callable[[], Tensor]) -> Tensor:
    """What follows from a layer's weights alone. While they are frozen, it is computed once."""
    weights = list(layer.parameters())
    if any(weight.requires_grad for weight in weights) or not on_plain_cpu(weights[0]):
        return compute()
    state = [(weight.data_ptr(), weight.dtype, weight.is_inference() or weight._version) for weight in weights]
    if layer not in _DERIVED or _DERIVED[layer][0] != state:
        with torch.inference_mode(False):  # a later training pass may save it
            _DERIVED[layer] = state, compute()
    return _DERIVED[layer][1]


def _as_image(x: Tensor) -> Tensor:
    """(B, D, 1, T), with no copy.

    Time goes on the last axis. On the other one, oneDNN gives wrong values for some widths on Xeons with AVX-512.
    """
    return x[:, None].permute(0, 3, 1, 2)


def _has_onednn() -> bool:
    """A Mac has none, and torch then runs a convolution for each channel."""
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def _sum_of_shifts(padded: Tensor, taps: Tensor) -> Tensor:
    first, *others = taps[:, 0].T.contiguous()
    n_frames = padded.shape[1] - len(others)
    y = padded[:, :n_frames] * first
    for shift, tap in enumerate(others, start=1):
        y.addcmul_(padded[:, shift : shift + n_frames], tap)
    return y


def _depthwise(x: Tensor, taps: Tensor, padding: int) -> Tensor:
    padded = F.pad(x.to(taps.dtype), (0, 0, padding, padding))
    if not _has_onednn():
        return _sum_of_shifts(padded, taps).to(x.dtype)
    with torch.autocast("cpu", enabled=False):  # in bf16, oneDNN hangs on some shapes
        y = F.conv2d(_as_image(padded), taps[:, :, None], groups=len(taps))
    return y[:, :, 0].mT.contiguous().to(x.dtype)


def _taps_gradient(x: Tensor, upstream: Tensor, padding: int, kernel: int) -> Tensor:
    """oneDNN is slow to find it for any kernel wider than three.

    But it is a forward convolution too: of x, with its clips as rows, by the upstream gradient.
    """
    x = F.pad(x.to(torch.promote_types(x.dtype, torch.float32)), (0, 0, padding, padding))
    upstream = upstream.to(x.dtype).contiguous()
    _, n_frames, dim = upstream.shape
    if not _has_onednn():
        sums = [(x[:, shift : shift + n_frames] * upstream).sum((0, 1)) for shift in range(kernel)]
        return torch.stack(sums, 1)[:, None]
    gradient = x.new_zeros(dim, 1, kernel)
    for start in range(0, n_frames, _WIDEST_KERNEL):
        end = start + _WIDEST_KERNEL
        rows = x[None, :, start : end + kernel - 1].permute(0, 3, 1, 2)  # (1, D, B, T + kernel - 1)
        filters = upstream[None, :, start:end].permute(3, 0, 1, 2)  # (D, 1, B, T)
        with torch.autocast("cpu", enabled=False):
            gradient += F.conv2d(rows, filters, groups=dim)[0]
    return gradient


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(x, taps)
        ctx.padding = padding
        return _depthwise(x, taps, padding)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, taps = ctx.saved_tensors
        kernel = taps.shape[2]
        for_x = _depthwise(upstream, taps.flip(2), kernel - 1 - ctx.padding)
        return for_x, _taps_gradient(x, upstream, ctx.padding, kernel) if taps.requires_grad else None, None


def _end_to_end(convolution: Callable[[Any, Tensor], Tensor], conv: Any, x: Tensor) -> Tensor:
    """convolution(conv, x), with time on axis 1. CUDA's libraries make a plan for each shape, which takes long.

    So there the clips are laid in one row, with zeros between them. A run's rows have only a few lengths.
    """
    if not x.is_cuda or torch.compiler.is_compiling():
        return convolution(conv, x)
    n_clips, n_frames = x.shape[:2]
    kernel, stride, padding = conv.kernel_size[0], conv.stride[0], conv.padding[0]
    n_outputs = (n_frames + 2 * padding - kernel) // stride + 1
    slot = math.ceil((n_frames + padding) / stride)  # the outputs that each clip takes up
    other_axes = [0, 0] * (x.ndim - 2)
    row = F.pad(x, [*other_axes, 0, slot * stride - n_frames]).flatten(0, 1)
    row = F.pad(row, [*other_axes, 0, round_up(len(row) + kernel) - len(row)])
    y = convolution(conv, row[None])[0, : n_clips * slot]
    return y.unflatten(0, (n_clips, slot))[:, :n_outputs]


def _convolve_directly(conv: Any, x: Tensor) -> Tensor:
    """As a channels-last 2-D convolution, which needs no copies."""
    if padding := conv.padding[0]:
        x = F.pad(x, (0, 0, padding, padding))
    filters = conv.weight[:, :, None]  # one row high, like the image
    y = F.conv2d(_as_image(x), filters, conv.bias, (1, conv.stride[0]), groups=conv.groups)
    return y[:, :, 0].mT


def convolve(conv: Any, x: Tensor) -> Tensor:
    """Apply a Conv1d to (B, T, D)."""
    padding = conv.padding[0]
    is_depthwise = conv.groups == conv.in_channels == conv.out_channels > 1 and conv.stride[0] == 1
    if not (is_depthwise and x.is_cpu) or torch.compiler.is_exporting():
        return _end_to_end(_convolve_directly, conv, x)
    y: Any
    if torch.compiler.is_compiling():  # a plain convolution would be compiled for each length anew
        y = _sum_of_shifts(F.pad(x, (0, 0, padding, padding)), conv.weight)
    else:
        y = _Depthwise.apply(x, conv.weight, padding)
    return y if conv.bias is None else y + conv.bias.to(y.dtype)


def _convolve_planes(conv: Any, x: Tensor) -> Tensor:
    return conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def convolve_2d(conv: Any, x: Tensor) -> Tensor:
    """Apply a Conv2d to (B, T, bands, planes)."""
    return _end_to_end(_convolve_planes, conv, x)


def convolve_wide(conv: Any, x: Tensor) -> Tensor:
    """The first T frames of `convolve`, for a stride of 1 and a kernel that may be wide."""
    if conv.kernel_size[0] >= _FFT_FROM_KERNEL.get(x.device.type, math.inf) and not torch.compiler.is_compiling():
        return _end_to_end(_convolve_by_fft, conv, x)[:, : x.shape[1]]
    return convolve(conv, x)[:, : x.shape[1]]


def _convolve_by_fft(conv: Any, x: Tensor) -> Tensor:
    """Overlap-save: several times as fast. G is the groups, and F the frequencies of a block."""
    n_clips, n_frames, dim = x.shape
    kernel = conv.kernel_size[0]
    hop = kernel // 2
    block = kernel + hop
    left = conv.padding[0]
    right = kernel - left + -n_frames % hop
    by_group = (conv.groups, -1)

    blocks = F.pad(x.float(), (0, 0, left, right)).unfold(1, block, hop)
    spectra = torch.fft.rfft(blocks).flatten(0, 1).unflatten(1, by_group)  # (blocks, G, D / G, F)

    def transform_taps() -> Tensor:
        taps = torch.fft.rfft(conv.weight.float(), block).unflatten(0, by_group)  # (G, D / G, D / G, F)
        return taps.permute(3, 0, 2, 1).contiguous()

    # A correlation conjugates the taps. Conjugating the signal and the product instead copies far less.
    product = spectra.conj().permute(3, 1, 0, 2) @ _derived(conv, transform_taps)  # (F, G, blocks, D / G)
    y = torch.fft.irfft(product.conj().permute(2, 1, 3, 0), block)[..., :hop]
    return y.flatten(1, 2).mT.reshape(n_clips, -1, dim) + conv.bias


class StridedConv(nn.Conv1d):
    """An unpadded convolution of (B, T, D) as a matrix product, whose gradient a CPU finds three times as fast."""

    through_onednn = False

    def windows(self, x: Tensor) -> Tensor:
        """(B, new T, kernel * D)"""
        size = self.kernel_size[0] * self.in_channels
        step = self.stride[0] * self.in_channels
        return x.flatten(1).unfold(1, size, step)

    def matrix(self) -> Tensor:
        """(new D, kernel * D)"""
        return _derived(self, lambda: self.weight.mT.flatten(1))

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and self.in_channels > 1:  # cuDNN reads the windows where they lie
            return _convolve_directly(self, x)
        linear = kernels.linear_through_onednn if self.through_onednn else F.linear
        return linear(self.windows(x).contiguous(), self.matrix(), self.bias)

    def scaled(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        """shift + scale * self(x), for terms (B, 1, new D). They go into each clip's matrix, which is far smaller."""
        if self.bias is not None:
            shift = shift + scale * self.bias
        matrices = torch.cat([scale * self.matrix().T, shift], 1)  # (B, kernel + 1, new D)
        matrices = F.pad(matrices, (0, 0, 0, -matrices.shape[1] % kernels.ALIGNED))
        windows = self.windows(x)
        return F.pad(windows, (0, matrices.shape[1] - windows.shape[2]), value=1) @ matrices


def channel_norm_terms(conv: StridedConv, norm: Any, audio: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """The shift and the scale, each (B, 1, D), that normalise each channel of conv(audio) over its `valid` frames.

    conv(audio) is huge, but its mean and variance follow from those of the ten samples in a window.
    """
    with torch.autocast(audio.device.type, enabled=False):
        windows = conv.windows(audio if audio.is_mps else audio.double())  # (B, T, kernel)
        taps = conv.weight[:, 0]  # (D, kernel)
        exact_taps = taps.T.to(windows.dtype)
        n_valid = valid.sum(1, keepdim=True)
        mean = (windows * (valid / n_valid.clamp(min=1))[..., None]).sum(1, keepdim=True)
        centred = (windows - mean) * valid[..., None]
        scatter = centred.mT @ centred  # (B, kernel, kernel)
        variance = (scatter @ exact_taps * exact_taps).sum(1, keepdim=True) / n_valid[..., None]
        scale = norm.weight * (variance.float().clamp(min=0) + norm.eps).rsqrt()
        shift = norm.bias - scale * F.linear(mean.float(), conv.weight[:, 0], conv.bias)
    return shift, scale


def in_pieces(stack: Callable[[Tensor], Tensor], audio: Tensor, hop: int, field: int, width: int) -> Tensor:
    """stack(audio), for unpadded convolutions that make a frame of `field` samples every `hop`.

    Their early layers, `width` channels wide, are huge, so a CPU works on what fits its cache.
    """
    n_clips, n_samples, _ = audio.shape
    if not audio.is_cpu:  # in one of a few lengths, since cuDNN makes a plan for each
        n_frames = (n_samples - field) // hop + 1
        padded = F.pad(audio, (0, 0, 0, (round_up(n_frames) - 1) * hop + field - n_samples))
        return stack(padded)[:, :n_frames]
    if not on_plain_cpu(audio):
        return stack(audio)
    step = hop * max(_MIN_PIECE_FRAMES, _PIECE_SIZE // (n_clips * width))
    size = step - hop + field
    pieces = [stack(audio[:, start : start + size]) for start in range(0, n_samples - field + 1, step)]
    return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]
