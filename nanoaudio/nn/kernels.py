"""Faster ways to compute plain things. tests/test_kernels.py compares each with the obvious version, in float64.

Sequences are (B, T, D): clips, frames, channels.
"""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ALIGNED = 8  # CUDA's fast products and its fused attention take only multiples of this
_MOST_SCORES = 2**24  # of attention that are held at once; fused attention holds none
_FAR_BELOW_ANY_SCORE = -1e30
_SIZE_BITS = 4  # the significant bits of a size that is rounded up


def on_plain_cpu(x: Tensor) -> bool:
    """Whether CPU tricks apply. A compiler or an exporter should see the obvious version."""
    return x.is_cpu and not torch.compiler.is_compiling()


def autocast(x: Tensor) -> Tensor:
    """In the precision of the matrix products."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = tensors[0].dtype
        copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
        torch._foreach_copy_(copies, tensors)
        ctx.mark_non_differentiable(*compress(copies, (not tensor.requires_grad for tensor in tensors)))
        ctx.set_materialize_grads(False)
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        given = [gradient for gradient in upstream if gradient is not None]
        copies = iter(cast_together(given, ctx.dtype))
        return None, *(None if gradient is None else next(copies) for gradient in upstream)


def cast_together(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Tensors of one type in another. A GPU does it in one kernel, and their gradients in one more."""
    return _Cast.apply(dtype, *tensors) if tensors else ()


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


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """F.scaled_dot_product_attention, by whichever way is fastest here. Each of q, k and v is (B, H, T, size)."""
    size = q.shape[3]
    if q.is_cuda and size % ALIGNED:
        q, k, v = (F.pad(part, (0, -size % ALIGNED)) for part in (q, k, v))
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


def linear_through_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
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
        return linear_through_onednn(x, self.weight, self.bias)


def multiply_through_onednn(network: nn.Module) -> None:
    """Change the network's plain linear layers in place, unless this torch lacks the operator, which is private."""
    try:
        _onednn_product(torch.ones(1, 1), torch.ones(1, 1))
    except (AttributeError, RuntimeError):
        return
    for name, layer in list(network.named_modules()):
        if type(layer) is nn.Linear:
            network.set_submodule(name, OnednnLinear(layer))
        elif hasattr(layer, "through_onednn"):
            layer.through_onednn = True
