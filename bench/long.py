"""Join a source's clips into one recording, and compare decoding and aligning it with the clips one by one.

    python -m bench.long MODEL SOURCE              # errors, and the share of cuts that fall in the pauses
    python -m bench.long MODEL SOURCE --hours 2    # time and memory on the recording repeated to that length

A pause runs from the last word of one clip to the first of the next, as timed when each is decoded alone.
"""

import argparse
import json
import math
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from bench.measure import python
from nanoaudio import SAMPLE_RATE, infer
from nanoaudio.alphabet import error_rates
from nanoaudio.audiofiles import read_audio
from nanoaudio.corpora import Corpus


def cost(model: str, joined: np.ndarray, texts: list[str], hours: float) -> dict[str, Any]:
    joined_hours = len(joined) / SAMPLE_RATE / 3600
    repeats = math.ceil(hours / joined_hours)
    with tempfile.TemporaryDirectory() as folder:
        audio = Path(folder, "long.flac")
        with soundfile.SoundFile(audio, "w", SAMPLE_RATE, 1) as file:
            for _ in range(repeats):
                file.write(joined)
        transcript = Path(folder, "long.txt")
        transcript.write_text("\n".join(texts * repeats))
        return {
            "hours": repeats * joined_hours,
            "transcribe": python("infer.py", model, audio),
            "align": python("infer.py", model, audio, "--align", transcript),
        }


def cuts_in_pauses(aligned: list[Any], alone: list[Any]) -> int:
    """`aligned` has each clip's row of the alignment, and `alone` its own result."""
    clip_starts = np.cumsum([0] + [result["seconds"] for result in alone])
    n_hits = 0
    for before, after in pairwise(range(len(alone))):
        if not all(alone[i]["words"] and "start" in aligned[i] for i in (before, after)):
            continue
        pause_start = clip_starts[before] + alone[before]["words"][-1]["end"]
        pause_end = clip_starts[after] + alone[after]["words"][0]["start"]
        if pause_start <= aligned[before]["end"] <= aligned[after]["start"] <= pause_end:
            n_hits += 1
    return n_hits


def accuracy(name: str, audios: list[np.ndarray], texts: list[str]) -> dict[str, Any]:
    model = infer.load(name)
    joined = np.concatenate(audios)
    references = [model.network.vocab.normalise(text) for text in texts]
    alone = list(model.apply(audios))
    scores = {
        "clip_by_clip": error_rates(references, [result["text"] for result in alone])["wer"],
        "joined": error_rates([" ".join(references)], [model.transcribe(joined)])["wer"],
    }
    if hasattr(model, "align"):
        aligned = model.align(joined, "\n".join(texts), math.inf)
        scores |= {"boundaries": len(audios) - 1, "cut_in_the_pause": cuts_in_pauses(aligned, alone)}
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("source")
    parser.add_argument("--hours", type=float)
    args = parser.parse_args()
    clips = Corpus().add(args.source)
    audios = [read_audio(clip.audio) for clip in clips]
    texts = [clip.texts[0] for clip in clips]
    if args.hours:
        print(json.dumps(cost(args.model, np.concatenate(audios), texts, args.hours)))
    else:
        print(json.dumps(accuracy(args.model, audios, texts)))


if __name__ == "__main__":
    main()
