"""From a table's file to rows with named cells."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nanoaudio.console import InputError
from nanoaudio.corpora import manifests
from nanoaudio.corpora.columns import Columns
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.headerless import Exists, invent_header
from nanoaudio.corpora.nested import NO_ROW, unnest
from nanoaudio.corpora.paths import audio_folders, is_audio
from nanoaudio.corpora.splits import split_of
from nanoaudio.textfiles.delimited import Header, delimited_rows, find_header, split_line
from nanoaudio.textfiles.json_values import json_values
from nanoaudio.textfiles.lines import suffix_of, unpacked
from nanoaudio.textfiles.parquet import Embedded, parquet_rows
from nanoaudio.textfiles.rows import Row
from nanoaudio.textfiles.workbooks import WORKBOOKS, is_workbook, read_sheets

_JSON = (".jsonl", ".ndjson", ".json")
TABLES = (".csv", ".tsv", *_JSON, ".parquet", *WORKBOOKS)


@dataclass
class Table:
    path: Path
    rows: list[Row]
    names: list[str]  # of the columns that any row has
    folders: list[Path]  # where its audio may lie
    recording: str = ""  # the audio of all its rows, if it has no column for that


def is_table(path: Path) -> bool:
    return is_workbook(path) or suffix_of(path) in TABLES and suffix_of(path) not in WORKBOOKS


def _header(lines: list[str], columns: Columns) -> Header | None:
    """The header, in which a column that is given by number has that number for its name."""
    literal = find_header(lines[:1], columns.rate_header) if columns.numbered else None
    if literal and all(name.isdecimal() or not name for name in literal.names):  # pandas calls them 0, 1, 2
        return literal
    header = find_header(lines, columns.without_numbers().rate_header if columns.numbered else columns.rate_header)
    if not header:
        return None
    first = next(line for line in lines if line.strip())
    is_sure = columns.texts(header.names) or not any(map(is_audio, split_line(first, header.delimiter)))
    if not is_sure:  # a row with the text "audio"
        return None
    for number in columns.numbered.values():
        if number <= len(header.names) and str(number) not in header.names:
            header.names[number - 1] = str(number)
    return header


def _delimited_rows(path: Path, lines: list[str], exists: Exists, context: Context) -> Iterable[Row]:
    columns = context.columns

    def is_row(cells: dict[str, str]) -> bool:
        """A line that names audio is no part of a quoted text."""
        name = cells.get(columns.find("audio", cells), "").strip(' "')
        return is_audio(name) or exists(name)

    if header := _header(lines, columns):
        if twice := [name for names in columns.names.values() for name in names if header.names.count(name) > 1]:
            raise InputError(f"{path}:{header.first_row}: two columns are named {twice[0]}; rename one")
        is_common_voice = header.delimiter == "\t" and "client_id" in header.names
        quotes_are_text = is_common_voice and '"' not in lines[header.first_row - 1]
    elif header := invent_header(path, lines, exists, context):
        quotes_are_text = header.delimiter == "|" and not lines[header.first_row].startswith('"')  # as in LJSpeech
    else:
        return []
    return delimited_rows(lines, header, None if quotes_are_text else is_row)


def _workbook_rows(path: Path, exists: Exists, context: Context) -> Iterable[Row]:
    """The rows of every sheet that lists clips. Among several, a sheet's name may give its split."""
    columns = context.columns
    sheets = {name: list(_delimited_rows(path, lines, exists, context)) for name, lines in read_sheets(path).items()}
    ratings = {name: columns.rate_header(_names(rows)) for name, rows in sheets.items() if rows}
    read = [name for name in ratings if ratings[name] == max(ratings.values())]
    if len(read) > 1:
        context.warn(path, f"read its sheets {', '.join(read)}; hide any that should be left out")
    for name in read:
        for row in sheets[name]:
            if len(read) > 1 and split_of(name) and not columns.find("split", row.cells):
                row.cells["split"] = split_of(name)
            yield Row(f"{name}:{row.place}", row.cells, row.fault)


def _parquet_rows(path: Path, columns: Columns) -> Iterable[Row]:
    for row in parquet_rows(path):
        embedded = [cell for cell in row.cells.values() if isinstance(cell, Embedded)]
        if len(embedded) == 1 and "audio" not in columns.named:  # whatever its column is called
            row.cells["audio"] = embedded[0]
        yield row


def _json_rows(path: Path, lines: list[str], context: Context) -> Iterable[Row]:
    values = list(json_values(lines, path))
    if values and manifests.is_lhotse(path, values[0].value):
        yield from manifests.lhotse_rows(path, values, context)
        return
    for line, value, fault in values:
        yield from unnest(str(line), value, context.columns, {}) or [Row(line, fault=fault or NO_ROW)]


def _rows(path: Path, folders: list[Path], context: Context) -> Iterable[Row]:
    exists = partial(context.finder.exists, folders=folders)
    if is_workbook(path):
        return _workbook_rows(path, exists, context)
    if path.suffix.lower() == ".parquet":
        return _parquet_rows(path, context.columns)
    lines = context.read_lines(path)
    first = next((line.strip() for line in lines if line.strip()), "")
    if suffix_of(path) in _JSON or first.startswith(("{", "[{")) or first == "[":
        return _json_rows(path, lines, context)
    if manifests.is_fairseq(lines):
        return manifests.fairseq_rows(path, lines, context)
    return _delimited_rows(path, lines, exists, context)


def _names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.cells))


def open_table(path: Path, context: Context) -> Table:
    folders = audio_folders(unpacked(path))
    rows = list(_rows(path, folders, context))
    if rows and all(row.fault for row in rows) and rows[0].fault != NO_ROW:
        raise InputError(f"{path}:{rows[0].place}: {rows[0].fault}")
    return Table(path, rows, _names(rows), folders)
