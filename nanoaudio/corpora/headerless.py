"""Delimited tables with no header. The audio is told by its files; the text is never guessed among several columns."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from rapidfuzz import fuzz

from nanoaudio.corpora.clips import Undecided
from nanoaudio.corpora.columns import Columns
from nanoaudio.corpora.paths import is_audio
from nanoaudio.textfiles.delimited import TOP_LINES, Header, IsRow, delimited_rows, split_line
from nanoaudio.textfiles.rows import CODE_FENCE, Row

_DELIMITERS = "|\t;,"
_PREAMBLE = ("sep=", "# ", CODE_FENCE)
_FLEURS = ["id", "audio", "raw_transcription", "transcription", "characters", "n_samples", "gender"]
_LJSPEECH = ["audio", "transcript", "text"]  # the second text has its numbers spelt out
_ALIKE = 60  # percent

Exists = Callable[[str], bool]  # whether a name leads to an audio file


class _Start(NamedTuple):
    line: int  # the index of the first row
    delimiter: str
    audio: int  # the index of its column


def row_test(exists: Exists, columns: Columns) -> IsRow:
    """A line is a row in its own right, and no part of a quoted text, if it names audio."""

    def is_row(cells: dict[str, str]) -> bool:
        name = cells.get(columns.find("audio", cells), "").strip(' "')
        return is_audio(name) or exists(name)

    return is_row


def _audio_column(cells: list[str], exists: Exists, columns: Columns) -> int | None:
    def is_name(column: int, trusted: bool) -> bool:
        cell = cells[column].strip('"')
        return "\t" not in cell and (trusted and is_audio(cell) or exists(cell))

    if "audio" in columns.numbered:
        column = columns.numbered["audio"] - 1
        return column if column < len(cells) and is_name(column, trusted=True) else None
    with_extension = [column for column, cell in enumerate(cells) if is_audio(cell)]
    return next((column for column in [*with_extension[:2], 0] if is_name(column, trusted=column == 0)), None)


def _find_start(lines: list[str], exists: Exists, columns: Columns) -> _Start | None:
    """The first line must be a row, unless columns are given by number: then a header may be in any language."""
    top = [index for index, line in enumerate(lines[:TOP_LINES]) if line.strip() and not line.startswith(_PREAMBLE)]
    for index in top if columns.numbered else top[:1]:
        line = lines[index].strip()
        if is_audio(line.strip('"')) and exists(line.strip('"')):
            return _Start(index, "", 0)
        for delimiter in _DELIMITERS:
            cells = split_line(lines[index], delimiter)
            column = _audio_column(cells, exists, columns) if len(cells) > 1 else None
            if column is not None:
                return _Start(index, delimiter, column)
        if _audio_column([line], exists, columns) is not None:
            return _Start(index, "", 0)
    return None


def _is_ljspeech(sample: list[list[str]]) -> bool:
    triples = [cells[:3] for cells in sample if len(cells) >= 3 and not any(cells[3:])]
    alike = [
        name.startswith("LJ") or not spelt_out or fuzz.ratio(raw.lower(), spelt_out.lower()) >= _ALIKE
        for name, raw, spelt_out in triples
    ]
    return 2 * sum(alike) >= len(triples) > 0 and 2 * len(triples) >= len(sample)


def _is_measure(cell: str) -> bool:
    """A duration or a count of samples, unlike a spoken digit."""
    digits = cell.replace(".", "", 1)
    return digits.isdecimal() and (digits != cell or len(digits) >= 4)


def _names(path: Path, sample: list[list[str]], start: _Start, columns: Columns) -> list[str]:
    widths = [len(cells) for cells in sample]
    width = max(sorted(set(widths)), key=widths.count)
    names = [str(number) for number in range(1, max(width, start.audio + 1) + 1)]
    if "audio" not in columns.numbered:
        names[start.audio] = "audio"
    if "text" in columns.numbered:
        return names

    if not columns.numbered:
        if width == len(_FLEURS) and start.audio == 1 and sample[0][-1] in ("FEMALE", "MALE", "OTHER"):
            return _FLEURS
        if width >= len(_LJSPEECH) and start.audio == 0 and start.delimiter == "|" and _is_ljspeech(sample):
            return _LJSPEECH
    taken = {start.audio, *(number - 1 for number in columns.numbered.values())}
    contents = {
        column: [cell for cells in sample for cell in cells[column : column + 1] if cell] for column in range(width)
    }
    free = [column for column, cells in contents.items() if cells and column not in taken]
    if len(free) == 1 and not all(map(_is_measure, contents[free[0]])):
        names[free[0]] = "text"
    elif free:
        shown = ", ".join(f"{column + 1} ({contents[column][0][:30]!r})" for column in free[:10])
        raise Undecided(f"{path}: it has no header; add one, or give the text's number to --text-column: {shown}")
    return names


def headerless_rows(path: Path, lines: list[str], exists: Exists, columns: Columns) -> Iterable[Row]:
    start = _find_start(lines, exists, columns)
    if not start:
        return []
    if not start.delimiter:  # a plain list of files
        numbered = list(enumerate(lines, 1))[start.line :]
        return [
            Row(number, {columns.names["audio"][0]: line.strip().strip('"')})
            for number, line in numbered
            if line.strip()
        ]

    top = [line for line in lines[start.line : start.line + TOP_LINES] if line.strip()]
    sample = [split_line(line, start.delimiter) for line in top]
    header = Header(start.line, start.delimiter, _names(path, sample, start, columns))
    quotes_are_text = start.delimiter == "|" and not lines[start.line].startswith('"')  # as in LJSpeech
    return delimited_rows(lines, header, None if quotes_are_text else row_test(exists, columns))
