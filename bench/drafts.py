"""How much work a model's drafts leave to a person.

python -m bench.drafts edits drafts jinghpaw/test --tier utterance          # of a folder of drafts
python -m bench.drafts loud runs/jinghpaw jinghpaw/test --tier utterance    # sound that lies in no word
python -m bench.drafts times MODEL an4/train.csv                            # clips of one word, joined
python -m bench.drafts wordless runs/jinghpaw data/esc50                    # words heard where there are none
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from rapidfuzz.distance import Levenshtein

from nanoaudio import corpora, infer, preprocess
from nanoaudio.alphabet import normalise
from nanoaudio.blobs.decoding import ClipReader
from nanoaudio.corpora import Clip, Corpus
from nanoaudio.inference import sources
from nanoaudio.nn import hardware
from nanoaudio.timing.edges import loudness

NEAR_SECONDS = 0.2
LOUD_DB = 20  # below a recording's loud parts
SOUNDING_DB = 25
HUMAN = ["crying baby", "sneezing", "clapping", "breathing", "coughing", "footsteps", "laughing", "brushing teeth"]
HUMAN += ["snoring", "drinking sipping"]  # ESC-50's
WORDLESS_CLIPS = 40


def n_found(cuts: Sequence[float], gaps: Sequence[tuple[float, float]]) -> int:
    """Each gap finds one cut at most."""
    left = list(cuts)
    for start, end in gaps:
        if near := [cut for cut in left if start - NEAR_SECONDS <= cut <= end + NEAR_SECONDS]:
            left.remove(near[0])
    return len(cuts) - len(left)


def by_file_name(clips: list[Clip]) -> dict[str, list[Clip]]:
    groups = defaultdict(list)
    for clip in clips:
        groups[Path(clip.audio).name].append(clip)
    return groups


def words_of(clips: list[Clip]) -> list[str]:
    return normalise(" ".join(clip.texts[0] for clip in clips)).split()


def edits(drafts: list[Clip], clips: list[Clip]) -> dict[str, float]:
    """An edit is a word to change, a cut to add, or one to remove."""
    drafted = by_file_name(drafts)
    n: dict[str, float] = defaultdict(float)
    for name, own in by_file_name(clips).items():
        theirs = [((a.end or 0) + b.start) / 2 for a, b in pairwise(own)]
        ours = [(a.end or 0, b.start) for a, b in pairwise(drafted[name])]
        n["found"] += n_found(theirs, ours)
        n["theirs"] += len(theirs)
        n["ours"] += len(ours)
        n["wrong_words"] += Levenshtein.distance(words_of(own), words_of(drafted[name]))
        n["minutes"] += len(preprocess.read_audio(own[0].audio)) / preprocess.SAMPLE_RATE / 60
    cut_edits = n["theirs"] + n["ours"] - 2 * n["found"]
    return {name: n[name] for name in ("theirs", "ours", "found")} | {
        "f1": 2 * n["found"] / (n["theirs"] + n["ours"]),
        "word_edits_a_minute": n["wrong_words"] / n["minutes"],
        "cut_edits_a_minute": cut_edits / n["minutes"],
    }


def loud(model: Any, clips: list[Clip]) -> dict[str, float]:
    n_loud = n_in_no_word = 0
    for first, *_ in by_file_name(clips).values():
        audio = preprocess.read_audio(first.audio)
        (result,) = model.apply([audio])
        levels = loudness(audio)
        is_loud = levels > np.percentile(levels, 95) - LOUD_DB
        n_loud += int(is_loud.sum())
        for word in result["words"]:
            is_loud[round(100 * word["start"]) : round(100 * word["end"])] = False
        n_in_no_word += int(is_loud.sum())
    return {"loud_in_no_word": n_in_no_word / n_loud}


def times(model: Any, clips: list[Clip]) -> dict[str, float]:
    """Clips of one word are trimmed to their sound, and joined in threes with a pause after each three."""
    parts: list[np.ndarray] = []
    truth = []
    for number, clip in enumerate(clip for clip in clips if len(clip.texts[0].split()) == 1):
        audio = ClipReader()(clip)
        levels = loudness(audio)
        first, *_, last = np.flatnonzero(levels > levels.max() - SOUNDING_DB)
        start = sum(map(len, parts)) / preprocess.SAMPLE_RATE
        parts.append(audio[160 * first : 160 * (last + 1)])
        truth.append((start, start + len(parts[-1]) / preprocess.SAMPLE_RATE, clip.texts[0].lower()))
        if number % 3 == 2:
            parts.append(np.resize(audio[:800], 8000))  # the room
    (result,) = model.apply([np.concatenate(parts)])
    words = result["words"]
    errors = []
    for block in Levenshtein.opcodes([text for *_, text in truth], [word["word"] for word in words]):
        if block.tag == "equal":
            pairs = zip(truth[block.src_start : block.src_end], words[block.dest_start :], strict=False)
            errors += [abs(error) for (start, end, _), w in pairs for error in (w["start"] - start, w["end"] - end)]
    return {"words": len(truth), "recognised": len(errors) // 2, "median_ms": 1000 * float(np.median(errors))}


def wordless(model: Any, labelled: sources.Labelled) -> dict[str, float]:
    clips = [clip for clip in labelled.clips if clip.texts[0].replace("_", " ") not in HUMAN]
    clips = sorted(clips, key=lambda clip: clip.texts[0])[:: max(1, len(clips) // WORDLESS_CLIPS)]
    results = list(model.apply(labelled.read(clip)[0] for clip in clips))
    minutes = sum(result["seconds"] for result in results) / 60
    return {"minutes": minutes, "words_a_minute": sum(len(result["words"]) for result in results) / minutes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["edits", "loud", "times", "wordless"])
    parser.add_argument("model", help="for edits, a folder of its drafts")
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--split", default="test val", help="the first of these that a source has")
    corpora.add_source_flags(parser)
    args = parser.parse_args()
    hardware.tune_process()
    subject = Corpus().add(Path(args.model)) if args.measure == "edits" else infer.load(args.model)
    for source in args.sources:
        corpus: Corpus = corpora.open_corpus(args)
        labelled = sources.labelled(source, args.split, corpus, captions=args.measure == "wordless")
        if args.measure == "wordless":
            print(json.dumps(wordless(subject, labelled)))
        else:
            measure: Any = {"edits": edits, "loud": loud, "times": times}[args.measure]
            print(json.dumps(measure(subject, labelled.clips)))


if __name__ == "__main__":
    main()
