"""This checkout beside another, in turns, and as a share of what the CPU can do.

    git worktree add ../release 29b8530
    python -m bench.release ../release data/jinghpaw runs/jinghpaw jinghpaw/test [--rounds 2]

A head over --init trains on the blob, and the run, which is such a head, drafts the recordings.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

from bench.measure import python
from bench.meter import counting_flops, peak_flops, wait_for
from nanoaudio import infer, preprocess
from nanoaudio.corpora import Corpus
from nanoaudio.inference import sources
from nanoaudio.nn import hardware
from nanoaudio.nn.int8_product import Channels, Product, Quantised

HERE = Path(__file__).parent.parent
STEPS = 300
COUNTED_SECONDS = 4


def training_rate(checkout: Path, *flags: str) -> float:
    """Audio-seconds a second, with the first steps, in which kernels are made, and without validation."""
    with tempfile.TemporaryDirectory() as out:
        lengths = ["--steps", STEPS + 1, "--log-every", STEPS, "--val-every", STEPS + 1]
        python(checkout / "train_ctc.py", *flags, *lengths, "--out", out)
        first_row = Path(out, "metrics.jsonl").read_text().splitlines()[0]
    return json.loads(first_row)["audio_seconds_per_second"]


def drafting_rate(checkout: Path, run: str, recordings: str, seconds: float) -> float:
    """Of the whole process."""
    with tempfile.TemporaryDirectory() as out:
        return seconds / python(checkout / "infer.py", run, recordings, "--format", "eaf", "--out", out)["seconds"]


def forward_flops(compute: Callable[..., object]) -> float:
    """For each second of a short clip."""
    with torch.no_grad(), counting_flops() as counter:
        compute(*preprocess.pad([torch.randn(COUNTED_SECONDS * preprocess.SAMPLE_RATE)]))
    return counter.get_total_flops() / COUNTED_SECONDS


def peak_int8(size: int = 4096) -> float:
    weight = torch.randn(size, size)
    product = Product(Quantised.of(weight, None, Channels.of(weight), top_level=63))
    seconds = []
    for _ in range(8):
        start = wait_for("cpu")
        product(weight)
        seconds.append(wait_for("cpu") - start)
    return 2 * size**3 / min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "other", "data", "run", "recordings":
        parser.add_argument(name)
    parser.add_argument("--init", default="facebook/w2v-bert-2.0")
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    clips = sources.recordings([args.recordings], Corpus())
    seconds = sum(len(preprocess.read_audio(clip.audio)) for clip in clips) / preprocess.SAMPLE_RATE

    network = infer.load(args.run, "cpu", precision="fp32").network
    for layer in network.modules():  # the counter does not know oneDNN's own operator
        if isinstance(layer, torch.nn.Linear):
            layer.__class__ = torch.nn.Linear
    whole, frozen = forward_flops(network), forward_flops(network.encoder.lower)
    floats = peak_flops("cpu", torch.bfloat16 if hardware.cpu_has_bf16() else torch.float32, 2048)
    integers = peak_int8()
    works: dict[str, tuple[Callable[[Path], float], float]] = {  # each with its share of the peak at a rate of 1
        "Drafting": (lambda checkout: drafting_rate(checkout, args.run, args.recordings, seconds), whole / integers),
        "A head's steps": (
            lambda checkout: training_rate(checkout, "--data", args.data, "--init", args.init),
            3 * (whole - frozen) / floats,
        ),
    }
    print(f"{torch.get_num_threads()} threads of {hardware.cpu_name()}")
    print(f"a large product: {integers / 1e9:.0f} GOP/s in int8, {floats / 1e9:.0f} GFLOP/s in floats")
    print("| Work | Audio-s/s | Of peak | The other's | Ratio |\n|---|---|---|---|---|")
    for title, (rate_of, share) in works.items():
        rounds = [(rate_of(HERE), rate_of(Path(args.other))) for _ in range(args.rounds)]
        ours, theirs = map(median, zip(*rounds, strict=True))
        ratios = ", ".join(f"{our / their:.2f}x" for our, their in rounds)
        print(f"| {title} | {ours:.1f} | {ours * share:.0%} | {theirs:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
