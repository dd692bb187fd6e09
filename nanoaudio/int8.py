"""Run a network's large matrix products in 8-bit integers, on a CPU.

Each frame is scaled by its own range as it arrives, so there is nothing to calibrate, and a clip's result does not
depend on its batch.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from nanoaudio.console import InputError
from nanoaudio.kernels import StridedConv

_NARROWEST = 128  # smaller matrices stay as they are
_RANGE_BYTES = 8  # after each quantised row: its step and its minimum, as two floats


class Product:
    """x @ weight.T + bias. With x = step * levels + low, that is step * (levels @ weight.T) + low * sums + bias."""

    def __init__(self, weight: Tensor, bias: Tensor | None, top_level: int) -> None:
        self.scales = weight.abs().amax(1).clamp(min=1e-12) / top_level
        levels = (weight / self.scales[:, None]).round_()
        self.packed = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        self.zero_points = torch.zeros(len(weight), dtype=torch.long)
        self.sums = levels.sum(1) * self.scales
        self.bias = torch.zeros(len(weight)) if bias is None else bias.detach()

    def __call__(self, x: Tensor) -> Tensor:
        frames = x.to(torch.float32, memory_format=torch.contiguous_format).flatten(0, -2).contiguous()
        rows = torch.ops.quantized.embedding_bag_byte_prepack(frames)  # finds the ranges and rounds in one pass
        levels = rows[:, :-_RANGE_BYTES].contiguous()
        ranges = rows[:, -_RANGE_BYTES:].flatten().clone().view(torch.float32)
        step, low = ranges.view(-1, 2).split(1, 1)
        y = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self.packed, self.scales, self.zero_points, None, 1.0, 0, torch.float32, "none", [], ""
        )
        torch.addcmul(self.bias, y, step, out=y)
        y.addcmul_(low, self.sums)
        return y.unflatten(0, x.shape[:-1])


@cache
def _top_level() -> int:
    """Weights get 8 bits, or 7 where the largest products overflow when added, as on CPUs that lack VNNI."""
    x = torch.ones(_NARROWEST, _NARROWEST).fill_diagonal_(0)
    y = Product(torch.ones_like(x), None, top_level=127)(x)
    return 127 if torch.allclose(y, x.sum(1), rtol=0.01) else 63


@cache
def is_available() -> bool:
    try:
        _top_level()
    except (AttributeError, RuntimeError):
        return False
    return True


def _forward(layer: nn.Linear | StridedConv) -> Callable[[Tensor], Tensor]:
    if isinstance(layer, nn.Linear):
        return Product(layer.weight, layer.bias, _top_level())
    product = Product(layer.matrix(), layer.bias, _top_level())
    return lambda x: product(layer.windows(x))


@torch.no_grad()
def quantise(network: nn.Module) -> None:
    """Change the network in place. It can then neither train nor be saved."""
    if not is_available():
        raise InputError("--precision int8 needs kernels that this build of torch lacks; leave it out")
    for layer in network.modules():
        if isinstance(layer, (nn.Linear, StridedConv)) and min(layer.weight.flatten(1).shape) >= _NARROWEST:
            layer.forward = _forward(layer)  # type: ignore[method-assign, assignment]
            layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)
