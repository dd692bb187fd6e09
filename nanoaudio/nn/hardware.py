"""What this computer offers, within the limits that a container sets, and how work is placed on it."""

import atexit
import ctypes
import gc
import os
import platform
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from nanoaudio.console import InputError, say
from nanoaudio.nn import crowding

_CGROUP = Path("/sys/fs/cgroup")
HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_MOST_WORKERS = 4  # each takes memory of its own
_WORKING_BYTES = 1e9  # on a GPU: CUDA itself, and a small batch
_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3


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
    """About what this process could take."""
    limits = [_read(group / "memory.max") for group in _own_groups()]
    limits.append(_read(_CGROUP / "memory/memory.limit_in_bytes"))  # version 1
    sizes = [int(limit) for limit in limits if limit.strip().isdecimal()]
    return min([psutil.virtual_memory().available, *sizes])


def cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name", "unknown CPU"))


def cpu_has(*instructions: str) -> bool:
    """Whether it has any of these, by torch's names."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in instructions)


def cpu_has_bf16() -> bool:
    return cpu_has("avx512_bf16", "amx_bf16")


def has_bf16(device: torch.device) -> bool:
    """Whether it computes in bf16, and does not merely emulate that, as a T4 does."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and cpu_has_bf16()


def gpu_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


@cache
def cuda_works() -> bool:
    """Whether there is a GPU that this torch can use. If there is one that it cannot, say why."""
    if not torch.cuda.is_available():
        if torch.cuda.device_count():
            say(f"warning: the GPU's driver cannot run torch for CUDA {torch.version.cuda}; update the driver")
        return False
    with warnings.catch_warnings(action="ignore"):  # torch's own is a page long
        has_kernels = _has_kernels(torch.cuda.get_device_capability(), torch.cuda.get_arch_list())
    if not has_kernels:
        say(
            f"warning: this build of torch has no kernels for the {torch.cuda.get_device_name()}; "
            "to use it, install the build for CUDA 12.6 from pytorch.org"
        )
    return has_kernels


def _has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """sm_86 runs on 8.6 to 8.9, and compute_86 on all from 8.6 on. Trying a kernel would take memory on every rank."""
    major, minor = capability
    targets = [found.groups() for name in architectures if (found := re.match(r"(sm|compute)_(\d+)(\d)", name))]
    for kind, built_major, built_minor in targets:
        is_old_enough = (int(built_major), int(built_minor)) <= (major, minor)
        if is_old_enough and (kind == "compute" or int(built_major) == major):
            return True
    return not targets  # AMD's builds name theirs otherwise


def pick_device(name: str | torch.device = "auto", index: int = 0) -> torch.device:
    """The device that a name such as auto, cpu or cuda:1 means. `index` serves for a name with no number."""
    kind, _, number = str(name).partition(":")
    if kind == "auto":  # Apple's GPU has never been tried, so it has to be asked for
        kind = "cuda" if cuda_works() else "cpu"
    is_available: dict[str, Any] = {"cuda": cuda_works, "mps": torch.backends.mps.is_available, "cpu": lambda: True}
    if kind not in is_available or (number and not number.isdecimal()):
        raise InputError(f"the device {name} is unknown; give cpu, mps, cuda or cuda:N")
    index = int(number or index)
    if not is_available[kind]() or (kind == "cuda" and index >= torch.cuda.device_count()):
        raise InputError(f"--device {kind}: torch finds no such device number {index}; lower --nprocs, or use the cpu")
    if kind != "cuda":
        return torch.device(kind)
    torch.cuda.set_device(index)
    return torch.device(kind, index)


def roomy(device: torch.device, network: torch.nn.Module) -> torch.device:
    """For --device auto: the CPU, if a network's weights would leave a GPU no room to work in."""
    n_bytes = sum(weight.nbytes for weight in network.parameters())
    if device.type != "cuda" or n_bytes + _WORKING_BYTES < gpu_bytes(device):
        return device
    say(f"the {torch.cuda.get_device_name(device)} has no room for {n_bytes / 1e9:.1f} GB of weights; using the CPU")
    return torch.device("cpu")


def batch_seconds(device: torch.device) -> float:
    """How much audio to apply a network to at once. Apple's GPU shares the system's memory, as a CPU does."""
    if device.type != "cuda":
        return 20
    return min(1200, 30 * round(gpu_bytes(device) / 2**30))


def wait_for(device: torch.device) -> None:
    """Until its work is done. Apple's GPU then forgets what it has kept for each shape, which has no bound."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    if device.type == "mps":
        torch.mps.empty_cache()


@contextmanager
def using_threads(n_threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(n_threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def n_workers(device: torch.device) -> int:
    return min(torch.get_num_threads(), _MOST_WORKERS) if device.type == "cpu" else 1


def side_by_side(work: Callable[[Any], Any], items: Iterable[Any], device: torch.device) -> Iterator[Any]:
    """map(), with a CPU's cores shared out among the items, which is faster than sharing each operation among them.

    An item gets as many threads when it is alone, so that its rounding never depends on the others.
    """
    n_at_once = n_workers(device)
    if n_at_once == 1:
        yield from map(work, items)
        return
    with using_threads(torch.get_num_threads() // n_at_once):
        pool = ThreadPoolExecutor(n_at_once)
        try:
            yield from pool.map(work, items)
        finally:
            pool.shutdown(cancel_futures=True)


def autocast(device: torch.device, precision: str) -> Any:
    return torch.autocast(device.type, HALVES.get(precision, torch.bfloat16), enabled=precision in HALVES)


def give_memory_back() -> None:
    """After a phase that used much. tune_process has the allocator keep what is freed."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def tune_process(from_scratch: bool = False) -> None:
    """Process-wide settings, for commands only."""
    torch.set_flush_denormal(True)
    atexit.register(gc.freeze)  # or Python spends a third of a second on collecting torch's modules at the end
    # oneDNN takes two milliseconds to make a kernel, and a run has a few dozen for each of its shapes.
    # Each takes up to half a megabyte, and beside a released encoder there is no memory to spare.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "2048" if from_scratch else "512")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")  # torch's own cache of them only takes memory
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > usable_cores():
        torch.set_num_threads(usable_cores())
    if torch.get_num_threads() > 1:
        crowding.watch()
    warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step")  # a first step may be skipped
    if torch.cuda.is_available():
        if sys.platform == "linux":  # or batches of many sizes would each keep memory of their own
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        torch.set_float32_matmul_precision("high")
        torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a new plan for every length
    if platform.libc_ver()[0] == "glibc":  # keep freed blocks, or every step faults the same pages in again
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
        libc.mallopt(_M_TOP_PAD, 2**27)  # or a thread's own arena would give its heaps of 64 MB back
