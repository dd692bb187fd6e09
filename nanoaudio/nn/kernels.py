"""Faster ways to compute plain things. tests/test_kernels.py compares each with the obvious version, in float64.

Sequences are (B, T, D): clips, frames, channels.
"""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FUSED_HEAD_MULTIPLE = 8  # CUDA's fused attention takes no other head sizes
_MOST_SCORES = 2**24  # of attention that are held at once; fused attention holds none
_FAR_BELOW_ANY_SCORE = -1e30
_FFT_FROM_KERNEL = {"cpu": 32, "cuda": 64}  # narrower convolutions are faster done directly
_WIDEST_KERNEL = 128  # oneDNN writes code for every tap
_PIECE_SIZE = 50_000  # output frames times channels of a stack of convolutions that fit a CPU's cache
_SIZE_BITS = 4  # the significant bits of a size that is rounded up
_MIN_PIECE_FRAMES = 10  # in shorter pieces, the overlap costs more than the cache saves


def on_plain_cpu(x: Tensor) -> bool:
    """Whether CPU tricks apply. A compiler or an exporter should see the obvious version."""
    return x.is_cpu and not torch.compiler.is_compiling()


def autocast(x: Tensor) -> Tensor:
    """In the precision of the matrix products."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def round_up(size: int, multiple: int = 1) -> int:
    """The next of a few sizes: multiples of `multiple`, and no more than eight of them in each doubling."""
    units = -(-size // multiple)
    step = 2 ** max(0, units.bit_length() - _SIZE_BITS)
    return -(-units // step) * step * multiple


def fourier(frames: Tensor, n_fft: int) -> Tensor:
    """The transform of each row of (B, T, samples). A GPU makes a plan for each number of rows, so it gets few."""
    if frames.is_cpu:
        return torch.fft.rfft(frames, n_fft)
    rows = frames.flatten(0, 1)
    padded = F.pad(rows, (0, n_fft - rows.shape[1], 0, round_up(len(rows)) - len(rows)))
    return torch.fft.rfft(padded)[: len(rows)].unflatten(0, frames.shape[:2])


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


def _at_least_fp32(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _depthwise(x: Tensor, taps: Tensor, padding: int) -> Tensor:
    padded = F.pad(x.to(taps.dtype), (0, 0, padding, padding))
    with torch.autocast(x.device.type, enabled=False):  # in bf16, oneDNN hangs on some shapes
        y = F.conv2d(_as_image(padded), taps[:, :, None], groups=len(taps))
    return y[:, :, 0].mT.contiguous().to(x.dtype)


def _taps_gradient(x: Tensor, upstream: Tensor, padding: int, kernel: int) -> Tensor:
    """oneDNN is slow to find it for any kernel wider than three.

    But it is a forward convolution too: of x, with its clips as rows, by the upstream gradient.
    """
    x = F.pad(x.to(_at_least_fp32(x)), (0, 0, padding, padding))
    upstream = upstream.to(x.dtype).contiguous()
    dim = x.shape[2]
    gradient = x.new_zeros(dim, 1, kernel)
    for start in range(0, upstream.shape[1], _WIDEST_KERNEL):
        end = start + _WIDEST_KERNEL
        rows = x[None, :, start : end + kernel - 1].permute(0, 3, 1, 2)  # (1, D, B, T + kernel - 1)
        filters = upstream[None, :, start:end].permute(3, 0, 1, 2)  # (D, 1, B, T)
        with torch.autocast(x.device.type, enabled=False):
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


def convolve(conv: Any, x: Tensor) -> Tensor:
    """Apply a Conv1d to (B, T, D) as a channels-last 2-D convolution, which needs no copies."""
    padding = conv.padding[0]
    is_depthwise = conv.groups == conv.in_channels == conv.out_channels > 1 and conv.stride[0] == 1
    if is_depthwise and on_plain_cpu(x):
        y: Any = _Depthwise.apply(x, conv.weight, padding)
        return y if conv.bias is None else y + conv.bias.to(y.dtype)
    if padding:
        x = F.pad(x, (0, 0, padding, padding))
    if is_depthwise and x.is_cpu and not torch.compiler.is_exporting():
        n_frames = x.shape[1] - conv.kernel_size[0] + 1  # a plain convolution would be compiled for each length anew
        y = sum(x[:, k : k + n_frames] * conv.weight[:, 0, k] for k in range(conv.kernel_size[0]))
        return y if conv.bias is None else y + conv.bias
    filters = conv.weight[:, :, None]  # one row high, like the image
    y = F.conv2d(_as_image(x), filters, conv.bias, (1, conv.stride[0]), groups=conv.groups)
    return y[:, :, 0].mT


def convolve_wide(conv: Any, x: Tensor) -> Tensor:
    """The first T frames of `convolve`, for a stride of 1 and a kernel that may be wide."""
    if conv.kernel_size[0] >= _FFT_FROM_KERNEL.get(x.device.type, math.inf) and not torch.compiler.is_compiling():
        return _convolve_by_fft(conv, x)[:, : x.shape[1]]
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
            return convolve(self, x)
        linear = _linear_through_onednn if self.through_onednn else F.linear
        return linear(self.windows(x).contiguous(), self.matrix(), self.bias)

    def scaled(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        """shift + scale * self(x), for terms (B, 1, new D). They go into each clip's matrix, which is far smaller."""
        if self.bias is not None:
            shift = shift + scale * self.bias
        matrices = torch.cat([scale * self.matrix().T, shift], 1)  # (B, kernel + 1, new D)
        matrices = F.pad(matrices, (0, 0, 0, -matrices.shape[1] % _FUSED_HEAD_MULTIPLE))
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


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """F.scaled_dot_product_attention, by whichever way is fastest here. Each of q, k and v is (B, H, T, size)."""
    size = q.shape[3]
    if q.is_cuda and size % _FUSED_HEAD_MULTIPLE:
        q, k, v = (F.pad(part, (0, -size % _FUSED_HEAD_MULTIPLE)) for part in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, scale=size**-0.5)[..., :size]
    n_scores = q[..., 0].numel() * k.shape[2]
    if on_plain_cpu(q) and _cpu_computes_in_bf16() and n_scores <= _MOST_SCORES:
        return _attention_in_bf16(q, k, v, mask)
    return F.scaled_dot_product_attention(q, k, v, mask)


def add_product(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """y + F.linear(x, weight), with one pass over y."""
    return torch.addmm(y.flatten(0, -2), x.flatten(0, -2), weight.T).view(y.shape)


def relative_bias(q: Tensor, vectors: Tensor, left: int, valid: Tensor) -> Tensor:
    """(B, H, T, T): each query times the vector for each key's distance, of which the first is `left` before it.

    Keys beyond either end get that end's vector, and padding gets -inf. A row may be off by a constant.
    """
    n_frames, n_distances = q.shape[2], len(vectors)
    padding = torch.where(valid, 0, -math.inf).to(autocast(q[:0]).dtype)[:, None, None]
    if on_plain_cpu(q) and n_frames > n_distances:
        return _SpreadByDistance.apply(q @ vectors.T, left, padding)
    # Skewing: row i of the product with all 2 T distances, from its column T - 1 - i on.
    # Huang et al. 2018, section 3.4: https://arxiv.org/abs/1809.04281
    distances = torch.arange(1 - n_frames, n_frames + 1, device=q.device)
    by_distance = q @ vectors[(distances + left).clamp(0, n_distances - 1)].T  # (B, H, T, 2 T)
    skewed = by_distance.flatten(2)[..., n_frames - 1 : -1].unflatten(2, (n_frames, 2 * n_frames - 1))
    return skewed[..., :n_frames] + padding


class _SpreadByDistance(torch.autograd.Function):
    """A CPU's way. Less the right end's value, a row is one value, then a short band, then zeros."""

    @staticmethod
    def forward(ctx: Any, by_distance: Tensor, left: int, padding: Tensor) -> Tensor:
        n_frames, n_distances = by_distance.shape[2:]
        positions = torch.arange(n_frames)
        keys = positions[:, None] + torch.arange(n_distances) - left  # (T, distances)
        ctx.keys = keys.clamp(0, n_frames - 1)
        ctx.is_inside = keys == ctx.keys
        ctx.is_far_left = (positions < keys[:, :1]).to(by_distance.dtype)  # (T, T)

        by_distance = by_distance - by_distance[..., -1:]
        n_scores = by_distance[..., 0].numel() * n_frames
        room = by_distance.new_empty(n_scores + 2 * n_distances)  # the band's corners stick out
        bias = room[left : left + n_scores].view(*by_distance.shape[:3], n_frames)
        torch.addcmul(padding, by_distance[..., :1], ctx.is_far_left, out=bias)
        by_distance *= ctx.is_inside
        band = room.as_strided(by_distance.shape, (*bias.stride()[:2], n_frames + 1, 1))
        for half in slice(None, left), slice(left, None):  # a head's last row and the next one's first would overlap
            band[..., half] += by_distance[..., half]
        return bias

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        band = upstream.gather(3, ctx.keys.expand(*upstream.shape[:2], -1, -1)) * ctx.is_inside
        band[..., 0] += torch.linalg.vecdot(upstream, ctx.is_far_left)
        band[..., -1] -= band.sum(3)
        return band, None, None


def _cpu_computes_in_bf16() -> bool:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16


def _attention_in_bf16(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """As plain products. On a CPU the fused kernel, above all its gradient, takes two to five times as long."""
    k = k - k.detach().mean(2, keepdim=True)  # softmax ignores what all keys share, and that would take up the bits
    q, k, v = (part.to(torch.bfloat16, memory_format=torch.contiguous_format) for part in (q, k, v))
    scores = (q * q.shape[3] ** -0.5) @ k.mT  # (B, H, T, keys)
    if mask.is_floating_point():
        scores += mask
    elif not mask.all():
        scores += torch.where(mask, 0, _FAR_BELOW_ANY_SCORE).bfloat16()
    return scores.softmax(3) @ v


def dropout(x: Tensor, p: float) -> Tensor:
    """Random numbers are slow on a CPU, so there one serves eight elements, and `p` is rounded to 256ths."""
    if not on_plain_cpu(x):
        return F.dropout(x, p)
    words = torch.empty(x.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
    noise = words.view(torch.uint8)[: x.numel()].view(x.shape)
    level = min(255, round(256 * p))
    kept = (noise >= level).to(x.dtype)
    return x * kept.mul_(256 / (256 - level))


def _onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _transposed_product(a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b. oneDNN copies the first factor, so the narrower one goes first."""
    if a.shape[1] <= b.shape[1]:
        return _onednn_product(a.T, b.T)
    return _onednn_product(b.T, a.T).T


class _OnednnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn_product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        return (
            _onednn_product(upstream, weight.T) if for_x else None,
            _transposed_product(upstream, x) if for_weight else None,
            upstream.sum(0) if for_bias else None,
        )


def _linear_through_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not on_plain_cpu(x) or not x.numel() or (torch.is_autocast_enabled("cpu") and not _cpu_computes_in_bf16()):
        return F.linear(x, weight, bias)
    x, weight = autocast(x), autocast(weight)
    if bias is not None:
        bias = autocast(bias)
    y = _OnednnLinear.apply(x.reshape(-1, x.shape[-1]), weight, bias)
    return y.view(*x.shape[:-1], len(weight))


class OnednnLinear(nn.Linear):
    def __init__(self, plain: nn.Linear) -> None:
        """It shares the weights of the `plain` layer."""
        super().__init__(plain.in_features, plain.out_features, device="meta")
        self.weight, self.bias = plain.weight, plain.bias

    def forward(self, x: Tensor) -> Tensor:
        return _linear_through_onednn(x, self.weight, self.bias)


def multiply_through_onednn(network: nn.Module) -> bool:
    """Change the network's plain linear layers in place. False if this torch lacks the operator, which is private."""
    try:
        _onednn_product(torch.ones(1, 1), torch.ones(1, 1))
    except (AttributeError, RuntimeError):
        return False
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Linear:
            network.set_submodule(name, OnednnLinear(layer))
        elif isinstance(layer, StridedConv):
            layer.through_onednn = True
    return True
