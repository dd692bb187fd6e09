"""Where a network runs, and in which arithmetic."""

import ctypes
import platform
from typing import Any

import torch

from nanoaudio.console import InputError


def pick_device(name: str = "auto", index: int = 0) -> torch.device:
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    name, _, number = str(name).partition(":")
    name = next(kind for kind in found if found[kind]) if name == "auto" else name
    if name not in found or number and not number.isdecimal():
        raise InputError(f"the device {name}{':' * bool(number)}{number} is unknown; give cpu, mps, cuda or cuda:N")
    index = int(number or index)
    if not found[name] or name == "cuda" and index >= torch.cuda.device_count():
        raise InputError(f"--device {name}: torch finds no such device number {index}; lower --nprocs, or use the cpu")
    if name == "cuda":
        torch.cuda.set_device(index)
        return torch.device(name, index)
    return torch.device(name)


def autocast(device: torch.device, precision: str) -> Any:
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision in ("fp16", "bf16"))


def tune_process() -> None:
    """Process-wide speed settings, for commands only."""
    torch.set_flush_denormal(True)
    if torch.cuda.is_available():
        torch.set_float32_matmul_precision("high")
        torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a new plan for every length
    if platform.libc_ver()[0] == "glibc":  # keep freed blocks, or every step faults the same pages in again
        for setting, size in (-3, 1 << 25), (-1, 1 << 30):  # M_MMAP_THRESHOLD, M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(setting, size)
