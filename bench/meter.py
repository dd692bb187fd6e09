"""Measure a loop from inside: its arithmetic, its speed, and how long the device waits."""

import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

_PROFILED_STEPS = 5


class Finished(Exception):
    """Ends the loop, and carries the figures."""


def wait_for(device: str) -> float:
    """The time at which the device has caught up."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_flops(device: str, dtype: torch.dtype, size: int) -> float:
    """Operations a second in a large matrix product of random numbers: the best of a few tries."""
    a, b = torch.randn(2, size, size, device=device).to(dtype)
    seconds = []
    for _ in range(8):
        start = wait_for(device)
        for _ in range(4):
            a @ b
        seconds.append((wait_for(device) - start) / 4)
    return 2 * size**3 / min(seconds)


def _convolution_gradients(upstream: Any, x: Any, weight: Any, *others: Any, **_: Any) -> int:
    """Each gradient costs what the convolution does. torch's own formula forgets the groups."""
    n_gradients = sum(others[-1][:2])
    return 2 * math.prod(upstream) * math.prod(weight[1:]) * n_gradients


def counting_flops() -> FlopCounterMode:
    return FlopCounterMode(display=False, custom_mapping={torch.ops.aten.convolution_backward: _convolution_gradients})


class Meter:
    """Call step() after each step. The phases are: warming up, timing, and profiling."""

    def __init__(self, device: str, warm_steps: int, timed_steps: int, take_turn: Callable[[], None]) -> None:
        """`take_turn` is called after the first step, where the compiler works. It waits until the device is free."""
        self.device = device
        self.timed_from = warm_steps
        self.profiled_from = warm_steps + timed_steps
        self.take_turn = take_turn
        self.n_steps = 0
        self.audio_seconds = self.n_real = self.n_padded = 0.0
        self.started = self.phase_started = time.perf_counter()
        self.figures: dict[str, float] = {}
        self.profiling = ExitStack()

    def count_frames(self, n_real: int, n_padded: int) -> None:
        self.n_real += n_real
        self.n_padded += n_padded

    def step(self, audio_seconds: float) -> None:
        self.n_steps += 1
        self.audio_seconds += audio_seconds
        if self.n_steps == 1:
            self.figures["first_step_seconds"] = wait_for(self.device) - self.started
            self.take_turn()
            self.end_phase()
        if self.n_steps == self.timed_from:
            self.figures["warm_up_seconds"] = self.end_phase()
        elif self.n_steps == self.profiled_from:
            self.end_timing()
        elif self.n_steps == self.profiled_from + _PROFILED_STEPS:
            self.end_profiling()
            raise Finished(self.figures)

    def end_phase(self) -> float:
        started, self.phase_started = self.phase_started, wait_for(self.device)
        self.audio_seconds = self.n_real = self.n_padded = 0
        return self.phase_started - started

    def end_timing(self) -> None:
        audio_seconds = self.audio_seconds
        self.figures["padding"] = 1 - self.n_real / self.n_padded
        self.figures["rate"] = audio_seconds / self.end_phase()
        if self.device == "cuda":
            self.figures["gigabytes"] = torch.cuda.max_memory_reserved() / 1e9
            self.profiler = self.profiling.enter_context(profile(activities=[ProfilerActivity.CUDA]))

    def end_profiling(self) -> None:
        """The profiler slows the host, so the kernels' time is set against the speed that was measured without it."""
        if self.device != "cuda":
            return
        wait_for(self.device)
        self.profiling.close()
        kernels = sorted(self.profiler.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
        busy_seconds = sum(kernel.self_device_time_total for kernel in kernels) / 1e6
        self.figures["waiting"] = max(0, 1 - busy_seconds / self.audio_seconds * self.figures["rate"])
        print(f"the kernels of a step take {busy_seconds / _PROFILED_STEPS * 1e3:.1f} ms", file=sys.stderr)
        for kernel in kernels[:40]:
            milliseconds = kernel.self_device_time_total / _PROFILED_STEPS / 1e3
            print(f"{milliseconds:7.2f} ms {kernel.count // _PROFILED_STEPS:5} x {kernel.key:.170}", file=sys.stderr)
