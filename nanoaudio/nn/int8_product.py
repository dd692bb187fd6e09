"""One matrix product in 8-bit integers, through oneDNN.

A few channels of a layer's input are far larger than the rest, and would leave those with hardly a level. So each
channel is first centred and evened out, and the weights make up for it: SmoothQuant, https://arxiv.org/abs/2211.10438
Each frame is then scaled by its own range.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_RANGE_BYTES = 8  # after each quantised row: its step and its minimum, as two floats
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
    """With the evened input = step * levels + low, it is step * (levels @ weight.T) + low * sums + bias."""

    def __init__(self, layer: Quantised) -> None:
        super().__init__()
        self.packed = torch.ops.onednn.qlinear_prepack(layer.levels, None)
        self.zero_points = torch.zeros(len(layer.levels), dtype=torch.long)
        self.layer = Quantised(*(part.clone() for part in layer._replace(levels=torch.empty(0))))  # off any file

    def forward(self, x: Tensor) -> Tensor:
        layer = self.layer
        frames = torch.addcmul(layer.shift, x.reshape(-1, x.shape[-1]).float(), layer.scale).contiguous()
        rows = torch.ops.quantized.embedding_bag_byte_prepack(frames)  # finds the ranges and rounds in one pass
        levels = rows[:, :-_RANGE_BYTES].contiguous()
        ranges = rows[:, -_RANGE_BYTES:].flatten().clone().view(torch.float32)
        step, low = ranges.view(-1, 2).split(1, 1)
        y = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self.packed, layer.steps, self.zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )
        torch.addcmul(layer.bias, y, step, out=y)
        y.addcmul_(low, layer.sums)
        return y.unflatten(0, x.shape[:-1])


class ProductWithGradient(nn.Module):
    """For a frozen layer that training passes through. Its input's gradient is a product in int8 too."""

    def __init__(self, layer: Quantised) -> None:
        super().__init__()
        self.forwards = Product(layer)
        self.backwards = Product(layer.transposed())

    def forward(self, x: Tensor) -> Tensor:
        return _ThereAndBack.apply(x, self)


class _ThereAndBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: ProductWithGradient) -> Tensor:
        ctx.backwards = layer.backwards
        return layer.forwards(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.backwards(upstream), None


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
