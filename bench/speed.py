"""Run nanoaudio and its peers in turn on the same work, and print how they compare.

    pip install -e ".[bench]"
    python -m bench.speed an4/train.csv test-other-50 [--only ctc,finetune] [--rounds 3]

The first source gives short clips to train on. The second, in FLAC, is transcribed, pretrained on and preprocessed.
Each side has a process of its own: see sides.py. A GPU is used if there is one, with larger batches and more steps.
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import soundfile
import torch
from nanoaudio.preprocess import SAMPLE_RATE
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bench.measure import python
from bench.scale import repeat
from nanoaudio import devices, models, preprocess
from nanoaudio.corpora import Clip, Corpus

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, LENGTH = (8, 10) if DEVICE == "cuda" else (1, 1)  # factors on the size and the number of batches
Contest = tuple[str, dict[str, Any], float, list[str]]  # title, job, operations an audio-second, sides (ours first)


def matmul_rate(dtype: torch.dtype) -> float:
    """The best rate, in operations a second, at which this machine multiplies large matrices."""
    x, times = torch.randn(2 * [8192 if DEVICE == "cuda" else 2048], device=DEVICE, dtype=dtype), []
    for _ in range(10):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * len(x) ** 3 / min(times)


def operations(preset: str, seconds: float) -> tuple[float, float]:
    """What a forward pass over an unpadded clip costs for each second: in the features, and in the rest."""
    encoder, n_samples = models.build_encoder(preset), round(seconds * SAMPLE_RATE)
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        lower = encoder.lower(torch.randn(1, n_samples), torch.tensor([n_samples]))
        features = counter.get_total_flops()
        encoder.upper(*lower)
    return features / seconds, (counter.get_total_flops() - features) / seconds


def blob(folder: Path, clips: list[Clip]) -> tuple[str, float]:
    """Preprocess clips, and hold out only the last. Returns the blob and the mean length of a clip."""
    rows = [{"audio": clip.audio, "text": clip.texts[0], "split": "train"} for clip in clips]
    rows[-1]["split"] = "val"
    folder.with_suffix(".jsonl").write_text("\n".join(map(json.dumps, rows)))
    with redirect_stdout(sys.stderr):
        preprocess.main([str(folder.with_suffix(".jsonl")), "--out", str(folder)])
    return str(folder), float(preprocess.load(folder).lengths[:-1].mean()) / SAMPLE_RATE


def ctc(folder: Path, args: argparse.Namespace) -> Iterator[Contest]:
    data, seconds = blob(folder / "blob", Corpus().add(args.short))
    job = {"data": data, "clips": 32 * BATCH, "batch_seconds": 32 * BATCH * seconds, "steps": 10 * LENGTH}
    cost = 3 * sum(operations("conformer-small", seconds))
    yield "CTC, 16 Conformer blocks", job, cost, ["our_ctc", "torchaudio_ctc", "torchaudio_ctc_on_our_batches"]


def pretrain(folder: Path, args: argparse.Namespace) -> Iterator[Contest]:
    audio = np.concatenate([preprocess.read_audio(clip.audio) for clip in Corpus().add(args.long)])
    clips = []
    for i, crop in enumerate(audio[: len(audio) // 96_000 * 96_000].reshape(-1, 96_000)):  # so neither side pads
        soundfile.write(path := str(folder / f"{i}.wav"), crop, SAMPLE_RATE)
        clips.append(Clip(path, path, ["unused"]))
    data, _ = blob(folder / "blob", clips[: 48 + 1])
    for preset, steps in ("wav2vec2-base", 5), ("wav2vec2-small", 12):
        job = {"data": data, "model": preset, "clips": 3 * BATCH, "steps": steps * LENGTH}
        yield f"Pretraining {preset}", job, 3 * sum(operations(preset, 6)), ["our_pretrain", "transformers_pretrain"]


def finetune(folder: Path, args: argparse.Namespace) -> Iterator[Contest]:
    clips, n_clips, epochs = Corpus().add(args.short), 24 * BATCH, 3 * LENGTH
    data, seconds = blob(folder / "blob", clips[:: max(1, len(clips) // n_clips)][: n_clips + 1])
    job = {"data": data, "clips": 8 * BATCH, "batch_seconds": 8 * BATCH * seconds, "epochs": epochs}
    features, rest = operations("wav2vec2-base", seconds)
    sides = ["our_finetune", "transformers_finetune", "transformers_finetune_on_our_batches"]
    yield f"Fine-tuning all blocks of base, {epochs} epochs", job, features / epochs + 3 * rest, sides


def transcribe(folder: Path, args: argparse.Namespace) -> Iterator[Contest]:
    clips = Corpus().add(args.long)
    seconds = sum(soundfile.info(clip.audio).duration for clip in clips)
    job = {"files": [clip.audio for clip in clips], "references": [clip.texts[0] for clip in clips], "audio": seconds}
    sides = ["our_transcribe", "transformers_transcribe"]
    if DEVICE == "cpu":
        run_side("onnx_prepare", {"weights": args.weights, "folder": str(folder), "out": f"{folder}/out"})
        sides += ["our_transcribe_int8", "onnxruntime_transcribe_int8"]
    yield "Transcribing with base", job, sum(operations("wav2vec2-base", seconds / len(clips))), sides


def prepare(folder: Path, args: argparse.Namespace) -> Iterator[Contest]:
    job = {"table": str(repeat(args.long, 5, folder)), "audio": 5 * 3600}
    yield "Preprocessing 5 hours", job, 0, ["our_preprocess", "soundfile_decode", "lhotse_preprocess"]


def run_side(side: str, job: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as messages:
        try:
            process = python("-m", "bench.sides", side, json.dumps(job), stdout=out, stderr=messages)
        except ChildProcessError:
            messages.seek(0)
            sys.exit(f"{messages.read()}{side} failed")
        finally:
            shutil.rmtree(job["out"], ignore_errors=True)
        out.seek(0)
        return process | dict(json.loads(out.readlines()[-1]))


def rows(rounds: list[dict[str, Any]], share: float, references: list[str]) -> Iterator[list[str]]:
    """Medians over the rounds. Ratios are taken within a round, of each of our sides over this one."""
    ours = [side for side in rounds[0] if side.startswith("our_")]
    for side, first in rounds[0].items():
        rate, seconds, memory = (median(r[side][key] for r in rounds) for key in ("rate", "seconds", "peak_mb"))
        ratios = [sorted(r[our]["rate"] / r[side]["rate"] for r in rounds) for our in ours if side not in ours]
        ratio = ", ".join(f"{median(x):.2f}x" + f" ({x[0]:.2f} to {x[-1]:.2f})" * (len(x) > 1) for x in ratios)
        row = [side, f"{rate:.1f}", ratio, f"{seconds:.1f} s", f"{memory:.0f} MB"]
        row += [f"{rate * share:.0%}" if share and "int8" not in side else "", ""]
        if texts := list(map(preprocess.normalise, first.get("texts", []))):
            wer = preprocess.error_rates(list(map(preprocess.normalise, references)), texts)["wer"]
            in_fp32 = map(preprocess.normalise, rounds[0][ours[0]]["texts"])
            differing = sum(a != b for a, b in zip(texts, in_fp32, strict=True))
            row[-1] = f"{wer:.1%} WER" + f", {differing} clips differ" * (side != ours[0])
        yield row


def main() -> None:
    works = {work.__name__: work for work in (ctc, pretrain, finetune, transcribe, prepare)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("short")
    parser.add_argument("long")
    parser.add_argument("--weights", default="facebook/wav2vec2-base-960h", help="a name or folder of base's size")
    parser.add_argument("--only", default=",".join(works), help="(%(default)s)")
    parser.add_argument("--rounds", type=int, default=1, help="turns for each side, on a noisy machine (1)")
    args = parser.parse_args()
    if unknown := set(args.only.split(",")) - set(works):
        parser.error(f"--only {unknown.pop()} is unknown; choose from {', '.join(works)}")
    devices.tune_process()
    peak = matmul_rate(torch.bfloat16 if DEVICE == "cuda" else torch.float32)
    print(f"{DEVICE}, {torch.get_num_threads()} threads; matrix products run at {peak / 1e9:.0f} GFLOP/s")
    print("| Work | Side | Audio-s/s | Ours over it | Process | Peak memory | Share of that rate | Words |")
    print("|---" * 8 + "|")
    for name in args.only.split(","):
        with tempfile.TemporaryDirectory() as folder:
            for title, job, cost, sides in works[name](Path(folder), args):
                job |= {"device": DEVICE, "weights": args.weights, "folder": folder, "out": f"{folder}/out"}
                rounds = [{side: run_side(side, job) for side in sides} for _ in range(max(1, args.rounds))]
                for row in rows(rounds, cost / peak, job.get("references", [])):
                    print(f"| {title} | {' | '.join(row)} |", flush=True)
                    title = ""


if __name__ == "__main__":
    main()
