"""ELAN's annotation format: https://www.mpi.nl/tools/elan/EAF_Annotation_Format_3.0_and_ELAN.pdf"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote
from xml.etree.ElementTree import Element, ParseError, fromstring

from nanoaudio.console import InputError
from nanoaudio.corpora import drafts
from nanoaudio.corpora.clips import Clip, Found, Skipped, Undecided, clips_of
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import audio_stem, fold, is_audio
from nanoaudio.corpora.tiers import Tier
from nanoaudio.corpora.times import seconds
from nanoaudio.textfiles.lines import MAX_LINE, read_text

_MAX_NESTING = 20  # of tiers that refer to tiers
_MEDIA = "HEADER/MEDIA_DESCRIPTOR"
_VIDEO = re.compile(r"\.(mp4|m4v|mov|mpe?g|avi|mkv|webm|wmv|flv|m2?ts|ts)$", re.IGNORECASE)

Span = tuple[float, float]


def _document(path: Path, context: Context) -> Element:
    """ELAN writes only UTF-8, so --encoding is meant for other files."""
    return parse(read_text(path, "utf-8") if context.encoding else "\n".join(context.read_lines(path)))


def parse(text: str) -> Element:
    if "<!ENTITY" in text:
        raise InputError("it declares XML entities, which are never expanded; save it again in ELAN")
    try:
        document = fromstring(text.lstrip("\ufeff").lstrip())
    except ParseError as error:
        raise InputError(f"not valid XML ({error}); save it again in ELAN") from error
    if document.tag != "ANNOTATION_DOCUMENT":
        raise InputError("not an ELAN document; save it again in ELAN")
    return document


def _link(media: Element, attribute: str) -> str:
    return media.get(attribute, "").removeprefix("file:").replace("\\", "/")


def name_of(media: Element) -> str:
    return unquote(os.path.basename(_link(media, "RELATIVE_MEDIA_URL") or _link(media, "MEDIA_URL")))


def linked_media(path: Path, context: Context) -> list[str]:
    """Where the recording may be, the likeliest first. Links go stale, so it is also looked for beside the file."""
    return links_of(_document(path, context).findall(_MEDIA), path)


def links_of(media: list[Element], path: Path) -> list[str]:
    media = sorted(media, key=lambda item: not name_of(item).lower().endswith(".wav"))  # the sound before the video
    links = [_link(item, "RELATIVE_MEDIA_URL") for item in media]
    links += [f"{folder}{name_of(item)}" for folder in ("", "../Media/", "../media/") for item in media]
    links += [link.lstrip("/") for link in links if link.startswith("/.")]  # as in file:/../talk.wav
    links += [_link(item, "MEDIA_URL") for item in media]
    spellings = [spelling for link in links for spelling in (link, unquote(link)) if is_audio(spelling)]
    local = ["/" + link.lstrip("/") if link.startswith("//") else link for link in spellings]  # never a network share
    return [os.path.join(path.parent, link) for link in local]


def _origin(document: Element, audio: str) -> float:
    """The time in the recording at which the annotations' clock starts."""
    name = fold(os.path.basename(audio))
    media = document.findall(_MEDIA)
    same = [item for item in media if fold(name_of(item)) == name]
    converted = [item for item in media if audio_stem(fold(name_of(item))) == audio_stem(name)]
    for item in same or converted or media:
        return seconds(item.get("TIME_ORIGIN", 0), "time_origin_ms")
    return 0


def _aligned_spans(tier: Element, slots: dict[str, float]) -> Iterator[tuple[str, Span]]:
    """Annotations that divide a span at unknown times all get the whole of it."""
    annotations = tier.findall("ANNOTATION/ALIGNABLE_ANNOTATION")
    following = {item.get("TIME_SLOT_REF1"): item for item in annotations}
    for first in annotations:
        if first.get("TIME_SLOT_REF1") not in slots:
            continue
        run = [first]
        end = first.get("TIME_SLOT_REF2", "")
        while end not in slots and end in following:
            run.append(following.pop(end))
            end = run[-1].get("TIME_SLOT_REF2", "")
        if end in slots:
            for item in run:
                yield item.get("ANNOTATION_ID", ""), (slots[first.attrib["TIME_SLOT_REF1"]], slots[end])


def spans(document: Element) -> dict[str, Span]:
    """The times of each annotation, by the annotations' clock. One that refers to another has that one's."""
    slots = {}
    for slot in document.iterfind("TIME_ORDER/TIME_SLOT[@TIME_VALUE]"):
        slots[slot.get("TIME_SLOT_ID", "")] = seconds(slot.get("TIME_VALUE"), "time_value_ms")
    spans = {key: span for tier in document.iterfind("TIER") for key, span in _aligned_spans(tier, slots)}
    referring = document.findall("TIER/ANNOTATION/REF_ANNOTATION")
    parents = {item.get("ANNOTATION_ID", ""): item.get("ANNOTATION_REF", "") for item in referring}
    for key, parent in parents.items():
        for _ in range(_MAX_NESTING):
            if parent in spans:
                spans[key] = spans[parent]
                break
            parent = parents.get(parent, "")
    return spans


def _in_order(annotations: list[Element]) -> Iterator[Element]:
    """The parts of a divided annotation each name the one before."""
    following = {item.get("PREVIOUS_ANNOTATION"): item for item in annotations if item.get("PREVIOUS_ANNOTATION")}
    for item in annotations:
        if not item.get("PREVIOUS_ANNOTATION"):
            yield item
            while item.get("ANNOTATION_ID") in following:
                item = following.pop(item.get("ANNOTATION_ID"))
                yield item
    yield from following.values()


def tier_of(element: Element, clips: list[Clip]) -> Tier:
    speaker = element.get("PARTICIPANT", "").strip()
    kind = element.get("LINGUISTIC_TYPE_REF", "")
    return Tier(element.get("TIER_ID", ""), clips, speaker, kind, element.get("PARENT_REF", ""))


def record_of(document: Element, tiers: list[Tier]) -> drafts.Record:
    """Empty if we have not written in it. Release 0.3 left one checksum, and 0.2 only its tier of words."""
    properties = {item.get("NAME"): (item.text or "").strip() for item in document.iterfind("HEADER/PROPERTY")}
    if drafts.RECORD in properties:
        return drafts.parse_record(properties[drafts.RECORD])
    if "nanoaudio-draft" in properties or document.get("AUTHOR") == "nanoaudio":
        words = [clip.texts[0] for tier in tiers if tier.name == drafts.WORDS for clip in tier.clips]
        return drafts.record_by_mark(properties.get("nanoaudio-draft") or drafts.checksum(words), tiers)
    if mark := properties.get("nanoaudio-filled"):
        is_untouched = mark == drafts.checksum(sorted(value.text or "" for value in document.iter("ANNOTATION_VALUE")))
        kind = drafts.Kind.DOUBTFUL if is_untouched else drafts.Kind.CORRECTED  # it may hold a person's text too
        return drafts.record_of([], [(clip, kind) for tier in tiers for clip in tier.clips], [])
    return {}


def _from_own_microphones(clips: list[Clip], path: Path, document: Element, context: Context) -> None:
    """Where several sound files are linked, each speaker is cut from the one that has their name in its own."""
    links = links_of(document.findall(_MEDIA), path)
    sounds = [link for link in links if os.path.isfile(link) and not _VIDEO.search(link)]
    by_name = {audio_stem(fold(os.path.basename(link))): os.path.abspath(link) for link in reversed(sounds)}
    speakers = {clip.speaker for clip in clips}
    if len(by_name) < 2 or not clips:
        return
    first = os.path.basename(clips[0].audio)
    if len(speakers) < 2 or not context.may("own-microphones", path, first, " and ".join(sorted(by_name))):
        return context.warn(path, f"it links to several recordings, and {first} was read")
    for speaker in sorted(speakers):
        as_a_word = re.compile(rf"(?<![^\W_]){re.escape(fold(speaker))}(?![^\W_])")
        own = [audio for name, audio in by_name.items() if as_a_word.search(name)]
        if len(own) != 1:
            raise Undecided(
                f"{path}: it links to {' and '.join(sorted(by_name))}, and {speaker!r} could be in any; in ELAN, link "
                "only one that has every speaker, or name each tier's participant as their recording is named"
            )
        for clip in clips:
            if clip.speaker == speaker:
                clip.audio = own[0]


def place_in_recordings(clips: list[Clip], path: Path, document: Element, context: Context) -> None:
    """Give each clip its speaker's recording, and its times in that."""
    _from_own_microphones(clips, path, document, context)
    origins = {audio: _origin(document, audio) for audio in {clip.audio for clip in clips}}
    for clip in clips:
        clip.start += origins[clip.audio]
        clip.end = (clip.end or 0) + origins[clip.audio]


def eaf_clips(path: Path, audio: str, context: Context) -> Iterator[Found]:
    document = _document(path, context)
    times = spans(document)
    tiers = []
    for element in document.iterfind("TIER"):
        name = element.get("TIER_ID", "")
        texts = defaultdict(list)
        for annotation in _in_order(element.findall("ANNOTATION/*")):
            key = annotation.get("ANNOTATION_ID", "")
            text = annotation.findtext("ANNOTATION_VALUE", "").strip()
            if len(text) > MAX_LINE:
                raise InputError(f"annotation {key} is longer than {MAX_LINE:,} characters; break it up")
            if text and key in times and times[key][0] < times[key][1]:
                texts[times[key]].append(text)
            elif text:
                yield Skipped(f"{path}:{name}:{key}", "the annotation has no start or no end; align it in ELAN")

        clips = [
            Clip(f"{path}:{name}:{start:g}s", audio, [" ".join(words)], start, end)
            for (start, end), words in texts.items()
        ]
        tiers.append(tier_of(element, clips))
    record = record_of(document, tiers)
    found = drafts.transcription_by(record, path, tiers, context)
    place_in_recordings(clips_of(found), path, document, context)
    yield from found
