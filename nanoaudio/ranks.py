"""Start one machine's ranks with mp.spawn, pass stop signals on to them, and end them all as soon as one fails."""

import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing as mp

from nanoaudio.console import InputError


def _spawned(rank: int, work: Callable[..., None], world: int, folder: str, threads: int) -> None:
    torch.set_num_threads(max(1, threads // world))
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:  # ranks meet through a file, so two jobs cannot want the same port
        work(rank, init_method=Path(folder, "store").as_uri(), rank=rank, world_size=world)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        message = str(error) if isinstance(error, (InputError, OSError)) else f"rank {rank}: {traceback.format_exc()}"
        Path(folder, f"error-{time.time_ns()}").write_text(message, errors="replace")
        sys.exit(1)


def spawn(work: Callable[..., None], world: int) -> None:
    """Call work(rank, **init_process_group's arguments) in `world` processes, and wait for them."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        stopped: list[int] = []

        def forward(number: int, _: Any) -> None:
            stopped.append(number)
            for child in multiprocessing.active_children():
                child.terminate()

        for number in signal.SIGINT, signal.SIGTERM:
            cleanup.callback(signal.signal, number, signal.signal(number, forward))
        context: Any = mp.spawn(_spawned, (work, world, folder, torch.get_num_threads()), world, join=False)
        ranks = context.processes
        if stopped:
            forward(stopped[0], None)
        while None in (codes := [rank.exitcode for rank in ranks]) and set(codes) <= {None, 0, 143}:
            multiprocessing.connection.wait([rank.sentinel for rank in ranks if rank.exitcode is None], timeout=1)
        for rank in ranks:
            rank.join(timeout=2 * (130 in codes))
            rank.kill()
            rank.join()
        killed = [(rank, -code) for rank, code in enumerate(codes) if code and code < 0]
        if killed and not stopped:
            hint = "; if memory ran out, lower --batch-seconds" * (killed[0][1] == 9)
            raise InputError(f"rank {killed[0][0]} was killed by {signal.Signals(killed[0][1]).name}{hint}")
        if not killed and (errors := sorted(Path(folder).glob("error-*"))):
            raise InputError(errors[0].read_text())  # the first is the cause; the others only lost their peer
        if any(codes):
            raise SystemExit(128 + stopped[0] if stopped else next(filter(None, codes)))
