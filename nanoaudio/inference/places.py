"""Which file under --out belongs to each recording. A recording keeps its file, whatever else is given with it."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import count, islice, takewhile
from pathlib import Path

from nanoaudio.console import InputError, say_or_count
from nanoaudio.corpora import Corpus, elan
from nanoaudio.corpora.paths import Finder
from nanoaudio.storage import Ledger, content_id

_FEW = 3  # of a recording's choices come before the numbered ones


def _place_in_tree(audio: Path, folders: list[Path]) -> Path:
    """A recording's path below the folder that was given for it, or its bare name."""
    for folder in folders:
        if audio.is_relative_to(folder):
            return audio.relative_to(folder)
    return Path(audio.name)


def _content_of(audio: Path) -> str:
    with suppress(OSError):  # it is named when it is decoded
        return content_id(audio)
    return str(audio)


def claim(path: Path, audio: Path) -> None:
    """Note in the ledger whose file this is. A recording may later be moved, or saved again in its place."""
    ledger = Ledger(path.parent)
    ledger.add("claimed", path.name.casefold())
    for identity in os.path.abspath(audio), _content_of(audio):
        ledger.add("of the recording", path.name.casefold(), identity)


class _Places:
    def __init__(self, inputs: list[str], out: Path, suffix: str) -> None:
        self.folders = [Path(os.path.abspath(name)) for name in inputs if Path(name).is_dir()]
        self.out = out
        self.suffix = suffix
        self.ledger_of = cache(Ledger)
        self.content_of = cache(_content_of)
        self.finder = Finder()
        self.taken: set[str] = set()  # folded, since some disks ignore case

    def choices(self, audio: Path) -> Iterator[Path]:
        """The usual place first. Then the whole name, for talk.wav beside talk.mp3; then with the folder's name."""
        place = _place_in_tree(audio, self.folders)
        yield self.out / place.with_name(place.stem + self.suffix)
        if len(self.finder.audio_named(audio)) > 1:
            yield self.out / place.with_name(place.name + self.suffix)
        own_folder = audio.parents[min(len(place.parts), len(audio.parents)) - 1].name
        yield self.out / own_folder / place.with_name(place.stem + self.suffix)
        for number in count(2):
            yield self.out / place.with_name(f"{place.stem}-{number}{self.suffix}")

    def is_recorded_for(self, path: Path, audio: Path) -> bool:
        ledger = self.ledger_of(path.parent)
        name = path.name.casefold()
        if not os.path.lexists(path):
            return False
        claimed = ledger.when("claimed", name)
        is_in_its_place = ledger.when("of the recording", name, str(audio)) > claimed
        return is_in_its_place or ledger.when("of the recording", name, self.content_of(audio)) > claimed

    def is_anothers(self, path: Path, audio: Path) -> bool:
        """A file that the ledger does not know, such as the user's, is this recording's unless it links elsewhere."""
        beside = path.with_suffix(audio.suffix)  # a TextGrid is read with the recording of its name
        if path.suffix == ".TextGrid" and beside.exists() and not self.is_recorded_for(path, audio):
            if not beside.samefile(audio) and _content_of(beside) != self.content_of(audio):
                return True
        if not os.path.lexists(path):
            return False
        if self.ledger_of(path.parent).when("claimed", path.name.casefold()):
            return not self.is_recorded_for(path, audio)
        if path.suffix != ".eaf":
            return False
        with suppress(InputError, OSError):
            linked = [link for link in elan.linked_media(path, Corpus()) if os.path.isfile(link)]
            return bool(linked) and all(_content_of(Path(link)) != self.content_of(audio) for link in linked)
        return False

    def take(self, candidates: Iterable[Path]) -> Path | None:
        """The first that no other recording of this job has."""
        path = next((path for path in candidates if str(path).casefold() not in self.taken), None)
        if path:
            self.taken.add(str(path).casefold())
        return path

    @cached_property
    def subfolders(self) -> list[Path]:
        return [entry for entry in self.out.iterdir() if entry.is_dir()]

    def files_of(self, audio: Path) -> Iterator[Path]:
        """Those that were written for a recording before. Its folder may have been renamed since."""
        usual = next(self.choices(audio))
        places = list(islice(self.choices(audio), _FEW))
        if self.is_anothers(usual, audio):
            places += [folder / usual.relative_to(self.out) for folder in self.subfolders]
            places += takewhile(os.path.lexists, islice(self.choices(audio), _FEW, None))
        return (path for path in places if self.is_recorded_for(path, audio))

    def free_places(self, audio: Path) -> Iterator[Path]:
        return (path for path in self.choices(audio) if not self.is_anothers(path, audio))


def files_for(recordings: list[str], inputs: list[str], out: Path, suffix: str) -> list[Path]:
    """A file under `out` for each recording: the one that it has already, or else the first that is free."""
    audios = [Path(os.path.abspath(name)) for name in recordings]
    if len(set(audios)) < len(audios):
        raise InputError(f"{out}: a recording is given twice; give each once")
    places = _Places(inputs, out, suffix)
    owned = [places.take(places.files_of(audio)) for audio in audios]
    paths = []
    for audio, own in zip(audios, owned, strict=True):
        path = own or places.take(places.free_places(audio))
        assert path
        if not own and path != next(places.choices(audio)):
            say_or_count(f"{audio} goes to {path}; another recording has its name")
        paths.append(path)
    return paths


def file_for_copy(original: Path, audio: Path, source: str, out: Path) -> Path:
    """Where the copy of a transcript goes: under its own name, unless another recording's has that place."""
    places = _Places([source], out, original.suffix)
    choices = places.choices(Path(os.path.abspath(original)))
    return next(path for path in choices if not places.is_anothers(path, Path(os.path.abspath(audio))))
