"""Stay fast while other programs hold some of the cores.

Between operations, torch's OpenMP threads spin. On idle cores that is the fastest way to wait. On busy ones they spin
while the thread that they wait for has no core, and work becomes tens of times slower. Fewer threads would cure that,
but would round differently, and resuming must stay exact. So the threads stay, and sleep in place of spinning.

GNU OpenMP reads its waiting policy only when it is loaded. However, it stops spinning whenever it has more threads
than there are cores, so a spare team of idle threads is a switch. Linux only.
"""

import ctypes
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_LOOK_SECONDS = 0.25
_CROWDED = 0.15  # seconds a second that our threads, together, stand in line for a core
_SHORTEST_SLEEP_SECONDS = 1
_LONGEST_SLEEP_SECONDS = 16


def _seconds_in_line() -> float:
    nanoseconds = 0
    for statistics in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError, IndexError):  # a thread may have ended
            nanoseconds += int(statistics.read_text().split()[1])
    return nanoseconds / 1e9


def _looks() -> Iterator[bool]:
    """Whether each passing moment was crowded."""
    while True:
        before = _seconds_in_line()
        time.sleep(_LOOK_SECONDS)
        yield _seconds_in_line() - before > _CROWDED * _LOOK_SECONDS


@contextmanager
def sleeping_waits() -> Iterator[None]:
    """A team lasts as long as the thread that started it."""
    released = threading.Event()

    def hold_a_team() -> None:
        process = ctypes.CDLL(None)
        any_harmless_work = process.getpid
        process.GOMP_parallel(any_harmless_work, None, len(os.sched_getaffinity(0)) + 1, 0)
        released.wait()

    threading.Thread(target=hold_a_team, daemon=True).start()
    try:
        yield
    finally:
        released.set()


def _respond_to(looks: Iterator[bool]) -> None:
    """Waking from sleep also counts as standing in line, so the only way to see a calm is to try spinning again."""
    seconds = _SHORTEST_SLEEP_SECONDS
    for crowded in looks:
        if crowded:
            with sleeping_waits():
                time.sleep(seconds)
            seconds = min(2 * seconds, _LONGEST_SLEEP_SECONDS)
        else:
            seconds = _SHORTEST_SLEEP_SECONDS


@cache
def watch() -> None:
    """Start watching, once for the process. A waiting policy that the user has set is left alone."""
    if os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
        return
    if Path("/proc/self/schedstat").exists() and hasattr(ctypes.CDLL(None), "GOMP_parallel"):
        threading.Thread(target=_respond_to, args=[_looks()], daemon=True).start()
