"""Run an entry of the speedrun, and print its row. docs/speedrun.md has the rules.

    python -m bench.speedrun kichwa configs/speedrun.yaml
    python -m bench.speedrun kichwa configs/speedrun/ten.yaml --ten --pretrain configs/speedrun/pretrain.yaml
    python -m bench.speedrun kichwa configs/speedrun.yaml --diffusion configs/speedrun/transfusion.yaml

With the same --work, a stage that has finished with the same recipe is not run again, and keeps its minutes and commit.
"""

import argparse
import csv
import hashlib
import json
import os
import statistics
import sys
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.measure import python
from nanoaudio import infer, preprocess
from nanoaudio.console import InputError, as_a_command, say
from nanoaudio.corpora import Corpus
from nanoaudio.nn import hardware
from nanoaudio.textfiles import read_settings
from nanoaudio.training.trackers import versions

MOST_THREADS = 2
MOST_MINUTES = {"pretrain_ssl": 60, "train_ctc": 10, "train_diffusion": 10}
NOT_A_PATH = (None, "generated", "uniform", "absorbing")  # for diffusion, `noise` is one of the last two
EVERY = 6  # of the training clips, one in so many makes ten minutes


@dataclass
class Stage:
    """One finished training command."""

    script: str
    folder: str
    minutes: float
    cpu: str
    commit: str


def make_blob(tables: Path, work: Path, name: str) -> Path:
    """`all` or `ten` minutes of the labels, or all the `audio`. None holds a test clip."""
    sources: list[Any] = [tables / "train.csv"]
    if name == "audio":
        sources += [tables / "bare", "--kind", "audio"]
    if name == "ten":
        clips = Corpus().add(tables.resolve() / "train.csv")[::EVERY]
        sources = [work / "ten.csv"]
        with open(work / "ten.csv", "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("audio", "text"), *((clip.audio, clip.texts[0]) for clip in clips)])
    if not (work / name / "index.pt").exists():
        flags = ["--val", tables / "dev.csv", "--out", work / name]
        with redirect_stdout(sys.stderr):  # the row is the only result
            preprocess.main([str(word) for word in sources + flags])
    return work / name


def check_recipe(recipe: Path) -> None:
    for where, name, value in read_settings(recipe, lists=["lm_text"]):
        if name in ("init", "resume", "noise", "rooms") and value not in NOT_A_PATH:
            raise InputError(f"{where}: an entry learns from the set's training clips alone; leave out {name}")


def n_threads() -> int:
    return min(MOST_THREADS, int(os.environ.get("OMP_NUM_THREADS") or hardware.usable_cores()))


def commit() -> str:
    found = versions()
    return (found["commit"] or "unknown")[:7] + (", edited" if found["edited"] else "")


def train(script: str, recipe: Path, blob: Path, seed: int, before: list[Stage]) -> list[Stage]:
    """The stages `before`, and then this one, which starts from the last of them."""
    init = ["--init", before[-1].folder] if before else []
    digest = hashlib.sha1(repr([script, recipe.read_bytes(), blob.name, init]).encode()).hexdigest()
    folder = blob.parent / f"{recipe.stem}-{digest[:6]}-{seed}"
    record = folder / "speedrun.json"
    if not record.exists():  # a stage that was stopped starts again, or its minutes would be too few
        os.environ["OMP_NUM_THREADS"] = str(n_threads())
        flags = ["--config", recipe, "--data", blob, "--out", folder, "--seed", seed, *init]
        flags += ["--device", "cpu", "--nprocs", 1, "--overwrite"]
        code = commit()
        seconds = python("-m", f"nanoaudio.{script}", *flags)["seconds"]
        stage = Stage(script, str(folder), seconds / 60, f"{n_threads()} x {hardware.cpu_name()}", code)
        record.write_text(json.dumps(vars(stage)))
    return [*before, Stage(**json.loads(record.read_text()))]


def score(stage: Stage, table: Path) -> dict[str, Any]:
    model: Any = infer.load(stage.folder, device="cpu")
    if stage.script == "train_ctc":
        model.use_search(lm="none")
    return model.score(table)


def row(name: str, runs: list[list[Stage]], scores: list[dict[str, Any]]) -> str:
    """The entry, its CER and their range, its WER, each stage's longest time, the CPU and the commit."""
    cer, wer = ([100 * result[rate] for result in scores] for rate in ("cer", "wer"))
    spread = f"{min(cer):.1f} to {max(cer):.1f}" if len(cer) > 1 else "one seed"
    times = []
    for seeds in zip(*runs, strict=True):
        minutes = max(stage.minutes for stage in seeds)
        times.append(f"{minutes:.1f}" + (" (too long)" if minutes > MOST_MINUTES[seeds[0].script] else ""))
    stages = [stage for run in runs for stage in run]
    cpus = "; ".join(dict.fromkeys(stage.cpu for stage in stages))
    commits = "; ".join(dict.fromkeys(stage.commit for stage in stages))
    cells = [name, f"{statistics.mean(cer):.1f}%", spread, f"{statistics.mean(wer):.1f}%", " + ".join(times)]
    return f"| {' | '.join([*cells, cpus, commits])} |"


def run_entry(args: argparse.Namespace) -> str:
    recipes = [recipe for recipe in (args.pretrain, args.recipe, args.diffusion) if recipe]
    for recipe in recipes:
        check_recipe(recipe)
    args.work.mkdir(parents=True, exist_ok=True)
    labels = make_blob(args.set, args.work, "ten" if args.ten else "all")
    pretrained = []
    if args.pretrain:
        pretrained = train("pretrain_ssl", args.pretrain, make_blob(args.set, args.work, "audio"), seed=0, before=[])

    runs, scores = [], []
    for seed in args.seeds:
        stages = train("train_ctc", args.recipe, labels, seed, pretrained)
        if args.diffusion:
            stages = train("train_diffusion", args.diffusion, labels, seed, stages)
        runs.append(stages)
        scores.append(score(stages[-1], args.set / ("test.csv" if args.test else "dev.csv")))
        say(f"seed {seed}: CER {scores[-1]['cer']:.2%}, WER {scores[-1]['wer']:.2%}")
    name = " + ".join(recipe.stem for recipe in recipes)
    return row(name if args.test else f"{name}, on validation", runs, scores)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("set", type=Path, help="the folder that bench.killkan wrote")
    add("recipe", type=Path, help="for train_ctc.py")
    add("--ten", action="store_true", help="train on ten minutes of the labels")
    add("--pretrain", type=Path, metavar="RECIPE", help="first pretrain, once, on all the audio for training")
    add("--diffusion", type=Path, metavar="RECIPE", help="then train a diffusion model over each CTC model")
    add("--validation", dest="test", action="store_false", help="score those clips, as you should until the end")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--work", type=Path, default=Path(time.strftime("runs/speedrun-%Y%m%d-%H%M%S")), help="(a new folder)")
    args = parser.parse_args(argv)
    with as_a_command():
        print(run_entry(args))


if __name__ == "__main__":
    main()
