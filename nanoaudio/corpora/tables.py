"""Tables that list audio, given by name or found in a folder."""

from collections.abc import Iterator
from pathlib import Path

from nanoaudio.console import InputError, say
from nanoaudio.corpora.clips import Found
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import entries
from nanoaudio.corpora.splits import split_of
from nanoaudio.corpora.table_files import open_table
from nanoaudio.corpora.table_rows import row_clips

TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
_MANIFEST_NAMES = ("metadata", "manifest", "validated")
_MAX_LOOSE_TEXTS = 4  # more .txt files than this are not tables


def table_clips(path: Path, context: Context) -> Iterator[Found]:
    table = open_table(path, context)
    if not context.columns.rate_header(table.names):
        usual = ", ".join(context.columns.names["audio"][:6])
        raise InputError(
            f"{path}: found no rows under a header with an audio column ({usual}); "
            "add them, or name your columns with --audio-column and --text-column"
        )
    yield from row_clips(table, context)


def _choices(folder: Path, tables: list[Path], context: Context) -> Iterator[list[Path]]:
    """Sets of tables, each to be read alone, the most telling first."""
    validated = [table for table in tables if table.name == "validated.tsv"]  # Common Voice
    by_split = [table for table in tables if split_of(table.stem)]
    if validated or any(split_of(table.stem) == "train" for table in by_split):
        yield by_split
    yield validated
    yield tables
    texts = [entry for entry in entries(folder) if entry.suffix == ".txt" and entry.is_file()]
    loose = [text for text in texts if not context.finder.lookalikes(folder, text.stem)]
    if len(loose) <= _MAX_LOOSE_TEXTS:
        yield loose


def _labelled_clips(path: Path, context: Context) -> list[Found]:
    """Nothing, if the table turns out to be about something else."""
    try:
        table = open_table(path, context)
        if context.columns.rate_header(table.names) < 2:
            return []
        found = list(row_clips(table, context))
    except InputError as error:
        if split_of(path.stem) or path.stem.lower() in _MANIFEST_NAMES:
            raise
        say(f"warning: not read: {error}")
        return []
    for item in found:
        item.split = item.split or split_of(path.stem)
    return found


def has_tables(folder: Path) -> bool:
    return any(entry.suffix.lower() in (*TABLES, ".txt") for entry in entries(folder))


def folder_clips(folder: Path, context: Context) -> Iterator[Found]:
    tables = [entry for entry in entries(folder) if entry.suffix.lower() in TABLES and entry.is_file()]
    for choice in _choices(folder, tables, context):
        read = []
        for table in choice:
            found = _labelled_clips(table, context)
            if found:
                read.append(table.name)
                yield from found
        if read:
            unread = [table.name for table in tables if table.name not in read]
            remark = f"; not {', '.join(unread)}" if unread else ""
            say(f"{folder}: read {', '.join(read)}{remark}")
            return
    for table in tables:
        if table.suffix.lower() in (".csv", ".tsv", ".jsonl"):
            say(f"warning: {table}: no audio and text columns; to use it, give --audio-column and --text-column")
