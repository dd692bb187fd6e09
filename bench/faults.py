"""Kill jobs, stop them and fill their disk at random moments. Nothing may be lost, and each must end as if unbroken.

    python bench/faults.py [--faults 200] [--jobs train_ctc preprocess ...] [--data data/demo]

A job is started again after each fault, until it finishes and is compared with an unbroken one; then a new one
starts. Half of the signals wait until a file is half written. A full disk is a limit on the size of files, at which
a write stops short and fails. Jobs are forked from this process, so torch is imported once. Linux only.
The job `cache` needs transformers, to make a tiny released model.
"""

import argparse
import io
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from functools import partial
from importlib import import_module
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from nanoaudio import SAMPLE_RATE, check, checkpoints, plots, preprocess  # noqa: E402
from nanoaudio.training import feature_cache

_PITCHES_HZ = {"do": 523, "re": 587, "mi": 659, "so": 784, "la": 880}
_N_CLIPS = 40
_NOTES_A_CLIP = 6
_NOTE_SECONDS = 0.3
JOBS = [*check.SCRIPTS, "two_ranks", "cache", "preprocess"]
FLAGS = "--device cpu --steps 12 --batch-seconds 2 --val-every 4 --log-every 1 --keep 1".split()
HALF_WRITTEN = ".*.nanoaudio.partial"
USERS_FILE = "notes.txt"
FAULTS_A_RUN = 4  # then it is left to finish
LATEST_MOMENT = 0.4  # for a fault, as a share of an unbroken run's time


class Lost(Exception):
    """A fault did harm."""


def require(condition: object, harm: str) -> None:
    if not condition:
        raise Lost(harm)


class Process:
    """A forked command, in a process group of its own."""

    def __init__(self, command: Callable[[], None]) -> None:
        reader, writer = os.pipe()
        sys.stdout.flush()
        self.pid = os.fork()
        if not self.pid:
            os.setpgid(0, 0)
            sys.stdout = open(os.devnull, "w")
            os.dup2(writer, 2)
            os._exit(self._status_of(command))
        with suppress(PermissionError, ProcessLookupError):
            os.setpgid(self.pid, self.pid)  # in case a fault comes before the child has done so
        os.close(writer)
        self._output = open(reader, errors="replace")

    @staticmethod
    def _status_of(command: Callable[[], None]) -> int:
        try:
            command()
        except SystemExit as stop:
            if isinstance(stop.code, int):
                return stop.code
            print(stop.code, file=sys.stderr)
            return 1
        except BaseException:
            traceback.print_exc()
            return 1
        return 0

    def wait_for(self, condition: Callable[[], object]) -> None:
        """Or until it ends."""
        while not os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) and not condition():
            time.sleep(0.003)

    def children(self) -> list[int]:
        return [int(pid) for pid in Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text().split()]

    def cpu_seconds(self) -> float:
        """With its ranks'. Unlike the clock, this tells how far it is however busy the machine may be."""
        with suppress(OSError):
            statistics = [Path(f"/proc/{pid}/stat").read_text() for pid in (self.pid, *self.children())]
            ticks = [int(field) for line in statistics for field in line.rpartition(")")[2].split()[11:15]]
            return sum(ticks) / os.sysconf("SC_CLK_TCK")
        return 0

    def end(self) -> tuple[int, str]:
        """Its status and its messages, once it and all its ranks have gone."""
        with self._output:
            messages = self._output.read()
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]), messages


def finish(command: Callable[[], None]) -> None:
    status, messages = Process(command).end()
    require(status == 0, f"it failed with no fault:\n{messages}")


# ---- The jobs. Each works in a folder of its own, and writes to `out` in it


def checkpoints_in(folder: Path) -> list[Path]:
    return sorted(file for name in ("best", "last", "step-*") for file in folder.glob(f"out/{name}.pt"))


class Training:
    faults = ["SIGKILL", "SIGTERM", "full disk"]

    def __init__(self, script: str, data: Path, *flags: str) -> None:
        self.main = import_module(f"nanoaudio.{script}").main
        self.flags = ["--data", str(data), *FLAGS, *flags]

    def prepare(self, folder: Path) -> None:
        (folder / "out").mkdir(parents=True)

    def run(self, folder: Path) -> None:
        os.environ["NANOAUDIO_CACHE"] = str(folder / "cache")
        self.main([*self.flags, "--out", str(folder / "out")])

    def saved(self, folder: Path) -> int:
        """How far it has come for good. Every checkpoint must open."""
        opened = {file.name: checkpoints.load_checkpoint(file) for file in checkpoints_in(folder)}
        return opened["last.pt"]["state"]["step"] if "last.pt" in opened else 0

    def done(self, folder: Path) -> int:
        """How far it had come when it ended."""
        log = folder / "out/metrics.jsonl"
        return log.read_bytes().count(b"\n") if log.exists() else 0

    def outcome(self, folder: Path) -> Any:
        """The bytes of the weights and of any features, and the metrics but for times and memory."""
        rows = map(json.loads, (folder / "out/metrics.jsonl").read_text().splitlines())
        saved = [checkpoints.load_checkpoint(file)["weights"] for file in checkpoints_in(folder)]
        return (
            [{key: value for key, value in row.items() if "second" not in key and "memory" not in key} for row in rows],
            [{key: weight.numpy().tobytes() for key, weight in weights.items()} for weights in saved],
            {file.name: file.read_bytes() for file in folder.glob("cache/**/*.npz")},
        )


class TwoRanks(Training):
    faults = ["SIGKILL", "SIGTERM", "SIGKILL to a rank"]

    def run(self, folder: Path) -> None:
        torch.multiprocessing.spawn = partial(torch.multiprocessing.start_processes, start_method="fork")  # type: ignore[assignment]
        tempfile.tempdir = str(folder)
        super().run(folder)


class Caching(Training):
    def run(self, folder: Path) -> None:
        feature_cache.ON_DISK_FROM_PARAMETERS = 0  # even a tiny encoder's features go to disk
        super().run(folder)
        require(any(folder.glob("cache/**/*.npz")), "no features were cached")


def write_release(folder: Path) -> None:
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 256}
    transformers.Wav2Vec2BertModel(transformers.Wav2Vec2BertConfig(**sizes)).save_pretrained(folder)


class Preprocessing:
    """It replaces a blob of captions with one of speech."""

    faults = Training.faults

    def __init__(self, inputs: Path) -> None:
        self.inputs = inputs
        self.fingerprints = [preprocess.load(inputs / name).fingerprint for name in ("caption", "text")]

    def prepare(self, folder: Path) -> None:
        shutil.copytree(self.inputs / "caption", folder / "out")

    def run(self, folder: Path) -> None:
        preprocess.main([str(self.inputs / "text.csv"), "--out", str(folder / "out")])

    def saved(self, folder: Path) -> int:
        """0 for the earlier blob and 1 for the new. Reading a clip checks it against its hash."""
        blob = preprocess.load(folder / "out")
        blob.batch(range(len(blob)))
        return self.fingerprints.index(blob.fingerprint)

    done = saved

    def outcome(self, folder: Path) -> Any:
        texts = [(folder / "out" / name).read_bytes() for name in ("manifest.jsonl", "report.json")]
        return self.saved(folder), texts, sum(shard.stat().st_size for shard in folder.glob("out/audio-*"))


Job = Training | Preprocessing


def _melody(notes: list[str], rng: np.random.Generator) -> np.ndarray:
    times = np.arange(int(_NOTE_SECONDS * SAMPLE_RATE)) / SAMPLE_RATE
    tones = [np.hanning(len(times)) * np.sin(2 * np.pi * _PITCHES_HZ[note] * times) for note in notes]
    audio = 0.3 * np.concatenate(tones)
    return audio + rng.normal(0, 0.003, len(audio))


def make_blobs(folder: Path) -> None:
    """Melodies with the names of their notes, once as a transcript and once as a caption."""
    rng = np.random.default_rng(0)
    rows = []
    for number in range(_N_CLIPS):
        notes = rng.choice(list(_PITCHES_HZ), _NOTES_A_CLIP - number % 3).tolist()
        soundfile.write(folder / f"{number}.wav", _melody(notes, rng), SAMPLE_RATE)
        rows.append(f"{number}.wav,{' '.join(notes)}")
    for column in "text", "caption":
        table = folder / f"{column}.csv"
        table.write_text("\n".join([f"audio,{column}", *rows]))
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            preprocess.main([str(table), "--out", str(folder / column)])


def make_job(name: str, inputs: Path, data: Path | None) -> Job:
    """`inputs` holds the blobs that make_blobs writes."""
    if name == "preprocess":
        return Preprocessing(inputs)
    data = data or inputs / ("caption" if name == "train_caption" else "text")
    if name == "two_ranks":
        return TwoRanks("train_ctc", data, "--nprocs", "2")
    if name == "cache":
        finish(partial(write_release, inputs / "release"))
        return Caching("train_ctc", data, "--init", str(inputs / "release"), "--head-blocks", "1")
    return Training(name, data)


# ---- The faults


def inflict(fault: str, process: Process, folder: Path, largest_bytes: int, rng: random.Random) -> None:
    if fault == "full disk":
        n_bytes = int(largest_bytes * rng.random() ** 4)  # so that small files fail too
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (n_bytes, n_bytes))
        return
    if rng.random() < 0.5:
        earlier = set(folder.rglob(HALF_WRITTEN))
        process.wait_for(lambda: set(folder.rglob(HALF_WRITTEN)) - earlier)
    if fault == "SIGTERM":
        os.kill(process.pid, signal.SIGTERM)
    elif fault == "SIGKILL":
        os.killpg(process.pid, signal.SIGKILL)
    else:
        process.wait_for(lambda: len(process.children()) == 2)
        for rank in rng.sample(process.children(), min(1, len(process.children()))):
            os.kill(rank, signal.SIGKILL)


def suffer(job: Job, fault: str, folder: Path, delay: float, largest_bytes: int, rng: random.Random) -> bool:
    """Start the job, inflict a fault, and check what is left. Returns False if it finished all the same."""
    saved_before, done_before = job.saved(folder), job.done(folder)
    process = Process(partial(job.run, folder))
    process.wait_for(lambda: process.cpu_seconds() >= delay)
    with suppress(ProcessLookupError, FileNotFoundError):  # it has just finished
        inflict(fault, process, folder, largest_bytes, rng)
    status, messages = process.end()

    causes = {"full disk": "File too large|could not be written", "SIGKILL to a rank": "was killed by SIGKILL"}
    if fault in causes:
        is_explained = status == 1 and any(cause in messages for cause in causes[fault].split("|"))
    else:
        is_explained = status in (-signal.Signals[fault], 128 + signal.Signals[fault])
    require(status == 0 or is_explained and "Traceback" not in messages, f"status {status} after {fault}:\n{messages}")
    require(job.saved(folder) >= saved_before, f"{fault} took it back")
    if fault == "SIGTERM":
        require(job.done(folder) in (done_before, job.saved(folder)), "SIGTERM did not save the last step")
    return status != 0


def torment(job: Job, n_faults: int, top: Path, rng: random.Random) -> Counter[str]:
    unbroken = top / "unbroken"
    job.prepare(unbroken)
    before = os.times()
    finish(partial(job.run, unbroken))
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    expected = job.outcome(unbroken)
    largest_bytes = max(file.stat().st_size for file in unbroken.rglob("*"))

    counts: Counter[str] = Counter()
    faults = cycle(job.faults)
    fault = next(faults)
    while counts["faults"] < n_faults:
        folder = top / str(counts["runs"])
        job.prepare(folder)
        (folder / "out" / USERS_FILE).write_text("mine")
        for _ in range(min(FAULTS_A_RUN, n_faults - counts["faults"])):
            earlier = set(folder.rglob(HALF_WRITTEN))
            if not suffer(job, fault, folder, rng.uniform(0, LATEST_MOMENT * seconds), largest_bytes, rng):
                break
            counts.update(["faults", fault])
            counts["cut a file short"] += bool(set(folder.rglob(HALF_WRITTEN)) - earlier)
            fault = next(faults)
        finish(partial(job.run, folder))
        require(job.outcome(folder) == expected, "it did not end as the unbroken run did")
        require((folder / "out" / USERS_FILE).read_text() == "mine", "a file of the user's changed")
        require(not any(folder.glob(f"out/{HALF_WRITTEN}")), "a half-written file is left")
        counts["runs"] += 1
        shutil.rmtree(folder)
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=200, help="in all")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--data", type=Path, help="a blob to train on, in place of synthetic tones")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)  # threads do not survive a fork
    import_module("torch._dynamo")  # or every job would, ...
    plots.curves(io.BytesIO(), {"": [[{"step": 1, "loss": 1, "lr": 1}]]})  # ... and would load matplotlib and its fonts

    rng = random.Random(args.seed)
    totals: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder)
        finish(partial(make_blobs, inputs))
        for number, name in enumerate(args.jobs):
            share = len(range(number, args.faults, len(args.jobs)))
            counts = torment(make_job(name, inputs, args.data), share, inputs / "jobs" / name, rng)
            print(json.dumps({"job": name} | counts), flush=True)
            totals += counts
    print(json.dumps({"job": "all"} | totals))


if __name__ == "__main__":
    main()
