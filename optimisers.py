"""Build a run's optimiser and learning-rate schedule from its settings."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

if TYPE_CHECKING or not __package__:
    from settings import RunConfig
else:
    from .settings import RunConfig


def build_optimizer(model: nn.Module, cfg: RunConfig, device: torch.device) -> torch.optim.Optimizer:
    learning = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in learning if p.ndim > 1], "weight_decay": cfg.weight_decay},
        {"params": [p for p in learning if p.ndim <= 1], "weight_decay": 0.0},  # biases and norms
    ]
    adam = {"betas": (0.9, 0.98), "eps": 1e-6}
    choices: dict[str, tuple[Any, dict[str, Any]]] = {
        "adamw": (torch.optim.AdamW, adam | {"fused": True}),
        "adam": (torch.optim.Adam, adam | {"fused": True}),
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
