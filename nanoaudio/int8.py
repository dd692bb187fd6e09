"""Run an encoder's large matrix products in 8-bit integers, on a CPU.

Each frame is scaled by its own range as it arrives, so there is nothing to calibrate, and a clip's result does not
depend on its batch.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from nanoaudio.console import InputError
from nanoaudio.kernels import StridedConv


class _Product:
    """x @ weight.T + bias. Weights get 7 bits: with 8, sums of two products overflow on CPUs that lack VNNI."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.scales = weight.abs().amax(1).clamp(min=1e-12) / 63
        levels = (weight / self.scales[:, None]).round_()
        self.packed = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        self.zeros = torch.zeros(len(weight), dtype=torch.long)
        self.sums, self.bias = levels.sum(1) * self.scales, torch.zeros(len(weight)) if bias is None else bias

    def __call__(self, x: Tensor) -> Tensor:
        # In one pass: a byte for each value of a row, then the row's step and minimum as two floats.
        rows = torch.ops.quantized.embedding_bag_byte_prepack(x.flatten(0, -2).contiguous())
        step, low = rows[:, -8:].flatten().clone().view(torch.float32).view(-1, 2).split(1, 1)
        levels = rows[:, :-8].contiguous()
        y = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self.packed, self.scales, self.zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return torch.addcmul(self.bias, y, step, out=y).addcmul_(low, self.sums).unflatten(0, x.shape[:-1])


def quantise(encoder: nn.Module) -> None:
    """Change the encoder in place. It can then neither train nor be saved."""
    try:
        _Product(torch.ones(8, 8), None)(torch.ones(1, 8))
    except (AttributeError, RuntimeError) as error:
        raise InputError("--precision int8 needs kernels that this build of torch lacks; leave it out") from error
    for layer in encoder.modules():
        if isinstance(layer, (nn.Linear, StridedConv)) and min(len(layer.weight), layer.weight[0].numel()) >= 128:
            layer.forward = _forward(layer)  # type: ignore[method-assign, assignment]
            layer.weight.data = torch.empty(0)


def _forward(layer: nn.Linear | StridedConv) -> Callable[[Tensor], Tensor]:
    if isinstance(layer, nn.Linear):
        return _Product(layer.weight, layer.bias)
    product = _Product(layer.weight.mT.flatten(1), layer.bias)
    return lambda x: product(layer.windows(x))
