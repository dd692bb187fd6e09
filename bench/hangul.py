"""Respell a corpus of simple syllables in Hangul, to try a script of many letters where there is no Korean data.

    python -m bench.hangul kichwa/train.csv kichwa/test.csv --out kichwa-hangul

The spelling is made up: each consonant is some first letter of a block, or some last one before another consonant.
"""

import argparse
import csv
import re
import unicodedata
from pathlib import Path

from nanoaudio.alphabet import normalise
from nanoaudio.corpora import Corpus

CONSONANTS = "k n t r m p s ch ll sh ñ y w l h d b g".split()
LEADS = [chr(0x1100 + i) for i in range(19) if i != 11]
NO_LEAD, NO_VOWEL = "\u110b", "\u1173"
VOWELS = dict(zip("aeiou", "\u1161\u1166\u1175\u1169\u116e", strict=True))
SOUNDS = str.maketrans("cfjqvxzáéíóú", "kphkbssaeiou")
CONSONANT = "|".join(sorted(CONSONANTS, key=len, reverse=True))
SYLLABLE = re.compile(rf"(?=\w)((?>{CONSONANT}))?(?:([aeiou])((?>{CONSONANT})(?![aeiou]))?)?")


def block(syllable: re.Match[str]) -> str:
    lead, vowel, tail = syllable.groups()
    if not syllable[0]:
        return ""
    letters = LEADS[CONSONANTS.index(lead)] if lead else NO_LEAD
    letters += VOWELS.get(vowel, NO_VOWEL)
    letters += chr(0x11A8 + CONSONANTS.index(tail)) if tail else ""
    return unicodedata.normalize("NFC", letters)


def respell(text: str) -> str:
    return SYLLABLE.sub(block, "ch".join(part.translate(SOUNDS) for part in normalise(text).split("ch")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for table in args.tables:
        with open(args.out / table.name, "x", encoding="utf-8", newline="") as file:
            rows = [(clip.audio, respell(clip.texts[0])) for clip in Corpus().add(table)]
            csv.writer(file).writerows([("audio", "text"), *rows])


if __name__ == "__main__":
    main()
