"""The parts that networks are built from.

Shapes: B clips, T frames, D channels, H heads. Sequences are (B, T, D) and travel with their lengths, which stay on
the CPU. In a `valid` mask, (B, T), True marks a real frame.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanoaudio.blobs.batches import send
from nanoaudio.nn import convolutions, kernels

Frames = tuple[Tensor, Tensor]  # (B, T, D) and the B lengths


def valid_mask(x: Tensor, lengths: Tensor) -> Tensor:
    positions = torch.arange(x.shape[1], device=x.device)
    return positions < send(lengths, x.device)[:, None]


def masked_mean(x: Tensor, valid: Tensor) -> Tensor:
    """The mean over each clip's own frames: (B, 1, D)."""
    weights = valid / valid.sum(1, keepdim=True).clamp(min=1)
    return (x * weights[..., None]).sum(1, keepdim=True)


def standardise(x: Tensor, valid: Tensor, eps: float = 1e-5) -> Tensor:
    """Give each channel of each clip a mean of 0 and a variance of 1."""
    x = x - masked_mean(x, valid)
    variance = masked_mean(x.square(), valid)
    return x * (variance + eps).rsqrt()


def convolve(conv: Any, x: Tensor, valid: Tensor | None = None) -> Tensor:
    """Apply a Conv1d to (B, T, D), zeroing the padding first."""
    if valid is not None:
        x = x * valid[..., None]
    return convolutions.convolve(conv, x)


def conv_lengths(convs: Iterable[Any], lengths: Tensor) -> Tensor:
    for conv in convs:
        padded = lengths + 2 * conv.padding[0]
        lengths = (padded - conv.kernel_size[0]) // conv.stride[0] + 1
    return lengths


def split_heads(x: Tensor, n_parts: int, heads: int) -> Tensor:
    """(B, T, parts * D) to (parts, B, H, T, D / H)"""
    return x.unflatten(2, (n_parts, heads, -1)).permute(2, 0, 3, 1, 4)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Attention, with its heads joined again: (B, T, D).

    `mask` broadcasts to (B, H, T, keys). It is booleans, True where a frame may look, or a bias to add.
    """
    if mask.is_floating_point():
        mask = mask.to(q.dtype)
    return kernels.attention(q, k, v, mask).transpose(1, 2).flatten(2)


def feed_forward(dim: int, hidden: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(dim, hidden), activation, nn.Linear(hidden, dim))


class Dropout(nn.Module):
    """Dropout at the run's --dropout."""

    p = 0.0

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.p:
            return kernels.dropout(x, self.p)
        return x


class LayerNorm(nn.LayerNorm):
    """It computes in the precision of its weights. On a GPU, autocast would take it to fp32 and back."""

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.itemsize > 2:
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.weight.dtype))


class Block(nn.Module):
    """A repeated layer: the unit that --compile compiles and --recompute leaves out of memory."""

    recompute_from = math.inf  # so many frames in a batch
    compiled: Any = None

    def compile(self, *_: Any, **options: Any) -> None:
        """For training only. torch keeps few versions of a function, and validating would use them up."""
        self.compiled = torch.compile(type(self).forward, **options)

    def apply_to(self, x: Tensor, *context: Any, drop: float = 0) -> Tensor:
        """With the chance `drop`, the result is `x`. LayerDrop, Fan et al. 2019: https://arxiv.org/abs/1909.11556"""
        if drop and torch.rand(()) < drop:
            return x
        forward: Any = self
        if self.compiled and torch.is_grad_enabled():
            forward = partial(self.compiled, self)
        elif x.is_cuda and torch.is_autocast_enabled("cuda"):
            forward = self._in_half_precision
        if x.shape[0] * x.shape[1] >= self.recompute_from and torch.is_grad_enabled():
            return checkpoint(forward, x, *context, use_reentrant=False)
        return forward(x, *context)

    @cached_property
    def _weights(self) -> list[tuple[dict[str, Any], str]]:
        """Where those in fp32 lie. torch.func.functional_call would search for them at every call."""
        layers = [layer for layer in self.modules() if isinstance(layer, (nn.Linear, nn.Conv1d, LayerNorm))]
        places = []
        for layer in layers:
            for name, weight in layer.named_parameters(recurse=False):
                if weight.dtype == torch.float32:
                    places.append((layer._parameters, name))
        return places

    def _in_half_precision(self, *inputs: Any) -> Tensor:
        """Autocast would convert each weight with a kernel of its own, and launching kernels sets a GPU's pace."""
        weights = [table[name] for table, name in self._weights]
        try:
            self._put(kernels.cast_together(weights, torch.get_autocast_dtype("cuda")))
            return self(*inputs)
        finally:
            self._put(weights)

    def _put(self, weights: Sequence[Tensor]) -> None:
        for (table, name), weight in zip(self._weights, weights, strict=True):
            table[name] = weight


class ToleratesBf16(nn.Module):
    """A part with products that int8 leaves in floats. Beside int8, a CPU that is fast in bf16 uses that for them."""

    in_bf16 = False

    def precision(self) -> Any:
        return torch.autocast("cpu", torch.bfloat16) if self.in_bf16 else nullcontext()


class SelfAttention(ToleratesBf16):
    """Vaswani et al. 2017, section 3.2: https://arxiv.org/abs/1706.03762"""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        with self.precision():
            q, k, v = split_heads(self.qkv(x), 3, self.heads)  # each (B, H, T, D / H)
            return self.out(attend(q, k, v, self.bias(q, mask)))

    def bias(self, q: Tensor, mask: Tensor) -> Tensor:
        """The mask that `attend` is given."""
        return mask


class RelativeKeyAttention(SelfAttention):
    """Each key is joined by a learnt vector for its distance, clipped to `left` and `right` frames.

    Shaw et al. 2018, section 3: https://arxiv.org/abs/1803.02155
    """

    def __init__(self, dim: int, heads: int, left: int, right: int) -> None:
        super().__init__(dim, heads)
        self.left = left
        self.distances = nn.Embedding(left + 1 + right, dim // heads)

    def bias(self, q: Tensor, mask: Tensor) -> Tensor:
        """Here the mask is `valid`, (B, T)."""
        return kernels.relative_bias(q, self.distances.weight * q.shape[3] ** -0.5, self.left, mask)  # (B, H, T, T)


def pool_frames(x: Tensor, lengths: Tensor, size: int) -> Frames:
    """Average every `size` frames into one. A clip's last one may have fewer."""
    valid = valid_mask(x, lengths).to(x.dtype)[:, None]  # (B, 1, T)
    sums = F.avg_pool1d(F.pad(x.mT * valid, (0, size - 1)), size)
    shares = F.avg_pool1d(F.pad(valid, (0, size - 1)), size)
    return (sums / shares.clamp(min=1 / size)).mT, (lengths + size - 1) // size


def upsample(x: Tensor, lengths: Tensor, size: int) -> Frames:
    """The reverse of pool_frames: make `size` frames of each, by linear interpolation."""
    padded = F.pad(x * valid_mask(x, lengths)[..., None], (0, 0, 1, 1))
    offsets = [(k + 0.5) / size - 0.5 for k in range(size)]  # from the frame's centre, in frames
    parts = [x.lerp(padded[:, 2:] if offset > 0 else padded[:, :-2], abs(offset)) for offset in offsets]
    return torch.stack(parts, 2).flatten(1, 2), size * lengths


class PositionalConv(nn.Module):
    """wav2vec 2.0's positions: add a wide grouped convolution, with one weight norm for each tap."""

    def __init__(self, dim: int, kernel: int, groups: int) -> None:
        super().__init__()
        conv = nn.Conv1d(dim, dim, kernel, padding=kernel // 2, groups=groups)
        nn.init.normal_(conv.weight, std=2 / math.sqrt(kernel * dim))
        self.conv = nn.utils.parametrizations.weight_norm(conv, dim=2)

    def forward(self, x: Tensor, valid: Tensor) -> Tensor:
        return x + F.gelu(convolutions.convolve_wide(self.conv, x * valid[..., None]))


class RelativeBias(nn.Embedding):
    """An attention bias by buckets of distance: exact when near, logarithmic when far.

    WavLM, section IV-A: https://arxiv.org/abs/2110.13900
    """

    def __init__(self, buckets: int, max_distance: int, heads: int) -> None:
        super().__init__(buckets, heads)
        self.max_distance = max_distance

    def between(self, n_frames: int) -> Tensor:
        """(H, T, T)"""
        positions = torch.arange(n_frames, device=self.weight.device)
        offset = positions - positions[:, None]
        distance = offset.abs()
        n_each_way = self.num_embeddings // 2
        n_exact = n_each_way // 2
        how_far = torch.log(distance.clamp(min=1) / n_exact) / math.log(self.max_distance / n_exact)
        far_bucket = n_exact + how_far * (n_each_way - n_exact)
        far_bucket = far_bucket.long().clamp(max=n_each_way - 1)
        bucket = torch.where(distance < n_exact, distance, far_bucket)
        bucket = torch.where(offset > 0, bucket + n_each_way, bucket)
        return self(bucket).permute(2, 0, 1)


class MaskedBatchNorm(nn.BatchNorm1d):
    """Batch norm over the real frames of (B, T, D). The padding comes out as zeros."""

    def over(self, x: Tensor, lengths: Tensor) -> Tensor:
        valid = torch.arange(x.shape[1]) < lengths[:, None]
        real = send(valid.flatten().nonzero()[:, 0], x.device)
        frames = x.flatten(0, 1)  # (B * T, D)
        normed = self(frames.index_select(0, real)).to(x.dtype)
        return torch.zeros_like(frames).index_copy(0, real, normed).view_as(x)
