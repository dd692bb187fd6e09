"""What the host does to keep a GPU busy, counted without one, on the pretended GPU of the tests.

    python -m bench.host [--only steps,shapes,transcribing]
    cd ../release && PYTHONPATH=. python ../nanoaudio/bench/host.py   # the same counts for another checkout

The works and their synthetic data are those of bench.gpu.
"""

import argparse
import runpy
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from bench import gpu
from bench.meter import Finished
from nanoaudio import infer, models, preprocess

PRETEND = runpy.run_path(str(Path(__file__).parent.parent / "tests/pretend_gpu.py"))
H100 = {"name": "H100", "capability": (9, 0), "gigabytes": 80, "computes": False}
COUNTED_STEP = 2  # the first ones make the optimiser's state
SHAPED_STEPS = 1000
_AFTER_THE_FORWARD_PASS = "backward average_gradients may_step is_finite skip_step due save_model".split()


def ctc_loss(log_probs: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    """torch's own waits for the device, where it sends the lengths."""
    PRETEND["seen"]["CTC loss"] += 1
    return log_probs.sum()


def train(work: gpu.Work, data: Path, flags: str) -> None:
    flags += f" --data {data} --model {work.model} --dropout 0.1 --steps {SHAPED_STEPS} {work.flags}"
    if work.script == "train_ctc":
        flags += " --distort 0 --shuffle 0"
    with tempfile.TemporaryDirectory() as out, suppress(Finished), patch("torch.nn.functional.ctc_loss", ctc_loss):
        import_module(f"nanoaudio.{work.script}").main([*flags.split(), "--out", out])


def launches_a_kernel(name: str) -> bool:
    if not name.startswith("aten."):
        return False
    _, operator, overload = name.split(".")
    is_view = getattr(getattr(torch.ops.aten, operator), overload).is_view or operator == "_unsafe_view"
    return not is_view and "empty" not in operator


def one_step(work: gpu.Work, data: Path) -> Counter[str]:
    """All that a step asks of the device. The batch is small, since its size changes no count."""
    their_batches = models.Run.batches

    def batches(run: models.Run, step: int) -> Any:
        if step == COUNTED_STEP:
            seen.clear()
        if step > COUNTED_STEP:
            raise Finished
        return their_batches(run, step)

    with PRETEND["pretended_gpu"](**H100) as seen, patch.object(models.Run, "batches", batches):
        train(work, data, "--batch-seconds 60")
    return seen


def n_plans(work: gpu.Work, data: Path) -> int:
    """The shapes of convolutions and Fourier transforms in the forward passes, at the work's own batch size."""

    their_apply_to = models.Block.apply_to

    def apply_to(block: models.Block, x: torch.Tensor, *context: Any, **options: Any) -> torch.Tensor:
        return their_apply_to(block, x, *context, **options) if hasattr(block, "depthwise") else x

    with PRETEND["pretended_gpu"](**H100), torch.no_grad(), ExitStack() as stack:
        stack.enter_context(patch.object(models.Block, "apply_to", apply_to))
        stack.enter_context(patch.object(models.Run, "end_step", side_effect=[None] * (SHAPED_STEPS - 1) + [Finished]))
        for name in _AFTER_THE_FORWARD_PASS:
            stack.enter_context(patch.object(models.Run, name, lambda *_, **__: False, create=True))
        PRETEND["planned"].clear()
        train(work, data, f"--batch-seconds {work.batch_seconds} --sizes layers=1")  # every block has the same shapes
    return len(PRETEND["planned"])


def transcribing_seconds(folder: Path) -> float:
    """The CPU's time for an hour of clips, with word times, when the network's answers are ready."""
    data = preprocess.load(folder / "speech")
    recordings = [data.audio(i).numpy() for i in range(300)]
    gpu.talkative_checkpoint("conformer-tiny", data.audio(1), folder / "best.pt")
    model: Any = infer.load(folder, "cpu", batch_seconds=1200)
    network = model._top_symbols
    answers = []

    def noted(*batch: Any) -> Any:
        answers.append(network(*batch))
        return answers[-1]

    model._top_symbols = noted
    list(model.apply(recordings))
    times = []
    for _ in range(3):
        with patch.object(model, "_top_symbols", side_effect=answers):
            started = time.process_time()
            list(model.apply(recordings))
            times.append(time.process_time() - started)
    return min(times) * 3600 * gpu.SAMPLE_RATE / sum(map(len, recordings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="transcribing,steps,shapes", help="what to count (%(default)s)")
    parser.add_argument("--works", default="ctc,small,diffusion,ssl", help="of bench.gpu (%(default)s)")
    args = parser.parse_args()
    wanted = args.only.split(",")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        gpu.make_blob("speech", folder, hours=6 if "shapes" in wanted else 1.1)
        gpu.make_blob("crops", folder, hours=0.2)
        if "transcribing" in wanted:
            print(f"Transcribing: {transcribing_seconds(folder):.2f} s for an hour", flush=True)
        for work in map(gpu.WORKS.__getitem__, args.works.split(",")):
            if "steps" in wanted:
                seen = one_step(work, folder / work.data)
                n_operators = sum(n for name, n in seen.items() if launches_a_kernel(name))
                waits = f"{seen['wait']} waits, and {seen['CTC loss']} calls of torch's CTC loss"
                print(f"{work.title}: {n_operators} operators, {waits}", flush=True)
            if "shapes" in wanted:
                print(f"{work.title}: {n_plans(work, folder / work.data)} plans in {SHAPED_STEPS} steps", flush=True)


if __name__ == "__main__":
    main()
