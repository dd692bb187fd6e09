"""What a few corrected minutes do for the rest of a draft, and how well its doubts find the wrong words.

python -m bench.corrections runs/nafsan nafsan/test --tier utterance --work runs/corrections

The linguist's own utterances take the place of the draft's in the first minutes of each recording, through pympi.
"""

import argparse
import json
import shutil
import time
from collections import Counter
from pathlib import Path
from typing import Any

import pympi
from rapidfuzz.distance import Levenshtein

from bench.drafts import by_file_name, edits
from nanoaudio import corpora, infer
from nanoaudio.corpora import Clip, Corpus


def middle(clip: Clip) -> float:
    return (clip.start + (clip.end or 0)) / 2


def correct(path: Path, clips: list[Clip], minutes: float) -> float:
    """Returns the time up to which the file is now the linguist's."""
    done = [clip for clip in clips if middle(clip) < 60 * minutes]
    end = done[-1].end or 0
    eaf = pympi.Eaf(str(path))
    tier = next(iter(eaf.tiers))
    rest = [row for row in eaf.get_annotation_data_for_tier(tier) if row[0] >= 1000 * end]
    eaf.remove_all_annotations_from_tier(tier)
    for row in [(round(1000 * clip.start), round(1000 * (clip.end or 0)), clip.texts[0]) for clip in done] + rest:
        eaf.add_annotation(tier, *row)
    path.unlink()
    eaf.to_file(str(path))
    return end


def word_errors(folder: Path, truth: dict[str, list[Clip]], starts: dict[str, float], vocab: Any) -> Counter[str]:
    """In each recording, after its start."""
    counts: Counter[str] = Counter()
    for name, drafted in by_file_name(Corpus().add(folder)).items():
        texts = (
            " ".join(clip.texts[0] for clip in own if middle(clip) > starts[name]) for own in (truth[name], drafted)
        )
        said, written = (vocab.normalise(text).split() for text in texts)
        counts.update(words=len(said), errors=Levenshtein.distance(said, written))
    return counts


def doubts(model: Any, truth: dict[str, list[Clip]]) -> dict[str, dict[str, float]]:
    """The recall and the precision of three ways to mark wrong words."""
    judged = []
    for clips in truth.values():
        (result,) = model.apply([clips[0].audio])
        said = model.network.vocab.normalise(" ".join(clip.texts[0] for clip in clips)).split()
        for block in Levenshtein.opcodes(said, [word["word"] for word in result["words"]]):
            judged += [(word, block.tag != "equal") for word in result["words"][block.dest_start : block.dest_end]]
    ways = {
        "doubts": lambda word: "doubted" in word,
        "confidence_under_a_half": lambda word: word["confidence"] < 0.5,
        "not_in_the_transcripts": lambda word: not model.language.model.knows(word["word"]),
    }
    rates = {}
    for way, is_marked in ways.items():
        marked = [is_wrong for word, is_wrong in judged if is_marked(word)]
        rates[way] = {"recall": sum(marked) / sum(wrong for _, wrong in judged), "precision": sum(marked) / len(marked)}
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("source")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--minutes", type=float, nargs="*", default=[1, 2, 4])
    corpora.add_source_flags(parser)
    args = parser.parse_args()
    clips = corpora.open_corpus(args).add(args.source)
    truth = by_file_name(clips)
    drafts = args.work / "drafts"
    infer.main([args.run, args.source, "--format", "eaf", "--out", str(drafts), "--overwrite"])
    print(json.dumps(edits(Corpus().add(drafts), clips)))
    model = infer.load(args.run)
    model.keep_features()
    print(json.dumps(doubts(model, truth)))
    for minutes in args.minutes:
        corrected, again = args.work / f"corrected-{minutes:g}", args.work / f"again-{minutes:g}"
        shutil.copytree(drafts, corrected, dirs_exist_ok=True)
        starts = {name: correct((corrected / name).with_suffix(".eaf"), own, minutes) for name, own in truth.items()}
        started = time.process_time()
        infer.main([args.run, "--fill", str(corrected), "--out", str(again), "--overwrite"])
        seconds = time.process_time() - started
        before, after = (word_errors(each, truth, starts, model.network.vocab) for each in (corrected, again))
        counts = {"words_left": before["words"], "errors_before": before["errors"], "errors_after": after["errors"]}
        print(json.dumps({"minutes": minutes, "cpu_seconds": round(seconds, 1)} | counts))


if __name__ == "__main__":
    main()
