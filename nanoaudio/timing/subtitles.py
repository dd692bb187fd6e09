"""SRT and WebVTT from timed words."""

import html
import textwrap
from collections.abc import Sequence

from nanoaudio.alphabet import UNSPACED
from nanoaudio.timing.words import Word, join

LINE_WIDTH = 42
_MAX_LINES = 2
_MAX_SECONDS = 6.0
_PAUSE_SECONDS = 0.8  # a pause this long ends a cue
_LINGER_SECONDS = 0.3  # time to read a cue after its last word,
_MIN_SECONDS = 1.0  # and in all


def _lines(cue: Sequence[Word]) -> list[str]:
    text = join(word["word"] for word in cue)
    width = LINE_WIDTH // 2 if UNSPACED.match(text) else LINE_WIDTH
    return textwrap.wrap(text, width, break_on_hyphens=False)


def _fits(word: Word, cue: list[Word]) -> bool:
    if word["start"] - cue[-1]["end"] >= _PAUSE_SECONDS:
        return False
    if word["end"] - cue[0]["start"] > _MAX_SECONDS:
        return False
    return len(_lines([*cue, word])) <= _MAX_LINES


def _clock(seconds: float, vtt: bool) -> str:
    milliseconds = int(seconds * 1000 + 1e-6)  # never rounded up, past the end of the recording
    whole_seconds, milliseconds = divmod(milliseconds, 1000)
    minutes, whole_seconds = divmod(whole_seconds, 60)
    hours, minutes = divmod(minutes, 60)
    point = "." if vtt else ","
    return f"{hours:02}:{minutes:02}:{whole_seconds:02}{point}{milliseconds:03}"


def subtitles(words: Sequence[Word], seconds: float, vtt: bool = False) -> str:
    """SRT or WebVTT. A cue has at most two lines, and ends at a pause or after a few seconds."""
    cues: list[list[Word]] = []
    for word in words:
        if cues and _fits(word, cues[-1]):
            cues[-1].append(word)
        else:
            cues.append([word])
    next_starts = [cue[0]["start"] for cue in cues[1:]] + [seconds]
    blocks = ["WEBVTT"] if vtt else []
    for number, (cue, next_start) in enumerate(zip(cues, next_starts, strict=False), 1):
        start = cue[0]["start"]
        read_by = max(cue[-1]["end"] + _LINGER_SECONDS, start + _MIN_SECONDS)
        end = min(read_by, next_start)
        text = "\n".join(_lines(cue))
        if vtt:
            text = html.escape(text, quote=False)
        blocks.append(f"{number}\n{_clock(start, vtt)} --> {_clock(end, vtt)}\n{text}")
    return "".join(block + "\n\n" for block in blocks)
