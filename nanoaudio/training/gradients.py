"""From the summed loss of each piece of a step, to the gradient of the mean loss over all pieces and ranks."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nanoaudio import blobs
from nanoaudio.training import ranks
from nanoaudio.training.settings import RunConfig

_LABELS_A_SECOND = 10  # roughly: dividing a summed loss by this many keeps it near the mean, within fp16's range


class _Objective(nn.Module):
    """Lets DDP wrap a plain function of the model."""

    def __init__(self, model: nn.Module, loss: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.loss = loss

    def forward(self, *args: Any) -> Any:
        return self.loss(self.model, *args)


class Gradients:
    def __init__(self, model: nn.Module, device: torch.device, cfg: RunConfig) -> None:
        self.model = model
        self.device = device
        self.rough_count = _LABELS_A_SECOND * cfg.batch_seconds
        self.scaler = torch.amp.GradScaler(device.type, enabled=cfg.precision == "fp16")
        self.all_weights = torch.optim.SGD(model.parameters())  # never steps: the scaler unscales by optimiser
        self.piece_weight = 1.0
        self.is_last_piece = True  # ranks exchange gradients only then
        self.sums: dict[str, Any] = defaultdict(float)  # this rank's, in the step in hand
        self.totals: dict[str, Tensor] = {}  # every rank's, once they are averaged

    def across_ranks(self, loss: Callable[..., Any], unused: bool) -> Callable[..., Any]:
        objective = _Objective(self.model, loss)
        if ranks.world() == 1:
            return objective
        for buffer in self.model.buffers():  # what each rank has calibrated for itself differs with its rounding
            first_ranks = buffer.clone(memory_format=torch.contiguous_format)
            dist.broadcast(first_ranks, 0)
            buffer.copy_(first_ranks)
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # broadcast_buffers has a newer name
            ddp = nn.parallel.DistributedDataParallel(
                objective, broadcast_buffers=False, find_unused_parameters=unused, gradient_as_bucket_view=True
            )

        def distributed(*args: Any) -> Any:
            with nullcontext() if self.is_last_piece else ddp.no_sync():
                return ddp(*args)

        return distributed

    def count(self, **sums: Any) -> None:
        for name, value in sums.items():
            self.sums[name] += self.piece_weight * torch.as_tensor(value).detach()

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss * (self.piece_weight / self.rough_count)).backward()

    def average(self) -> None:
        totals = torch.stack([blobs.send(value.float(), self.device) for value in self.sums.values()])
        if ranks.world() > 1:
            dist.all_reduce(totals)
        self.totals = dict(zip(self.sums, totals, strict=True))
        self.sums.clear()
        self.scaler.unscale_(self.all_weights)
        correction = self.rough_count * ranks.world() / self.totals["count"].clamp(min=1)  # DDP has divided by ranks
        torch._foreach_mul_([weight.grad for weight in self.model.parameters() if weight.grad is not None], correction)
