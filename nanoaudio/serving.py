"""Make a trained network ready to be applied: place it, and choose its arithmetic."""

from typing import Any

import torch

from nanoaudio import arithmetic
from nanoaudio.console import InputError, say
from nanoaudio.devices import pick_device

PRECISIONS = ["auto", "fp32", "bf16", "fp16", "int8"]


def choose_device(device: str, precision: str) -> torch.device:
    """Check both choices. Call it before the slow loading."""
    if precision not in PRECISIONS:
        raise InputError(f"--precision {precision} is unknown; choose from {', '.join(PRECISIONS)}")
    if precision != "int8":
        return pick_device(device)
    if device not in ("auto", "cpu"):
        raise InputError(f"--precision int8 is for a CPU; leave out --device {device}, or use bf16")
    return torch.device("cpu")


def prepare(network: Any, device: torch.device, precision: str) -> str:
    """Move and convert `network` in place. Returns the precision to give devices.autocast."""
    network.to(device)
    is_our_choice = precision == "auto"
    if is_our_choice:
        precision = arithmetic.for_applying(device, arithmetic.width_of(network.encoder.parameters()))
    how = arithmetic.apply(network, device, precision)
    if is_our_choice:
        say(f"computing in {how}")
    return precision
