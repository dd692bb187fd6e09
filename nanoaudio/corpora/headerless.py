"""Delimited tables with no header. The audio is told by its files; the text is never guessed among several columns."""

import re
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import mean, mode

from rapidfuzz import fuzz

from nanoaudio.corpora.clips import Undecided
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import is_audio
from nanoaudio.textfiles.delimited import TOP_LINES, Header, split_line
from nanoaudio.textfiles.rows import CODE_FENCE

_DELIMITERS = "|\t;,\0"  # no text has the last, so it reads a plain list of files
_PREAMBLE = ("sep=", "# ", CODE_FENCE)
_FLEURS = ["id", "audio", "raw_transcription", "transcription", "characters", "n_samples", "gender"]
_LJSPEECH = ["audio", "transcript", "text"]  # the second text has its numbers spelt out
_ALIKE = 60  # percent
_MEASURE = re.compile(r"\d*\.\d+|\d{4,}")  # a duration or a count of samples, unlike a spoken digit

Exists = Callable[[str], bool]  # whether a name leads to an audio file


def _is_ljspeech(sample: list[list[str]]) -> bool:
    texts = [cells[1:3] for cells in sample if len(cells) >= 3 and not any(cells[3:])]
    likeness = [fuzz.ratio(raw.lower(), spelt_out.lower() or raw.lower()) for raw, spelt_out in texts]
    return 2 * len(texts) >= len(sample) and (sample[0][0].startswith("LJ") or mean(likeness) >= _ALIKE)


def _names(path: Path, sample: list[list[str]], audio: int, delimiter: str, context: Context) -> list[str]:
    columns = context.columns
    width = max(audio + 1, mode(sorted(map(len, sample))))
    is_fleurs = (width, audio) == (len(_FLEURS), 1) and sample[0][-1] in ("FEMALE", "MALE", "OTHER")
    is_ljspeech = (delimiter, audio) == ("|", 0) and _is_ljspeech(sample)
    known = _FLEURS if is_fleurs else _LJSPEECH if is_ljspeech else []
    if known and not columns.numbered and context.may("known-tables", path, "no header", ", ".join(known)):
        return known
    names = [str(number) for number in range(1, width + 1)]
    names[audio] = columns.names["audio"][0]
    free: dict[str, str] = {}  # what the columns with no role hold
    for cells in sample if "text" not in columns.numbered else []:
        for name, cell in zip(names, cells, strict=False):
            if cell and name != names[audio] and name not in columns.named.values():
                free.setdefault(name, cell)
    if len(free) > 1 or any(map(_MEASURE.fullmatch, free.values())):
        shown = ", ".join(f"{name} ({cell[:30]!r})" for name, cell in list(free.items())[:10])
        raise Undecided(f"{path}: it has no header; add one, or give the text's number to --text-column: {shown}")
    return ["text" if name in free else name for name in names]


def invent_header(path: Path, lines: list[str], exists: Exists, context: Context) -> Header | None:
    """The first line must be a row, unless columns are given by number: then a header may be in any language."""
    columns = context.columns
    top = [index for index, line in enumerate(lines[:TOP_LINES]) if line.strip() and not line.startswith(_PREAMBLE)]
    for first, delimiter in product(top if columns.numbered else top[:1], _DELIMITERS):
        cells = split_line(lines[first], delimiter)
        expected = columns.numbered.get("audio", 1) - 1
        with_extension = [column for column, cell in enumerate(cells) if is_audio(cell)]
        for column in [expected] if "audio" in columns.numbered else [*with_extension[:2], expected]:
            name = cells[column] if column < len(cells) and (len(cells) > 1 or delimiter == "\0") else ""
            if name and "\t" not in name and ((column == expected and is_audio(name)) or exists(name)):
                sample = [split_line(lines[index], delimiter) for index in top if index >= first]
                return Header(first, delimiter, _names(path, sample, column, delimiter, context))
    return None
