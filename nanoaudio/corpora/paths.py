"""Find the file that a name means, though it was typed by hand or written on another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from nanoaudio.audiofiles import SUFFIXES
from nanoaudio.console import InputError

MISSING = "no such audio file; check the path"
_VIDEO_ID_LENGTH = 11


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def is_audio(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in SUFFIXES


def audio_stem(name: str) -> str:
    return os.path.splitext(name)[0] if is_audio(name) else name


def entries(folder: Path) -> list[Path]:
    """What a folder holds, less what is hidden."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))


def _index_videos(folder: Path) -> dict[str, list[Path]]:
    """Downloads by the ids that their names may hold: at the start, after one letter, or in brackets."""
    index = defaultdict(list)
    for file in sorted(folder.rglob("*")):
        if is_audio(file.name):
            bracketed = re.findall(rf"\[(.{{{_VIDEO_ID_LENGTH}}})\]", file.stem)
            for video in {file.stem[:_VIDEO_ID_LENGTH], file.stem[1 : _VIDEO_ID_LENGTH + 1], *bracketed}:
                index[video].append(file)
    return index


class Finder:
    """Lists each folder once, so that a table of any length costs one pass over the disk."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}
        self._videos: dict[Path, dict[str, list[Path]]] = {}
        self._guessed: dict[Path, str] = {}  # files found by the tail of a path, and that path

    def listing(self, folder: Path) -> dict[str, list[str]]:
        """A folder's entries by their folded names; audio also stands under its stem."""
        if folder not in self._listings:
            listing = defaultdict(list)
            for entry in sorted(os.listdir(folder)) if os.path.isdir(folder) else []:
                for key in {entry, audio_stem(entry)}:
                    listing[fold(key)].append(entry)
            self._listings[folder] = listing
        return self._listings[folder]

    def lookalikes(self, folder: Path, name: str) -> list[str]:
        """Entries that match but for case and Unicode form; audio also matches without its extension."""
        return self.listing(folder).get(fold(name), [])

    def _follow(self, folder: Path, parts: tuple[str, ...], name: str) -> Path | None:
        """The audio file that a relative path leads to."""
        if os.path.isfile(folder.joinpath(*parts)):
            return folder.joinpath(*parts)
        *subfolders, file = parts
        for part in subfolders:
            spellings = [] if os.path.isdir(folder / part) else self.lookalikes(folder, part)
            folder /= spellings[0] if spellings else part
        matches = self.lookalikes(folder, file) or self.lookalikes(folder, audio_stem(file))
        matches = [match for match in matches if is_audio(match)]
        if len(matches) > 1:
            raise InputError(f"{name} could be {' or '.join(matches)}; write the whole name")
        return folder / matches[0] if matches else None

    def audio(self, name: str, folders: list[Path]) -> str:
        """The absolute path of a file that is named from one of the folders, or from the working folder."""
        path = Path(os.path.expanduser(name.replace("\\", "/")))
        may_have_moved = path.is_absolute() or re.match("[A-Za-z]:", name)
        tails = [path.parts[first:] for first in range(len(path.parts))]
        for tail in tails if may_have_moved else tails[:1]:
            for folder in (*folders, Path()):
                file = self._follow(folder, tail, name)
                if not file:
                    continue
                rival = name if tail == path.parts else self._guessed.setdefault(file, name)
                if rival != name:
                    raise InputError(f"{name} and {rival} do not exist, and both could mean {file}; mend the paths")
                return os.path.abspath(file)
        raise InputError(f"{name}: {MISSING}")

    def video(self, video: str, start: float, folder: Path) -> str:
        """A download named after a YouTube id, with or without a prefix or its times."""
        if folder not in self._videos:
            self._videos[folder] = _index_videos(folder)
        for file in self._videos[folder].get(video, []):
            times = re.findall(r"\d+(?:\.\d+)?", file.stem.split(video)[-1])
            if not times or float(times[0]) in (start, start * 1000):
                return os.path.abspath(file)
        raise InputError(f"{video}: {MISSING}")
