"""From a file to rows with named cells."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from nanoaudio.console import InputError
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import is_audio
from nanoaudio.textfiles.delimited import Header, delimited_rows, find_header
from nanoaudio.textfiles.json_tables import json_rows
from nanoaudio.textfiles.rows import Row


@dataclass
class Table:
    path: Path
    rows: list[Row]
    names: list[str]  # of the columns that any row has
    folders: list[Path]  # where its audio may lie


def _third_column(lines: list[str]) -> str:
    """LJSpeech's is the text with numbers spelt out; in other sets it is a speaker."""
    triples = [cells for cells in (line.lower().split("|") for line in lines) if len(cells) == 3]
    names = [c for _, b, c in triples if len(c.split()) == 1 and b[:2] != c[:2] and not b.isdigit()]
    return "speaker" if 2 * len(names) > len(triples) else "text"


def _rows(path: Path, folders: list[Path], context: Context) -> Iterable[Row]:
    columns = context.columns

    def is_row(cells: dict[str, str]) -> bool:
        name = cells.get(columns.find("audio", cells), "").strip(' "')
        return is_audio(name) or bool(name) and any(context.finder.lookalikes(folder, name) for folder in folders)

    lines = context.read_lines(path)
    first = next((line for line in lines if line.strip()), "")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or first.lstrip().startswith("{"):
        return json_rows(lines, path)

    header = find_header(lines, columns.rate_header)
    if header and (columns.texts(header.names) or not any(map(is_audio, first.split(header.delimiter)))):
        twice = [name for names in columns.names.values() for name in names if header.names.count(name) > 1]
        if twice:
            raise InputError(f"{path}:{header.first_row}: two columns are named {twice[0]}; rename one")
        unquoted = '"' not in lines[header.first_row - 1]
        is_common_voice = header.delimiter == "\t" and "client_id" in header.names and unquoted
        return delimited_rows(lines, header, None if is_common_voice else is_row)

    for delimiter in "|\t;,":  # no header: the audio, then its text
        if delimiter in first and is_row({"audio": first.split(delimiter)[0]}):
            if delimiter == "|":
                return delimited_rows(lines, Header(0, "|", ["audio", "transcript", _third_column(lines)]), None)
            return delimited_rows(lines, Header(0, delimiter, ["audio", "text"]), is_row)
    if is_row({"audio": first}):  # a plain list of files
        return [Row(number, {"audio": line.strip()}) for number, line in enumerate(lines, 1) if line.strip()]
    return []


def open_table(path: Path, context: Context) -> Table:
    home = path.parent
    below = ["clips", "wavs", "wav", "audio", path.stem, path.stem.rpartition("_")[2]]
    folders = [home, *(home / name for name in below if (home / name).is_dir())]
    rows = list(_rows(path, folders, context))
    names = list(dict.fromkeys(name for row in rows for name in row.cells))
    return Table(path, rows, names, folders)
