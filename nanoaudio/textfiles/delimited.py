"""CSV and its relatives, with the stray quotes, titles and blank rows that real ones have."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nanoaudio.textfiles.lines import MAX_LINE
from nanoaudio.textfiles.rows import CODE_FENCE, Row, column_name

DELIMITERS = "\t,;|"
TOP_LINES = 50  # how far down a header may stand
_SAMPLE_LINES = 1000
_MAX_CELL_LINES = 200  # a quote that stays open for longer is text

IsRow = Callable[[dict[str, str]], bool]


class Header(NamedTuple):
    first_row: int  # the index of the line below it
    delimiter: str
    names: list[str]


def _quoted(lines: list[str], delimiter: str) -> tuple[list[str], int]:
    """The first record under CSV's quoting rules and the lines it spans; no cells if it breaks those rules."""
    padded_quote = re.compile(f'" +(?={re.escape(delimiter)}|$)')
    tidied = (padded_quote.sub('"', line) + "\n" for line in lines)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    reader = csv.reader(tidied, delimiter=delimiter, strict=True, skipinitialspace=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return [], 1


def split_line(line: str, delimiter: str) -> list[str]:
    cells = _quoted([line], delimiter)[0] if '"' in line else []
    return [cell.strip() for cell in cells or line.split(delimiter)]


def usual_width(lines: list[str], delimiter: str) -> int:
    """How many cells most lines have."""
    widths = Counter(len(split_line(line, delimiter)) for line in lines if line.strip(delimiter + " "))
    return min(widths, key=lambda width: (-widths[width], width), default=0)


def find_header(lines: list[str], rate: Callable[[list[str]], int]) -> Header | None:
    """The line near the top whose column names get the highest rating above 0."""
    found, best = None, 0
    for number, line in enumerate(lines[:TOP_LINES], 1):
        for delimiter in DELIMITERS:
            names = [column_name(cell) for cell in split_line(line, delimiter)]
            rating = rate(names)
            if rating > best:
                found, best = Header(number, delimiter, names), rating
    return found


def _record(lines: list[str], index: int, header: Header, is_row: IsRow | None) -> tuple[list[str], int]:
    """The cells of the record that starts at a line, and the number of lines that it spans."""
    if is_row and '"' in lines[index]:
        cells, n_lines = _quoted(lines[index : index + _MAX_CELL_LINES], header.delimiter)
        swallowed = (line.split(header.delimiter) for line in lines[index + 1 : index + n_lines])
        if cells and not any(is_row(dict(zip(header.names, other, strict=False))) for other in swallowed):
            return cells, n_lines
    return lines[index].split(header.delimiter), 1


def _repeats_header(cells: list[str], names: list[str]) -> bool:
    """As where two tables were joined."""
    return len(cells) == len(names) and all(column_name(cell) == name for cell, name in zip(cells, names, strict=True))


def delimited_rows(lines: list[str], header: Header, is_row: IsRow | None) -> Iterator[Row]:
    """The rows below a header. With no `is_row`, quotes are plain text, as in Common Voice and LJSpeech.

    Otherwise a quoted cell may span lines, unless `is_row` says that one of them is a row in its own right:
    then the quote was never closed, and is text.
    """
    index, delimiter, names = header
    unquoted = [line for line in lines[index : index + _SAMPLE_LINES] if '"' not in line]
    widest = max(len(names), usual_width(unquoted, delimiter))  # some tools end every row with a comma

    while index < len(lines):
        number = index + 1
        cells, n_lines = _record(lines, index, header, is_row)
        cells = [cell.strip() for cell in cells]
        index += n_lines
        if not any(cells) or cells[0].startswith(CODE_FENCE):
            continue
        may_be_header = number == header.first_row + 1 or len(cells) > 1
        if may_be_header and _repeats_header(cells, names):
            continue
        unnamed = [cell for cell, name in zip(cells[1:], names[1:], strict=False) if not name]
        if len(cells) > widest or any(cells[len(names) :]) or any(unnamed):
            fix = f"put quotes around text that holds {delimiter!r}"
            yield Row(number, fault=f"more cells than the header names; {fix}")
        else:
            yield Row(number, dict(zip(names, cells, strict=False)))
