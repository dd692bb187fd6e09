"""Spoil some labels, train a small model on them, and see how many of those infer.py --audit puts first.

    python -m bench.audit data/embedded/speech/manifest.csv --work runs/audit-demo --steps 1400
    python -m bench.audit an4/train.csv --work runs/audit-an4 --steps 2200 --config configs/an4.yaml

Three kinds of fault each spoil 3% of the clips. Each kind is ranked among the sound clips, and the result is the share
of it that is within the top 4%. Run the command again to go on after a stop.
"""

import argparse
import json
import random
from pathlib import Path

from bench.measure import python
from nanoaudio.corpora import Clip, Corpus

SPOILT_SHARE = 0.03
TOP_SHARE = 0.04
FEWEST_WORDS = 3  # shorter labels are not cut
KEPT_OF_CUT = 0.6


def spoil(clips: list[Clip], seed: int) -> dict[tuple[str, float], str]:
    """Change labels in place. Returns the kind of fault of each spoilt clip, by its recording and start."""
    rng = random.Random(seed)
    n_each = round(SPOILT_SHARE * len(clips))
    swapped = rng.sample(clips, n_each)
    texts = [clip.texts[0] for clip in swapped]
    faults = {}
    for clip, text in zip(swapped, texts[1:] + texts[:1], strict=True):
        if text != clip.texts[0]:
            clip.texts = [text]
            faults[clip.audio, clip.start] = "swapped"
    for kind in "cut_short", "missing_word":
        sound = [clip for clip in clips if (clip.audio, clip.start) not in faults]
        for clip in rng.sample([clip for clip in sound if len(clip.texts[0].split()) >= FEWEST_WORDS], n_each):
            words = clip.texts[0].split()
            if kind == "cut_short":
                words = words[: round(KEPT_OF_CUT * len(words))]
            else:
                del words[rng.randrange(len(words))]
            clip.texts = [" ".join(words)]
            faults[clip.audio, clip.start] = kind
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the blob and the run")
    parser.add_argument("--config", help="the model's recipe (the defaults)")
    parser.add_argument("--steps", type=int, default=1400)
    parser.add_argument("--seed", type=int, default=0, help="chooses the labels to spoil")
    args = parser.parse_args()
    table, blob, run, ranking = (args.work / name for name in ("spoilt.jsonl", "blob", "run", "audit.jsonl"))

    clips = [clip for clip in Corpus().add(args.source) if clip.split in ("", "train")]
    faults = spoil(clips, args.seed)
    if not (blob / "index.pt").exists():
        args.work.mkdir(parents=True, exist_ok=True)
        rows = [
            {"audio": clip.audio, "start": clip.start, "end": clip.end, "text": clip.texts[0], "speaker": clip.speaker}
            for clip in clips
        ]
        table.write_text("".join(json.dumps(row) + "\n" for row in rows))
        python("preprocess.py", table, "--out", blob)
    recipe = ["--config", args.config] if args.config else []
    python("train_ctc.py", *recipe, "--data", blob, "--out", run, "--steps", args.steps)
    with open(ranking, "w") as file:
        python("infer.py", run / "last.pt", "--audit", blob, "--split", "train", stdout=file)

    audited = [json.loads(line) for line in ranking.read_bytes().splitlines()]
    kinds = [faults.get((row["audio"], row.get("start", 0))) for row in audited]
    for kind in sorted(set(faults.values())):
        ranked = [found for found in kinds if found in (kind, None)]
        top = ranked[: round(TOP_SHARE * len(ranked))]
        share = round(top.count(kind) / ranked.count(kind), 3)
        print(json.dumps({"fault": kind, "spoilt": ranked.count(kind), "found": top.count(kind), "share": share}))


if __name__ == "__main__":
    main()
