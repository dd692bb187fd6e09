"""What a rank spends before its first step, on a synthetic index of many clips. It needs Linux.

    python -m bench.large BLOB CLIPS [--script pretrain_ssl] [FLAGS for the script...]

The index repeats BLOB's training clips over its audio, each with an identity of its own and with words drawn anew.
Seconds are of the CPU, and megabytes are the process's private memory. Both leave out the imports.
"""

import argparse
import json
import tempfile
import threading
import time
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from nanoaudio import models, preprocess

VALIDATION_CLIPS = 8


def as_tensor(content: Any) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(content).encode()), dtype=torch.uint8)


def write_blob(real: Path, n_clips: int, folder: Path) -> None:
    blob, rng = preprocess.load(real), np.random.default_rng(0)
    trained, validated = rng.choice(blob.split("train"), n_clips).tolist(), blob.split("val")[:VALIDATION_CLIPS]
    words = np.array([word for i in blob.split("train") for word in blob.text(i).split()], object)
    texts = [[" ".join(words[rng.integers(len(words), size=len(blob.text(i).split()))])] for i in trained]
    splits = ["train"] * n_clips + ["val"] * len(validated)
    labels = {"texts": texts + [blob.texts[i] for i in validated], "splits": splits}

    rows, origins = trained + validated, blob.origins()
    index = torch.load(real / "index.pt")
    index |= {name: index[name][rows] for name in ("places", "digests")}
    index |= {"labels": as_tensor(labels), "origins": as_tensor([origins[i] for i in rows])}
    index["sounds"] = {"clips": index["sounds"]["clips"][rows]}
    index["sounds"]["clips"][:n_clips, :2] = torch.randint(1, 2**62, (n_clips, 1))
    torch.save(index, folder / "index.pt")
    for name in index["shards"]:
        (folder / name).symlink_to(real.resolve() / name)


def private_mb() -> int:
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) // 1024


class Meter(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.first_mb = self.peak_mb = private_mb()
        self.started = time.process_time()

    def run(self) -> None:
        while True:
            self.peak_mb = max(self.peak_mb, private_mb())
            time.sleep(0.02)

    def print(self, moment: str) -> None:
        seconds = round(time.process_time() - self.started, 1)
        now, peak = private_mb() - self.first_mb, self.peak_mb - self.first_mb
        print(json.dumps({"at": moment, "seconds": seconds, "mb": now, "peak_mb": peak}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("blob", type=Path)
    parser.add_argument("clips", type=int)
    parser.add_argument("--script", default="train_ctc")
    args, flags = parser.parse_known_args()
    script = import_module(args.script)
    import_module("torch._dynamo")  # the first optimiser would import it
    with tempfile.TemporaryDirectory() as name:
        writer = get_context("spawn").Process(target=write_blob, args=(args.blob, args.clips, Path(name)))
        writer.start()
        writer.join()
        meter, steps = Meter(), models.Run.steps

        def metered(run: models.Run) -> Any:
            meter.print("the first step")
            yield from steps(run)
            meter.print("the last save")

        meter.start()
        flags += "--model conformer-tiny --steps 2 --batch-seconds 16 --nprocs 1".split()
        with patch.object(models.Run, "steps", metered):
            script.main(["--data", name, "--out", f"{name}/run", *flags])
        meter.print("the end")


if __name__ == "__main__":
    main()
