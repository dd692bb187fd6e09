"""SRT, WebVTT, SubViewer and SubStation subtitles: each cue is a clip, with just the words spoken in its time."""

import html
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path
from typing import NamedTuple

from nanoaudio.alphabet.survey import script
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
_VTT_BLOCK = re.compile(r"\n\n(NOTE|STYLE|REGION)(\s.*|$)", re.DOTALL)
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


def _block_cues(lines: list[str]) -> Iterator[_Cue]:
    """A cue's text runs to the next timing, less that cue's number or name."""
    is_vtt = any(line.startswith("WEBVTT") for line in lines[:5])
    timings = {index: timing for index, line in enumerate(lines) if (timing := TIMING.match(line))}
    is_numbered = any(line.isdecimal() for line in lines[: min(timings, default=0)])
    number = r"\n\d+\n*\Z" if is_numbered else r"\n\d+\Z"
    for index, following in pairwise([*timings, len(lines)]):
        text = "\n".join(["", *lines[index + 1 : following]])
        if following < len(lines):
            text = re.sub(number + (r"|\n\n.+\Z" if is_vtt else ""), "", text)
        if is_vtt:
            text = _VTT_BLOCK.sub("", text)
        voices = set(map(html.unescape, _VOICE.findall(text)))
        start, end = (time for time in timings[index].groups() if time is not None)
        yield _Cue(index + 1, start, end, text.strip(), voices.pop().strip() if len(voices) == 1 else "")


def _substation_cues(lines: list[str]) -> Iterator[_Cue]:
    for number, line in enumerate(lines, 1):
        fields = line.split(",", _SUBSTATION_FIELDS - 1)
        if line.startswith("Dialogue:") and len(fields) == _SUBSTATION_FIELDS:
            _, start, end, style, speaker, *_, text = fields
            yield _Cue(number, start, end, text, speaker.strip(), style.strip())


def _are_two_languages(first: Sequence[str], second: Sequence[str]) -> bool:
    if sum(script(a) != script(b) for a, b in zip(first, second, strict=True)) >= _NEARLY_ALL * len(first):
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
    return transcription(path, tiers, context)


def _unroll(clips: list[Clip], is_rolling: bool, context: Context) -> None:
    """Live captions keep a line on the screen while the next is spoken. Keep each line where it first appears."""
    new_texts = []
    for before, clip in pairwise(clips):
        lines, text = before.texts[0].split("\n")[-_ROLLING_LINES:], clip.texts[0]
        endings = ["\n".join(lines[first:]) for first in range(len(lines))]
        shown = next((end for end in endings if end and f"{text} ".startswith((f"{end} ", f"{end}\n"))), "")
        if shown and (is_rolling or clip.start - (before.end or 0) < _GAP_SECONDS):
            new_texts.append((clip, text[len(shown) :]))
    adds_text = any(text for _, text in new_texts)  # unlike a phrase that is said again
    if is_rolling or (adds_text and 2 * len(new_texts) > len(clips) - 1):
        for clip, text in new_texts:
            context.rewrite("repeated-cues", clip, text)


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
        if not marks.UNTRANSCRIBED.search(clip.texts[0]):
            context.rewrite("sound-descriptions", clip, _SOUND.sub(" ", clip.texts[0]))
    clips = _merged(clips)
    if not clips:
        raise InputError("it has no cues with both times and words; export the subtitles again")
    _end_at_the_next(clips, context)
    yield from clips
