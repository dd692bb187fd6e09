"""Spoil some labels, train a model on them, and see how many of those infer.py --audit puts first.

    python -m bench.audit jinghpaw/train --tier utterance --keep=- --init facebook/w2v-bert-2.0 --work runs/audit

Three kinds of fault each spoil 1% of the clips. The result is how many of each are within the top 8% of the audit.
Run the command again to go on after a stop.
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

from bench.measure import python
from nanoaudio.corpora import Clip, Corpus

SPOILT_SHARE = 0.01
TOP_SHARE = 0.08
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
    parser.add_argument("--tier", action="append", default=[])
    parser.add_argument("--keep", default="")
    parser.add_argument("--init", help="the encoder to start from (none)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the labels to spoil")
    args = parser.parse_args()
    table, blob, run, ranking = (args.work / name for name in ("spoilt.jsonl", "blob", "run", "audit.jsonl"))

    clips = [clip for clip in Corpus(tiers=args.tier).add(args.source) if clip.split in ("", "train")]
    faults = spoil(clips, args.seed)
    if not (blob / "index.pt").exists():
        args.work.mkdir(parents=True, exist_ok=True)
        rows = [
            {"audio": clip.audio, "start": clip.start, "end": clip.end, "text": clip.texts[0], "speaker": clip.speaker}
            for clip in clips
        ]
        table.write_text("".join(json.dumps(row) + "\n" for row in rows))
        python("preprocess.py", table, "--out", blob, f"--keep={args.keep}")
    python("train_ctc.py", *["--init", args.init] * bool(args.init), "--data", blob, "--out", run)
    with open(ranking, "w") as file:
        python("infer.py", run, "--audit", blob, stdout=file)

    audited = [json.loads(line) for line in ranking.read_bytes().splitlines()]
    kinds = [faults.get((row["audio"], row.get("start", 0))) for row in audited]
    found = Counter(kinds[: round(TOP_SHARE * len(kinds))])
    for kind, n_spoilt in sorted(Counter(faults.values()).items()):
        print(json.dumps({"fault": kind, "spoilt": n_spoilt, "in_the_blob": kinds.count(kind), "found": found[kind]}))


if __name__ == "__main__":
    main()
