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
_LAST_ID = "lastUsedAnnotationId"
_MILLISECOND = 0.001
_NOT_XML = regex.compile(r"[\p{Cc}\p{Cs}\ufffe\uffff]")


class Transcript(NamedTuple):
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


def _tiers(draft: Transcript) -> tuple[list[Tier], str]:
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
    words = [word for row in draft.utterances for word in row["words"] if "unplaced" not in word or word["score"]]
    unplaced = [(clip.start, clip.end or 0, _UNPLACED) for clip, kind in kinds if kind == drafts.Kind.DOUBTFUL]
    timed = [Tier(drafts.WORDS, in_order(word_rows(words, drafts.WORDS)))]
    if unplaced or draft.author == Author.DRAFT:
        timed.append(Tier(drafts.DOUBTS, in_order(word_rows(words, drafts.DOUBTS) + unplaced)))
    return tiers + timed, drafts.as_text(drafts.record_of([name], kinds, timed))


# ---- ELAN


def as_xml(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)


def link_relatively(descriptor: Element, media: Path, folder: Path) -> None:
    if media.anchor == folder.absolute().anchor:  # Windows has no relative path between drives
        relative = as_xml(Path(os.path.relpath(media, folder)).as_posix())
        descriptor.set("RELATIVE_MEDIA_URL", relative if relative.startswith("../") else f"./{relative}")


def add_annotation(tier: Element, tag: str, text: str, numbers: Iterator[int]) -> Element:
    annotation = SubElement(SubElement(tier, "ANNOTATION"), tag, ANNOTATION_ID=f"a{next(numbers)}")
    SubElement(annotation, "ANNOTATION_VALUE").text = as_xml(text)
    return annotation


def add_clips(tier: Element, time_order: Element, clips: list[Clip], numbers: Iterator[int]) -> None:
    for clip in clips:
        annotation = add_annotation(tier, "ALIGNABLE_ANNOTATION", clip.texts[0], numbers)
        for edge, time in enumerate([clip.start, clip.end or 0], 1):
            name = f"ts{next(numbers)}"
            annotation.set(f"TIME_SLOT_REF{edge}", name)
            SubElement(time_order, "TIME_SLOT", TIME_SLOT_ID=name, TIME_VALUE=str(round(1000 * time)))


def eaf_text(document: Element, header: Element, record: str, numbers: Iterator[int]) -> str:
    """With the record in its header, and the count from which ELAN numbers new annotations."""
    header[:] = [item for item in header if not item.get("NAME", "").startswith(("nanoaudio-", _LAST_ID))]
    SubElement(header, "PROPERTY", NAME=drafts.RECORD).text = record
    SubElement(header, "PROPERTY", NAME=_LAST_ID).text = str(next(numbers) - 1)
    ElementTree.indent(document, "    ")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(document, "unicode")}\n'


def _link_media(header: Element, audio: Path, folder: Path) -> None:
    """ELAN tries the absolute link and then the relative one, which survives moving both files.

    They look like URLs, but ELAN takes them as plain paths: with %20 for a space, it finds nothing.
    """
    audio = Path(os.path.abspath(audio))
    guess, _ = mimetypes.guess_type(audio.name)
    place = as_xml(audio.as_posix())
    absolute = f"file:{place}" if place.startswith("//") else f"file:///{place.lstrip('/')}"  # the first is a share
    media = SubElement(header, "MEDIA_DESCRIPTOR", MEDIA_URL=absolute, MIME_TYPE=guess or "audio/*")
    link_relatively(media, audio, folder)


def eaf(draft: Transcript, audio: Path, folder: Path) -> str:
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
        add_clips(element, time_order, tier.clips, numbers)
    time_order[:] = sorted(time_order, key=lambda slot: int(slot.attrib["TIME_VALUE"]))
    timed = {"TIME_ALIGNABLE": "true", "GRAPHIC_REFERENCES": "false"}
    SubElement(document, "LINGUISTIC_TYPE", timed, LINGUISTIC_TYPE_ID="utterances")
    SubElement(document, "LINGUISTIC_TYPE", timed, LINGUISTIC_TYPE_ID="words")
    return eaf_text(document, header, record, numbers)


# ---- Praat


def as_label(text: str) -> str:
    return text.replace("\\", "\\bs")  # a bare backslash would start one of Praat's symbols


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def interval_tier(tier: Tier, start: str, end: str, shift: float = 0) -> praat.GridTier:
    """It covers the whole grid, with empty intervals for the pauses."""
    edges = [(start, "")]
    for clip in tier.clips:
        first = edges.pop()[0] if clip.start + shift <= float(edges[-1][0]) else str(clip.start + shift)
        edges.append((first, as_label(clip.texts[0])))
        if (last := (clip.end or 0) + shift) + _MILLISECOND / 2 < float(end):
            edges.append((str(last), ""))
    edges.append((end, ""))
    intervals = [praat.Interval(first, last, text) for (first, text), (last, _) in pairwise(edges)]
    return praat.GridTier(tier.name, start, end, intervals)


def textgrid_text(grid: praat.Grid, record: str) -> str:
    """In Praat's long form. Praat saves nothing but tiers, so the record is the label of a point."""
    tiers = [tier for tier in grid.tiers if tier.name != drafts.RECORD]
    tiers.append(praat.GridTier(drafts.RECORD, grid.start, grid.end, [praat.Interval(grid.start, "", record)], True))
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", f"xmin = {grid.start}", f"xmax = {grid.end}"]
    lines += ["tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for tier_number, tier in enumerate(tiers, 1):
        kind, unit, label = ("TextTier", "points", "mark") if tier.has_points else ("IntervalTier", "intervals", "text")
        fields = [f'class = "{kind}"', f"name = {_quoted(tier.name)}", f"xmin = {tier.start}", f"xmax = {tier.end}"]
        fields.append(f"{unit}: size = {len(tier.items)}")
        for number, item in enumerate(tier.items, 1):
            times = [f"number = {item.start}"] if tier.has_points else [f"xmin = {item.start}", f"xmax = {item.end}"]
            fields += [f"{unit} [{number}]:", *(f"    {time}" for time in times), f"    {label} = {_quoted(item.text)}"]
        lines += [f"    item [{tier_number}]:", *(f"        {field}" for field in fields)]
    return "\n".join(lines) + "\n"


def textgrid(draft: Transcript, seconds: float) -> str:
    """Its end says that it is a draft, even if its record is removed."""
    tiers, record = _tiers(draft)
    ends = [seconds, _MILLISECOND, *(clip.end or 0 for tier in tiers for clip in tier.clips)]
    spoken = [clip.texts[0] for tier in tiers if tier.name not in (drafts.WORDS, drafts.DOUBTS) for clip in tier.clips]
    end = f"{max(ends):.3f}"
    if draft.author != Author.PERSON:
        end = drafts.marked_time(end, drafts.mark_of(spoken, draft.author))
    return textgrid_text(praat.Grid("0", end, [interval_tier(tier, "0", end) for tier in tiers]), record)
