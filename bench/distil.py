"""Learn from untranscribed audio: keep a quarter of a corpus's labels, and let a teacher label the rest.

    python -m bench.distil czech --work runs/distil [--student-steps 2200] [--second-round]

The folder has train.csv, dev.csv and test.csv. The teacher and a baseline Conformer train on the quarter. The student
is the same Conformer, for as many steps, on the quarter and the teacher's clips. A second round trains a new teacher
on what the student had. Each finished stage is kept, so run the command again to go on after a stop.
"""

import argparse
import json
import random
import shlex
import time
from pathlib import Path
from typing import Any

from bench.measure import python
from nanoaudio import SAMPLE_RATE, infer, storage
from nanoaudio.audiofiles import read_audio
from nanoaudio.corpora import Corpus
from nanoaudio.nn import hardware

TIMED_CLIPS = 40


def divide(table: Path, share: float, labelled: Path, bare: Path) -> None:
    """Write a table of the clips that keep their labels, and a list of the other recordings."""
    clips = Corpus().add(table)
    random.Random(0).shuffle(clips)
    n_labelled = round(share * len(clips))
    rows = [{"audio": clip.audio, "text": clip.texts[0]} for clip in clips[:n_labelled]]
    labelled.write_text("".join(json.dumps(row) + "\n" for row in rows))
    bare.write_text("".join(json.dumps({"audio": clip.audio}) + "\n" for clip in clips[n_labelled:]))


def preprocess(out: Path, val: Path, *sources: Path) -> Path:
    if not (out / "index.pt").exists():
        python("preprocess.py", *sources, "--val", val, "--out", out)
    return out


def evaluate(run: Path, corpus: Path) -> dict[str, float]:
    """Greedy error rates, and the seconds of decoded audio that it transcribes in one."""
    model: Any = infer.load(run)
    model.use_search(lm="none")
    audios = [read_audio(clip.audio) for clip in Corpus().add(corpus / "dev.csv")[:TIMED_CLIPS]]
    model.transcribe(audios[0])
    start = time.perf_counter()
    list(model.apply(audios))
    elapsed = time.perf_counter() - start
    scores = model.score(corpus / "test.csv")
    return {"cer": scores["cer"], "wer": scores["wer"], "speed": sum(map(len, audios)) / SAMPLE_RATE / elapsed}


def train_and_score(run: Path, blob: Path, flags: list[Any], corpus: Path) -> dict[str, float]:
    saved = run.with_suffix(".json")
    if not saved.exists():
        python("train_ctc.py", "--data", blob, "--out", run, *flags)
        saved.write_text(json.dumps(evaluate(run, corpus)))
    result = json.loads(saved.read_text())
    print(json.dumps({"model": run.name, **result}), flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("corpus", type=Path)
    add("--work", type=Path, required=True, help="a folder for the blobs and runs")
    add("--share", type=float, default=0.25, help="of the labels that are kept")
    add("--teacher-flags", default="--init facebook/w2v-bert-2.0", help="for train_ctc.py")
    add("--teacher-steps", type=int, help="(train_ctc.py's default)")
    add("--student-flags", default="--config configs/an4.yaml", help="for train_ctc.py; the baseline's too")
    add("--student-steps", type=int, default=2200, help="the baseline's too")
    add("--label-flags", default="", help="for infer.py, such as --min-score 0.6")
    add("--second-round", action="store_true")
    args = parser.parse_args()
    work, corpus = args.work, args.corpus
    teacher_flags = shlex.split(args.teacher_flags)
    if args.teacher_steps:
        teacher_flags += ["--steps", args.teacher_steps]
    student_flags = [*shlex.split(args.student_flags), "--steps", args.student_steps]
    hardware.tune_process()

    work.mkdir(parents=True, exist_ok=True)
    labelled, bare, guessed = (work / f"{name}.jsonl" for name in ("labelled", "bare", "model-labelled"))
    divide(corpus / "train.csv", args.share, labelled, bare)
    few = preprocess(work / "few", corpus / "dev.csv", labelled)
    teacher = train_and_score(work / "teacher", few, teacher_flags, corpus)

    if not guessed.exists():
        with storage.replacing(guessed) as file:
            python("infer.py", work / "teacher", bare, "--format", "clips", *shlex.split(args.label_flags), stdout=file)
    merged = preprocess(work / "merged", corpus / "dev.csv", labelled, guessed)
    student = train_and_score(work / "student", merged, student_flags, corpus)
    baseline = train_and_score(work / "baseline", few, student_flags, corpus)
    fewer_errors = 1 - student["cer"] / baseline["cer"]
    speed_ratio = student["speed"] / teacher["speed"]
    print(json.dumps({"fewer_errors_than_baseline": fewer_errors, "times_as_fast_as_teacher": speed_ratio}), flush=True)

    if args.second_round:
        train_and_score(work / "second-teacher", merged, teacher_flags, corpus)


if __name__ == "__main__":
    main()
