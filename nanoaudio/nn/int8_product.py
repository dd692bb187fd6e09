"""One matrix product in 8-bit integers, through oneDNN.

A few channels of a layer's input are far larger than the rest, and would leave those with hardly a level. So each
channel is first centred and evened out, and the weights make up for it: SmoothQuant, https://arxiv.org/abs/2211.10438
Each frame is then scaled by its own range.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nanoaudio.nn.kernels import autocast

_RANGE_BYTES = 8  # after each quantised row: its step and its minimum, as two floats
_MIDDLE = 128  # levels count from here: counted from zero, their large offset would use up the bits of bf16
_LEAST_SPREAD = 0.1  # of the median channel's. One that is quiet in a sample need not be in other speech
_GRADIENT_GAIN = 2.0**30  # rounding takes a range below 1e-8 for none


class Channels(NamedTuple):
    """Of a layer's input."""

    mean: Tensor
    spread: Tensor

    @classmethod
    def of(cls, frames: Tensor) -> "Channels":
        mean = frames.mean(0)
        deviations = frames - mean
        largest = deviations.abs().amax(0)
        usual = deviations.square().mean(0).sqrt()
        spread = (largest * usual).sqrt()
        return cls(mean, spread.clamp(min=_LEAST_SPREAD * float(spread.median()) + 1e-9))


class Quantised(NamedTuple):
    """A linear layer that gives (shift + scale * x) @ (steps * levels).T + bias."""

    shift: Tensor
    scale: Tensor
    levels: Tensor  # int8
    steps: Tensor
    sums: Tensor  # of each row of steps * levels
    bias: Tensor

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, channels: Channels, top_level: int) -> "Quantised":
        columns = weight.square().mean(0).sqrt() + 1e-9
        factors = (channels.spread / columns).sqrt()  # the input and the weights share the unevenness
        levels = weight * factors
        steps = torch.maximum(levels.amax(1), -levels.amin(1)).clamp(min=1e-12) / top_level
        levels.div_(steps[:, None]).round_()
        of_the_mean = weight @ channels.mean
        bias = of_the_mean if bias is None else of_the_mean + bias
        return cls(-channels.mean / factors, 1 / factors, levels.to(torch.int8), steps, levels.sum(1) * steps, bias)

    def transposed(self) -> "Quantised":
        """From the gradient of this layer's output to that of its input, with the same levels."""
        scale = self.steps * _GRADIENT_GAIN
        steps = self.scale / _GRADIENT_GAIN
        levels = self.levels.T.contiguous()
        sums = levels.sum(1, dtype=torch.int32) * steps
        return Quantised(torch.zeros_like(scale), scale, levels, steps, sums, torch.zeros_like(steps))


class Product(nn.Module):
    """With the evened input = step * levels + middle, it is step * (levels @ weight.T) + middle * sums + bias."""

    def __init__(self, layer: Quantised) -> None:
        super().__init__()
        self.packed = torch.ops.onednn.qlinear_prepack(layer.levels, None)
        self.zero_points = torch.zeros(len(layer.levels), dtype=torch.long)
        self.layer = Quantised(*(part.clone() for part in layer._replace(levels=torch.empty(0))))  # off any file

    def forward(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        layer = self.layer
        frames = x.flatten(0, -2).float().contiguous()
        room = None if x.dtype == torch.float32 else frames  # a copy of our own can be overwritten
        evened = torch.addcmul(layer.shift, frames, layer.scale, out=room)
        rows = torch.ops.quantized.embedding_bag_byte_prepack(evened)  # finds the ranges and rounds in one pass
        levels = rows[:, :-_RANGE_BYTES].contiguous().view(x.shape)
        ranges = rows[:, -_RANGE_BYTES:].flatten().clone().view(torch.float32)
        step, low = ranges.view(*x.shape[:-1], 2).split(1, -1)
        y = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, _MIDDLE, self.packed, layer.steps, self.zero_points, None, 1.0, 0, dtype, "none", [], ""
        )
        middle = low + _MIDDLE * step
        torch.addcmul(layer.bias.to(dtype), y, step.to(dtype), out=y)
        return y.addcmul_(middle.to(dtype), layer.sums.to(dtype))


class ProductWithGradient(nn.Module):
    """For the frozen layer under LoRA. Its input's gradient is a product in int8 too."""

    def __init__(self, layer: Quantised) -> None:
        super().__init__()
        self.forwards = Product(layer)
        self.backwards = Product(layer.transposed())

    def forward(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return _ThereAndBack.apply(self, autocast(x), autocast(a), autocast(b))


class _ThereAndBack(torch.autograd.Function):
    """W x + B A x. Each way, the low-rank term is added in place: passes over memory cost as much as the products."""

    @staticmethod
    def forward(ctx: Any, layer: ProductWithGradient, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        frames = x.flatten(0, -2)
        narrow = a @ frames.T  # (rank, frames)
        y = layer.forwards(x, x.dtype)
        y.flatten(0, -2).addmm_(narrow.T, b.T)
        ctx.backwards = layer.backwards
        ctx.save_for_backward(frames, narrow, a, b)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        frames, narrow, a, b = ctx.saved_tensors
        for_y = upstream.flatten(0, -2)
        for_narrow = b.T @ for_y.T
        for_b = (narrow @ for_y).T
        for_x = ctx.backwards(upstream, upstream.dtype)
        for_x.flatten(0, -2).addmm_(for_narrow.T, a)
        return None, for_x, for_narrow @ frames, for_b


@cache
def top_level() -> int:
    """Weights get 8 bits, or 7 where the largest products overflow when added, as on CPUs that lack VNNI."""
    x = torch.ones(128, 128).fill_diagonal_(0)
    even = Channels(torch.zeros(len(x)), torch.ones(len(x)))
    y = Product(Quantised.of(torch.ones_like(x), None, even, top_level=127))(x)
    return 127 if torch.allclose(y, x.sum(1), rtol=0.01) else 63


@cache
def is_available() -> bool:
    """The operators are private, and some builds of torch lack them."""
    try:
        top_level()
    except (AttributeError, RuntimeError):
        return False
    return True
