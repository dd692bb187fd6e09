"""A .txt or .lab file: one transcript, or a line for each timed part. Times never become words."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nanoaudio.console import InputError
from nanoaudio.corpora import fitting
from nanoaudio.corpora.clips import Clip, Found, Skipped
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.speakers import take_names
from nanoaudio.corpora.subtitles import TIMING, subtitle_clips
from nanoaudio.corpora.tiers import Tier, transcription
from nanoaudio.corpora.times import span

_CLOCK = r"\d{1,3}(?::\d\d){1,2}(?:[.,]\d{1,9})?"
_DECIMAL = r"\d{1,9}[.,]\d{1,17}"
_TIME = rf"((?>{_CLOCK}|{_DECIMAL}))s?"
_TIMED_LINE = re.compile(rf"[\[(]?{_TIME}(?:\s*+(?:-{{1,2}}>|[-–,;|])\s*+|\s++){_TIME}[\])]?[\s:,;|]*+(.*)")
_TIME_CELL = re.compile(rf"{_CLOCK}|{_DECIMAL}|\d{{1,12}}")
_FREQUENCY_RANGE = "\\\t"  # Audacity puts one below a label
_COUNTED_TIMES = re.compile(r"\d+\s+\d{4,}\s+\D")  # HTK, TIMIT
_DOCUMENT = re.compile(r"<\?xml|<!doctype|<html|<Trans\b|@UTF8|@Begin|\\_sh ", re.IGNORECASE)
_FIELD = re.compile(r"\\[a-zA-Z]{1,12}\s|[@%]\w+:\t|SPEAKER \S+ \d ")  # Toolbox, CHAT and RTTM
_SOME_TIME = re.compile(
    rf"^[\[(]?{_CLOCK}|[\[(]{_CLOCK}[\])]|\s{_CLOCK}$|{_DECIMAL}[\s,;]+{_DECIMAL}|^\d+[\s,;]\d+[\s,;]\D"
)


class _Part(NamedTuple):
    start: str
    end: str
    text: str
    tier: str = ""
    speaker: str = ""


def _part(line: str) -> _Part | None:
    """ELAN's export has a tier and a speaker before the times, and may give times twice."""
    timed = _TIMED_LINE.fullmatch(line)
    if timed and "\t" not in timed[3]:
        return _Part(timed[1], timed[2], timed[3])
    cells = [cell.strip() for cell in line.split("\t")]
    first = next((index for index, cell in enumerate(cells[:3]) if _TIME_CELL.fullmatch(cell)), len(cells) - 1)
    start, *times = cells[first:]
    text = times.pop() if len(times) > 1 else ""
    if not times or not all(map(_TIME_CELL.fullmatch, times)):
        return None
    of_same_form = [time for time in times if (":" in time) == (":" in start)]
    return _Part(start, (of_same_form or times)[0], text, *cells[:first])


def _timed_clips(path: Path, audio: str, parts: dict[str, _Part | None], context: Context) -> Iterator[Found]:
    tiers = defaultdict(list)
    for source, part in parts.items():
        try:
            if not part:
                raise InputError("expected a start, an end and a text; mend the line")
            tiers[part.tier].append(Clip(source, audio, [part.text], *span(part.start, part.end), part.speaker))
        except InputError as error:
            yield Skipped(source, error)
    fitting.fit_units(sum(tiers.values(), []), context)
    if any(tiers):
        yield from transcription(path, [Tier(name, own, own[0].speaker) for name, own in tiers.items()], context)
    else:
        yield from take_names(tiers[""], context)


def text_clips(path: Path, audio: str, context: Context) -> Iterator[Found]:
    lines = {source: line for source, line in context.filled_lines(path) if not line.startswith(_FREQUENCY_RANGE)}
    first = next(iter(lines.values()), "")
    n_fields = sum(bool(_FIELD.match(line)) for line in lines.values())
    if _DOCUMENT.match(first) or 2 * n_fields > len(lines) > 1:
        raise InputError("it holds the syntax of another format; export it as plain text, subtitles or a TextGrid")
    parts = {source: _part(line) for source, line in lines.items()}
    n_timed = sum(1 for part in parts.values() if part)
    n_cues = sum(1 for source, part in parts.items() if part and not part.text and TIMING.match(lines[source]))
    if 2 * n_cues > n_timed:  # the text stands below its times
        yield from subtitle_clips(path, audio, context)
        return
    if 2 * n_timed > len(lines):
        yield from _timed_clips(path, audio, parts, context)
        return
    n_with_times = sum(1 for line in lines.values() if _SOME_TIME.search(line))
    if n_timed or n_with_times >= max(2, len(lines) / 4) or _COUNTED_TIMES.match(first):
        raise InputError("it has times, but no start and end in seconds; write `0.0 3.5 text`, or remove them")
    spoken = take_names([Clip(source, audio, [line]) for source, line in lines.items()], context, is_dialogue=False)
    speakers = {line.speaker for line in spoken}
    text = " ".join(line.texts[0] for line in spoken)
    yield Clip(str(path), audio, [text], speaker=speakers.pop() if len(speakers) == 1 else "")
