"""SRT, WebVTT, SubViewer and SubStation subtitles: each cue is a clip, with just the words spoken in its time."""

import html
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path
from typing import NamedTuple

from nanoaudio.console import InputError
from nanoaudio.corpora import drafts, marks
from nanoaudio.corpora.clips import Clip, Found, Skipped
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.speakers import take_names
from nanoaudio.corpora.tiers import Tier, annotate_the_same_speech, transcription
from nanoaudio.corpora.times import span

SUBTITLES = (".srt", ".vtt", ".sbv", ".ass", ".ssa")
TIMING = re.compile(r"(-?\d++[:.,]\d[\w:.,]*+)\s*+--?>\s*+(\S*)|(\d++:\d\d:\d\d\.\d++),(\d++:\d\d:\d\d\.\d++)$")
_WORD_TIME = re.compile(r"<\d\d:[\d:.]+><c>")  # only YouTube's rolling captions have these
_VOICE = re.compile(r"<v(?:\.[\w.-]+)? ([^<>]{1,100})>")
_SOUND = re.compile(r"(?<![a-z])\[[^][]*+\]|［[^［］]*+］|【[^【】]*+】|\([^()]*+\)|（[^（）]*+）")
_VTT_BLOCK = re.compile(r"(NOTE|STYLE|REGION)(\s|$)")
_SUBSTATION_FIELDS = 10  # layer, start, end, style, name, three margins, effect, text
_ROLLING_LINES = 4  # the most that a screen shows
_GAP_SECONDS = 0.1
_NEARLY_ALL = 0.8
_FEWEST_REPEATS = 15  # of words, to tell two languages apart
_USUAL_STYLE = 0.1  # of the cues; rarer ones are for signs and songs


class _Cue(NamedTuple):
    line: int
    start: str
    end: str
    text: str
    speaker: str = ""
    style: str = ""


def _body(lines: list[str], is_vtt: bool, is_last: bool, next_number: str) -> list[str]:
    """A cue's text among the lines up to the next timing, which end with that cue's number or name."""
    if lines and lines[-1] and not is_last:
        stands_apart = len(lines) > 1 and not lines[-2]
        if lines[-1].isdecimal() or is_vtt and stands_apart:
            lines = lines[:-1]
    elif not is_last:  # double-spaced
        filled = [line for line in lines if line]
        if len(filled) > 1 and filled[-1] == next_number:
            return filled[:-1]
    paragraphs = "\n".join(lines).split("\n\n")
    spoken = [text for text in paragraphs[1:] if not (is_vtt and _VTT_BLOCK.match(text.lstrip()))]
    return [line for text in paragraphs[:1] + spoken for line in text.split("\n") if line]


def _block_cues(lines: list[str]) -> Iterator[_Cue]:
    is_vtt = any(line.startswith("WEBVTT") for line in lines[:5])
    timings = [index for index, line in enumerate(lines) if TIMING.match(line)]
    is_numbered = bool(timings) and any(line.isdecimal() for line in lines[: timings[0]])
    for number, (index, following) in enumerate(pairwise([*timings, len(lines)]), 1):
        timing = TIMING.match(lines[index])
        assert timing
        start, end = (time for time in timing.groups() if time is not None)
        next_number = str(number + 1) if is_numbered else ""
        body = _body(lines[index + 1 : following], is_vtt, following == len(lines), next_number)
        voices = set(_VOICE.findall(" ".join(body)))
        yield _Cue(
            index + 1, start, end, "\n".join(body), html.unescape(voices.pop()).strip() if len(voices) == 1 else ""
        )


def _substation_cues(lines: list[str]) -> Iterator[_Cue]:
    for number, line in enumerate(lines, 1):
        fields = line.split(",", _SUBSTATION_FIELDS - 1)
        if line.startswith("Dialogue:") and len(fields) == _SUBSTATION_FIELDS:
            _, start, end, style, speaker, *_, text = fields
            yield _Cue(number, start, end, text, speaker.strip(), style.strip())


def _script(line: str) -> str:
    """That of its first letter, by Unicode's name for it."""
    name = unicodedata.name(next(filter(str.isalpha, line), "a"), "?").split()[0]
    return "CJK" if name in ("HIRAGANA", "KATAKANA") else name


def _are_two_languages(first: Sequence[str], second: Sequence[str]) -> bool:
    if sum(_script(a) != _script(b) for a, b in zip(first, second, strict=True)) >= _NEARLY_ALL * len(first):
        return True
    own, other = (re.findall(r"\w+", " ".join(lines).casefold()) for lines in (first, second))
    repeats = len(own) - len(set(own)) + len(other) - len(set(other))  # lines of one language would share as many
    return repeats >= _FEWEST_REPEATS and len(set(own) & set(other)) < repeats / 10


def _without_translations(clips: list[Clip], path: Path, context: Context) -> list[Clip]:
    """Styles that run side by side, or the first and the second line of every cue, are chosen among as tiers are."""
    styles = defaultdict(list)
    for clip in clips:
        styles[clip.tier].append(clip)
    tiers = [Tier(name, own) for name, own in styles.items()]
    usual = [tier for tier in tiers if len(tier.clips) > max(1, _USUAL_STYLE * len(clips))]
    if not any(annotate_the_same_speech(a, b) for a, b in combinations(usual, 2)):
        pairs = [lines for clip in clips if len(lines := clip.texts[0].strip().split("\n")) == 2]
        if len(pairs) < max(3, _NEARLY_ALL * len(clips)) or not _are_two_languages(*zip(*pairs, strict=True)):
            return clips
        tiers = [
            Tier(name, [replace(clip, texts=["\n".join(clip.texts[0].split("\n")[part])]) for clip in clips])
            for name, part in {"first line": slice(1), "second line": slice(1, None), "both lines": slice(None)}.items()
        ]
    return transcription(path, tiers, context, may_join=False)


def _carried_over(before: str, text: str) -> int:
    """The length of the start of a cue that only repeats the last lines of the one before."""
    lines = before.split("\n")[-_ROLLING_LINES:]
    for first in range(len(lines)):
        shown = "\n".join(lines[first:])
        if shown and text.startswith(shown) and not text[len(shown) : len(shown) + 1].strip():
            return len(shown)
    return 0


def _unroll(clips: list[Clip], is_rolling: bool, context: Context) -> None:
    """Live captions keep a line on the screen while the next is spoken. Keep each line where it first appears."""
    carried = [_carried_over(before.texts[0], clip.texts[0]) for before, clip in pairwise(clips)]
    steps = [
        (clip, length)
        for (before, clip), length in zip(pairwise(clips), carried, strict=True)
        if length and clip.start - (before.end or 0) < _GAP_SECONDS
    ]
    adds_text = any(length < len(clip.texts[0]) for clip, length in steps)  # unlike a phrase that is said again
    if is_rolling or adds_text and 2 * len(steps) > len(carried):
        for clip, length in zip(clips[1:], carried, strict=True):
            if context.applies("repeated-cues", clip.source, clip.texts[0], clip.texts[0][length:]):
                clip.texts = [clip.texts[0][length:]]


def _merged(clips: list[Clip]) -> list[Clip]:
    """Cues that are shown together are one clip, of one line."""
    merged: dict[tuple[float, float | None], list[Clip]] = defaultdict(list)
    for clip in clips:
        merged[clip.start, clip.end].append(clip)
    for first, *others in merged.values():
        texts = dict.fromkeys(clip.texts[0] for clip in (first, *others))
        first.texts = [" ".join(" ".join(texts).split())]
        first.tier = ""
    return [first for first, *_ in merged.values() if first.texts[0]]


def _end_at_the_next(clips: list[Clip], context: Context) -> None:
    """Where most cues stay on the screen into the next, their speech ends when the next starts."""
    pairs = [(clip, following) for clip, following in pairwise(clips) if clip.speaker == following.speaker]
    lingering = [(clip, following.start) for clip, following in pairs if clip.start < following.start < (clip.end or 0)]
    for clip, end in lingering if 2 * len(lingering) > len(clips) - 1 else []:
        if context.applies("lingering-cues", clip.source, f"until {clip.end:g} s", f"until {end:g} s", is_text=False):
            clip.end = end


def subtitle_clips(path: Path, audio: str, context: Context) -> Iterator[Found]:
    as_saved = context.read_lines(path)
    author = drafts.author_of_subtitles(as_saved)
    lines = [line.strip() for line in as_saved]
    cues = list(_block_cues(lines)) or list(_substation_cues(lines))
    is_rolling = any(_WORD_TIME.search(line) for line in lines)
    clips: list[Clip] = []
    latest = ""  # the last cue, with its markup
    for cue in cues:
        source = f"{path}:{cue.line}"
        text = context.normalise(re.sub(r"\\[Nn]", "\n", cue.text).replace("\\h", " "), source, ["readings", "markup"])
        text = "\n".join(filter(None, map(str.strip, text.split("\n"))))
        try:
            clip = Clip(source, audio, [text], *span(cue.start, cue.end), cue.speaker, author=author, tier=cue.style)
        except InputError as error:
            yield Skipped(source, error)
            continue
        is_shown_again = clips and clips[-1].texts == [text] and clips[-1].start < clip.start and not is_rolling
        if is_shown_again and cue.text != latest and context.applies("repeated-cues", source, text, ""):
            clips[-1].end = clip.end  # only another word of it is highlighted
        else:
            clips.append(clip)
        latest = cue.text
    clips.sort(key=lambda clip: clip.start)

    _unroll(clips, is_rolling, context)
    clips = take_names(_without_translations(clips, path, context), context)
    for clip in clips:
        text = clip.texts[0]
        if not marks.UNTRANSCRIBED.search(text) and context.applies(
            "sound-descriptions", clip.source, text, _SOUND.sub(" ", text)
        ):
            clip.texts = [_SOUND.sub(" ", text)]
    clips = _merged(clips)
    if not clips:
        raise InputError("it has no cues with both times and words; export the subtitles again")
    _end_at_the_next(clips, context)
    yield from clips
