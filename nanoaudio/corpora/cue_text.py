"""What was spoken in a subtitle: its text without markup, readings, sound descriptions and speakers' names."""

import html
import re
from collections import Counter

from nanoaudio.corpora.clips import Clip
from nanoaudio.corpora.context import Context

_VOICE = re.compile(r"<v(?:\.[\w.-]+)? ([^<>]{1,100})>")
_READING = re.compile(r"<(rt|rp)\b[^<>]{0,100}>[^<]*+(?:</\1>)?", re.IGNORECASE)  # of ruby
_BREAK = re.compile(r"<br ?/?>|\\[Nn]", re.IGNORECASE)
_TAG = re.compile(  # only known tags, since < and > may be text
    r"""</?(?:[biuscp]|v|em|strong|font|span|ruby|rb|rt|lang)(?:\.[\w.-]++)?(?:\s[\w-]++=[^<>]*+)?>
    |<(?:v|lang)(?:\.[\w.-]++)?\ [^<>]{1,100}>
    |<\d[\d:]*+[.,]\d++>
    |\{\\[^{}]*+\}|\{[a-z]:[^{}]*+\}""",
    re.IGNORECASE | re.VERBOSE,
)
_BRACKETED = re.compile(r"\[[^][]*+\]|［[^［］]*+］|【[^【】]*+】")
_PARENTHESES = re.compile(r"\([^()]*+\)|（[^（）]*+）")
_TURN = re.compile(r"^(?:[-–—]\s*+|>>++\s*+)")
_LABEL = re.compile(r"([^\W\d_][^:：,!?\"“”]{0,39})(?::(?:\s++|$)|：)")
_WRAPPED = re.compile(r"\s*+(?:[\[(<{【（]([^\W\d_][\w .'-]{0,39})[\])>}】）]|\*(\w{1,10})(?=:))\s*+([:：]?)\s*+(?=\S)")
_CODE = re.compile(r"(speaker|spkr?)[ _-]?\w{1,3}", re.IGNORECASE)
_MAX_NAME_WORDS = 4
_LABELLED_THROUGHOUT = 0.8  # a meeting's transcript, in which every cue starts with a name


def without_markup(line: str) -> str:
    line = _BREAK.sub("\n", _READING.sub("", line))
    return html.unescape(_TAG.sub("", line)).replace("\\h", " ").strip()


def voice(text: str) -> str:
    """The speaker that WebVTT's tags name, if there is just one."""
    voices = set(_VOICE.findall(text))
    return html.unescape(voices.pop()).strip() if len(voices) == 1 else ""


def unwrap_speakers(clips: list[Clip]) -> None:
    """Take [Ann]: and *ANN: for the speaker. With no colon it may be a sound, unless nearly every text has one."""
    found = [_WRAPPED.match(clip.texts[0]) for clip in clips]
    names = [wrapped[1] or wrapped[2] for wrapped in found if wrapped]
    is_throughout = len(names) >= max(2, _LABELLED_THROUGHOUT * len(clips))
    for clip, wrapped in zip(clips, found, strict=True):
        name = wrapped and (wrapped[1] or wrapped[2])
        if wrapped and name and (wrapped[3] or _CODE.fullmatch(name) or (is_throughout and not name.islower())):
            clip.speaker = name
            clip.texts = [clip.texts[0][wrapped.end() :]]


def without_sounds(clip: Clip, context: Context) -> None:
    text = _BRACKETED.sub(" ", clip.texts[0])
    aside = _PARENTHESES.search(text)
    if aside:
        context.warn(f"{clip.source} {aside[0][:40]!r}", "text in parentheses was taken for a sound, and removed")
    clip.texts = [_PARENTHESES.sub(" ", text)]


def _label(line: str) -> str:
    found = _LABEL.match(line)
    return found[1].strip() if found and len(found[1].split()) <= _MAX_NAME_WORDS else ""


def _names(cues: list[list[str]]) -> set[str]:
    """The labels before a colon that are names: those in capitals, those that recur, or all if every cue has one."""
    labels = Counter(filter(None, (_label(line) for lines in cues for line in lines)))
    n_labelled = sum(1 for lines in cues if _label(lines[0]))
    if n_labelled >= max(2, _LABELLED_THROUGHOUT * len(cues)):
        return set(labels)
    all_in_capitals = all(line == line.upper() for lines in cues for line in lines)
    names = set()
    for label, count in labels.items():
        is_capitalised = not any(word[0].islower() for word in label.split())
        recurs = is_capitalised and count > 1
        stands_out = label.isupper() and not all_in_capitals
        if recurs or stands_out:
            names.add(label)
    return names


def without_constant_speakers(clips: list[Clip], context: Context) -> None:
    """For texts of any file, tables and tiers too: if nearly all start with a name, that is who speaks."""
    clips = [clip for clip in clips if len(clip.texts) == 1]
    unwrap_speakers(clips)
    labels = [label for clip in clips if (label := _label(clip.texts[0])) and not label.islower()]
    if len(labels) >= max(2, _LABELLED_THROUGHOUT * len(clips)) and len(set(labels)) < len(labels):
        without_speakers(clips, context)


def without_speakers(clips: list[Clip], context: Context) -> list[Clip]:
    """Make one line of each text, and move the names at the starts of its lines to the clip's speaker."""
    unwrap_speakers(clips)
    cues = [[_TURN.sub("", line.strip()) for line in clip.texts[0].strip().split("\n")] for clip in clips]
    names = _names(cues)
    for clip, lines in zip(clips, cues, strict=True):
        speakers = set()
        words = []
        for line in lines:
            label = _label(line)
            if label in names:
                context.warn(f"{clip.source} {label!r}", "a name before a colon was taken for the speaker's")
                speakers.add(label)
                line = _LABEL.sub("", line, count=1)
            elif label.istitle():
                context.warn(
                    f"{clip.source} {label!r}", "words before a colon were kept; delete them if they are a name"
                )
            words += line.split()
        clip.texts = [" ".join(words)]
        if len(speakers) == 1:
            clip.speaker = speakers.pop()
    return clips
