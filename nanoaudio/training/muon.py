"""Muon: momentum, orthogonalised, for the matrices inside a network. https://kellerjordan.github.io/posts/muon/

torch's own takes one matrix at a time and always in bf16, which many CPUs only emulate.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from nanoaudio.nn import hardware

_A, _B, _C = 3.4445, -4.775, 2.0315  # x <- a x + b x^3 + c x^5, on the singular values
_NEWTON_SCHULZ_STEPS = 5
_MOMENTUM = 0.95
_ADAM_UPDATE_SIZE = 0.2  # the usual root mean square of Adam's updates; matching it lets the two share a rate


def orthogonalise(x: Tensor) -> Tensor:
    """Move the singular values of a stack of matrices close to 1."""
    if x.shape[1] > x.shape[2]:  # a wide matrix has the smaller Gram matrix
        return orthogonalise(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if hardware.has_bf16(x.device):
        x = x.to(torch.bfloat16, memory_format=torch.contiguous_format)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        polynomial.diagonal(dim1=1, dim2=2).add_(_A)
        x = polynomial @ x
    return x.float()


class Muon(torch.optim.AdamW):
    """Muon for the groups marked `hidden`, and AdamW for the others."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not group.get("hidden"):
                continue
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update(weights, group["lr"], group["weight_decay"])
        super().step()

    def _update(self, weights: list[Any], lr: float, weight_decay: float) -> None:
        """Update matrices of one shape together."""
        for weight in weights:
            if not self.state[weight]:  # AdamW expects every state to have a step
                self.state[weight] = {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        nesterov = torch._foreach_lerp(gradients, momenta, _MOMENTUM)
        updates = orthogonalise(torch.stack(nesterov).flatten(2))
        size = _ADAM_UPDATE_SIZE * max(updates.shape[1:]) ** 0.5
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_add_(weights, updates.reshape(-1, *weights[0].shape).unbind(), alpha=-lr * size)
        for weight in weights:
            weight.grad = None  # so that AdamW passes over it
