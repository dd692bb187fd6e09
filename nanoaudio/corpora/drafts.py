"""Who wrote a text: a person, a model, or a person who has corrected a model's draft.

An ELAN or Praat file that we write holds a record of its utterances, and subtitles hold one checksum. So they are
known wherever they are copied. Plain text has no place for either, and is known by the ledger of its folder.
"""

import copy
import re
import unicodedata
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from itertools import pairwise
from pathlib import Path

import regex

from nanoaudio.alphabet import UNSPACED
from nanoaudio.corpora.clips import Author, Clip, Found, Skipped
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.tiers import Tier, is_not_speech, named, transcription
from nanoaudio.storage import Ledger

UTTERANCES = "utterances"  # the tier to correct
WORDS = "words"  # the tier of their times
DOUBTS = "doubts"  # and that of the words to listen to first
RECORD = "nanoaudio-authors"  # a property in ELAN's header, and a tier of one point in Praat
CHECKED_SECONDS = 20  # what lies between two edits that are no further apart has been listened to

_INVISIBLE = regex.compile(r"(?!\s)[\p{C}\ufffd]")
_NEEDLESS_SPACE = regex.compile(rf"(?<={UNSPACED.pattern}\p{{M}}*) (?={UNSPACED.pattern})")
_ENTRY = re.compile(r"\b([A-Z])([0-9a-f]{8})\b")
_MARKED_TIME = re.compile(r"\d+\.\d{3}3(\d{5})1")  # milliseconds, then the checksum between digits that announce it
_MARKED_LINE = re.compile(r"\d*\t \t([ \t]{17})")
_BITS_AS_BLANKS = str.maketrans("01", " \t")
_BLANKS_AS_BITS = str.maketrans(" \t", "01")


class Kind(StrEnum):
    """What an entry of a record stands for."""

    TIER = "T"  # the name of a tier of transcription
    WORDS = "W"  # our tier of words, or the times of an utterance under which that had other words too
    OWN = "P"  # an utterance that a person wrote
    CORRECTED = "C"
    DRAFTED = "M"  # one that a model wrote
    DOUBTFUL = "U"  # one that is not trained on until it is touched, and is never drafted again


Record = dict[str, Kind]  # by checksum
KINDS = {Author.PERSON: Kind.OWN, Author.CORRECTED: Kind.CORRECTED}
_AUTHORS = {kind: author for author, kind in KINDS.items()}


def _crc(texts: Iterable[str]) -> int:
    """Saving in another encoding does not change it."""
    words = _INVISIBLE.sub("", " ".join(texts)).split()
    return zlib.crc32(unicodedata.normalize("NFC", " ".join(words)).encode())


def _key(*texts: str) -> str:
    return f"{_crc(texts):08x}"


def _times(clip: Clip) -> str:
    return f"{round(1000 * clip.start)} {round(1000 * (clip.end or 0))}"


def key_of(clip: Clip) -> str:
    return _key(_times(clip), clip.texts[0])


def _other_words(clips: Sequence[Clip], timed: list[Tier]) -> Iterator[tuple[Clip, str]]:
    """The clips within which the tier of words has another text, each with that text."""
    words = sorted((word for tier in timed if tier.name == WORDS for word in tier.clips), key=lambda word: word.start)
    middles = [(word.start + (word.end or 0)) / 2 for word in words]
    for clip in clips:
        share = words[bisect_left(middles, clip.start) : bisect_left(middles, clip.end or 0)]
        text = " ".join(word.texts[0] for word in share if word.texts[0])
        if text and _key("".join(text.split())) != _key("".join(clip.texts[0].split())):
            yield clip, _NEEDLESS_SPACE.sub("", text)


def record_of(names: Iterable[str], utterances: Sequence[tuple[Clip, Kind]], timed: list[Tier]) -> Record:
    """`names` are the tiers of transcription, and `timed` are any tiers of words and doubts that are ours."""
    record = {_key(name): Kind.TIER for name in names} | {_key(tier.name): Kind.WORDS for tier in timed}
    clips = [clip for clip, kind in utterances if kind == Kind.DRAFTED]
    record |= {_key(_times(clip)): Kind.WORDS for clip, _ in _other_words(clips, timed)}
    return record | {key_of(clip): kind for clip, kind in utterances}


def as_text(record: Record) -> str:
    return " ".join(["keep this: it says who wrote each utterance.", *(kind + key for key, kind in record.items())])


def parse_record(text: str) -> Record:
    return {key: Kind(kind) for kind, key in _ENTRY.findall(text) if kind in list(Kind)}


def _letters(tiers: list[Tier]) -> list[str]:
    return sorted("".join(clip.texts[0] for tier in tiers for clip in tier.clips).replace(" ", ""))


def record_by_mark(mark: str, tiers: list[Tier]) -> Record:
    """A draft of release 0.3, or one that has lost its record, has only a checksum of all its text."""
    others = [tier for tier in tiers if tier.name not in (WORDS, DOUBTS)]
    drafted = [tier for tier in others if tier.name.partition("@")[0] == others[0].name.partition("@")[0]]
    is_untouched = checksum(clip.texts[0] for tier in drafted for clip in tier.clips) == mark
    words = Tier(WORDS, [clip for tier in tiers if tier.name == WORDS for clip in tier.clips])
    if _letters([words]) != _letters(drafted):  # they were corrected, so they are not as we wrote them
        words.clips = []
    timed = [words, Tier(DOUBTS, [])]
    own, kind = (drafted, Kind.DRAFTED) if is_untouched else (others, Kind.CORRECTED)
    return record_of([tier.name for tier in own], [(clip, kind) for tier in own for clip in tier.clips], timed)


def timed_tiers(tiers: list[Tier], record: Record) -> list[Tier]:
    """Those of words and doubts, if we wrote them."""
    return [tier for tier in tiers if record.get(_key(tier.name)) == Kind.WORDS]


def own_tiers(tiers: list[Tier], record: Record, context: Context) -> list[Tier]:
    """The tiers that --tier names, or else those that we wrote in, with any that were added for other speakers."""
    timed = timed_tiers(tiers, record)
    others = [tier for tier in tiers if tier not in timed]
    if chosen := named(context.tiers, others):
        return chosen
    ours = [tier for tier in others if _key(tier.name) in record or _key(tier.name.partition("@")[0]) in record]
    types = {tier.kind for tier in ours if timed}
    speakers = [tier for tier in others if tier.speaker and tier.kind in types and not is_not_speech(tier)]
    return [tier for tier in others if tier in ours or tier in speakers]


def attribute(own: list[Tier], tiers: list[Tier], record: Record) -> None:
    """Give each utterance of the tiers `own` its author. One that was corrected only in its words takes their text."""
    clips = sorted((clip for tier in own for clip in tier.clips if clip.texts[0].strip()), key=lambda clip: clip.start)
    for clip, words in _other_words(clips, timed_tiers(tiers, record)):
        if record.get(key_of(clip)) == Kind.DRAFTED and _key(_times(clip)) not in record:
            clip.texts = [words]
    kinds = [record.get(key_of(clip)) for clip in clips]
    is_from_a_model = not {Kind.DRAFTED, Kind.CORRECTED}.isdisjoint(record.values())
    editor = Author.CORRECTED if is_from_a_model else Author.PERSON
    for clip, kind in zip(clips, kinds, strict=True):
        clip.author = _AUTHORS.get(kind, Author.DRAFT) if kind else editor

    theirs = [i for i, clip in enumerate(clips) if clip.author != Author.DRAFT]
    for first, last in pairwise(theirs):
        is_near = clips[last].start - (clips[first].end or 0) <= CHECKED_SECONDS
        for i in range(first + 1, last):
            if is_near and None in (kinds[first], kinds[last]) and kinds[i] == Kind.DRAFTED:
                clips[i].author = Author.CORRECTED


def transcription_by(record: Record, path: Path, tiers: list[Tier], context: Context) -> list[Found]:
    """The clips of an ELAN or Praat file, each with its author. A file with no record is all a person's."""
    if not record:
        return list(transcription(path, tiers, context))
    timed = timed_tiers(tiers, record)
    own = own_tiers(tiers, record, context)
    context.has_tiers = True
    context = copy.copy(context)
    context.tiers = [tier.name for tier in own]
    own = own or [tier for tier in tiers if tier not in timed]  # they were renamed
    for tier in tiers if timed else ():
        if tier.clips and tier not in own + timed and not (tier.parent or is_not_speech(tier)):
            name = own[0].name.partition("@")[0]
            context.warn(f"{path} ({tier.name})", f"this tier was not read; if it is a speaker's, call it {name}@NAME")
    if not any(tier.clips for tier in own):
        return [Skipped(str(path), "none of its utterances has any text; type some, or move it away", "", Author.DRAFT)]
    attribute(own, tiers, record)
    return list(transcription(path, own, context, any_tier=True))


# ---- One checksum of a whole text


def checksum(texts: Iterable[str]) -> str:
    return f"{_crc(texts) % 100_000:05}"


def mark_of(texts: Iterable[str], author: Author) -> str:
    """It fits the text only while that is an untouched draft."""
    return checksum([*texts, "corrected"] if author == Author.CORRECTED else texts)


def marked_time(time: str, mark: str) -> str:
    """A time in whole milliseconds, with a mark in its further digits."""
    return f"{time}3{mark}1"


def mark_in_time(time: str) -> str:
    with suppress(ValueError):
        found = _MARKED_TIME.fullmatch(repr(float(time)))  # the fewest digits that give that number
        return found[1] if found else ""
    return ""


def marked_subtitles(document: str, author: Author = Author.DRAFT) -> str:
    """SRT has no comments, so the number of the first cue is followed by spaces and tabs."""
    if author == Author.PERSON:
        return document
    blanks = f"{int(mark_of([document], author)):017b}".translate(_BITS_AS_BLANKS)
    return re.sub("(?m)^1$", f"1\t \t{blanks}", document, count=1)


def author_of_subtitles(lines: list[str]) -> Author:
    for found in filter(None, map(_MARKED_LINE.fullmatch, lines)):
        mark = int(found[1].translate(_BLANKS_AS_BITS), 2)
        return Author.DRAFT if checksum(lines) == f"{mark:05}" else Author.CORRECTED
    return Author.PERSON


# ---- Files with no mark


def note_in_ledger(path: Path) -> None:
    """Note in its folder's ledger that a model wrote the first text under this name."""
    Ledger(path.parent).add("draft", path.name)


def author_by_ledger(path: Path, ledger: Ledger) -> Author:
    if ledger.is_unedited(path):
        return Author.DRAFT
    return Author.CORRECTED if ledger.when("draft", path.name) else Author.PERSON
