"""Find apex's optimiser, and save and restore any, sharded or not."""

from typing import Any

import torch
from torch.optim import Optimizer


def apex_fused_adam(device: torch.device) -> Any:
    """apex is optional, and can import without the extension that it needs."""
    if device.type != "cuda":
        return None
    try:
        from apex.optimizers import FusedAdam

        FusedAdam([torch.zeros(1, device=device)])
    except Exception:
        return None
    return FusedAdam


def skips_by_itself(optimizer: Optimizer) -> bool:
    """Whether it leaves all as it is when its `found_inf` is 1."""
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW) and bool(optimizer.defaults["fused"])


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
