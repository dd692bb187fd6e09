"""Does pretraining help on a small budget? Fine-tune on a tenth of AN4's labels, with and without it.

    python -m bench.pretraining data/an4 an4/test.csv train-speakers dev-speakers [--arms NAME...] [--jobs N]

Each arm is tested at the learning rate whose three seeds are best on validation. Runs go to runs/study, and the same
command resumes them.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Semaphore
from typing import Any

from bench.measure import python
from nanoaudio import infer, preprocess

FOLDER = Path("runs/study")
ARMS = {  # where each starts, and the learning rates that it tries
    "bestrq": (f"--init {FOLDER}/bestrq-an4", (2e-3, 4e-3)),
    "conformer": ("--model conformer-tiny", (3e-3, 6e-3, 12e-3)),
    "contrastive": (f"--init {FOLDER}/contrastive-an4", (4e-3,)),
    "wav2vec2": (f"--init {FOLDER}/wav2vec2-an4", (1e-3,)),
    "transformer": ("--model wav2vec2-tiny", (3e-3,)),
}
ON_AN4_ALONE = {  # the second stage of pretraining
    "bestrq": "--steps 2000 --batch-seconds 32 --mask-length 6 --lr 2e-3",
    "contrastive": "--steps 2000 --batch-seconds 32 --mask-length 6 --lr 2e-3",
    "wav2vec2": "--steps 500 --lr 1e-3",
}


def make_blobs(an4: str, books: str, held_out: str) -> None:
    """The validation speakers stay as they are, and pretraining never hears them."""
    rows = [json.loads(line) for line in Path(an4, "manifest.jsonl").read_text().splitlines()]
    train, val = ([row for row in rows if row["split"] == split] for split in ("train", "val"))
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, chosen, more in (
        ("tenth", train[::10] + val, []),
        ("audio", train, [books, "--val", held_out, "--kind", "audio"]),
    ):
        (FOLDER / f"{name}.jsonl").write_text("\n".join(map(json.dumps, chosen)))
        preprocess.main([f"{FOLDER}/{name}.jsonl", *more, "--out", f"{FOLDER}/{name}"])


def greedy_wer(run: str, source: str | Path) -> float:
    model: Any = infer.load(run)
    model.use_search(lm="none")
    return model.score(source)["wer"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "an4", "test", "books", "held_out":
        parser.add_argument(name)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; one GPU has room for many")
    parser.add_argument("--arms", nargs="+", choices=list(ARMS), default=list(ARMS))
    args = parser.parse_args()
    slots = Semaphore(args.jobs)

    def train(command: str, *more: str) -> None:
        with slots:
            python(*command.split(), *more)

    def fine_tune(arm: str, rate: float, seed: int) -> str:
        out = f"{FOLDER}/{arm}-{rate}-{seed}"
        train(f"train_ctc.py --config configs/an4-tenth.yaml --data {FOLDER}/tenth --out {out}",
              *f"{ARMS[arm][0]} --lr {rate} --seed {seed}".split())  # fmt: skip
        return out

    def study(arm: str) -> str:
        if arm in ON_AN4_ALONE:
            pretrain, out = f"pretrain_ssl.py --config configs/pretrain-{arm}.yaml", f"{FOLDER}/{arm}"
            train(f"{pretrain} --data {FOLDER}/audio --out {out}")
            train(f"{pretrain} {ON_AN4_ALONE[arm]} --init {out} --out {out}-an4", "--data", args.an4)
        started = {rate: [pool.submit(fine_tune, arm, rate, seed) for seed in range(3)] for rate in ARMS[arm][1]}
        runs = {rate: [job.result() for job in jobs] for rate, jobs in started.items()}
        val = {rate: [greedy_wer(out, FOLDER / "tenth") for out in runs[rate]] for rate in runs}
        best = min(val, key=lambda rate: sum(val[rate]))
        test = [greedy_wer(out, args.test) for out in runs[best]]
        return json.dumps({"arm": arm, "val": val, "rate": best, "test": test})

    make_blobs(args.an4, args.books, args.held_out)
    with ThreadPoolExecutor(32) as pool:
        for line in pool.map(study, args.arms):
            print(line, flush=True)


if __name__ == "__main__":
    main()
