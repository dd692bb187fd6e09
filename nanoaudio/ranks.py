"""The processes of one run: what they tell each other, and how one machine's are started and ended together."""

import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nanoaudio.console import InputError

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # Windows lacks the third, and alone has the last
_INTERRUPTED = 128 + signal.SIGINT  # a shell's exit statuses
_TERMINATED = 128 + signal.SIGTERM


def handle_stop_signals(handler: Callable[[int, Any], None], cleanup: ExitStack) -> None:
    """Until `cleanup` ends. Under nohup, a hang-up stays ignored."""
    for name in _STOP_SIGNALS:
        number = getattr(signal, name, None)
        if number is None:
            continue
        previous = signal.getsignal(number)
        if previous != signal.SIG_IGN or name != "SIGHUP":
            signal.signal(number, handler)
            cleanup.callback(signal.signal, number, previous)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def gather(items: list[Any]) -> list[Any]:
    """Every rank's items, on every rank."""
    if world() == 1:
        return items
    parts: list[Any] = [None] * world()
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]


def broadcast(value: Any, source: int) -> Any:
    """The source rank's value, on every rank."""
    box = [value]
    if world() > 1:
        dist.broadcast_object_list(box, source)
    return box[0]


def largest(*numbers: int) -> list[int]:
    """For each number, the largest that any rank has."""
    values = torch.tensor(numbers, dtype=torch.long)
    if world() > 1:
        dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.tolist()


def wait_for_all() -> None:
    largest(0)  # dist.barrier would go through the GPUs


def _spawned(number: int, work: Callable[..., None], n_ranks: int, folder: str, threads: int) -> None:
    torch.set_num_threads(max(1, threads // n_ranks))
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        store = dist.FileStore(os.path.join(folder, "store"), n_ranks)  # a file, so two jobs cannot want one port
        work(number, store=store, rank=number, world_size=n_ranks)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except (InputError, OSError) as error:
        _fail(folder, str(error))
    except Exception:
        _fail(folder, f"rank {number}: {traceback.format_exc()}")


def _fail(folder: str, message: str) -> None:
    Path(folder, f"error-{time.time_ns()}").write_text(message, "utf-8", "replace")
    sys.exit(1)


def _wait(processes: list[Any]) -> list[int | None]:
    """Wait until all have ended or one has failed, and end the rest. Returns their statuses from before that."""
    while True:
        statuses = [process.exitcode for process in processes]
        failed = set(statuses) - {None, 0, _TERMINATED}
        running = [process.sentinel for process in processes if process.exitcode is None]
        if failed or None not in statuses:
            break
        if running:
            multiprocessing.connection.wait(running, timeout=1)
    grace_seconds = 2 if _INTERRUPTED in statuses else 0
    for process in processes:
        process.join(grace_seconds)
        process.kill()
        process.join()
    return statuses


def _raise_the_cause(statuses: list[int | None], folder: str, received: list[int]) -> None:
    killers = {number: -status for number, status in enumerate(statuses) if status and status < 0}
    errors = sorted(Path(folder).glob("error-*"))
    if killers and not received:
        number = min(killers)
        name = signal.Signals(killers[number]).name
        hint = "; if memory ran out, lower --batch-seconds" if name == "SIGKILL" else ""
        raise InputError(f"rank {number} was killed by {name}{hint}")
    if errors and not killers:
        raise InputError(errors[0].read_text("utf-8"))  # the first is the cause; the others only lost their peer
    failures = [status for status in statuses if status]
    if failures:
        raise SystemExit(128 + received[0] if received else failures[0])


class Supervisor(ExitStack):
    """Around mp.spawn: pass stop signals on to the ranks, and end them all with the first one's error."""

    def __init__(self, work: Callable[..., None], n_ranks: int) -> None:
        """Each rank calls work(rank, **init_process_group's arguments)."""
        super().__init__()
        self.received: list[int] = []
        self.folder = self.enter_context(tempfile.TemporaryDirectory())
        threads = torch.get_num_threads()
        self.work_of_a_rank = partial(_spawned, work=work, n_ranks=n_ranks, folder=self.folder, threads=threads)
        handle_stop_signals(self._pass_on, self)

    def _terminate(self) -> None:
        for child in multiprocessing.active_children():
            child.terminate()

    def _pass_on(self, number: int, _: Any) -> None:
        self.received.append(number)
        if sys.platform != "win32":  # there that kills outright, and the console tells every process anyway
            self._terminate()

    def wait(self, spawned: Any) -> None:
        if self.received:  # while they were starting, so there is nothing to save
            self._terminate()
        _raise_the_cause(_wait(spawned.processes), self.folder, self.received)
