"""Tables that list audio, given by name or found in a folder."""

import re
from functools import cache
from pathlib import Path

from nanoaudio.console import InputError, say_or_count, some
from nanoaudio.corpora.clips import Author, Found, Undecided
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import entries
from nanoaudio.corpora.splits import DEVELOPMENT, split_of, split_of_path
from nanoaudio.corpora.table_files import Table, is_table, open_table
from nanoaudio.corpora.table_rows import row_clips
from nanoaudio.textfiles.lines import suffix_of, unpacked

_MANIFEST_NAMES = ("metadata", "manifest", "validated")
_AUDIT_COLUMNS = {"source", "text", "heard", "score"}
_MAX_LOOSE_TEXTS = 4  # more .txt files than this are not tables
_JSON = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_NUMBER_IN_A_CELL = re.compile(r"(^|[\t,;|])[\d:.]*\d[\t,;|]|[\t,;|][\d:.]*\d$")
HOW_TO_MAKE = (
    "make a CSV file with the header audio,text and a row for each clip, as in wav/a.wav,good morning "
    "(and columns start and end, in seconds, for parts of recordings), and give that as the source"
)


def _stem(path: Path) -> str:
    return unpacked(path).stem


def _clips(table: Table, context: Context) -> list[Found]:
    """A table's name gives its split to the rows that state none."""
    found = row_clips(table, context)
    split = "" if table.recording else split_of_path(table.path, context)
    for item in found:
        item.split = item.split or split
        if item.author == Author.MODEL and {"words", "seconds"}.issubset(table.names):  # infer.py's --format jsonl
            item.author = Author.DRAFT
    return found


def table_clips(path: Path, context: Context) -> list[Found]:
    if not path.stat().st_size:
        raise InputError(f"{path}: the file is empty; export it again")
    table = open_table(path, context)
    if context.columns.find("audio", table.names):
        return _clips(table, context)
    if context.columns.is_timed_text(table.names):
        table.recording = context.finder.audio_near(unpacked(path)) or ""
        if table.recording:
            return _clips(table, context)
        raise InputError(f"{path}: found no recording for it; put {_stem(path)}.wav, or the like, beside it")
    flags = "give your columns' names or numbers to --audio-column and --text-column, or "
    fix = flags * (suffix_of(path) not in (".yaml", ".yml", ".xml")) + HOW_TO_MAKE
    raise InputError(f"{path}: found no rows under a header with an audio column; {fix}")


def looks_like_a_table(path: Path, context: Context) -> bool:
    """Whether a text file is JSON, or has a header with no numbers over a row with some."""
    header, row, *_ = [*filter(str.strip, context.read_lines(path)), "", ""]
    has_cells = any(header.count(delimiter) == row.count(delimiter) > 1 for delimiter in "\t,;|")
    is_delimited = has_cells and _NUMBER_IN_A_CELL.search(row[:1000]) and not _NUMBER_IN_A_CELL.search(header[:1000])
    return bool(is_delimited or _JSON.match(header + row))


def clips_beside(path: Path, audio: str, context: Context) -> list[Found]:
    """The parts of one recording, from a table of times and texts. Nothing, if the table is about something else."""
    try:
        table = open_table(path, context)
    except InputError:
        return []
    if context.columns.find("audio", table.names) or not context.columns.is_timed_text(table.names):
        return []
    table.recording = audio
    return _clips(table, context)


def _choices(folder: Path, tables: list[Path], context: Context) -> list[list[Path]]:
    """Sets of tables, each to be read alone, the most telling first."""
    validated = [table for table in tables if table.name == "validated.tsv"]  # Common Voice
    by_split = [table for table in tables if split_of(_stem(table))]
    has_train = any(split_of(_stem(table)) in ("train", DEVELOPMENT) for table in by_split)
    texts = [entry for entry in entries(folder) if suffix_of(entry) == ".txt"]
    loose = [text for text in texts if not context.finder.audio_named(text) and text.is_file()]
    return [by_split if validated or has_train else [], validated, tables, loose * (len(loose) <= _MAX_LOOSE_TEXTS)]


def listed(paths: list[Path]) -> str:
    return some([path.name for path in paths], 10)


def is_index(table: Path) -> bool:
    """Whether its name says that it lists a corpus, so that what it leaves out is meant to be left out."""
    return _stem(table).lower() in _MANIFEST_NAMES or split_of(_stem(table)) in ("train", DEVELOPMENT)


def folder_clips(folder: Path, context: Context) -> list[Found]:
    """From the tables that have audio and text. Others are about something else, and so may be faulty."""
    undecided = []

    @cache
    def clips_in(path: Path) -> list[Found]:
        try:
            table = open_table(path, context)
            if _AUDIT_COLUMNS.issubset(table.names):
                context.warn(path, "not read, since it is an audit; to train on it, give it as a source of its own")
                context.used.add(path)
            elif context.columns.find("audio", table.names) and context.columns.texts(table.names):
                return _clips(table, context)
        except InputError as error:
            if split_of(_stem(path)) or is_index(path):
                raise
            if isinstance(error, Undecided) and context.wants_text:
                undecided.append(error)
            if not context.finder.audio_named(path):
                context.warn("not read", str(error))
        return []

    tables = [entry for entry in entries(folder) if is_table(entry) and entry.is_file()]
    for choice in _choices(folder, tables, context):
        if read := list(filter(clips_in, choice)):
            unread = sorted(set(tables) - set(read))
            say_or_count(f"{folder}: read {listed(read)}" + (f"; not {listed(unread)}" if unread else ""))
            return [item for table in read for item in clips_in(table)]
    if undecided:
        raise undecided[0]
    return []
