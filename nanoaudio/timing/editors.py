"""Drafts for ELAN (.eaf) and Praat (.TextGrid): a tier of utterances to correct, and under it a tier of words."""

import mimetypes
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import regex

from nanoaudio.corpora import drafts
from nanoaudio.timing.utterances import Utterance
from nanoaudio.timing.words import text_of

_EAF_SCHEMA = {
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd",
}
_NOT_XML = regex.compile(r"[\p{Cc}\p{Cs}\ufffe\uffff]")


class _Interval(NamedTuple):
    start: int  # milliseconds
    end: int
    text: str


def _tiers(utterances: Sequence[Utterance]) -> dict[str, list[_Interval]]:
    """Each tier's intervals. Neither editor takes one that has no length, or that overlaps another."""
    tiers: dict[str, list[_Interval]] = {"utterances": [], "words": []}
    clock = 0  # the end of the latest interval
    for utterance in utterances:
        first = clock = max(clock, round(1000 * utterance["start"]))
        for word in utterance["words"]:
            start = max(clock, round(1000 * word["start"]))
            clock = max(start + 1, round(1000 * word["end"]))
            tiers["words"].append(_Interval(start, clock, word["word"]))
        clock = max(clock, round(1000 * utterance["end"]))
        tiers["utterances"].append(_Interval(first, clock, utterance["text"]))
    return tiers


def _checksum(utterances: Sequence[Utterance]) -> str:
    return drafts.checksum(text_of(utterance["words"]) for utterance in utterances)


# ---- ELAN


def _as_xml(text: str) -> str:
    return _NOT_XML.sub("\ufffd", text)


def _link_media(header: Element, audio: Path, folder: Path) -> None:
    """ELAN tries the absolute link and then the relative one, which survives moving both files.

    They look like URLs, but ELAN takes them as plain paths: with %20 for a space, it finds nothing.
    """
    audio = Path(os.path.abspath(audio))
    guess, _ = mimetypes.guess_type(audio.name)
    absolute = "file:///" + _as_xml(audio.as_posix().lstrip("/"))
    media = SubElement(header, "MEDIA_DESCRIPTOR", MEDIA_URL=absolute, MIME_TYPE=guess or "audio/*")
    if audio.anchor == folder.absolute().anchor:  # Windows has no relative path between drives
        relative = Path(os.path.relpath(audio, folder)).as_posix()
        start = "" if relative.startswith("../") else "./"
        media.set("RELATIVE_MEDIA_URL", start + _as_xml(relative))


def eaf(utterances: Sequence[Utterance], audio: Path, folder: Path) -> str:
    """An ELAN document, to be saved in `folder`. The words' tier depends on that of the utterances."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    document = Element("ANNOTATION_DOCUMENT", _EAF_SCHEMA, AUTHOR="nanoaudio", DATE=now, FORMAT="3.0", VERSION="3.0")
    header = SubElement(document, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    _link_media(header, audio, folder)
    time_order = SubElement(document, "TIME_ORDER")
    numbers = count(1)

    def add_slot(milliseconds: int) -> str:
        name = f"ts{len(time_order) + 1}"
        SubElement(time_order, "TIME_SLOT", TIME_SLOT_ID=name, TIME_VALUE=str(milliseconds))
        return name

    for name, intervals in _tiers(utterances).items():
        tier = SubElement(document, "TIER", TIER_ID=name, LINGUISTIC_TYPE_REF=name)
        if name == "words":
            tier.set("PARENT_REF", "utterances")
        for start, end, text in intervals:
            annotation = SubElement(SubElement(tier, "ANNOTATION"), "ALIGNABLE_ANNOTATION")
            annotation.set("ANNOTATION_ID", f"a{next(numbers)}")
            annotation.set("TIME_SLOT_REF1", add_slot(start))
            annotation.set("TIME_SLOT_REF2", add_slot(end))
            SubElement(annotation, "ANNOTATION_VALUE").text = _as_xml(text)
    time_order[:] = sorted(time_order, key=lambda slot: int(slot.attrib["TIME_VALUE"]))
    SubElement(header, "PROPERTY", NAME=drafts.EAF_PROPERTY).text = _checksum(utterances)
    SubElement(header, "PROPERTY", NAME="lastUsedAnnotationId").text = str(next(numbers) - 1)

    timed = {"TIME_ALIGNABLE": "true", "GRAPHIC_REFERENCES": "false"}
    SubElement(document, "LINGUISTIC_TYPE", timed, LINGUISTIC_TYPE_ID="utterances")
    SubElement(document, "LINGUISTIC_TYPE", timed, LINGUISTIC_TYPE_ID="words", CONSTRAINTS="Included_In")
    SubElement(document, "CONSTRAINT", STEREOTYPE="Included_In", DESCRIPTION="Within the parent; gaps are allowed")
    ElementTree.indent(document)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(document, "unicode")}\n'


# ---- Praat


def _without_gaps(intervals: list[_Interval], end: int) -> list[_Interval]:
    """A Praat tier covers the whole recording, with empty intervals for the pauses."""
    filled = []
    clock = 0
    for interval in intervals:
        if clock < interval.start:
            filled.append(_Interval(clock, interval.start, ""))
        filled.append(interval)
        clock = interval.end
    if clock < end:
        filled.append(_Interval(clock, end, ""))
    return filled


def textgrid(utterances: Sequence[Utterance], seconds: float) -> str:
    """A TextGrid in Praat's long form."""
    tiers = _tiers(utterances)
    end = max(1, round(1000 * seconds), *(interval.end for interval in tiers["utterances"]))
    marked_end = drafts.marked_time(end, _checksum(utterances))
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', ""]
    lines += ["xmin = 0", f"xmax = {marked_end}", "tiers? <exists>", f"size = {len(tiers)}", "item []:"]
    for tier_number, (name, intervals) in enumerate(tiers.items(), 1):
        filled = _without_gaps(intervals, end)
        lines += [
            f"    item [{tier_number}]:",
            '        class = "IntervalTier"',
            f'        name = "{name}"',
            "        xmin = 0",
            f"        xmax = {marked_end}",
            f"        intervals: size = {len(filled)}",
        ]
        for number, interval in enumerate(filled, 1):
            quoted = interval.text.replace('"', '""')
            lines += [
                f"        intervals [{number}]:",
                f"            xmin = {interval.start / 1000}",
                f"            xmax = {marked_end if interval.end == end else interval.end / 1000}",
                f'            text = "{quoted}"',
            ]
    return "\n".join(lines) + "\n"
