"""Run nanoaudio and its peers in turn on the same work, and print how they compare.

    pip install -e ".[bench]"
    python -m bench.speed an4/train.csv test-other-50 [--only ctc,finetune] [--rounds 3]

The first source gives short clips to train on. The second, in FLAC, is transcribed, pretrained on and preprocessed.
We run with no flag for speed. Each peer runs in every precision that the machine has, so its best is among its rows.
A GPU is used if there is one, with larger batches and more steps.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import soundfile
import torch

from bench.measure import python
from bench.scale import repeat
from bench.sides import SAMPLE_RATE, Result
from nanoaudio import preprocess
from nanoaudio.alphabet import normalise
from nanoaudio.corpora import Clip, Corpus
from nanoaudio.nn import hardware

ON_GPU = torch.cuda.is_available()
BATCH_FACTOR = 8 if ON_GPU else 1
STEPS_FACTOR = 10 if ON_GPU else 1
CROP_SAMPLES = 6 * SAMPLE_RATE
ENCODED_CLIPS = 10


class Side(NamedTuple):
    title: str
    function: str  # in bench/sides/
    precision: str = "auto"
    shuffled: bool = False  # if not, a peer trains on our batches
    attention: str = "sdpa"  # transformers' name for it


@dataclass
class Contest:
    title: str
    job: dict[str, Any]
    sides: list[Side]  # ours is the first


def in_each_precision(peer: str, function: str) -> list[Side]:
    precisions = ["fp32", "bf16"] if ON_GPU or hardware.cpu_has_bf16() else ["fp32"]
    return [Side(f"{peer}, {precision}", function, precision) for precision in precisions]


def transformers_training(function: str) -> list[Side]:
    """On some CPUs its plain attention has the faster gradient."""
    peers = in_each_precision("transformers", function)
    return [*peers, peers[-1]._replace(title=f"{peers[-1].title}, eager attention", attention="eager")]


def make_blob(folder: Path, clips: list[Clip]) -> tuple[str, float]:
    """Preprocess clips, and hold out only the last. Returns the blob and the mean seconds of a clip."""
    rows = [{"audio": clip.audio, "text": clip.texts[0], "split": "train"} for clip in clips]
    rows[-1]["split"] = "val"
    table = folder / "blob.jsonl"
    table.write_text("\n".join(map(json.dumps, rows)))
    blob = str(folder / "blob")
    with redirect_stdout(sys.stderr):
        preprocess.main([str(table), "--out", blob])
    return blob, float(preprocess.load(blob).lengths[:-1].mean()) / SAMPLE_RATE


def listen_to(clips: list[Clip]) -> dict[str, Any]:
    files = [clip.audio for clip in clips]
    return {"files": files, "audio": sum(soundfile.info(file).duration for file in files)}


# ---- The contests


def ctc(folder: Path, args: argparse.Namespace) -> Iterator[Contest]:
    data, clip_seconds = make_blob(folder, Corpus().add(args.short))
    n_clips = 32 * BATCH_FACTOR
    job = {"data": data, "clips": n_clips, "batch_seconds": n_clips * clip_seconds, "steps": 12 * STEPS_FACTOR}
    peers = in_each_precision("torchaudio", "training.torchaudio_ctc")
    shuffled = peers[-1]._replace(title=f"{peers[-1].title}, shuffled batches", shuffled=True)
    yield Contest("CTC, 16 Conformer blocks", job, [Side("ours", "training.our_ctc"), *peers, shuffled])


def pretrain(folder: Path, args: argparse.Namespace) -> Iterator[Contest]:
    audio = np.concatenate([preprocess.read_audio(clip.audio) for clip in Corpus().add(args.long)])
    crops = audio[: 49 * CROP_SAMPLES].reshape(-1, CROP_SAMPLES)  # so that neither side pads
    clips = []
    for i, crop in enumerate(crops):
        file = str(folder / f"{i}.wav")
        soundfile.write(file, crop, SAMPLE_RATE)
        clips.append(Clip(file, file, ["unused"]))
    data, _ = make_blob(folder, clips)
    n_clips = 3 * BATCH_FACTOR
    peers = transformers_training("training.transformers_pretraining")
    job = {"data": data, "model": "wav2vec2-base", "clips": n_clips, "steps": 4 * STEPS_FACTOR}
    shuffled_peers = [peer._replace(shuffled=True) for peer in peers]
    yield Contest("Pretraining wav2vec2-base", job, [Side("ours", "training.our_pretraining"), *shuffled_peers])


def finetune(folder: Path, args: argparse.Namespace) -> Iterator[Contest]:
    clips = Corpus().add(args.short)
    n_clips = 24 * BATCH_FACTOR
    spread = clips[:: max(1, len(clips) // n_clips)]
    data, clip_seconds = make_blob(folder, spread[: n_clips + 1])
    job = {"data": data, "batch_seconds": 8 * BATCH_FACTOR * clip_seconds, "epochs": 3 * STEPS_FACTOR}
    peers = transformers_training("training.transformers_finetuning")
    yield Contest("Fine-tuning all blocks of base", job, [Side("ours", "training.our_finetuning"), *peers])


def transcribe(folder: Path, args: argparse.Namespace) -> Iterator[Contest]:
    clips = Corpus().add(args.long)
    job = listen_to(clips) | {"references": [clip.texts[0] for clip in clips]}
    sides = [Side("ours", "transcribing.ours"), *in_each_precision("transformers", "transcribing.transformers")]
    if not ON_GPU:
        run_side("transcribing.convert_to_onnx", common_job(folder, args))
        sides.append(Side("onnxruntime, int8", "transcribing.onnxruntime", "int8"))
    yield Contest("Transcribing with base", job, sides)


def encode(folder: Path, args: argparse.Namespace) -> Iterator[Contest]:
    job = listen_to(Corpus().add(args.long)[:ENCODED_CLIPS]) | {"encoder": args.encoder, "layers": args.layers}
    sides = [Side("ours", "encoding.ours"), *in_each_precision("transformers", "encoding.transformers")]
    if not ON_GPU:
        run_side("encoding.convert_to_ctranslate2", common_job(folder, args) | job)
        sides.append(Side("CTranslate2, int8", "encoding.ctranslate2", "int8"))
    yield Contest(f"{args.layers} layers of w2v-BERT", job, sides)


def prepare(folder: Path, args: argparse.Namespace) -> Iterator[Contest]:
    job = {"table": str(repeat(args.long, 5, folder)), "audio": 5 * 3600, "device": "cpu"}
    peers = [Side("decoding alone", "preparing.decoding_alone"), Side("lhotse", "preparing.lhotse")]
    yield Contest("Preprocessing 5 hours", job, [Side("ours", "preparing.ours"), *peers])


WORKS = {work.__name__: work for work in (ctc, pretrain, finetune, transcribe, encode, prepare)}


# ---- Running them


def common_job(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    return {
        "device": "cuda" if ON_GPU else "cpu",
        "threads": torch.get_num_threads(),
        "weights": args.weights,
        "folder": str(folder),
        "out": str(folder / "out"),
    }


def run_side(function: str, job: dict[str, Any]) -> Result:
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as messages:
        try:
            process = python("-m", "bench.sides", function, json.dumps(job), stdout=out, stderr=messages)
        except ChildProcessError:
            messages.seek(0)
            sys.exit(f"{messages.read()}{function} failed")
        finally:
            shutil.rmtree(job["out"], ignore_errors=True)
        out.seek(0)
        return process | dict(json.loads(out.readlines()[-1]))


def run_round(contest: Contest, job: dict[str, Any]) -> list[Result]:
    return [run_side(side.function, job | contest.job | side._asdict()) for side in contest.sides]


def word_error_rate(references: list[str], texts: list[str]) -> float:
    normalised = (list(map(normalise, side)) for side in (references, texts))
    return preprocess.error_rates(*normalised)["wer"]


def cells(results: list[Result], ours: list[Result], references: list[str]) -> list[str]:
    """Medians over the rounds. Ratios are taken within a round."""
    rate, seconds, memory = (median(result[key] for result in results) for key in ("rate", "seconds", "peak_mb"))
    ratios = [our["rate"] / result["rate"] for our, result in zip(ours, results, strict=True)]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    ratio = "" if results == ours else f"{median(ratios):.2f}x{spread}"
    wer = f"{word_error_rate(references, results[0]['texts']):.1%}" if references else ""
    return [f"{rate:.1f}", ratio, f"{seconds:.1f} s", f"{memory:.0f} MB", wer]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("short")
    add("long")
    add("--weights", default="facebook/wav2vec2-base-960h", help="a name or folder of base's size")
    add("--encoder", default="facebook/w2v-bert-2.0", help="a name or folder of that kind")
    add("--layers", type=int, default=14, help="of that encoder (14)")
    add("--only", default=",".join(WORKS), help="(%(default)s)")
    add("--rounds", type=int, default=1, help="turns for each side, on a noisy machine (1)")
    args = parser.parse_args()
    names = args.only.split(",")
    if unknown := set(names) - set(WORKS):
        parser.error(f"--only {unknown.pop()} is unknown; choose from {', '.join(WORKS)}")
    hardware.tune_process(from_scratch=True)  # every side inherits its larger cache of kernels
    print(torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} threads of {hardware.cpu_name()}")
    print("| Work | Side | Audio-s/s | Ours over it | Process | Peak memory | WER |")
    print("|---" * 7 + "|")
    for name in names:
        with tempfile.TemporaryDirectory() as path:
            folder = Path(path)
            for contest in WORKS[name](folder, args):
                rounds = [run_round(contest, common_job(folder, args)) for _ in range(max(1, args.rounds))]
                by_side = [list(results) for results in zip(*rounds, strict=True)]
                for side, results in zip(contest.sides, by_side, strict=True):
                    row = cells(results, by_side[0], contest.job.get("references", []))
                    print(f"| {contest.title} | {side.title} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
