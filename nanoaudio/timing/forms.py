"""Write a model's text into someone's ELAN or Praat file, while their texts, times and tiers stay as they are."""

import os
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, count
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from nanoaudio.console import InputError
from nanoaudio.corpora import Author, Clip, drafts, elan, praat
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.drafts import Kind
from nanoaudio.corpora.tiers import Tier, is_not_speech, is_of_words, listing, must_choose, named
from nanoaudio.textfiles.lines import read_text
from nanoaudio.timing import editors
from nanoaudio.timing.words import Word, shifted, text_of


@dataclass
class Segment:
    clip: Clip  # as the file has it, with its author
    heard: Clip  # its recording, and its times in that
    is_open: bool  # whether the model is to write in it: it is empty, or it is a draft that nobody has touched
    is_pause: bool  # whether it may be only what lies between two of a speaker's utterances


def _share_their_segments(a: Tier, b: Tier) -> bool:
    own, other = ({(clip.start, clip.end) for clip in tier.clips} for tier in (a, b))
    return 2 * len(own & other) > min(len(own), len(other))


def _tiers_to_fill(path: Path, tiers: list[Tier], usual_name: str, context: Context) -> list[Tier]:
    """Those that --tier names, or that are named as in training, or that can only be the speakers' own."""
    usual_names = [usual_name] if usual_name else []
    if chosen := named(context.tiers or context.rules.get("tier") or usual_names, tiers):
        return chosen
    if context.tiers:
        raise InputError(f"it has no tier {' or '.join(context.tiers)}; give --tier one of:{listing(tiers)}")
    spoken = [tier for tier in tiers if not is_not_speech(tier)]
    spoken = [tier for tier in spoken if not is_of_words(tier)] or spoken
    for a, b in combinations(spoken, 2):
        are_other_people = a.speaker != b.speaker if a.speaker and b.speaker else not _share_their_segments(a, b)
        if not are_other_people or a.kind != b.kind:
            raise must_choose(path, tiers)
    return spoken


class Form(ABC):
    """A file to fill in. Each format has its own way to read and to write."""

    def __init__(self, path: Path, audio: str, usual_tier: str, context: Context) -> None:
        """`usual_tier` is the name that the transcription had in training."""
        self.path = path
        self.audio = audio
        self.pauses: set[str] = set()  # the sources of clips
        tiers, self.record = self._read(
            read_text(path, None if path.suffix.lower() == ".eaf" else context.encoding, context.warn)
        )
        self.all_tiers = tiers
        for number, tier in enumerate(tiers, 1):
            tier.number = number
            tier.clips.sort(key=lambda clip: clip.start)
        self.timed = drafts.timed_tiers(tiers, self.record)
        if any(tier.parent == timed.name for tier in tiers for timed in self.timed):
            raise InputError(f"{path}: a tier depends on its words, which would be replaced; rename the tier of words")
        others = [tier for tier in tiers if tier.clips and tier not in self.timed]
        self.tiers = drafts.own_tiers(tiers, self.record, context) if self.record else []
        self.tiers = self.tiers or _tiers_to_fill(path, others, usual_tier, context)
        clips = [clip for tier in self.tiers for clip in tier.clips]
        if not clips:
            raise InputError(f"{path}: it has no segments; mark some, or draft the recording with --format eaf")

        self.texts_as_saved = {clip.source: clip.texts[0] for clip in clips}
        drafts.attribute(self.tiers, tiers, self.record)
        speakers = [tier.speaker or tier.name.rpartition("@")[2] for tier in self.tiers for _ in tier.clips]
        heard = [replace(clip, speaker=speaker) for clip, speaker in zip(clips, speakers, strict=True)]
        self._place(heard, context)
        self.segments = []
        for clip, placed in zip(clips, heard, strict=True):
            is_untouched = clip.author == Author.DRAFT and self.record[drafts.key_of(clip)] == Kind.DRAFTED
            self.segments.append(Segment(clip, placed, is_untouched or not clip.texts[0], clip.source in self.pauses))

    def own_texts(self) -> list[str]:
        """What the person has written or checked."""
        return [each.clip.texts[0] for each in self.segments if each.clip.texts[0] and each.clip.author != Author.DRAFT]

    def filled(self, shares: list[list[Word]], folder: Path) -> str:
        """The file, to be saved in `folder`, with each open segment's share of the words."""
        texts = {}
        kinds = []
        words = []
        redone = []
        for segment, share in zip(self.segments, shares, strict=True):
            clip = segment.clip
            kind = drafts.KINDS.get(clip.author, Kind.DOUBTFUL)
            if segment.is_open and (share or clip.texts[0]):
                clip, kind = replace(clip, texts=[text_of(share)]), Kind.DRAFTED
                words += [shifted(word, clip.start - segment.heard.start, clip.start, clip.end or 0) for word in share]
                redone.append(clip)
            if clip.texts[0] != self.texts_as_saved[clip.source]:
                texts[clip.source] = clip.texts[0]
            if clip.texts[0]:
                kinds.append((clip, kind))
        timed = [self._retimed(tier, redone, words) for tier in self.timed]
        names = [tier.name.partition("@")[0] if timed else tier.name for tier in self.tiers]
        record = self._record_of_the_rest() | drafts.record_of(names, kinds, timed)
        return self._write(texts, timed, drafts.as_text(record), folder)

    def _retimed(self, tier: Tier, redone: list[Clip], words: list[Word]) -> Tier:
        """Our tier of words or of doubts, with new words where segments were redone. What was typed in doubts stays."""
        starts, ends = np.array([(clip.start, clip.end) for clip in redone]).reshape(-1, 2).T
        old_words = {clip.texts[0] for timed in self.timed if timed.name == drafts.WORDS for clip in timed.clips}
        rows = editors.word_rows(words, tier.name)
        for old in tier.clips:
            is_replaced = old.texts[0] in old_words and np.any((old.start < ends) & (starts < old.end))
            if old.texts[0] and not is_replaced:
                rows.append((old.start, old.end or 0, old.texts[0]))
        return Tier(tier.name, editors.in_order(rows))

    def _record_of_the_rest(self) -> drafts.Record:
        """Tiers that are not filled now keep their authors."""
        keys = {drafts.key_of(clip) for tier in self.all_tiers if tier not in self.tiers for clip in tier.clips}
        return {key: kind for key, kind in self.record.items() if key in keys or kind in (Kind.TIER, Kind.WORDS)}

    @abstractmethod
    def _read(self, text: str) -> tuple[list[Tier], drafts.Record]:
        """Every tier, with its empty segments too, and the file's record. Each clip has a source of its own."""

    def _place(self, clips: list[Clip], context: Context) -> None:  # noqa: B027
        """Give clips their recordings, and their times in those."""

    @abstractmethod
    def _write(self, texts: dict[str, str], timed: list[Tier], record: str, folder: Path) -> str:
        """With new `texts` for the clips of these sources, and with the `timed` tiers replaced."""


class ElanForm(Form):
    def _read(self, text: str) -> tuple[list[Tier], drafts.Record]:
        self.document = elan.parse(text)
        self.lacking: dict[str, tuple[Element, str]] = {}  # ELAN saves no dependent annotation until one is typed
        spans = elan.spans(self.document)
        types = self.document.iterfind("LINGUISTIC_TYPE")
        constraints = {kind.get("LINGUISTIC_TYPE_ID"): kind.get("CONSTRAINTS") for kind in types}
        elements = {element.get("TIER_ID", ""): element for element in self.document.iterfind("TIER")}
        tiers = []
        for element in elements.values():
            tier = elan.tier_of(element, [])
            for annotation in element.iterfind("ANNOTATION/*"):
                if (key := annotation.get("ANNOTATION_ID", "")) in spans:
                    value = annotation.findtext("ANNOTATION_VALUE", "").strip()
                    tier.clips.append(Clip(key, self.audio, [value], *spans[key]))
            if constraints.get(tier.kind) == "Symbolic_Association" and tier.parent in elements:
                answered = {annotation.get("ANNOTATION_REF") for annotation in element.iterfind("ANNOTATION/*")}
                for parent in elements[tier.parent].iterfind("ANNOTATION/*"):
                    if (key := parent.get("ANNOTATION_ID", "")) in spans and key not in answered:
                        self.lacking[f"{tier.name}:{key}"] = element, key
                        tier.clips.append(Clip(f"{tier.name}:{key}", self.audio, [""], *spans[key]))
            if constraints.get(tier.kind) != "Symbolic_Subdivision":  # its parts have no times of their own
                tiers.append(tier)
        return tiers, elan.record_of(self.document, tiers)

    def _place(self, clips: list[Clip], context: Context) -> None:
        elan.place_in_recordings(clips, self.path, self.document, context)

    def _write(self, texts: dict[str, str], timed: list[Tier], record: str, folder: Path) -> str:
        document = self.document
        header, time_order = document.find("HEADER"), document.find("TIME_ORDER")
        if header is None or time_order is None:
            raise InputError(f"{self.path}: it has no header; save it again in ELAN")
        ids = " ".join(item.get("ANNOTATION_ID") or item.get("TIME_SLOT_ID", "") for item in document.iter())
        numbers = count(1 + max(map(int, re.findall(r"\b(?:a|ts)(\d{1,9})\b", ids)), default=0))
        for annotation in document.iterfind("TIER/ANNOTATION/*"):
            if (key := annotation.get("ANNOTATION_ID", "")) in texts:
                annotation[0].text = editors.as_xml(texts[key])
        for source, (element, parent) in self.lacking.items():
            if source in texts:
                editors.add_annotation(element, "REF_ANNOTATION", texts[source], numbers).set("ANNOTATION_REF", parent)
        for tier in timed:
            element = next(element for element in document.iterfind("TIER") if element.get("TIER_ID") == tier.name)
            del element[:]
            editors.add_clips(element, time_order, tier.clips, numbers)
            used = {item.get(f"TIME_SLOT_REF{edge}") for item in document.iter() for edge in (1, 2)}
            time_order[:] = [slot for slot in time_order if slot.get("TIME_SLOT_ID") in used]
        for media in header.iterfind("MEDIA_DESCRIPTOR"):
            if found := next(filter(os.path.isfile, elan.links_of([media], self.path)), None):
                editors.link_relatively(media, Path(os.path.abspath(found)), folder)
        return editors.eaf_text(document, header, record, numbers)


class PraatForm(Form):
    def _read(self, text: str) -> tuple[list[Tier], drafts.Record]:
        self.grid = praat.parse(text)
        self.shift = praat.origin(self.path, self.grid, self.audio)
        tiers = []
        for number, tier in enumerate(self.grid.tiers):
            tiers.append(Tier(tier.name, []))
            texts = ["" if each.text == praat.SOUNDING else each.text.strip() for each in tier.items]
            has_text = any(texts)
            for i, interval in enumerate([] if tier.has_points else tier.items):
                source = f"{number} {i}"
                neighbours = texts[max(0, i - 1) : i] + texts[i + 1 : i + 2]
                if not interval.text.strip() and has_text and all(neighbours):
                    self.pauses.add(source)
                with suppress(InputError, ValueError):  # preprocess.py names it
                    clip = praat.clip_of(interval._replace(text=texts[i]), self.path, self.audio, self.shift)
                    if interval.text != praat.SILENT:
                        tiers[-1].clips.append(replace(clip, source=source))
        return tiers, praat.record_of(self.grid, tiers)

    def _write(self, texts: dict[str, str], timed: list[Tier], record: str, folder: Path) -> str:
        tiers = self.grid.tiers
        for source, text in texts.items():
            number, i = map(int, source.split())
            tiers[number].items[i] = tiers[number].items[i]._replace(text=editors.as_label(text))
        for old, new in zip(self.timed, timed, strict=True):
            tiers[old.number - 1] = editors.interval_tier(new, self.grid.start, self.grid.end, self.shift)
        return editors.textgrid_text(self.grid, record)
