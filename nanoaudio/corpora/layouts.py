"""The layouts that are known, in the order in which they are tried, and the walk through a source."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from nanoaudio.console import InputError
from nanoaudio.corpora import recordings, tables, toolkits
from nanoaudio.corpora.clips import Clip, Found
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import entries
from nanoaudio.corpora.splits import split_of_folder


class Layout(NamedTuple):
    recognises: Callable[[Path], bool]
    clips: Callable[[Path, Context], Iterable[Found]]  # if it yields nothing, the next layout is tried
    covers_subfolders: bool = True


FOLDER_LAYOUTS = [
    Layout(toolkits.is_kaldi, toolkits.kaldi_clips),
    Layout(toolkits.is_sphinx, toolkits.sphinx_clips),
    Layout(tables.has_tables, tables.folder_clips),
    Layout(toolkits.is_librispeech, toolkits.librispeech_clips, covers_subfolders=False),
    Layout(Path.is_dir, recordings.folder_clips, covers_subfolders=False),
]
FILE_LAYOUTS = [
    Layout(recordings.is_recording, recordings.recording_clips),
    Layout(Path.is_file, tables.table_clips),
]


def _first_fit(path: Path, layouts: list[Layout], context: Context) -> tuple[list[Found], bool]:
    """What the first fitting layout finds, and whether that covers the subfolders."""
    for layout in layouts:
        if layout.recognises(path):
            found = list(layout.clips(path, context))
            if found:
                return found, layout.covers_subfolders
    return [], False


def _walk(folder: Path, split: str, seen: set[Path], context: Context) -> Iterator[Found]:
    if folder.resolve() in seen:  # a link that leads back
        return
    seen.add(folder.resolve())
    found, covers_subfolders = _first_fit(folder, FOLDER_LAYOUTS, context)
    for item in found:
        item.split = item.split or split
        yield item
    if covers_subfolders:
        return
    for entry in entries(folder):
        if entry.is_dir() and not (entry / "index.pt").exists():  # an earlier blob is no more data
            yield from _walk(entry, split_of_folder(entry.name) or split, seen, context)


def _without_bare_copies(found: list[Found]) -> list[Found]:
    """Audio that has text in one folder is not listed again, bare, from its own."""
    labelled = {item.audio for item in found if isinstance(item, Clip) and item.texts}
    return [item for item in found if not isinstance(item, Clip) or item.texts or item.audio not in labelled]


def read_source(path: Path, context: Context) -> list[Found]:
    if path.is_dir():
        return _without_bare_copies(list(_walk(path, "", set(), context)))
    if not path.is_file():
        raise InputError(f"{path}: no such file or folder; check the path")
    found, _ = _first_fit(path, FILE_LAYOUTS, context)
    return found
