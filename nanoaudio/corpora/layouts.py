"""The layouts that are known, in the order in which they are tried, and the walk through a source."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nanoaudio.console import InputError
from nanoaudio.corpora import recordings, splits, tables, toolkits, unlisted
from nanoaudio.corpora.clips import Clip, Found, clips_of
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import entries
from nanoaudio.corpora.table_files import is_table

MAX_DEPTH = 100  # of folders within folders


class Layout(NamedTuple):
    recognises: Callable[[Path], bool]
    clips: Callable[[Path, Context], Iterable[Found]]  # if it yields nothing, the next layout is tried
    covers_subfolders: bool = True


FOLDER_LAYOUTS = [
    Layout(toolkits.is_kaldi, toolkits.kaldi_clips),
    Layout(toolkits.is_sphinx, toolkits.sphinx_clips),
    Layout(toolkits.is_mls, toolkits.mls_clips),
    Layout(tables.has_tables, tables.folder_clips),
    Layout(toolkits.is_librispeech, toolkits.librispeech_clips, covers_subfolders=False),
    Layout(Path.is_dir, recordings.folder_clips, covers_subfolders=False),
]
FILE_LAYOUTS = [
    Layout(recordings.is_recording, recordings.recording_clips),
    Layout(recordings.is_timed_transcript, recordings.transcript_clips),
    Layout(recordings.is_text_of_recording, recordings.transcript_clips),
    Layout(Path.is_file, tables.table_clips),
]


def lists_clips(path: Path) -> bool:
    """Whether a file's name marks it as a table, subtitles or tiers."""
    return is_table(path) or recordings.is_timed_transcript(path)


def _first_fit(path: Path, layouts: list[Layout], context: Context) -> tuple[list[Found], bool]:
    """What the first fitting layout finds, and whether that covers the subfolders. A model's tables hide nothing."""
    by_a_model: list[Found] = []
    for layout in layouts:
        found = list(layout.clips(path, context)) if layout.recognises(path) else []
        clips = clips_of(found)
        if layout.covers_subfolders and path.is_dir() and clips and all(clip.model_labelled for clip in clips):
            by_a_model += found
        elif found:
            return by_a_model + found, layout.covers_subfolders
    return by_a_model, False


def _subfolders(folder: Path, context: Context) -> Iterator[Path]:
    for entry in entries(folder):
        if not os.path.isdir(entry) or os.path.exists(entry / "index.pt"):  # an earlier blob is no more data
            continue
        if os.access(entry, os.R_OK | os.X_OK):
            yield entry
        else:
            context.warn(entry, "skipped, since there is no permission to read the folder")


def _walk(
    folder: Path, split: str, seen: set[Path], context: Context, depth: int = 0, layouts: list[Layout] = FOLDER_LAYOUTS
) -> Iterator[Found]:
    if folder.resolve() in seen:  # a link that leads back
        return
    if depth > MAX_DEPTH:
        raise InputError(f"{folder}: it lies more than {MAX_DEPTH} folders deep; give a folder nearer to it")
    seen.add(folder.resolve())
    n_tables_before = len(context.tables)
    found, covers_subfolders = _first_fit(folder, layouts, context)
    splits.fill_splits(found, folder, split, context)
    yield from found
    if covers_subfolders:
        read = list(islice(reversed(context.tables), len(context.tables) - n_tables_before))
        unlisted.check(folder, found, read[::-1], _but_for_its_lists(folder, context.fresh(), depth), context)
        return
    for subfolder in _subfolders(folder, context):
        own_split = splits.split_of_path(subfolder, context) or split
        yield from _walk(subfolder, own_split, seen, context, depth + 1)


def _but_for_its_lists(folder: Path, context: Context, depth: int) -> Iterator[Found]:
    """What a folder would give if it had no table or other list of clips."""
    layouts = [layout for layout in FOLDER_LAYOUTS if not layout.covers_subfolders]
    return _walk(folder, "", set(), context, depth, layouts)


def _without_copies(found: list[Found]) -> list[Found]:
    """Drop bare audio that has text elsewhere, and rows of a list of everything that a split's own list repeats.

    A model's text of a whole recording goes too if a person has transcribed any of it.
    """
    clips = clips_of(found)
    labelled = {clip.audio for clip in clips if clip.texts}
    by_people = {clip.audio for clip in clips if clip.texts and not clip.model_labelled}
    held_out = {(clip.audio, clip.start, clip.end) for clip in clips if clip.texts and clip.split in ("val", "test")}

    def is_copy(clip: Clip) -> bool:
        if not clip.texts:
            return clip.audio in labelled
        if clip.model_labelled and clip.end is None and clip.audio in by_people:
            return True
        return not clip.split and (clip.audio, clip.start, clip.end) in held_out

    return [item for item in found if not (isinstance(item, Clip) and is_copy(item))]


def read_source(path: Path, context: Context) -> list[Found]:
    if path.is_dir():
        found = _without_copies(list(_walk(path, splits.split_among_siblings(path), set(), context)))
        found = _without_copies(recordings.with_texts_from_afar(path, found, context))
    elif path.is_file():
        found, _ = _first_fit(path, FILE_LAYOUTS, context)
        splits.fill_splits(found, path.parent, splits.split_among_siblings(path.parent), context)
    else:
        raise InputError(f"{path}: no such file or folder; check the path")
    splits.settle_development(found, context)
    return found
