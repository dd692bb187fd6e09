"""Who wrote a transcript: a person, a model, or a model whose draft a person has corrected.

A draft holds a checksum of the model's text, in a place that its editor keeps and does not show. So it is known
wherever it is copied. Plain text has no such place, and is known by the ledger of its folder.
"""

import re
import unicodedata
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import regex

from nanoaudio.corpora.clips import Author
from nanoaudio.storage import Ledger

UTTERANCES = "utterances"  # the tier to correct
WORDS = "words"  # the tier of their times
DOUBTS = "doubts"  # and that of the words which the model is not sure of
EAF_PROPERTY = "nanoaudio-draft"
FILLED_PROPERTY = "nanoaudio-filled"  # of a person's file, in which a model has filled the empty annotations

_INVISIBLE = regex.compile(r"(?!\s)[\p{C}\ufffd]")
_MARKED_TIME = re.compile(r"\d+\.\d{3}3(\d{5})1")  # milliseconds, then the checksum between digits that announce it
_MARKED_LINE = re.compile(r"\t \t([ \t]{17})")
_BITS_AS_BLANKS = str.maketrans("01", " \t")
_BLANKS_AS_BITS = str.maketrans(" \t", "01")


def checksum(texts: Iterable[str]) -> str:
    """Five digits. Moving a boundary changes none of them, and nor does saving in another encoding."""
    words = _INVISIBLE.sub("", " ".join(texts)).split()
    return f"{zlib.crc32(unicodedata.normalize('NFC', ' '.join(words)).encode()) % 100_000:05}"


def mark_of(texts: Iterable[str], author: Author) -> str:
    """The reverse of author_by. A person's own text has none."""
    if author == Author.PERSON:
        return ""
    return checksum([*texts, "corrected"] if author == Author.CORRECTED else texts)


def author_by(mark: str, texts: Iterable[str]) -> Author:
    return Author.DRAFT if checksum(texts) == mark else Author.CORRECTED


# ---- Praat saves nothing but tiers and times, so the mark is in the digits of the end time, below a millisecond


def marked_time(milliseconds: int, mark: str) -> str:
    return f"{milliseconds / 1000:.3f}3{mark}1"


def mark_in_time(time: str) -> str:
    with suppress(ValueError):
        found = _MARKED_TIME.fullmatch(repr(float(time)))  # the fewest digits that give that number
        return found[1] if found else ""
    return ""


# ---- SRT has no comments, so subtitles end with a line of spaces and tabs


def marked_subtitles(document: str, author: Author = Author.DRAFT) -> str:
    if "-->" not in document or author == Author.PERSON:
        return document
    bits = f"{int(mark_of([document], author)):017b}"
    return f"{document}\t \t{bits.translate(_BITS_AS_BLANKS)}\n"


def author_of_subtitles(lines: list[str]) -> Author:
    for found in filter(None, map(_MARKED_LINE.fullmatch, lines)):
        mark = int(found[1].translate(_BLANKS_AS_BITS), 2)
        return author_by(f"{mark:05}", lines)
    return Author.PERSON


# ---- Files with no mark


def record(path: Path) -> None:
    """Note in its folder's ledger that a model wrote the first text under this name."""
    Ledger(path.parent).add("draft", path.name)


def author_by_ledger(path: Path, ledger: Ledger) -> Author:
    if ledger.is_unedited(path):
        return Author.DRAFT
    return Author.CORRECTED if ledger.when("draft", path.name) else Author.PERSON
