"""SRT and WebVTT from timed words."""

import html
from collections.abc import Iterator, Sequence

import regex
from wcwidth import wcwidth

from nanoaudio.timing.utterances import best_cut, between_cuts
from nanoaudio.timing.words import UNSPACED_BREAK, Word, text_of

LINE_WIDTH = 42  # in columns: a mark takes none, and a Chinese character two
_MAX_LINES = 2
_MAX_SECONDS = 6.0
_PAUSE_SECONDS = 1.0  # so long a pause ends a cue
_LINGER_SECONDS = 0.3  # time to read a cue after its last word,
_MIN_SECONDS = 1.0  # and in all
_CHARACTER = regex.compile(r"\X")  # as a reader sees one: with its marks
_SRT_MARKUP = regex.compile(r"(?<=[<{&])|(?<=--)(?=>)")
_WORD_JOINER = "\u2060"  # invisible


def _width(text: str) -> int:
    return sum(max(0, wcwidth(character)) for character in text)


def _unbreakable_parts(run: str) -> Iterator[str]:
    """Text with no space in it stays whole if it fits on a line. It is never parted within a character."""
    if _width(run) <= LINE_WIDTH:
        yield run
        return
    for part in UNSPACED_BREAK.split(run):
        if _width(part) > LINE_WIDTH:
            yield from _CHARACTER.findall(part)
        elif part:
            yield part


def _lines(cue: Sequence[Word]) -> list[str]:
    lines: list[str] = []
    for run in text_of(cue).split():
        gap = " "
        for part in _unbreakable_parts(run):
            if lines and _width(lines[-1] + gap + part) <= LINE_WIDTH:
                lines[-1] += gap + part
            else:
                lines.append(part)
            gap = ""
    return lines


def _as_text(text: str, vtt: bool) -> str:
    """Keep words from being taken for tags or times. SRT has no escapes, so there something invisible parts them."""
    return html.escape(text, quote=False) if vtt else _SRT_MARKUP.sub(_WORD_JOINER, text)


def _cues(words: list[Word]) -> list[list[Word]]:
    """An utterance as one cue or, if it is too long, cut at its best pauses."""
    is_short = words[-1]["end"] - words[0]["start"] <= _MAX_SECONDS
    if len(words) == 1 or is_short and len(_lines(words)) <= _MAX_LINES:
        return [words]
    cut = best_cut(words)
    return _cues(words[:cut]) + _cues(words[cut:])


def _clock(seconds: float, vtt: bool) -> str:
    milliseconds = int(seconds * 1000 + 1e-6)  # never rounded up, past the end of the recording
    whole_seconds, milliseconds = divmod(milliseconds, 1000)
    minutes, whole_seconds = divmod(whole_seconds, 60)
    hours, minutes = divmod(minutes, 60)
    point = "." if vtt else ","
    return f"{hours:02}:{minutes:02}:{whole_seconds:02}{point}{milliseconds:03}"


def subtitles(words: Sequence[Word], seconds: float, vtt: bool = False) -> str:
    """SRT or WebVTT. A cue has at most two lines, and ends with its utterance or at a pause."""
    cues = [cue for utterance in between_cuts(words, _PAUSE_SECONDS) for cue in _cues(utterance)]
    next_starts = [cue[0]["start"] for cue in cues[1:]] + [seconds]
    blocks = ["WEBVTT"] if vtt else []
    for number, (cue, next_start) in enumerate(zip(cues, next_starts, strict=False), 1):
        start = cue[0]["start"]
        read_by = max(cue[-1]["end"] + _LINGER_SECONDS, start + _MIN_SECONDS)
        end = min(read_by, next_start)
        text = _as_text("\n".join(_lines(cue)), vtt)
        if any("unplaced" in word for word in cue):
            text = f"[{text}]"  # which is not trained on
        blocks.append(f"{number}\n{_clock(start, vtt)} --> {_clock(end, vtt)}\n{text}")
    return "".join(block + "\n\n" for block in blocks)
