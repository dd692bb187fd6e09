"""Build a run's optimiser and learning-rate schedule from its settings."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from nanoaudio.history import History
from nanoaudio.muon import Muon
from nanoaudio.settings import RunConfig

_ADAM = {"betas": (0.9, 0.98), "eps": 1e-6}
_OPTIMIZERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "adamw": (torch.optim.AdamW, _ADAM | {"fused": True}),
    "adam": (torch.optim.Adam, _ADAM | {"fused": True}),
    "muon": (Muon, _ADAM | {"fused": True}),
    "sgd": (torch.optim.SGD, {"momentum": 0.9}),  # the fused one cannot start a momentum late
    "adadelta": (torch.optim.Adadelta, {"rho": 0.95, "eps": 1e-8}),
}
_NARROWEST_FOR_MUON = 32
_SLOW_RATE = 1 / 50


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The weights that suit Muon: not those of the model's own top-level layers, nor any under `out`."""
    hidden: set[Any] = set()
    for name, layer in model.named_modules():
        is_inner = "." in name and not name.startswith("out.")
        if is_inner and isinstance(layer, (nn.Linear, nn.Conv1d)):
            if min(layer.weight.shape[:2]) >= _NARROWEST_FOR_MUON:
                hidden.add(layer.weight)
    return hidden


def _groups(model: nn.Module, cfg: RunConfig, slow: Sequence[nn.Parameter]) -> list[dict[str, Any]]:
    hidden = _hidden_matrices(model) if cfg.optimizer == "muon" else set()
    at_own_rate = set(slow)
    learning = [weight for weight in model.parameters() if weight.requires_grad and weight not in at_own_rate]
    matrices = [weight for weight in learning if weight.ndim > 1 and weight not in hidden]
    biases_and_norms = [weight for weight in learning if weight.ndim <= 1]
    for_muon = [weight for weight in learning if weight in hidden]
    groups = [
        {"params": matrices, "weight_decay": cfg.weight_decay},
        {"params": biases_and_norms, "weight_decay": 0.0},
    ]
    if for_muon:
        groups.append({"params": for_muon, "weight_decay": cfg.weight_decay, "hidden": True})
    if slow:
        groups.append({"params": list(slow), "weight_decay": 0.0, "lr": _SLOW_RATE * cfg.lr})
    return groups


def _apex_adam(device: torch.device) -> Any:
    """apex is optional, and can import without the extension that it needs."""
    try:
        from apex.optimizers import FusedAdam

        FusedAdam([torch.zeros(1, device=device)])
    except Exception:
        return None
    return FusedAdam


def build_optimizer(model: nn.Module, cfg: RunConfig, slow: Sequence[nn.Parameter] = ()) -> Optimizer:
    """For a model that is on its device already. The `slow` weights are pretrained, and learn at a fraction of --lr."""
    kind, options = _OPTIMIZERS[cfg.optimizer]
    device = next(model.parameters()).device
    if cfg.optimizer == "adamw" and device.type == "cuda" and _apex_adam(device):
        kind, options = _apex_adam(device), _ADAM
    if cfg.shard_optimizer and dist.is_initialized():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(_groups(model, cfg, slow), kind, lr=cfg.lr, **options)
    return kind(_groups(model, cfg, slow), lr=cfg.lr, **options)


def _local(optimizer: Optimizer) -> Optimizer:
    """This rank's part of a sharded optimiser; any other optimiser itself."""
    return getattr(optimizer, "optim", optimizer)


def name_of(optimizer: Optimizer) -> str:
    return type(_local(optimizer)).__name__


def collect(optimizer: Any, rank: int) -> None:
    """Bring the whole state of a sharded optimiser to one rank."""
    if _local(optimizer) is not optimizer:
        optimizer.consolidate_state_dict(rank)


def restore(optimizer: Optimizer, saved: dict[str, Any], saved_name: str) -> bool:
    """Load the moments, and keep today's rate and decay. False if they are another optimiser's."""
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if saved_name != name_of(optimizer) or saved_sizes != sizes:
        return False
    for old, new in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        old.update(new, params=old["params"], initial_lr=new["lr"])
    optimizer.load_state_dict(saved)
    local = _local(optimizer)
    if local is not optimizer:  # sharding leaves step counts on the CPU, and a second copy of the state
        local.load_state_dict(local.state_dict())
        optimizer.state.clear()
    return True


def build_schedule(optimizer: Optimizer, cfg: RunConfig, history: History) -> LRScheduler:
    """The schedule at the step where the run stands. It is built and never loaded, so that the settings may change."""
    peaks = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
    warmup_steps = max(2, round(cfg.warmup * cfg.steps))  # OneCycleLR divides by zero on a warm-up of one step
    total_steps = max(cfg.steps, warmup_steps + 1)

    def decay(step: int) -> float:
        if cfg.schedule == "linear":
            return min(1, (total_steps - step) / (total_steps - warmup_steps))
        if cfg.schedule == "exponential":
            return float(cfg.lr_decay ** (step / total_steps))
        return cfg.lr_decay**history.plateaus

    def factor(step: int) -> float:
        return min(1, (step + 1) / warmup_steps) * decay(step)

    def build(last_step: int) -> LRScheduler:
        if cfg.schedule != "onecycle":
            return LambdaLR(optimizer, factor, last_step)
        return OneCycleLR(
            optimizer,
            peaks,
            total_steps + 1,
            pct_start=warmup_steps / (total_steps + 1),
            anneal_strategy="linear",
            cycle_momentum=False,
            last_epoch=last_step,
        )

    build(-1)  # writes the starting rates into the optimiser
    return build(min(history.step, total_steps) - 1)
