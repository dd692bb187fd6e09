"""Where a network runs, and in which arithmetic."""

import ctypes
import os
import platform
import warnings
from typing import Any

import torch

from nanoaudio import crowding, machine
from nanoaudio.console import InputError

_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_M_MMAP_THRESHOLD = -3


def pick_device(name: str | torch.device = "auto", index: int = 0) -> torch.device:
    """The device that a name such as auto, cpu or cuda:1 means. `index` serves for a name with no number."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    kind, _, number = str(name).partition(":")
    if kind == "auto":
        kind = next(kind for kind in available if available[kind])
    if kind not in available or (number and not number.isdecimal()):
        raise InputError(f"the device {name} is unknown; give cpu, mps, cuda or cuda:N")
    index = int(number or index)
    if not available[kind] or (kind == "cuda" and index >= torch.cuda.device_count()):
        raise InputError(f"--device {kind}: torch finds no such device number {index}; lower --nprocs, or use the cpu")
    if kind != "cuda":
        return torch.device(kind)
    torch.cuda.set_device(index)
    return torch.device(kind, index)


def autocast(device: torch.device, precision: str) -> Any:
    if precision == "int8" and machine.cpu_has_bf16():  # for the products that int8 leaves
        precision = "bf16"
    return torch.autocast(device.type, _HALVES.get(precision, torch.bfloat16), enabled=precision in _HALVES)


def tune_process() -> None:
    """Process-wide settings, for commands only."""
    torch.set_flush_denormal(True)
    # oneDNN and torch keep a kernel for each of the last 1,024 shapes. Ours seldom recur, and would fill a gigabyte.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > machine.usable_cores():
        torch.set_num_threads(machine.usable_cores())
    if torch.get_num_threads() > 1:
        crowding.watch()
    warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step")  # a first step may be skipped
    if torch.cuda.is_available():
        torch.set_float32_matmul_precision("high")
        torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a new plan for every length
    if platform.libc_ver()[0] == "glibc":  # keep freed blocks, or every step faults the same pages in again
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
