"""How well --align places words, by a linguist's own times.

python -m bench.untimed texts nafsan/train untimed --tier utterance    # write each recording's text, with no times
python -m bench.untimed score nafsan/train timed --tier utterance      # the share of words in their own utterance
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from bench.drafts import by_file_name
from nanoaudio import corpora
from nanoaudio.alphabet import normalise
from nanoaudio.corpora import Clip, elan

NEAR_SECONDS = 0.25


def timed_words(path: Path) -> list[tuple[str, float]]:
    """Each word of an ELAN file's tier of words, with the time of its middle."""
    document = elan.parse(path.read_text("utf-8"))
    spans = elan.spans(document)
    words = []
    for annotation in document.iterfind("TIER[@TIER_ID='words']/ANNOTATION/*"):
        middle = sum(spans[annotation.attrib["ANNOTATION_ID"]]) / 2
        words += [(word, middle) for word in normalise(annotation.findtext("ANNOTATION_VALUE", "")).split()]
    return words


def count_placed(clips: list[Clip], placed: list[tuple[str, float]]) -> Counter[str]:
    theirs = [(word, clip) for clip in clips for word in normalise(clip.texts[0]).split()]
    counts = Counter(words=len(theirs))
    for block in Levenshtein.opcodes([word for word, _ in theirs], [word for word, _ in placed]):
        if block.tag == "equal":
            pairs = zip(theirs[block.src_start : block.src_end], placed[block.dest_start :], strict=False)
            for (_, clip), (_, time) in pairs:
                distance = max(clip.start - time, time - (clip.end or 0))
                counts.update(placed=1, in_their_utterance=int(distance <= 0), or_near=int(distance <= NEAR_SECONDS))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["texts", "score"])
    parser.add_argument("source")
    parser.add_argument("folder", type=Path)
    corpora.add_source_flags(parser)
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    total: Counter[str] = Counter()
    for name, clips in by_file_name(corpora.open_corpus(args).add(args.source)).items():
        if args.job == "texts":
            (args.folder / name).with_suffix(".txt").write_text(" ".join(clip.texts[0] for clip in clips), "utf-8")
        else:
            counts = count_placed(clips, timed_words((args.folder / name).with_suffix(".eaf")))
            print(json.dumps({"recording": name} | counts))
            total += counts
    if total:
        print(json.dumps({name: round(n / total["words"], 4) for name, n in total.items()} | {"words": total["words"]}))


if __name__ == "__main__":
    main()
