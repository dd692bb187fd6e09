"""The layouts that are known, in the order in which they are tried, and the walk through a source."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nanoaudio.console import InputError
from nanoaudio.corpora import recordings, splits, tables, toolkits, unused
from nanoaudio.corpora.clips import Clip, Found, clips_of
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import entries
from nanoaudio.corpora.table_files import is_table

MAX_DEPTH = 100  # of folders within folders


class Layout(NamedTuple):
    recognises: Callable[[Path], bool]
    clips: Callable[[Path, Context], Iterable[Found]]  # of its subfolders too. If there are none, the next is tried


FOLDER_LAYOUTS = [
    Layout(lambda folder: (folder / "wav.scp").is_file(), toolkits.kaldi_clips),
    Layout(Path.is_dir, toolkits.sphinx_clips),
    Layout(toolkits.is_mls, toolkits.mls_clips),
    Layout(Path.is_dir, tables.folder_clips),
]


def lists_clips(path: Path) -> bool:
    """Whether a file's name marks it as a table, subtitles or tiers."""
    return is_table(path) or recordings.is_timed_transcript(path)


def _walk(folder: Path, split: str, seen: set[Path], context: Context, depth: int = 0) -> Iterator[Found]:
    if folder.resolve() in seen:  # a link that leads back
        return
    if depth > MAX_DEPTH:
        raise InputError(f"{folder}: it lies more than {MAX_DEPTH} folders deep; give a folder nearer to it")
    seen.add(folder.resolve())
    n_tables = len(context.tables)
    for recognises, clips_in in FOLDER_LAYOUTS:
        found = splits.filled(list(clips_in(folder, context) if recognises(folder) else []), folder, split, context)
        yield from found
        by_a_model = [clip.model_labelled for clip in clips_of(found)]
        if found and not (by_a_model and all(by_a_model)):  # a model's tables hide nothing
            read = list(islice(reversed(context.tables), len(context.tables) - n_tables))
            return unused.check_list(folder, found, read[::-1], context)

    found = list(toolkits.librispeech_clips(folder, context)) or list(recordings.folder_clips(folder, context))
    yield from splits.filled(found, folder, split, context)
    for entry in filter(os.path.isdir, entries(folder)):
        if not os.access(entry, os.R_OK | os.X_OK):
            context.warn(entry, "skipped, since there is no permission to read the folder")
        elif not os.path.exists(entry / "index.pt"):  # an earlier blob is no more data
            yield from _walk(entry, splits.split_of_path(entry, context) or split, seen, context, depth + 1)


def _without_copies(found: list[Found]) -> list[Found]:
    """Drop a recording with no text that has one elsewhere, and rows that a held-out split's own list repeats."""
    clips = clips_of(found)
    labelled = {clip.audio for clip in clips if clip.texts}
    held_out = {(clip.audio, clip.start, clip.end) for clip in clips if clip.texts and clip.split in ("val", "test")}

    def is_copy(clip: Clip) -> bool:
        if not clip.texts:
            return clip.audio in labelled
        return not clip.split and (clip.audio, clip.start, clip.end) in held_out

    return [item for item in found if not (isinstance(item, Clip) and is_copy(item))]


def read_source(path: Path, context: Context) -> list[Found]:
    context.transcript_of.clear()
    if path.is_dir():
        found = _without_copies(list(_walk(path, splits.split_among_siblings(path, context), set(), context)))
        found = _without_copies(found + unused.texts_elsewhere(path, found, context))
    elif path.is_file():
        split = splits.split_among_siblings(path.parent, context)
        found = splits.filled(recordings.file_clips(path, context), path.parent, split, context)
    else:
        raise InputError(f"{path}: no such file or folder; check the path")
    development = "val" if any(item.split == "train" for item in found) else "train"
    for item in found:
        item.split = development if item.split == splits.DEVELOPMENT else item.split
    return found
