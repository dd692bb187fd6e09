"""From a table's rows to clips."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanoaudio.console import InputError
from nanoaudio.corpora import fitting, transcripts
from nanoaudio.corpora.clips import Author, Clip, Found, Skipped, Undecided, clips_of, skips_of
from nanoaudio.corpora.columns import CAPTION
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import is_audio
from nanoaudio.corpora.splits import split_of
from nanoaudio.corpora.table_files import Table
from nanoaudio.corpora.tiers import Tier, transcription
from nanoaudio.corpora.times import SAMPLES, remove_thousands, seconds, span
from nanoaudio.textfiles.lines import MAX_LINE
from nanoaudio.textfiles.parquet import Embedded
from nanoaudio.textfiles.rows import Row

_SAMPLE_ROWS = 200
_VIDEO_COLUMNS = ("ytid", "youtube_id")
_AUDIOSET_SECONDS = 10  # the length of a clip whose row has only a start
_LOOSE_SPLIT_COLUMNS = ("subset", "set")  # these often hold something else

# As people, data frames and the spreadsheets of some languages write them.
_TRUE = set("true t 1 1.0 1,0 yes y x ja oui sí si wahr vrai verdadero verdadeiro vero waar pravda истина".split())
_FALSE = set("false f 0 0.0 0,0 no n nein non falsch faux falso onwaar nepravda ложь nan na none null -".split()) | {""}

_JSON_CELL = re.compile(r"""\s*(\[\s*["'].*["']\s*\]|\[?\s*\{\s*["'].*\}\s*\]?)\s*""", re.DOTALL)
_TEXT_PATH = re.compile(r"(?i).*\.(txt|lab|eaf|textgrid|srt|vtt|sbv|ass|ssa)|[\w.:-]*[/\\]\S*\.[a-z]{1,10}")
_TIME = re.compile(r"\d[\d.,:]* ?m?s?")

Cells = dict[str, Any]


def _string(cell: Any) -> str:
    if isinstance(cell, dict):  # MusCaps' captions, and Hugging Face's audio
        cell = cell.get("raw", cell.get("path", cell))
    text = "" if cell is None else str(cell)
    if isinstance(cell, (dict, list, Embedded)) or _JSON_CELL.fullmatch(text):
        raise InputError("a cell is a list or an object; write one row for each clip, with one string in each cell")
    if len(text) > MAX_LINE:
        raise InputError(f"a cell is longer than {MAX_LINE:,} characters; break it up")
    return text


def _texts(cells: Cells, context: Context) -> list[str]:
    texts = [cells[name] for name in context.columns.texts(cells)]
    if texts == [""] and cells.get("transcript"):  # LJSpeech-style sets often leave the spelt-out text empty
        texts = [cells["transcript"]]
    if context.captions and texts and isinstance(texts[0], list):
        texts = texts[0]
    return [_string(text) for text in texts]


def _times(cells: Cells, column: dict[str, str]) -> tuple[float, float | None]:
    if column["end"]:
        return span(cells.get(column["start"], 0), cells[column["end"]], (column["start"], column["end"]))
    start = seconds(cells.get(column["start"], 0), column["start"])
    if column["start"] and column["duration"]:  # a duration alone only describes the file
        return span(start, start + seconds(cells[column["duration"]], column["duration"]))
    return start, None


def _set_audio(clip: Clip, cells: Cells, column: str, table: Table, context: Context) -> None:
    cell = cells[column]
    if isinstance(cell, Embedded):
        clip.audio = f"{os.path.abspath(table.path)}#{cell.row + 1} {os.path.basename(cell.name)}".rstrip()
        clip.embedded = cell
        clip.maybe_cut = True  # hub sets give the times that it had in its recording
        return
    name = _string(cell)
    if column in _VIDEO_COLUMNS:
        clip.audio = context.finder.video(name, clip.start, table.path.parent)
        clip.end = clip.end or clip.start + _AUDIOSET_SECONDS
        clip.maybe_cut = True
        return
    if "is_valid_subset" in cells:  # Song Describer lists whole tracks, and ships excerpts
        excerpt = table.path.parent / "audio" / name.replace(".mp3", ".2min.mp3")
        name = os.path.abspath(excerpt) if os.path.isfile(excerpt) else name
    clip.audio = context.finder.audio(name, table.folders)


def _clip(source: str, cells: Cells, table: Table, context: Context) -> Clip:
    columns = context.columns
    column = columns.roles([name for name, cell in cells.items() if cell not in ("", None)])
    if not column["audio"] and not table.recording:
        raise InputError("the row has no audio; fill it in")
    if not columns.texts(cells) and columns.texts(table.names):
        raise InputError("the row has no text; fill it in")
    if columns.roles(cells)["start"] and not column["start"] and (column["end"] or column["duration"]):
        raise InputError("the row has no start; fill it in, with 0 for the beginning")

    clip = Clip(source, table.recording, _texts(cells, context), speaker=_cell(cells, column["speaker"]))
    clip.start, clip.end = _times(cells, column)
    if column["audio"]:
        _set_audio(clip, cells, column["audio"], table, context)
    for role, author in ("corrected_draft", Author.CORRECTED), ("model_labelled", Author.MODEL):
        value = _cell(cells, column[role]).casefold()
        if value in _TRUE:
            clip.author = author
        elif value not in _FALSE:
            raise Undecided(f"{source}: its {column[role]} is {value[:40]!r}; write true or false")
    return clip


def _cell(cells: Cells, name: str) -> str:
    """The text in a column that the table, or this row, may lack."""
    cell = cells.get(name) if name else None
    return "" if cell is None else str(cell).strip()


def _found(row: Row, split_column: str, table: Table, context: Context) -> Found:
    source = f"{table.path}:{row.place}"
    value = _cell(row.cells, split_column)
    split = split_of(value)
    if value and not split:
        fix = "write train, val or test, or ignore the column with --split-column none"
        return Skipped(source, f"the split {value[:40]!r} is unknown; {fix}")
    try:
        found = Skipped(source, row.fault) if row.fault else _clip(source, row.cells, table, context)
    except Undecided:
        raise
    except InputError as error:
        found = Skipped(source, error)
    found.split = split
    return found


def _check_columns(table: Table, context: Context) -> None:
    """A column of times that is not recognised would give wrong clips if it were ignored."""
    columns, roles = context.columns, context.columns.roles(table.names)
    for role, name in columns.named.items():
        if name not in table.names:
            choices = ", ".join(table.names)
            raise Undecided(f"{table.path}: no column is named {name}; give --{role}-column one of {choices}")
    unknown = columns.unknown(table.names)
    if unknown and not columns.texts(table.names):
        context.warn(table.path, f"no text column; if it is one of {', '.join(sorted(unknown))}, use --text-column")
    top = [row.cells for row in table.rows[:_SAMPLE_ROWS] if row.cells]
    suspects = [name for name in unknown if all(_TIME.fullmatch(_cell(cells, name) or "0") for cells in top)]
    has_parts = 2 * len({_cell(cells, roles["audio"]) for cells in top}) <= len(top)
    if roles["start"]:
        starts_late = any(_cell(cells, roles["start"]).strip("0.,:") for cells in top)
        is_lacking = suspects and starts_late and not (roles["end"] or roles["duration"])
    else:
        has_two_times = len(suspects) + bool(roles["duration"]) > 1
        is_lacking = (unknown or has_parts) if roles["end"] else has_parts and has_two_times
    if is_lacking and not context.captions:
        among = f"among {', '.join(suspects or table.names)}"
        raise Undecided(f"{table.path}: its times are unclear; give --start-column and --end-column, {among}")


def _with_named_texts(clips: list[Clip], table: Table, context: Context) -> Iterator[Found]:
    """Where the text column holds paths, read the files that they name."""
    texts = [clip.texts[0] for clip in clips[:_SAMPLE_ROWS] if clip.texts and clip.texts[0]]
    if 2 * sum(map(is_audio, texts)) > len(texts):
        raise Undecided(f"{table.path}: its text column holds audio files; name the right one with --text-column")
    n_paths = sum(bool(_TEXT_PATH.fullmatch(text)) for text in texts)
    if 2 * n_paths <= len(texts):
        yield from clips
        return
    for clip in clips:
        name = "".join(clip.texts[:1]).replace("\\", "/")
        file = table.path.parent / name if os.path.isfile(table.path.parent / name) else Path(name)
        for item in transcripts.or_skipped(transcripts.read, file, clip.audio, context):
            if isinstance(item, Clip) and item.end is None:
                item = replace(clip, texts=item.texts, author=item.author)
            elif isinstance(item, Clip):
                item = replace(item, speaker=item.speaker or clip.speaker, channel=clip.channel)
            yield replace(item, split=clip.split, author=max(clip.author, item.author))


def row_clips(table: Table, context: Context) -> list[Found]:
    roles = context.columns.roles(table.names)
    context.captions |= any(map(CAPTION.fullmatch, context.columns.texts(table.names)))
    _check_columns(table, context)
    context.tables[table.path] = None

    time_columns = [roles[role] for role in ("start", "end", "duration")]
    remove_thousands([row.cells for row in table.rows], time_columns, context, table.path)
    split_column = roles["split"]
    if split_column in _LOOSE_SPLIT_COLUMNS and not any(split_of(_cell(row.cells, split_column)) for row in table.rows):
        split_column = ""
    found = [_found(row, split_column, table, context) for row in table.rows]
    clips = clips_of(found)
    cells = [row.cells for row, item in zip(table.rows, found, strict=True) if isinstance(item, Clip)]
    if roles["start"].endswith(SAMPLES):
        fitting.rescale(clips)
    elif roles["start"]:
        fitting.fit_units(clips, context)
    if roles["channel"]:
        channels = [_cell(row, roles["channel"]) for row in cells]
        fitting.set_channels(clips, channels, context, from_zero=roles["channel"] == "channel_index")
    if roles["tier"] and table.recording:
        by_tier = defaultdict(list)
        for clip, row in zip(clips, cells, strict=True):
            by_tier[_cell(row, roles["tier"])].append(clip)
        clips = transcription(table.path, [Tier(name, members) for name, members in by_tier.items()], context)
    return [*_with_named_texts(clips, table, context), *skips_of(found)]
