"""Drafts for ELAN (.eaf) and Praat (.TextGrid): utterances to correct, and under them the words' times."""

import mimetypes
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import regex

from nanoaudio.corpora import Author, Clip, drafts, praat
from nanoaudio.corpora.tiers import Tier
from nanoaudio.timing.utterances import Utterance
from nanoaudio.timing.words import Word

_EAF_SCHEMA = {
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd",
}
_UNPLACED = "check the times"
_NOBODY = "unknown"  # the speaker of words that lie in no turn
_MILLISECOND = 0.001
_NOT_XML = regex.compile(r"[\p{Cc}\p{Cs}\ufffe\uffff]")


class Draft(NamedTuple):
    utterances: Sequence[Utterance]
    tier: str = ""  # what the corpus calls its tier of transcription
    author: Author = Author.DRAFT


def in_order(rows: Iterable[tuple[float, float, str]]) -> list[Clip]:
    """On whole milliseconds. Neither editor takes an interval that has no length, or that overlaps another."""
    clips = []
    clock = 0  # the end of the latest
    for start, end, text in sorted(rows, key=lambda row: row[0]):
        first = max(clock, round(1000 * start))
        clock = max(first + 1, round(1000 * end))
        clips.append(Clip("", "", [text], first / 1000, clock / 1000))
    return clips


def word_rows(words: Iterable[Word], tier: str) -> list[tuple[float, float, str]]:
    """What these words put in the tier of words, or in that of doubts."""
    return [(word["start"], word["end"], word["word"]) for word in words if tier == drafts.WORDS or "doubted" in word]


def _kind_of(row: Utterance, author: Author) -> drafts.Kind:
    if "unplaced" in row:
        return drafts.Kind.DOUBTFUL
    return drafts.KINDS.get(row.get("author", author), drafts.Kind.DRAFTED)


def _tiers(draft: Draft) -> tuple[list[Tier], str]:
    """A tier for each speaker, one of the words and one of doubts; and the record of who wrote what."""
    name = draft.tier if draft.tier not in ("", drafts.WORDS, drafts.DOUBTS) else drafts.UTTERANCES
    has_speakers = any(row.get("speaker") for row in draft.utterances)
    spoken: dict[str, list[Utterance]] = defaultdict(list, {} if has_speakers else {name: []})
    for row in sorted(draft.utterances, key=lambda row: row["start"]):
        spoken[f"{name}@{row.get('speaker') or _NOBODY}" if has_speakers else name].append(row)
    tiers = []
    kinds = []
    for tier, rows in spoken.items():
        tiers.append(Tier(tier, in_order((row["start"], row["end"], row["text"]) for row in rows)))
        for clip, row in zip(tiers[-1].clips, rows, strict=True):
            kinds.append((clip, _kind_of(row, draft.author)))
    words = [word for row in draft.utterances for word in row["words"] if "unplaced" not in word]
    unplaced = [(clip.start, clip.end or 0, _UNPLACED) for clip, kind in kinds if kind == drafts.Kind.DOUBTFUL]
    timed = [Tier(drafts.WORDS, in_order(word_rows(words, drafts.WORDS)))]
    if unplaced or draft.author == Author.DRAFT:
        timed.append(Tier(drafts.DOUBTS, in_order(word_rows(words, drafts.DOUBTS) + unplaced)))
    return tiers + timed, drafts.as_text(drafts.record_of([name], kinds, timed))


# ---- ELAN


def as_xml(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)


def relative_link(media: Path, folder: Path) -> str:
    """Empty where there is none, as between two drives on Windows."""
    if media.anchor != folder.absolute().anchor:
        return ""
    relative = as_xml(Path(os.path.relpath(media, folder)).as_posix())
    return relative if relative.startswith("../") else f"./{relative}"


def annotations(clips: list[Clip], numbers: Iterator[int]) -> tuple[list[Element], list[Element]]:
    """The elements of a tier, and their time slots."""
    elements = []
    slots = []
    for clip in clips:
        elements.append(Element("ANNOTATION"))
        annotation = SubElement(elements[-1], "ALIGNABLE_ANNOTATION", ANNOTATION_ID=f"a{next(numbers)}")
        for edge, time in enumerate([clip.start, clip.end or 0], 1):
            name = f"ts{next(numbers)}"
            annotation.set(f"TIME_SLOT_REF{edge}", name)
            slots.append(Element("TIME_SLOT", TIME_SLOT_ID=name, TIME_VALUE=str(round(1000 * time))))
        SubElement(annotation, "ANNOTATION_VALUE").text = as_xml(clip.texts[0])
    return elements, slots


def _link_media(header: Element, audio: Path, folder: Path) -> None:
    """ELAN tries the absolute link and then the relative one, which survives moving both files.

    They look like URLs, but ELAN takes them as plain paths: with %20 for a space, it finds nothing.
    """
    audio = Path(os.path.abspath(audio))
    guess, _ = mimetypes.guess_type(audio.name)
    place = as_xml(audio.as_posix())
    absolute = f"file:{place}" if place.startswith("//") else f"file:///{place.lstrip('/')}"  # the first is a share
    media = SubElement(header, "MEDIA_DESCRIPTOR", MEDIA_URL=absolute, MIME_TYPE=guess or "audio/*")
    if relative := relative_link(audio, folder):
        media.set("RELATIVE_MEDIA_URL", relative)


def eaf(draft: Draft, audio: Path, folder: Path) -> str:
    """An ELAN document, to be saved in `folder`. No tier depends on another, or ELAN would not split utterances."""
    tiers, record = _tiers(draft)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    author = "" if draft.author == Author.PERSON else "nanoaudio"
    document = Element("ANNOTATION_DOCUMENT", _EAF_SCHEMA, AUTHOR=author, DATE=now, FORMAT="3.0", VERSION="3.0")
    header = SubElement(document, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    _link_media(header, audio, folder)
    time_order = SubElement(document, "TIME_ORDER")
    numbers = count(1)
    for tier in tiers:
        kind = drafts.WORDS if tier.name in (drafts.WORDS, drafts.DOUBTS) else drafts.UTTERANCES
        element = SubElement(document, "TIER", TIER_ID=as_xml(tier.name), LINGUISTIC_TYPE_REF=kind)
        if speaker := tier.name.partition("@")[2]:
            element.set("PARTICIPANT", as_xml(speaker))
        element[:], slots = annotations(tier.clips, numbers)
        time_order.extend(slots)
    time_order[:] = sorted(time_order, key=lambda slot: int(slot.attrib["TIME_VALUE"]))
    SubElement(header, "PROPERTY", NAME=drafts.RECORD).text = record
    SubElement(header, "PROPERTY", NAME="lastUsedAnnotationId").text = str(next(numbers) - 1)

    timed = {"TIME_ALIGNABLE": "true", "GRAPHIC_REFERENCES": "false"}
    SubElement(document, "LINGUISTIC_TYPE", timed, LINGUISTIC_TYPE_ID="utterances")
    SubElement(document, "LINGUISTIC_TYPE", timed, LINGUISTIC_TYPE_ID="words")
    ElementTree.indent(document)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(document, "unicode")}\n'


# ---- Praat


def _item(heading: str, fields: dict[str, object], is_long: bool) -> str:
    """A tier or an interval. Praat's short form has only the values."""
    if not is_long:
        return "".join(f"\n{value}" for value in fields.values())
    indent = " " * (4 if heading.startswith("item") else 8)
    return f"\n{indent}{heading}:" + "".join(f"\n{indent}    {name} = {value}" for name, value in fields.items())


def intervals(clips: list[Clip], start: str, end: str, is_long: bool = True) -> str:
    """Their number, and then each. A tier covers the whole grid, with empty intervals for the pauses."""
    starts = [(start, "")]
    for clip in clips:
        if clip.start <= float(starts[-1][0]):
            starts[-1] = (starts[-1][0], clip.texts[0])
        else:
            starts.append((str(clip.start), clip.texts[0]))
        if (clip.end or 0) + _MILLISECOND / 2 < float(end):
            starts.append((str(clip.end), ""))
    items = []
    for number, ((first, text), (last, _)) in enumerate(pairwise([*starts, (end, "")]), 1):
        items.append(_item(f"intervals [{number}]", {"xmin": first, "xmax": last, "text": praat.quoted(text)}, is_long))
    return str(len(items)) + "".join(items)


def record_tier(number: int, record: str, start: str, end: str, is_long: bool = True) -> str:
    """Praat saves nothing but tiers, so the record is the label of a point."""
    tier = {"class": '"TextTier"', "name": f'"{drafts.RECORD}"', "xmin": start, "xmax": end, "points: size": 1}
    point = {"number": start, "mark": praat.quoted(record)}
    return _item(f"item [{number}]", {**tier}, is_long) + _item("points [1]", {**point}, is_long) + "\n"


def textgrid(draft: Draft, seconds: float) -> str:
    """A TextGrid in Praat's long form. Its end says that it is a draft, even if its record is removed."""
    tiers, record = _tiers(draft)
    ends = [seconds, _MILLISECOND, *(clip.end or 0 for tier in tiers for clip in tier.clips)]
    spoken = [clip.texts[0] for tier in tiers if tier.name not in (drafts.WORDS, drafts.DOUBTS) for clip in tier.clips]
    end = f"{max(ends):.3f}"
    if draft.author != Author.PERSON:
        end = drafts.marked_time(end, drafts.mark_of(spoken, draft.author))
    text = f'File type = "ooTextFile"\nObject class = "TextGrid"\n\nxmin = 0\nxmax = {end}\ntiers? <exists>\n'
    text += f"size = {len(tiers) + 1}\nitem []:"
    for number, tier in enumerate(tiers, 1):
        fields = {"class": '"IntervalTier"', "name": praat.quoted(tier.name), "xmin": 0, "xmax": end}
        text += _item(f"item [{number}]", fields | {"intervals: size": intervals(tier.clips, "0", end)}, is_long=True)
    return text + record_tier(len(tiers) + 1, record, "0", end)
