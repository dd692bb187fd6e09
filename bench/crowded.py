"""Train the demo on two cores while other programs hold one of them. Linux only.

python -m bench.crowded
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.measure import python

STEPS = 100
FIRST_TIMED_STEP = 10


@contextmanager
def held(core: int, n_programs: int) -> Iterator[None]:
    programs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(n_programs)]
    try:
        for program in programs:
            os.sched_setaffinity(program.pid, {core})
        yield
    finally:
        for program in programs:
            program.kill()
            program.wait()


def training_seconds(n_threads: int) -> float:
    os.environ["OMP_NUM_THREADS"] = str(n_threads)
    with tempfile.TemporaryDirectory() as out:
        flags = f"--device cpu --steps {STEPS + 1} --log-every 10 --val-every 9999".split()
        python("train_ctc.py", "--out", out, *flags, stderr=subprocess.DEVNULL)
        rows = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    seconds_at = {row["step"]: row["seconds"] for row in rows}
    return seconds_at[STEPS] - seconds_at[FIRST_TIMED_STEP]


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)
    alone = training_seconds(n_threads=1)
    print(f"one undisturbed thread: {alone:.1f} s")
    for n_programs in 0, 1, 3:
        with held(cores[0], n_programs):
            seconds = training_seconds(n_threads=2)
        print(f"two threads, {n_programs} other programs on one core: {seconds:.1f} s, {seconds / alone:.2f}x")


if __name__ == "__main__":
    main()
