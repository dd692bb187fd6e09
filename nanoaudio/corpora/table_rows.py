"""From a table's rows to clips."""

import os
from collections.abc import Iterator
from typing import Any

from nanoaudio.console import InputError, say
from nanoaudio.corpora.clips import Clip, Found, Skipped
from nanoaudio.corpora.columns import CAPTION, COLUMNS
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.splits import split_of
from nanoaudio.corpora.table_files import Table
from nanoaudio.corpora.times import seconds

_VIDEO_COLUMNS = ("ytid", "youtube_id")
_AUDIOSET_SECONDS = 10  # the length of a clip whose row has only a start


def _text(cell: Any) -> str:
    if isinstance(cell, dict):  # MusCaps
        cell = cell.get("raw", cell)
    if isinstance(cell, (dict, list)):
        raise InputError("the text is a list or an object; write it as one string")
    return "" if cell is None else str(cell)


def _texts(cells: dict[str, Any], context: Context) -> list[str]:
    texts = [cells[name] for name in context.columns.texts(cells)]
    if texts == [""] and cells.get("transcript"):  # LJSpeech-style sets often leave the spelt-out text empty
        texts = [cells["transcript"]]
    if context.captions and texts and isinstance(texts[0], list):
        texts = texts[0]
    return [_text(text) for text in texts]


def _times(cells: dict[str, Any], column: dict[str, str], context: Context) -> tuple[float, float | None]:
    start, end, duration = (
        seconds(cells[column[role]], column[role]) if column[role] else None for role in ("start", "end", "duration")
    )
    if start is None and (end or duration) and context.columns.find("start", cells):
        raise InputError("the row has no start; fill it in, with 0 for the beginning")
    if end is None and start is not None and duration is not None:  # a duration alone only describes the file
        end = start + duration
    return start or 0, end


def _audio(cells: dict[str, Any], column: str, start: float, table: Table, context: Context) -> str:
    cell = cells[column]
    name = str(cell.get("path", "") if isinstance(cell, dict) else cell)
    if column in _VIDEO_COLUMNS:
        return context.finder.video(name, start, table.path.parent)
    if "is_valid_subset" in cells:  # Song Describer lists whole tracks, and ships excerpts
        excerpt = table.path.parent / "audio" / name.replace(".mp3", ".2min.mp3")
        if excerpt.is_file():
            return os.path.abspath(excerpt)
    return context.finder.audio(name, table.folders)


def _clip(source: str, cells: dict[str, Any], table: Table, context: Context) -> Clip:
    columns = context.columns
    filled = [name for name, cell in cells.items() if cell not in ("", None)]
    column = {role: columns.find(role, filled) for role in COLUMNS}
    if not column["end"]:  # after an onset, an offset is the end
        column["end"] = next((name for name in filled if name.startswith("offset") and name != column["start"]), "")
    if not column["audio"]:
        raise InputError("the row has no audio; fill it in")
    if not columns.texts(cells) and columns.texts(table.names):
        raise InputError("the row has no text; fill it in")

    start, end = _times(cells, column, context)
    clip = Clip(source, _audio(cells, column["audio"], start, table, context), start=start, end=end)
    if column["audio"] in _VIDEO_COLUMNS:
        clip.maybe_cut = True
        clip.end = end or start + _AUDIOSET_SECONDS
    if clip.end is not None and clip.end <= start:
        raise InputError(f"it ends at {clip.end:g} s, not after its start; mend the times")
    clip.texts = _texts(cells, context)
    if column["speaker"]:
        clip.speaker = str(cells[column["speaker"]])
    clip.model_labelled = str(cells.get("model_labelled")).lower() in ("true", "1", "yes")
    return clip


def _check_columns(table: Table, context: Context) -> None:
    for role, name in context.columns.named.items():
        if name not in table.names:
            choices = ", ".join(table.names)
            raise InputError(f"{table.path}: no column is named {name}; give --{role}-column one of {choices}")
    unknown = set(table.names).difference([""], *COLUMNS.values())
    if unknown and not context.columns.texts(table.names):
        choices = ", ".join(sorted(unknown))
        say(f"warning: {table.path}: no text column; if it is one of {choices}, use --text-column")


def row_clips(table: Table, context: Context) -> Iterator[Found]:
    _check_columns(table, context)
    if any(CAPTION.fullmatch(name) for name in context.columns.texts(table.names)):
        context.captions = True
    context.tables.append(table.path)
    for row in table.rows:
        source = f"{table.path}:{row.line}"
        found: Found
        try:
            found = Skipped(source, row.fault) if row.fault else _clip(source, row.cells, table, context)
        except InputError as error:
            found = Skipped(source, str(error))
        split_cells = [row.cells[name] for name in COLUMNS["split"] if row.cells.get(name)]
        if split_cells:
            found.split = split_of(str(split_cells[0]))
        yield found
