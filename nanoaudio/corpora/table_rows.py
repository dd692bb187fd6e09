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
from nanoaudio.corpora.splits import DEVELOPMENT, split_of
from nanoaudio.corpora.table_checks import check_columns
from nanoaudio.corpora.table_files import Table
from nanoaudio.corpora.tiers import Tier, transcription
from nanoaudio.corpora.times import SAMPLES, check_order, seconds, thousands_mark, without_mark
from nanoaudio.textfiles.lines import MAX_LINE, suffix_of
from nanoaudio.textfiles.parquet import Embedded
from nanoaudio.textfiles.rows import Row

_SAMPLE_ROWS = 200
_VIDEO_COLUMNS = ("ytid", "youtube_id")
_AUDIOSET_SECONDS = 10  # the length of a clip whose row has only a start
_LOOSE_SPLIT_COLUMNS = ("subset", "set")  # these often hold something else
_USUAL_SPLITS = ("train", "training", "val", "valid", "validation", "dev", "test", DEVELOPMENT)

# As people, data frames and the spreadsheets of some languages write them.
_TRUE = set("true t 1 1.0 1,0 yes y x ja oui sí si wahr vrai verdadero verdadeiro vero waar pravda истина".split())
_FALSE = set("false f 0 0.0 0,0 no n nein non falsch faux falso onwaar nepravda ложь nan na none null -".split()) | {""}

_JSON_CELL = re.compile(r"""\s*(\[\s*["'].*["']\s*\]|\[?\s*\{\s*["'].*\}\s*\]?)\s*""", re.DOTALL)
_FLAT = "write one row for each clip, with its audio, start, end and text"

Cells = dict[str, Any]


def _string(cell: Any) -> str:
    if isinstance(cell, dict):  # MusCaps' captions, and Hugging Face's audio
        cell = cell.get("raw", cell.get("path", cell))
    if isinstance(cell, (dict, list, Embedded)):
        raise InputError("a cell is a list or an object; write it as one string")
    text = "" if cell is None else str(cell)
    if len(text) > MAX_LINE:
        raise InputError(f"a cell is longer than {MAX_LINE:,} characters; break it up")
    return text


def _texts(cells: Cells, context: Context) -> list[str]:
    texts = [cells[name] for name in context.columns.texts(cells)]
    if texts == [""] and cells.get("transcript"):  # LJSpeech-style sets often leave the spelt-out text empty
        texts = [cells["transcript"]]
    if context.captions and texts and isinstance(texts[0], list):
        texts = texts[0]
    if any(isinstance(text, str) and _JSON_CELL.fullmatch(text) for text in texts):
        raise InputError(f"its text is a list or an object; {_FLAT}")
    return [_string(text) for text in texts]


def _times(cells: Cells, column: dict[str, str], table: Table, context: Context) -> tuple[float, float | None]:
    def time(role: str) -> float:
        return seconds(cells[column[role]], column[role])

    has_starts = context.columns.roles(cells)["start"]
    if has_starts and not column["start"] and (column["end"] or column["duration"]):
        raise InputError("the row has no start; fill it in, with 0 for the beginning")
    start = time("start") if column["start"] else 0
    if column["end"]:
        return start, time("end")
    if column["start"] and column["duration"]:  # a duration alone only describes the file
        return start, start + time("duration")
    if column["start"] and context.columns.roles(table.names)["end"] and start:
        context.warn(table.path, "rows that have a start and no end run to the end of their recording")
    return start, None


def _remove_thousands(table: Table, names: list[str]) -> None:
    places = [(row.cells, name) for row in table.rows for name in names if isinstance(row.cells.get(name), str)]
    mark = thousands_mark([cells[name] for cells, name in places])
    if mark:
        for cells, name in places:
            cells[name] = without_mark(cells[name], mark)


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

    clip = Clip(source, table.recording, _texts(cells, context))
    clip.start, clip.end = _times(cells, column, table, context)
    if column["audio"]:
        _set_audio(clip, cells, column["audio"], table, context)
    check_order(clip.start, clip.end)
    clip.speaker = _cell(cells, column["speaker"])
    if _is_true(source, cells, column["model_labelled"]):
        clip.author = Author.MODEL
    elif _is_true(source, cells, column["corrected_draft"]):
        clip.author = Author.CORRECTED
    return clip


def _is_true(source: str, cells: Cells, name: str) -> bool:
    value = _cell(cells, name).casefold()
    if value not in _TRUE and value not in _FALSE:
        raise Undecided(f"{source}: its {name} is {value[:40]!r}; write true or false")
    return value in _TRUE


def _cell(cells: Cells, name: str) -> str:
    """The text in a column that the table, or this row, may lack."""
    cell = cells.get(name) if name else None
    return "" if cell is None else str(cell).strip()


def _split_column(table: Table, context: Context) -> str:
    name = context.columns.find("split", table.names)
    if name in _LOOSE_SPLIT_COLUMNS and "split" not in context.columns.named:
        if not any(split_of(_cell(row.cells, name)) for row in table.rows):
            context.warn(table.path, f"its column {name} names no split that is known, so it is ignored")
            return ""
    return name


def _found(row: Row, split_column: str, table: Table, context: Context) -> Found:
    source = f"{table.path}:{row.place}"
    value = _cell(row.cells, split_column)
    split = split_of(value)
    if value and not split:
        fix = "write train, val or test, or ignore the column with --split-column none"
        return Skipped(source, f"the split {value[:40]!r} is unknown; {fix}")
    if value and value.lower() not in _USUAL_SPLITS:
        context.warn(source, f"the split {value!r} is read as {split}")
    if row.fault:
        return Skipped(source, row.fault, split)
    try:
        clip = _clip(source, row.cells, table, context)
    except Undecided:
        raise
    except InputError as error:
        return Skipped(source, error, split)
    clip.split = split
    return clip


def _with_named_texts(clips: list[Clip], table: Table, context: Context) -> Iterator[Found]:
    """Where the text column holds paths, read the files that they name."""

    def file_of(text: str) -> Path:
        return next(filter(os.path.isfile, [table.path.parent / text.replace("\\", "/")]), Path(text))

    texts = [clip.texts[0] for clip in clips[:_SAMPLE_ROWS] if clip.texts and clip.texts[0]]
    if 2 * sum(map(is_audio, texts)) > len(texts):
        raise Undecided(f"{table.path}: its text column holds audio files; name the right one with --text-column")
    n_paths = sum(
        transcripts.is_transcript(Path(text[-100:]))
        or (os.sep in os.path.normpath(text) and os.path.isfile(file_of(text)))
        for text in texts
    )
    if 2 * n_paths <= len(texts):
        yield from clips
        return
    for clip in clips:
        file = file_of("".join(clip.texts[:1]))
        found = transcripts.or_skipped(transcripts.read, file, clip.audio, context)
        for item in found:
            if isinstance(item, Clip) and item.end is None:
                item = replace(clip, texts=item.texts, author=item.author)
            elif isinstance(item, Clip):
                item = replace(item, speaker=item.speaker or clip.speaker, channel=clip.channel)
            yield replace(item, split=clip.split, author=max(clip.author, item.author))


def row_clips(table: Table, context: Context) -> list[Found]:
    def has_audio_and_text(row: Row) -> bool:
        return bool((table.recording or context.columns.find("audio", row.cells)) and context.columns.texts(row.cells))

    check_columns(table, context)
    roles = context.columns.roles(table.names)
    if any(CAPTION.fullmatch(name) for name in context.columns.texts(table.names)):
        context.captions = True
    context.tables[table.path] = None

    if roles["start"]:
        _remove_thousands(table, [roles[role] for role in ("start", "end", "duration") if roles[role]])
    split_column = _split_column(table, context)
    found = [_found(row, split_column, table, context) for row in table.rows]
    clips = clips_of(found)
    cells = [row.cells for row, item in zip(table.rows, found, strict=True) if isinstance(item, Clip)]
    if found and not clips and suffix_of(table.path) == ".json" and not any(map(has_audio_and_text, table.rows)):
        raise InputError(f"{table.path}: its audio and its texts lie in different objects; {_FLAT}")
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
