"""Which clips a command works on, and how to read them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nanoaudio import audiofiles, blobs, textfiles
from nanoaudio.blobs.decoding import ClipReader
from nanoaudio.blobs.identity import Sound
from nanoaudio.blobs.labels import merge_captions, spoken
from nanoaudio.console import InputError, counted, say
from nanoaudio.corpora import Author, Clip, Corpus, lists_clips, speakers
from nanoaudio.corpora.paths import files_under, is_audio
from nanoaudio.search import arpa

Read = Callable[[Clip], tuple[np.ndarray, Sound]]

_LISTS = (".txt", ".lst", ".list")
_SAMPLE_LINES = 20  # these tell a table of clips from prose


@dataclass
class Labelled:
    """Clips whose text is a person's, and a way to read each with its identity."""

    source: str | Path
    clips: list[Clip]
    read: Read
    n_unlisted: int = 0  # rows of the same split that were too faulty to become clips


def is_part(clip: Clip) -> bool:
    """Whether a clip is less than its whole recording."""
    return bool(clip.start or clip.end)


def is_whole_file(clip: Clip) -> bool:
    return not is_part(clip) and clip.channel is None and not clip.embedded


def by_recording(clips: list[Clip]) -> list[int]:
    """The clips' numbers, with those of each recording together."""
    first_of = {clip.audio: i for i, clip in reversed(list(enumerate(clips)))}
    return sorted(range(len(clips)), key=lambda i: first_of[clips[i].audio])


def place_of(clip: Clip) -> dict[str, Any]:
    """The columns that lead back to a clip's audio."""
    place: dict[str, Any] = {"audio": clip.audio}
    if is_part(clip):
        place |= {"start": clip.start, "end": clip.end}
    if clip.channel is not None:
        place["channel_index"] = clip.channel
    return place


def _open_blob(folder: str | Path) -> Labelled:
    blob = blobs.open_blob(Path(folder).expanduser())
    clips = []
    for origin, texts, split in zip(blob.origins(), blob.texts, blob.splits, strict=True):
        by_a_person = Author.CORRECTED if origin.pop("corrected", False) else Author.PERSON
        author = Author.MODEL if origin.pop("model_labelled", False) else by_a_person
        clips.append(Clip(**origin, texts=list(texts), split=split, author=author))
    number_of = {id(clip): i for i, clip in enumerate(clips)}

    def read(clip: Clip) -> tuple[np.ndarray, Sound]:
        i = number_of[id(clip)]
        return blob.audio(i).numpy(), blob.sound(i)

    return Labelled(folder, clips, read)


def _open_source(source: str | Path, corpus: Corpus, captions: bool) -> Labelled:
    clips = corpus.add(source)
    speakers.merge_speakers(corpus)
    corpus.say_skipped()
    kept = merge_captions(clips) if captions else spoken(clips, corpus)
    if not captions and len(kept) < len(clips):
        say(f"{source}: left out {counted(len(clips) - len(kept), 'clip')} marked as a pause or as not understood")
    return Labelled(source, kept, ClipReader().identified)


def _n_unlisted(clips: list[Clip], corpus: Corpus) -> int:
    """A fault in another split takes nothing from these clips."""
    own_or_unknown = {"", *(clip.split for clip in clips)}
    return sum(item.split in own_or_unknown for item in corpus.skipped)


def _by_people(found: Labelled) -> list[Clip]:
    with_text = [clip for clip in found.clips if clip.texts]
    clips = [clip for clip in with_text if not clip.model_labelled]
    if not with_text:
        raise InputError(f"{found.source}: found no labelled clips; give a source that has some")
    if not clips:
        raise InputError(
            f"{found.source}: all its text is model-labelled or an untouched draft, and a model's label cannot judge "
            "a model; give clips that a person has transcribed or corrected"
        )
    if len(clips) < len(with_text):
        say(f"{found.source}: left out {counted(len(with_text) - len(clips), 'model-labelled clip')}")
    return clips


def labelled(source: str | Path, splits: str, corpus: Corpus, captions: bool = False, or_all: bool = True) -> Labelled:
    """The labelled clips in the first of `splits` that a source or blob has. `or_all` accepts one with no splits."""
    is_blob = Path(source, blobs.INDEX).expanduser().exists()
    found = _open_blob(source) if is_blob else _open_source(source, corpus, captions)
    clips = _by_people(found)
    if splits == "all":
        return replace(found, clips=clips, n_unlisted=len(corpus.skipped))
    for name in splits.split():
        chosen = [clip for clip in clips if (clip.split or "train") == name]
        if chosen:
            say(f"{source}: using its {name} split, {counted(len(chosen), 'clip')}")
            return replace(found, clips=chosen, n_unlisted=_n_unlisted(chosen, corpus))
    if or_all and len({clip.split for clip in clips}) == 1:
        return replace(found, clips=clips, n_unlisted=_n_unlisted(clips, corpus))
    raise InputError(f"{source}: found no {splits} clips; give a source that has some")


def is_source(path: Path, encoding: str | None = None) -> bool:
    """Whether it lists clips, and is not running text."""
    if path.is_dir() or lists_clips(path):
        return True
    lines = [] if arpa.is_arpa(path) else textfiles.read_lines(path, encoding)[:_SAMPLE_LINES]
    rows = [line for line in lines if not audiofiles.SUFFIXES.isdisjoint(re.findall(r"\.\w+", line.lower()))]
    return len(rows) > len(lines) / 2


def _audio_under(folder: Path) -> list[Path]:
    """The audio files in a tree, less links to others of them, such as those beside TextGrid drafts."""
    files = sorted(path for path in files_under(folder) if is_audio(path.name))
    originals = {path.resolve() for path in files if not path.is_symlink()}
    return [path for path in files if not (path.is_symlink() and path.resolve() in originals)]


def recordings(names: list[str], corpus: Corpus) -> list[Clip]:
    """The clips that the command's AUDIO arguments name. Faults are printed, and left in `corpus.skipped`."""
    clips = []
    for name in names:
        path = Path(name)
        if path.is_dir():
            files = _audio_under(path)
            clips += [Clip(str(file), str(file)) for file in files]
            if not files:
                corpus.skip(name, "the folder holds no audio; check the path")
        elif lists_clips(path) or path.suffix.lower() in _LISTS:
            try:
                clips += corpus.add(path)
            except InputError as error:
                corpus.skip(str(path), error)
        else:
            clips.append(Clip(name, name))
    corpus.say_skipped("error:")
    return clips
