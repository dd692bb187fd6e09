"""Run an encoder's large matrix products in 8-bit integers, on a CPU.

Each frame is scaled by its own range as it arrives, so there is nothing to calibrate, and a clip's result does not
depend on its batch.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    from console import InputError
    from models import StridedConv
else:
    from .console import InputError
    from .models import StridedConv


class _Product:
    """x @ weight.T + bias. Weights get 7 bits: with 8, sums of two products overflow on CPUs that lack VNNI."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.scales = weight.abs().amax(1).clamp(min=1e-12) / 63
        levels = (weight / self.scales[:, None]).round_()
        self.packed = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.offsets = torch.stack([levels.sum(1) * self.scales, torch.zeros(len(weight)) if bias is None else bias])

    def __call__(self, x: Tensor) -> Tensor:
        shape, x = x.shape[:-1], x.flatten(0, -2)
        low = x.amin(-1, keepdim=True)
        step = (x.amax(-1, keepdim=True) - low).clamp(min=1e-12) / 255
        levels = torch.addcmul(0.5 - low / step, x, 1 / step).short().byte()  # directly to bytes is 7 times slower
        y = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return y.mul_(step).addmm_(torch.cat([low, torch.ones_like(low)], 1), self.offsets).unflatten(0, shape)


def quantise(encoder: nn.Module) -> None:
    """Change the encoder in place. It can then neither train nor be saved."""
    try:
        _Product(torch.ones(8, 8), None)(torch.ones(1, 8))
    except (AttributeError, RuntimeError) as error:
        raise InputError("--precision int8 needs oneDNN, which this build of torch lacks; leave it out") from error
    for layer in encoder.modules():
        if isinstance(layer, (nn.Linear, StridedConv)) and min(len(layer.weight), layer.weight[0].numel()) >= 128:
            layer.forward = _forward(layer)  # type: ignore[method-assign, assignment]
            layer.weight.data = torch.empty(0)


def _forward(layer: nn.Linear | StridedConv) -> Callable[[Tensor], Tensor]:
    if isinstance(layer, nn.Linear):
        return _Product(layer.weight, layer.bias)
    product = _Product(layer.weight.mT.flatten(1), layer.bias)
    return lambda x: product(layer.windows(x))
