"""What this computer offers: cores, memory and instructions, within the limits that a container sets."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path

import torch

_CGROUP = Path("/sys/fs/cgroup")


def _read(path: Path) -> str:
    """Empty where the system has no such file."""
    with suppress(OSError):
        return path.read_text()
    return ""


def _own_groups() -> list[Path]:
    """This process's control group and those above it, any of which may set a limit."""
    own = re.search(r"^0::/(.*)", _read(Path("/proc/self/cgroup")), re.MULTILINE)
    path = Path(own[1] if own else "")
    return [_CGROUP / part for part in (path, *path.parents)]


def usable_cores() -> int:
    """The fewest that affinity and CPU quotas allow."""
    cores = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    quotas = [_read(group / "cpu.max") for group in _own_groups()]
    quotas.append(_read(_CGROUP / "cpu/cpu.cfs_quota_us") + _read(_CGROUP / "cpu/cpu.cfs_period_us"))  # version 1
    for quota in quotas:
        microseconds = re.match(r"(\d+)\s+(\d+)", quota)  # "max" and -1 mean no limit
        if microseconds:
            cores.append(max(1, round(int(microseconds[1]) / int(microseconds[2]))))
    return min(cores)


def memory_bytes() -> float:
    """About what this process could take, if the system says."""
    available = re.search(r"MemAvailable:\s+(\d+) kB", _read(Path("/proc/meminfo")))
    limits = [_read(group / "memory.max") for group in _own_groups()]
    limits.append(_read(_CGROUP / "memory/memory.limit_in_bytes"))  # version 1
    sizes = [int(limit) for limit in limits if limit.strip().isdecimal()]
    if available:
        sizes.append(1024 * int(available[1]))
    elif hasattr(os, "sysconf"):  # macOS tells only the total, of which the system keeps a good part
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 2 // 3)
    return min(sizes, default=math.inf)


def cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name", "unknown CPU"))


def cpu_has(*instructions: str) -> bool:
    """Whether it has any of these, by torch's names."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in instructions)


def cpu_has_bf16() -> bool:
    return cpu_has("avx512_bf16", "amx_bf16")


def gpu_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)
