"""Praat's TextGrid, in its long and its short form: https://www.fon.hum.uva.nl/praat/manual/TextGrid_file_formats.html"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nanoaudio.console import InputError
from nanoaudio.corpora import drafts, fitting, trigraphs
from nanoaudio.corpora.clips import Clip, Found, Skipped
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.tiers import Tier
from nanoaudio.corpora.times import span

# Both forms are the same strings and numbers in the same order. The long one has labels between them.
_TOKEN = re.compile(r'"(?P<string>(?:[^"]++|"")*+)"|(?<![^\s=])(?P<number>-?\d[\d.e+-]*+)(?!\S)|!.*', re.IGNORECASE)
SILENT, SOUNDING = "silent", "sounding"  # what Praat leaves in intervals that nobody has typed over
_SLACK_SECONDS = 0.25
_FIX = "open it in Praat and choose Save as text file"


class _Values:
    """A TextGrid's strings and numbers, one after the other."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = (token for token in _TOKEN.finditer(text) if token.lastgroup)
        self.line = 1
        self.position = 0

    def take(self, kind: str) -> str:
        token = next(self.tokens, None)
        if not token:
            raise InputError(f"the TextGrid is cut short; {_FIX}")
        self.line += self.text.count("\n", self.position, token.start())
        self.position = token.start()
        if token.lastgroup != kind:
            raise InputError(f"line {self.line} should have a {kind}; double any quotes within a text, or {_FIX}")
        return token[kind].replace('""', '"')

    def count(self) -> int:
        number = self.take("number")
        if not number.isdecimal() or len(number) > 9:
            raise InputError(f"line {self.line} should have a count; {_FIX}")
        return int(number)

    def times(self) -> tuple[str, str]:
        return self.take("number"), self.take("number")


class Interval(NamedTuple):
    start: str  # times stay as they were written
    end: str  # a point has none
    text: str
    line: int = 0


class GridTier(NamedTuple):
    name: str
    start: str
    end: str
    items: list[Interval]
    has_points: bool = False


class Grid(NamedTuple):
    start: str
    end: str
    tiers: list[GridTier]


def parse(text: str) -> Grid:
    values = _Values(text)
    if "ooTextFile" not in text[:100]:
        raise InputError(f"not a TextGrid in text form; {_FIX}")
    values.take("string")
    if values.take("string") != "TextGrid":
        raise InputError(f"not a TextGrid in the long or the short form; {_FIX}")
    grid = Grid(*values.times(), [])
    for _ in range(values.count()):
        has_points = values.take("string") != "IntervalTier"
        tier = GridTier(values.take("string"), *values.times(), [], has_points)
        grid.tiers.append(tier)
        for _ in range(values.count()):
            times = (values.take("number"), "") if has_points else values.times()
            tier.items.append(Interval(*times, values.take("string"), values.line))
    if next(values.tokens, None):
        raise InputError(f"it holds more intervals or tiers than it declares; {_FIX}")
    return grid


def origin(path: Path, grid: Grid, audio: str) -> float:
    """The time at which the recording starts. A part that was extracted with its times preserved starts later."""
    try:
        start, end = float(grid.start), float(grid.end)
    except ValueError:
        raise InputError(f"its start or its end is no time; {_FIX}") from None
    seconds = fitting.duration(audio) if abs(start) > _SLACK_SECONDS / 10 else 0
    if seconds and abs(end - start - seconds) < min(_SLACK_SECONDS, abs(end - seconds)):
        return start
    if seconds and end > seconds + _SLACK_SECONDS:
        raise InputError(
            f"it runs from {start:g} to {end:g} s, and {Path(audio).name} lasts {seconds:g} s; "
            "give the whole recording, or in Praat shift its times to where the sound starts"
        )
    return 0


def clip_of(interval: Interval, path: Path, audio: str, shift: float) -> Clip:
    times = interval[:2]
    shifted = [max(0, float(time) - shift) for time in times] if shift else times
    return Clip(f"{path}:{interval.line}", audio, [trigraphs.to_unicode(interval.text)], *span(*shifted))


def record_of(grid: Grid, tiers: list[Tier]) -> drafts.Record:
    """Empty if we have not written in it."""
    if labels := [point.text for tier in grid.tiers if tier.name == drafts.RECORD for point in tier.items]:
        return drafts.parse_record(" ".join(labels))
    mark = drafts.mark_in_time(grid.end)
    return drafts.record_by_mark(mark, tiers) if mark else {}


def textgrid_clips(path: Path, audio: str, context: Context) -> Iterator[Found]:
    grid = parse("\n".join(context.read_lines(path)))
    shift = origin(path, grid, audio)
    if shift and not context.applies("grid-start", path, f"from {shift:g} s", "from 0 s", is_text=False):
        shift = 0
    tiers = []
    faults = []
    for tier in grid.tiers:
        tiers.append(Tier(tier.name, []))
        for interval in [] if tier.has_points else tier.items:
            try:
                if interval.text.strip():
                    tiers[-1].clips.append(clip_of(interval, path, audio, shift))
            except (InputError, ValueError) as error:
                faults.append(Skipped(f"{path}:{interval.line}", InputError(error)))
    if faults and not any(tier.clips for tier in tiers):
        raise InputError(faults[0].reason)
    yield from faults
    yield from drafts.transcription_by(record_of(grid, tiers), path, tiers, context)
