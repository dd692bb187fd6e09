"""Find the file that a name means, though it was typed by hand or written on another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from nanoaudio.audiofiles import SUFFIXES
from nanoaudio.console import InputError

_MISSING = "no such audio file; check the path"
_VIDEO_ID_LENGTH = 11
_AUDIO_FOLDERS = ("clips", "wavs", "wav", "audio", "audios")
_MOVED = re.compile(r"[A-Za-z]:|\$?\{\w+\}|\$\w+")  # another machine's drive, or SpeechBrain's {data_root}
_SMALL_FOLDER = 50  # entries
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
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))


def audio_folders(table: Path) -> list[Path]:
    """Where the files that a table names may lie, the most particular last."""
    home = table.parent
    own_names = dict.fromkeys([table.stem, table.stem.rpartition("_")[2]])  # train.tsv lists train/ or audio/train/
    general = [home / name for name in _AUDIO_FOLDERS]
    particular = [parent / name for parent in (home, *general) for name in own_names if name]
    return [home, *filter(os.path.isdir, general + particular)]


def _index_below(folder: Path) -> dict[str, list[str]]:
    """The audio files at any depth, by their folded stems."""
    index = defaultdict(list)
    for parent, _, names in os.walk(folder):
        for name in names:
            if is_audio(name) and not name.startswith("."):
                index[fold(audio_stem(name))].append(os.path.join(parent, name))
    return index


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
        self._below: dict[Path, dict[str, list[str]]] = {}
        self._videos: dict[Path, dict[str, list[Path]]] = {}
        self._guessed: dict[Path, str] = {}  # files found by the tail of a path, and that path

    def listing(self, folder: Path) -> dict[str, list[str]]:
        """A folder's entries by their folded names; audio also stands under its stem."""
        if folder not in self._listings:
            listing = defaultdict(list)
            with suppress(OSError, ValueError):  # there is no such folder, or it may not be read
                for entry in sorted(os.listdir(folder)):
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
        if len(name) > _MAX_PATH or "\0" in name:
            raise AudioNotFound(f"{name[:40]!r}: {_MISSING}")
        path = Path(os.path.expanduser(name.replace("\\", "/")))
        may_have_moved = path.is_absolute() or _MOVED.match(name)
        shorter = range(1, len(path.parts))[-_MAX_TAIL:]
        tails = [path.parts[first:] for first in (0, *shorter) if path.parts]
        for tail in tails if may_have_moved else tails[:1]:
            for folder in (*folders, Path()):
                file = self._follow(folder, tail, name)
                if not file:
                    continue
                rival = name if tail == path.parts else self._guessed.setdefault(file, name)
                if rival != name:
                    raise InputError(f"{name} and {rival} do not exist, and both could mean {file}; mend the paths")
                return os.path.abspath(file)
        if len(path.parts) == 1 and len(folders) > 1 and folders[-1].is_relative_to(folders[0]):
            return self.below(name, folders[-1])
        raise AudioNotFound(f"{name}: {_MISSING}")

    def below(self, name: str, folder: Path) -> str:
        """The one audio file of that name at any depth."""
        if folder not in self._below:
            self._below[folder] = _index_below(folder)
        files = sorted(self._below[folder].get(fold(audio_stem(name)), []))
        if len(files) > 1:
            raise InputError(f"{name} could be {files[0]} or {files[1]}; write its path")
        if not files:
            raise AudioNotFound(f"{name}: {_MISSING}")
        return os.path.abspath(files[0])

    def exists(self, name: str, folders: list[Path]) -> bool:
        try:
            return is_audio(self.audio(name, folders))
        except InputError as error:  # several files may fit
            return not isinstance(error, AudioNotFound)

    def text(self, name: str, folder: Path) -> Path:
        """The transcript that a table's cell names."""
        for file in (folder / name.replace("\\", "/"), Path(name)):
            if os.path.isfile(file):
                return file
        raise InputError(f"{name}: no such text file; check the path")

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
                return str(audio)
        return None

    def only_audio(self, text: Path) -> str | None:
        """The one recording in a folder that has one transcript of this kind."""
        listing = self.listing(text.parent)
        if len(listing) > _SMALL_FOLDER:
            return None
        names = {name for lookalikes in listing.values() for name in lookalikes if not name.startswith(".")}
        recordings = [name for name in names if is_audio(name)]
        rivals = [name for name in names if text.suffix.lower() in name.lower()]
        return os.path.abspath(text.parent / recordings[0]) if len(recordings) == len(rivals) == 1 else None

    def video(self, video: str, start: float, folder: Path) -> str:
        """A download named after a YouTube id, with or without a prefix or its times."""
        if folder not in self._videos:
            self._videos[folder] = _index_videos(folder)
        for file in self._videos[folder].get(video, []):
            times = re.findall(r"\d+(?:\.\d+)?", file.stem.split(video)[-1])
            if not times or float(times[0]) in (start, start * 1000):
                return os.path.abspath(file)
        raise AudioNotFound(f"{video}: {_MISSING}")
