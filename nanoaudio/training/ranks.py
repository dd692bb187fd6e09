"""The processes of one run: what they tell each other, and how one machine's are started and ended together."""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from nanoaudio.console import InputError

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # Windows lacks the third, and alone has the last
_INSISTING_SECONDS = 5  # a Ctrl-C so long after the first does not wait for the step to end
_GRACE_SECONDS = 2  # for the other ranks to end by themselves, once one has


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


class StopSignals(ExitStack):
    """From its making until it is closed, they are only noted, so that the step in hand can end and be saved."""

    def __init__(self) -> None:
        super().__init__()
        self.received = 0  # by this rank
        self.agreed = 0  # by any rank, when they last compared
        handle_stop_signals(self._note, self)

    def _note(self, number: int, _: Any) -> None:
        if not self.received:
            self.received = number
            self.received_at = time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.received_at > _INSISTING_SECONDS:
            raise KeyboardInterrupt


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


def _spawned(number: int, work: Callable[..., None], n_ranks: int, folder: str, threads: int, endings: Any) -> None:
    torch.set_num_threads(max(1, threads // n_ranks))
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        store = dist.FileStore(os.path.join(folder, "store"), n_ranks)  # a file, so two jobs cannot want one port
        work(number, store=store, rank=number, world_size=n_ranks)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except SystemExit as stop:  # the ranks have agreed on it, so none must be cut short
        endings.put(stop)
    except (InputError, OSError) as error:
        endings.put(InputError(str(error)))
        sys.exit(1)


class Supervisor(ExitStack):
    """Around mp.spawn: pass stop signals on to the ranks, and end them all with the first one's error."""

    def __init__(self, work: Callable[..., None], n_ranks: int) -> None:
        """Each rank calls work(rank, **init_process_group's arguments)."""
        super().__init__()
        self.received: list[int] = []
        self.endings = mp.get_context("spawn").SimpleQueue()  # exceptions that need no traceback
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.work_of_a_rank = partial(
            _spawned, work=work, n_ranks=n_ranks, folder=folder, threads=torch.get_num_threads(), endings=self.endings
        )
        logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # it warns of each rank that it ends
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
        try:
            while not spawned.join(grace_period=_GRACE_SECONDS):
                pass
        except mp.ProcessExitedException as failure:
            if failure.signal_name and not self.received:
                hint = "; if memory ran out, lower --batch-seconds" if failure.signal_name == "SIGKILL" else ""
                raise InputError(f"rank {failure.error_index} was killed by {failure.signal_name}{hint}") from None
            self.endings.put(SystemExit(failure.exit_code))
        if not self.endings.empty():
            ending = self.endings.get()
            raise SystemExit(128 + self.received[0]) if self.received and isinstance(ending, SystemExit) else ending
