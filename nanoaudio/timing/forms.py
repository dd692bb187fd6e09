"""Write a model's text into someone's ELAN or Praat file, while all else in it stays byte for byte."""

import codecs
import html
import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations, count
from pathlib import Path
from xml.etree.ElementTree import Element, fromstring, tostring
from xml.sax.saxutils import escape, quoteattr

import numpy as np

from nanoaudio.console import InputError
from nanoaudio.corpora import Author, Clip, drafts, elan, praat
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.drafts import Kind
from nanoaudio.corpora.tiers import Tier, is_not_speech, is_of_words, listing, must_choose, named
from nanoaudio.textfiles.lines import decode_text
from nanoaudio.timing import editors
from nanoaudio.timing.words import Word, shifted, text_of

_WIDE_MARKS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_ATTRIBUTES = r"""(?:[^>"']|"[^"]*"|'[^']*')*?"""
_TIER = re.compile(rf"(<TIER\s{_ATTRIBUTES})(?:/>|>(.*?)</TIER>)", re.DOTALL)
_VALUE = re.compile(
    rf"(<\w+_ANNOTATION\s{_ATTRIBUTES}>\s*)<ANNOTATION_VALUE\s*(?:/>|>.*?</ANNOTATION_VALUE>)", re.DOTALL
)
_MEDIA = re.compile(rf"<MEDIA_DESCRIPTOR\s{_ATTRIBUTES}(?=\s*/?>)")
_RELATIVE_LINK = re.compile(r"""\s+RELATIVE_MEDIA_URL=(["']).*?\1""")
_SLOT = re.compile(r"""<TIME_SLOT\s[^>]*?TIME_SLOT_ID=["']([^"']*)[^>]*/>\s*""")
_LAST_ID = re.compile(r"""(?<=NAME=["']lastUsedAnnotationId["']>)\d+""")
_OUR_MARKS = re.compile(r"""<PROPERTY NAME=["']nanoaudio-\w+["']>[^<]*</PROPERTY>""")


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


class Form:
    """A file to fill in. Each format has its own way to read and to write."""

    def __init__(self, path: Path, audio: str, usual_tier: str, context: Context) -> None:
        """`usual_tier` is the name that the transcription had in training."""
        self.path = path
        self.audio = audio
        data = path.read_bytes()
        _, encoding = decode_text(data, path, context.encoding)
        self.encoding = _WIDE_MARKS.get(data[:2]) or ("utf-8" if encoding in ("ascii", "utf-8-sig") else encoding)
        self.text = data.decode(self.encoding)  # with any byte order mark, so that it is written again
        self.pauses: set[str] = set()  # the sources of clips
        tiers, self.record = self._read()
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

    def filled(self, shares: list[list[Word]], folder: Path) -> bytes:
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
        timed = []
        for tier in self.timed:
            rows = _outside(tier.clips, redone) + editors.word_rows(words, tier.name)
            timed.append(Tier(tier.name, editors.in_order(rows)))
        names = [tier.name.partition("@")[0] if timed else tier.name for tier in self.tiers]
        return self._write(texts, timed, drafts.as_text(drafts.record_of(names, kinds, timed)), folder)

    def _read(self) -> tuple[list[Tier], drafts.Record]:
        """Every tier, with its empty segments too, and the file's record. Each clip has a source of its own."""
        raise NotImplementedError

    def _place(self, clips: list[Clip], context: Context) -> None:
        """Give clips their recordings, and their times in those."""

    def _write(self, texts: dict[str, str], timed: list[Tier], record: str, folder: Path) -> bytes:
        """With new `texts` for the clips of these sources, and with the `timed` tiers replaced."""
        raise NotImplementedError


def _outside(words: list[Clip], clips: list[Clip]) -> list[tuple[float, float, str]]:
    """The words that overlap none of the clips."""
    starts, ends = np.array([(clip.start, clip.end) for clip in clips]).reshape(-1, 2).T
    rows = [(word.start, word.end or 0, word.texts[0]) for word in words if word.texts[0]]
    return [(start, end, text) for start, end, text in rows if not np.any((start < ends) & (starts < end))]


def _attribute(opening_tag: str, name: str) -> str:
    found = re.search(rf"""\s{name}=(["'])(.*?)\1""", opening_tag)
    return html.unescape(found[2]) if found else ""


def _value(text: str) -> str:
    return f"<ANNOTATION_VALUE>{escape(editors.as_xml(text))}</ANNOTATION_VALUE>"


def _lines(elements: list[Element]) -> str:
    return "".join(tostring(element, "unicode") + "\n" for element in elements)


class ElanForm(Form):
    def _read(self) -> tuple[list[Tier], drafts.Record]:
        self.document = elan.parse(self.text)
        self.lacking: dict[str, tuple[str, str]] = {}  # ELAN saves no dependent annotation until one is typed
        spans = elan.spans(self.document)
        types = self.document.iterfind("LINGUISTIC_TYPE")
        constraints = {kind.get("LINGUISTIC_TYPE_ID"): kind.get("CONSTRAINTS") for kind in types}
        elements = {element.get("TIER_ID", ""): element for element in self.document.iterfind("TIER")}
        tiers = []
        for element in elements.values():
            tier = elan.tier_of(element, [])
            for annotation in element.iterfind("ANNOTATION/*"):
                if (key := annotation.get("ANNOTATION_ID", "")) in spans:
                    text = annotation.findtext("ANNOTATION_VALUE", "").strip()
                    tier.clips.append(Clip(key, self.audio, [text], *spans[key]))
            if constraints.get(tier.kind) == "Symbolic_Association" and tier.parent in elements:
                answered = {annotation.get("ANNOTATION_REF") for annotation in element.iterfind("ANNOTATION/*")}
                for parent in elements[tier.parent].iterfind("ANNOTATION/*"):
                    if (key := parent.get("ANNOTATION_ID", "")) in spans and key not in answered:
                        self.lacking[f"{tier.name}:{key}"] = tier.name, key
                        tier.clips.append(Clip(f"{tier.name}:{key}", self.audio, [""], *spans[key]))
            if constraints.get(tier.kind) != "Symbolic_Subdivision":  # its parts have no times of their own
                tiers.append(tier)
        return tiers, elan.record_of(self.document, tiers)

    def _place(self, clips: list[Clip], context: Context) -> None:
        elan.place_in_recordings(clips, self.path, self.document, context)

    def _relinked(self, tag: str, folder: Path) -> str:
        """A link to media, as seen from the copy's folder."""
        found = [link for link in elan.links_of([fromstring(tag + "/>")], self.path) if os.path.isfile(link)]
        if found and (relative := editors.relative_link(Path(os.path.abspath(found[0])), folder)):
            return f"{_RELATIVE_LINK.sub('', tag)} RELATIVE_MEDIA_URL={quoteattr(relative)}"
        return tag

    def _write(self, texts: dict[str, str], timed: list[Tier], record: str, folder: Path) -> bytes:
        taken = re.findall(r"""_ID=["'](?:a|ts)(\d+)""", self.text) + _LAST_ID.findall(self.text)
        numbers = count(1 + max(map(int, taken), default=0))
        added: dict[str, str] = defaultdict(str)
        for source in filter(self.lacking.__contains__, texts):
            name, parent = self.lacking[source]
            opening = f'<REF_ANNOTATION ANNOTATION_ID="a{next(numbers)}" ANNOTATION_REF={quoteattr(parent)}>'
            added[name] += f"<ANNOTATION>{opening}{_value(texts[source])}</REF_ANNOTATION></ANNOTATION>"
        replaced = {tier.name: editors.annotations(tier.clips, numbers) for tier in timed}

        def with_value(found: re.Match[str]) -> str:
            key = _attribute(found[1], "ANNOTATION_ID")
            return found[1] + _value(texts[key]) if key in texts else found[0]

        def with_annotations(found: re.Match[str]) -> str:
            name = _attribute(found[1], "TIER_ID")
            if name in replaced:
                return f"{found[1]}>\n{_lines(replaced[name][0])}</TIER>"
            return f"{found[1]}>{found[2] or ''}{added[name]}</TIER>" if name in added else found[0]

        text = _TIER.sub(with_annotations, _VALUE.sub(with_value, self.text))
        if timed:
            used = set(re.findall(r"""TIME_SLOT_REF\d=["']([^"']*)""", text))
            text = _SLOT.sub(lambda slot: slot[0] if slot[1] in used else "", text)
            text = text.replace(
                "</TIME_ORDER>", "".join(_lines(slots) for _, slots in replaced.values()) + "</TIME_ORDER>"
            )
        text = _MEDIA.sub(lambda tag: self._relinked(tag[0], folder), text)
        text = _LAST_ID.sub(str(next(numbers) - 1), _OUR_MARKS.sub("", text))  # ELAN numbers new annotations from it
        text = re.sub(r"(<HEADER\b[^>]*?)\s*/>", r"\1></HEADER>", text, count=1)
        text = text.replace("</HEADER>", f'<PROPERTY NAME="{drafts.RECORD}">{record}</PROPERTY></HEADER>', 1)
        return text.encode(self.encoding, "xmlcharrefreplace")


class PraatForm(Form):
    def _read(self) -> tuple[list[Tier], drafts.Record]:
        self.grid = praat.parse(self.text)
        self.shift = praat.origin(self.path, self.grid, self.audio)
        self.places = {}
        tiers = []
        for name, intervals, _ in self.grid.tiers:
            tiers.append(Tier(name, []))
            texts = ["" if each.text == praat.SOUNDING else each.text.strip() for each in intervals]
            for i, interval in enumerate(intervals):
                source = str(interval.place)
                self.places[source] = interval.place
                if not interval.text.strip() and any(texts) and all(texts[max(0, i - 1) : i] + texts[i + 1 : i + 2]):
                    self.pauses.add(source)
                with suppress(InputError, ValueError):  # preprocess.py names it
                    clip = praat.clip_of(interval._replace(text=texts[i]), self.path, self.audio, self.shift)
                    if interval.text != praat.SILENT:
                        tiers[-1].clips.append(replace(clip, source=source))
        return tiers, praat.record_of(self.grid, tiers)

    def _write(self, texts: dict[str, str], timed: list[Tier], record: str, folder: Path) -> bytes:
        grid = self.grid
        is_long = "xmin" in self.text[: grid.count_place[0]]
        edits = [(self.places[source], praat.quoted(text)) for source, text in texts.items()]
        for tier in timed:
            clips = [
                replace(clip, start=clip.start + self.shift, end=(clip.end or 0) + self.shift) for clip in tier.clips
            ]
            place = next(old.place for old in grid.tiers if old.name == tier.name)
            edits.append((place, editors.intervals(clips, grid.start, grid.end, is_long)))
        if grid.record:
            edits.append((grid.record[0].place, praat.quoted(record)))
        else:
            n_tiers = len(grid.tiers) + 1
            ending = grid.tiers[-1].place[1], len(self.text)
            edits.append((grid.count_place, str(n_tiers)))
            edits.append((ending, editors.record_tier(n_tiers, record, grid.start, grid.end, is_long)))
        parts = []
        done = 0
        for (start, end), new in sorted(edits):
            parts += [self.text[done:start], new]
            done = end
        text = "".join([*parts, self.text[done:]])
        return text.encode(self.encoding if self.encoding.startswith("utf") else "utf-8")  # Praat tells them apart
