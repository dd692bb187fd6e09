"""This checkout beside another on a CPU, whole command against whole command, in turns. Linux only.

    git worktree add ../release 440fc2d
    python -m bench.release ../release runs/mine jinghpaw/test data/an4 [--only drafting,again]

The run is a head on w2v-BERT that both can open. Each checkout has a cache of its own, in which the int8 weights are
ready. The blob is for training from scratch.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import soundfile
import torch

from bench.measure import python
from nanoaudio import SAMPLE_RATE, infer, preprocess
from nanoaudio.corpora import Corpus
from nanoaudio.inference import sources
from nanoaudio.nn import hardware

HERE = Path(__file__).parent.parent
WORKS = {
    "first": "Until the text of a clip of 3 s",
    "drafting": "Drafting",
    "again": "Drafting the same again",
    "scratch": "CTC from scratch, 400 steps",
    "onnx": "Exporting to ONNX",
}
_FIRST_SECONDS = 3


def command(work: str, checkout: Path, args: argparse.Namespace, folder: Path) -> dict[str, float]:
    out = folder / "out"
    drafting = ["infer.py", args.run, args.recordings, "--format", "eaf", "--out", out]
    script, *flags = {
        "first": ["infer.py", args.run, folder.with_name("first.wav")],
        "drafting": drafting,
        "again": drafting,
        "scratch": ["train_ctc.py", "--data", args.data, "--steps", 400, "--out", out],
        "onnx": ["export.py", args.run, "--to", "onnx", "--out", out / "model.onnx"],
    }[work]
    with patch.dict(os.environ, NANOAUDIO_CACHE=str(folder), PYTHONPATH=str(checkout)):
        figures = python(checkout / script, *flags)
    shutil.rmtree(out, ignore_errors=True)
    return figures


def fastest(work: Callable[[], Any], has_onednn: bool) -> float:
    times = []
    with torch.backends.mkldnn.flags(enabled=has_onednn, allow_tf32=None, fp32_precision=None):
        for _ in range(5):
            started = time.process_time()
            work()
            times.append(time.process_time() - started)
    return min(times)


def without_onednn(run: str) -> None:
    """As on a Mac, in fp32, and in this checkout only."""
    head = infer.load(run, "cpu", precision="fp32").network.encoder
    head.requires_grad_(True).base.requires_grad_(False)
    clip = preprocess.pad([torch.randn(4 * SAMPLE_RATE)])
    frames = preprocess.pad(list(torch.randn(3, 250, head.base.dim)))
    works = {
        "the encoder": lambda: head.lower(*clip),
        "a head's step": lambda: head.train().upper(*frames)[0][-1].square().sum().backward(),
    }
    for name, work in works.items():
        print(f"Without oneDNN, {name} takes {fastest(work, False) / fastest(work, True):.2f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "other", "run", "recordings", "data":
        parser.add_argument(name, type=Path)
    parser.add_argument("--only", default=",".join([*WORKS, "mac"]), help="(%(default)s)")
    args = parser.parse_args()
    wanted = args.only.split(",")
    print(f"{torch.get_num_threads()} threads of {hardware.cpu_name()}")
    print("| Work | This checkout | The other | Ratio |\n|---|---|---|---|")
    audio = preprocess.read_audio(sources.recordings([str(args.recordings)], Corpus())[0].audio)
    warm_up, first = audio[: 2 * _FIRST_SECONDS * SAMPLE_RATE].reshape(2, -1)
    with tempfile.TemporaryDirectory() as name:
        sides = {HERE: Path(name, "ours"), args.other: Path(name, "theirs")}
        soundfile.write(Path(name, "first.wav"), warm_up, SAMPLE_RATE)
        for checkout, folder in sides.items() if {"first", "drafting"} & set(wanted) else ():
            command("first", checkout, args, folder)
        soundfile.write(Path(name, "first.wav"), first, SAMPLE_RATE)
        for work in filter(wanted.__contains__, WORKS):
            ours, theirs = (command(work, checkout, args, folder) for checkout, folder in sides.items())
            cells = [f"{side['seconds']} s, {side['peak_mb'] / 1024:.1f} GB" for side in (ours, theirs)]
            print(f"| {WORKS[work]} | {' | '.join(cells)} | {theirs['seconds'] / ours['seconds']:.2f}x |", flush=True)
    if "mac" in wanted:
        without_onednn(str(args.run))


if __name__ == "__main__":
    main()
