"""Build a run's optimiser and learning-rate schedule from its settings."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from nanoaudio.settings import RunConfig


def orthogonalise(x: Tensor) -> Tensor:
    """Move the singular values of a stack of wide matrices close to 1, by five Newton-Schulz steps."""
    x = x.bfloat16() if x.is_cuda else x
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum for the groups marked `hidden`, sized to share AdamW's rate; AdamW for the others.

    torch's own Muon takes one matrix at a time and always in bf16, which most CPUs only emulate.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in filter(lambda group: group.get("hidden"), self.param_groups):
            alike = defaultdict(list)
            for p in filter(lambda p: p.grad is not None, group["params"]):
                alike[p.shape].append(p)
                if not self.state[p]:
                    self.state[p] = {"step": torch.zeros(()), "momentum": torch.zeros_like(p)}  # AdamW expects a step
            for shape, weights in alike.items():
                grads, momenta = [p.grad for p in weights], [self.state[p]["momentum"] for p in weights]
                torch._foreach_lerp_(momenta, grads, 0.05)
                ahead = torch.stack(torch._foreach_lerp(grads, momenta, 0.95)).flatten(2)  # Nesterov
                update = orthogonalise(ahead.mT).mT if shape[0] > ahead.shape[2] else orthogonalise(ahead)
                size = 0.2 * max(update.shape[1:]) ** 0.5
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(weights, update.reshape(-1, *shape).unbind(), alpha=-group["lr"] * size)
                for p in weights:
                    p.grad = None  # so that AdamW passes over it
        super().step()


def build_optimizer(model: nn.Module, cfg: RunConfig, device: torch.device) -> torch.optim.Optimizer:
    inner = [m for name, m in model.named_modules() if "." in name and not name.startswith("out.")]
    layers = [m for m in inner if isinstance(m, (nn.Linear, nn.Conv1d))]
    hidden = {m.weight for m in layers if cfg.optimizer == "muon" and min(m.weight.shape[:2]) >= 32}  # and no head
    learning = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in learning if p.ndim > 1 and p not in hidden], "weight_decay": cfg.weight_decay},
        {"params": [p for p in learning if p.ndim <= 1], "weight_decay": 0.0},  # biases and norms
    ]
    if matrices := [p for p in learning if p in hidden]:
        groups.append({"params": matrices, "weight_decay": cfg.weight_decay, "hidden": True})
    adam = {"betas": (0.9, 0.98), "eps": 1e-6}
    choices: dict[str, tuple[Any, dict[str, Any]]] = {
        "adamw": (torch.optim.AdamW, adam | {"fused": True}),
        "adam": (torch.optim.Adam, adam | {"fused": True}),
        "muon": (Muon, adam | {"foreach": True}),  # not fused, which would be trusted to skip a bad step itself
        "sgd": (torch.optim.SGD, {"momentum": 0.9}),  # the fused one cannot start a momentum late, or skip a first step
        "adadelta": (torch.optim.Adadelta, {"rho": 0.95, "eps": 1e-8}),
    }
    kind, options = choices[cfg.optimizer]
    if cfg.optimizer == "adamw" and device.type == "cuda":
        with suppress(Exception):  # apex is optional, and can import without the extension that it needs
            from apex.optimizers import FusedAdam

            FusedAdam([torch.zeros(1, device=device)])
            kind, options = FusedAdam, adam
    if cfg.shard_optimizer and dist.is_initialized():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(groups, kind, lr=cfg.lr, **options)
    return kind(groups, lr=cfg.lr, **options)


def build_schedule(
    optimizer: torch.optim.Optimizer, cfg: RunConfig, start: int, plateaus: Callable[[], int]
) -> LRScheduler:
    """The schedule at step `start`. It is built from the settings, never loaded, so that they may change."""
    warm = max(2, round(cfg.warmup * cfg.steps))  # OneCycleLR divides by zero on a warm-up of one step
    total = max(cfg.steps, warm + 1)
    decays: dict[str, Callable[[int], float]] = {
        "linear": lambda step: min(1, (total - step) / (total - warm)),
        "exponential": lambda step: cfg.lr_decay ** (step / total),
        "plateau": lambda step: cfg.lr_decay ** plateaus(),
    }

    def build(last: int) -> LRScheduler:
        if cfg.schedule == "onecycle":
            shape: Any = {"pct_start": warm / (total + 1), "anneal_strategy": "linear", "cycle_momentum": False}
            return OneCycleLR(optimizer, cfg.lr, total + 1, last_epoch=last, **shape)
        return LambdaLR(optimizer, lambda step: min(1, (step + 1) / warm) * decays[cfg.schedule](step), last)

    build(-1)  # writes the starting rates into the optimiser
    return build(start - 1)
