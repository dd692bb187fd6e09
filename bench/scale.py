"""Preprocess 5 and 50 hours, made by repeating a source's rows, then train one step on each.

    python -m bench.scale SOURCE

Each repeat is a link of its own, so every row is really decoded. It needs 7 GB in the temporary folder.
"""

import json
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import soundfile

from bench.measure import python
from nanoaudio.corpora import Corpus


def repeat(source: str, hours: float, folder: Path) -> Path:
    """Fill a folder with links to the source's files, and return their table."""
    rows, total = list[str](), 0.0
    for clip, seconds in cycle((clip, soundfile.info(clip.audio).duration) for clip in Corpus().add(source)):
        if (total := total + seconds) > hours * 3600:
            break
        (link := folder / f"{len(rows)}{Path(clip.audio).suffix}").symlink_to(clip.audio)
        rows.append(json.dumps({"audio": link.name, "text": clip.texts[0], "speaker": clip.speaker}))
    (folder / "table.jsonl").write_text("\n".join(rows))
    return folder / "table.jsonl"


def main(source: str) -> None:
    for hours in 5, 50:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            prepared = python("preprocess.py", repeat(source, hours, folder), "--out", folder / "blob")
            flags = "--steps 1 --overfit --model conformer-tiny --batch-seconds 30".split()
            trained = python("train_ctc.py", "--data", folder / "blob", "--out", folder / "run", *flags)
            print(json.dumps({"hours": hours, "preprocess": prepared, "one_step": trained}))


if __name__ == "__main__":
    main(*sys.argv[1:])
