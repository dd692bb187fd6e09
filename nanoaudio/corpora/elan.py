"""ELAN's annotation format: https://www.mpi.nl/tools/elan/EAF_Annotation_Format_3.0_and_ELAN.pdf"""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote
from xml.etree.ElementTree import Element, ParseError, fromstring

from nanoaudio.console import InputError
from nanoaudio.corpora import drafts
from nanoaudio.corpora.clips import Clip, Found, Skipped
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import audio_stem, fold, is_audio
from nanoaudio.corpora.tiers import Tier, draft_transcription, transcription
from nanoaudio.corpora.times import seconds
from nanoaudio.textfiles.lines import MAX_LINE, read_text

_MAX_NESTING = 20  # of tiers that refer to tiers

Span = tuple[float, float]


def _document(path: Path, context: Context) -> Element:
    text = read_text(path, context.encoding, context.warn)
    if "<!ENTITY" in text:
        raise InputError("it declares XML entities, which are never expanded; save it again in ELAN")
    try:
        document = fromstring(text.lstrip())
    except ParseError as error:
        raise InputError(f"not valid XML ({error}); save it again in ELAN") from error
    if document.tag != "ANNOTATION_DOCUMENT":
        raise InputError("not an ELAN document; save it again in ELAN")
    return document


def _link(media: Element, attribute: str) -> str:
    return media.get(attribute, "").removeprefix("file:").replace("\\", "/")


def _name(media: Element) -> str:
    return unquote(os.path.basename(_link(media, "RELATIVE_MEDIA_URL") or _link(media, "MEDIA_URL")))


def linked_media(path: Path, context: Context) -> list[str]:
    """Where the recording may be, the likeliest first. Links go stale, so it is also looked for beside the file."""
    media = _document(path, context).findall("HEADER/MEDIA_DESCRIPTOR")
    media.sort(key=lambda item: not _name(item).lower().endswith(".wav"))  # rather the sound than the video
    links = [_link(item, "RELATIVE_MEDIA_URL") for item in media]
    links += [_name(item) for item in media]
    links += [_link(item, "MEDIA_URL") for item in media]
    spellings = [spelling for link in links for spelling in (link, unquote(link)) if is_audio(spelling)]
    local = ["/" + link.lstrip("/") if link.startswith("//") else link for link in spellings]  # never a network share
    return [os.path.join(path.parent, link) for link in local]


def _origin(document: Element, audio: str) -> float:
    """The time in the recording at which the annotations' clock starts."""
    name = fold(os.path.basename(audio))
    media = document.findall("HEADER/MEDIA_DESCRIPTOR")
    same = [item for item in media if fold(_name(item)) == name]
    converted = [item for item in media if audio_stem(fold(_name(item))) == audio_stem(name)]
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


def _spans(document: Element, origin: float) -> dict[str, Span]:
    """The times of each annotation. One that refers to another has that one's."""
    slots = {}
    for slot in document.iterfind("TIME_ORDER/TIME_SLOT[@TIME_VALUE]"):
        slots[slot.get("TIME_SLOT_ID", "")] = origin + seconds(slot.get("TIME_VALUE"), "time_value_ms")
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


def eaf_clips(path: Path, audio: str, context: Context) -> Iterator[Found]:
    document = _document(path, context)
    spans = _spans(document, _origin(document, audio))
    tiers = []
    for element in document.iterfind("TIER"):
        name = element.get("TIER_ID", "")
        texts = defaultdict(list)
        for annotation in _in_order(element.findall("ANNOTATION/*")):
            key = annotation.get("ANNOTATION_ID", "")
            text = annotation.findtext("ANNOTATION_VALUE", "").strip()
            if len(text) > MAX_LINE:
                raise InputError(f"annotation {key} is longer than {MAX_LINE:,} characters; break it up")
            if text and key in spans and spans[key][0] < spans[key][1]:
                texts[spans[key]].append(text)
            elif text:
                yield Skipped(f"{path}:{name}:{key}", "the annotation has no start or no end; align it in ELAN")

        clips = [
            Clip(f"{path}:{name}:{start:g}s", audio, [" ".join(words)], start, end)
            for (start, end), words in texts.items()
        ]
        tier = Tier(name, clips)
        tier.speaker = element.get("PARTICIPANT", "").strip()
        tier.kind = element.get("LINGUISTIC_TYPE_REF", "")
        tier.parent = element.get("PARENT_REF", "")
        tiers.append(tier)
    mark = document.findtext(f"HEADER/PROPERTY[@NAME='{drafts.EAF_PROPERTY}']", "").strip()
    if mark or document.get("AUTHOR") == "nanoaudio":
        yield from draft_transcription(path, tiers, mark, context)
    else:
        yield from transcription(path, tiers, context)
