"""Kill a two-rank run with SIGKILL at random moments, and check that it always ends as the unbroken run does.

    python bench/faults.py [--kills 50] [--script train_ctc.py] [--data data/demo]

Kills take turns: the whole job at a random moment, the whole job in the middle of a save, and one rank. A run is
restarted until it finishes and is compared; then a new one starts. Linux only.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).parent.parent


def outcome(out: Path) -> tuple[Any, ...]:
    """Everything that must be equal: the bytes of the last and best weights, and the metrics but for the times."""
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    saved = (torch.load(out / name, weights_only=True)["weights"] for name in ("last.pt", "best.pt"))
    return (
        [{key: value for key, value in row.items() if "second" not in key and "memory" not in key} for row in rows],
        [{key: weight.numpy().tobytes() for key, weight in weights.items()} for weights in saved],
    )


def wait(job: subprocess.Popen[bytes], condition: Callable[[], Any]) -> None:
    while job.poll() is None and not condition():
        time.sleep(0.001)


def kill(job: subprocess.Popen[bytes], out: Path, turn: int, rng: random.Random) -> bool:
    """Let the job save a step and train a little more, then kill it. Returns whether that cut a checkpoint short."""
    started = time.time()
    wait(job, lambda: (out / "last.pt").exists() and (out / "last.pt").stat().st_mtime > started)
    time.sleep(rng.uniform(0, 1))
    if turn % 3 == 1:
        wait(job, lambda: any(out.glob(".*.pt.*.partial")))
    with suppress(ProcessLookupError, FileNotFoundError, IndexError):  # it may just have finished
        if turn % 3 == 2:
            os.kill(
                int(rng.choice(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()[-2:])),
                signal.SIGKILL,
            )
        else:
            os.killpg(job.pid, signal.SIGKILL)
    job.communicate()  # returns once every rank has closed its output
    return any(out.glob(".*.pt.*.partial"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--script", default="train_ctc.py")
    parser.add_argument("--data", default="data/demo")
    args, rng = parser.parse_args(), random.Random(0)
    flags = "--nprocs 2 --device cpu --steps 30 --batch-seconds 6 --val-every 15 --log-every 4 --save-minutes 0".split()
    counts = {"kills": 0, "during_saves": 0, "runs": 0, "identical": 0}
    with tempfile.TemporaryDirectory() as folder:

        def start(out: Path) -> subprocess.Popen[bytes]:
            command = [sys.executable, str(ROOT / args.script), "--data", args.data, "--out", str(out), *flags]
            return subprocess.Popen(
                command, stderr=subprocess.PIPE, start_new_session=True, env=os.environ | {"TMPDIR": folder}
            )

        def finish(out: Path) -> tuple[Any, ...]:
            job = start(out)
            messages = job.communicate()[1]
            return sys.exit(messages.decode()) if job.returncode else outcome(out)

        expected = finish(Path(folder, "unbroken"))
        while counts["kills"] < args.kills:
            out, done = Path(folder, str(counts["runs"])), False
            while counts["kills"] < args.kills and not done:
                job = start(out)
                cut_short = kill(job, out, counts["kills"], rng)
                if job.returncode not in (0, -signal.SIGKILL) and counts["kills"] % 3 != 2:
                    sys.exit(f"a restart failed by itself, with status {job.returncode}")
                counts["kills"] += job.returncode != 0
                counts["during_saves"] += cut_short
                done = torch.load(out / "last.pt", weights_only=True)["state"]["step"] == 30  # it must always load
            counts["runs"] += 1
            counts["identical"] += (outcome(out) if done else finish(out)) == expected
    print(json.dumps(counts))
    sys.exit(counts["identical"] != counts["runs"])


if __name__ == "__main__":
    main()
