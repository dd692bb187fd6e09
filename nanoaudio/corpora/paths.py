"""Find the file that a name means, though it was typed by hand or written on another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

from nanoaudio.alphabet import Rulebook
from nanoaudio.audiofiles import SUFFIXES
from nanoaudio.console import InputError, say_or_count

_MISSING = "no such audio file; check the path"
_HIDDEN = (".", "__MACOSX", "~$")
_VIDEO_ID_LENGTH = 11
_AUDIO_FOLDERS = ("clips", "wavs", "wav", "audio", "audios")
_MOVED = re.compile(r"[A-Za-z]:|\$?\{\w+\}|\$\w+")  # another machine's drive, or SpeechBrain's {data_root}
_MAX_TAIL = 10  # how many of a moved path's last parts are looked for
_MAX_PATH = 4096  # characters


class AudioNotFound(InputError):
    pass


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().strip()


def is_audio(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def audio_stem(name: str) -> str:
    return os.path.splitext(name)[0] if is_audio(name) else name


def entries(folder: Path) -> list[Path]:
    """What a folder holds, less what is hidden."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(_HIDDEN))


def audio_folders(table: Path) -> list[Path]:
    """Where the files that a table names may lie, the most particular last."""
    home = table.parent
    own_names = dict.fromkeys([table.stem, table.stem.rpartition("_")[2]])  # train.tsv lists train/ or audio/train/
    general = [home / name for name in _AUDIO_FOLDERS]
    particular = [parent / name for parent in (home, *general) for name in own_names if name]
    return [home, *filter(os.path.isdir, general + particular)]


def files_under(folder: Path) -> list[Path]:
    """The files of a tree, less what is hidden and any blob."""

    def pass_over(error: OSError) -> None:
        say_or_count(f"warning: {error.filename}: skipped, since it cannot be read; check its permissions")

    files = []
    for parent, subfolders, names in os.walk(folder, onerror=pass_over):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(_HIDDEN))
        if "index.pt" not in names:
            files += [Path(parent, name) for name in sorted(names) if not name.startswith(_HIDDEN)]
    return list(filter(os.path.isfile, files))


def _index_below(folder: Path) -> dict[str, list[Path]]:
    """The audio at any depth, by its folded stem, and by where a download's name may have the id of its video."""
    index = defaultdict(list)
    for file in files_under(folder):
        if is_audio(file.name):
            index[fold(file.stem)].append(file)
            bracketed = re.findall(rf"\[(.{{{_VIDEO_ID_LENGTH}}})\]", file.stem)
            for video in {file.stem[:_VIDEO_ID_LENGTH], file.stem[1 : _VIDEO_ID_LENGTH + 1], *bracketed}:
                index[f"video/{video}"].append(file)
    return index


def _listing(folder: Path) -> dict[str, list[str]]:
    """A folder's entries by their folded names; audio also stands under its stem."""
    listing = defaultdict(list)
    with suppress(OSError, ValueError):  # there is no such folder, or it may not be read
        for entry in sorted(os.listdir(folder)):
            for key in {entry, audio_stem(entry)}:
                listing[fold(key)].append(entry)
    return listing


class Finder:
    """Lists each folder once, so that a table of any length costs one pass over the disk."""

    def __init__(self, book: Rulebook | None = None) -> None:
        self._book = book or Rulebook({})
        self._listing = cache(_listing)
        self._below = cache(_index_below)
        self._guessed: dict[Path, str] = {}  # files found by the tail of a path, and that path

    def lookalikes(self, folder: Path, name: str) -> list[str]:
        """Entries that match but for case and Unicode form; audio also matches without its extension."""
        return self._listing(folder).get(fold(name), [])

    def _follow(self, folder: Path, parts: tuple[str, ...], name: str) -> Path | None:
        """The audio file that a relative path leads to."""
        if os.path.isfile(folder.joinpath(*parts)):
            return folder.joinpath(*parts)
        *subfolders, file = parts
        for part in subfolders:
            spellings = [part] if os.path.isdir(folder / part) else self.lookalikes(folder, part)
            if not spellings:
                return None
            folder /= spellings[0]
        matches = self.lookalikes(folder, file) or self.lookalikes(folder, audio_stem(file))
        matches = [match for match in matches if is_audio(match)]
        if len(matches) > 1:
            raise InputError(f"{name} could be {' or '.join(matches)}; write the whole name")
        return folder / matches[0] if matches else None

    def audio(self, name: str, folders: list[Path]) -> str:
        """The absolute path of a file that is named from one of the folders, or from the working folder."""
        if os.path.isfile(usual := os.path.join(folders[0], name)):  # pathlib takes ten times as long
            return os.path.abspath(usual)
        if len(name) > _MAX_PATH or "\0" in name:
            raise AudioNotFound(f"{name[:40]!r}: {_MISSING}")
        path = Path(os.path.expanduser(name.replace("\\", "/")))
        may_have_moved = (path.is_absolute() or _MOVED.match(name)) and self._book.is_on("moved-paths")
        shorter = range(1, len(path.parts))[-_MAX_TAIL:]
        tails = [path.parts[first:] for first in (0, *shorter) if path.parts]
        for tail in tails if may_have_moved else tails[:1]:
            for folder in (*folders, Path()):
                file = self._follow(folder, tail, name)
                if not file:
                    continue
                is_near = tail[-1] not in (file.name, file.stem)
                if is_near and not self._book.may("near-names", folders[0], name, str(file)):
                    continue
                if tail != path.parts:
                    self._book.may("moved-paths", folders[0], name, str(file))
                if tail != path.parts and (rival := self._guessed.setdefault(file, name)) != name:
                    raise InputError(f"{name} and {rival} do not exist, and both could mean {file}; mend the paths")
                return os.path.abspath(file)

        may_lie_deeper = len(path.parts) == 1 and len(folders) > 1 and folders[-1].is_relative_to(folders[0])
        files = self._below(folders[-1]).get(fold(audio_stem(name)), []) if may_lie_deeper else []
        if len(files) > 1:
            raise InputError(f"{name} could be {files[0]} or {files[1]}; write its path")
        if not files or not self._book.may("near-names", folders[0], name, str(files[0])):
            raise AudioNotFound(f"{name}: {_MISSING}")
        return os.path.abspath(files[0])

    def exists(self, name: str, folders: list[Path]) -> bool:
        try:
            return is_audio(self.audio(name, folders))
        except InputError as error:  # several files may fit
            return not isinstance(error, AudioNotFound)

    def audio_named(self, text: Path) -> list[Path]:
        """The recordings beside a file that have its name, with uncompressed sound first."""
        names = [name for name in self.lookalikes(text.parent, text.stem) if is_audio(name)]
        names.sort(key=lambda name: not name.lower().endswith((".wav", ".flac")))
        return [text.parent / name for name in names]

    def audio_near(self, text: Path) -> str | None:
        """The recording of a transcript's name: beside it, in a folder of audio nearby, or one folder up."""
        home = Path(os.path.abspath(text.parent))
        nearby = [parent / name for parent in (home, home.parent) for name in _AUDIO_FOLDERS]
        for folder in (home, *nearby, home.parent):
            for audio in self.audio_named(folder / text.name):
                if folder == home or self._book.may("texts-elsewhere", text, "no audio", str(audio)):
                    return str(audio)
        return None

    def video(self, video: str, start: float, folder: Path) -> str:
        """A download named after a YouTube id, with or without a prefix or its times."""
        for file in self._below(folder).get(f"video/{video}", []):
            times = re.findall(r"\d+(?:\.\d+)?", file.stem.split(video)[-1])
            if not times or float(times[0]) in (start, start * 1000):
                return os.path.abspath(file)
        raise AudioNotFound(f"{video}: {_MISSING}")
