"""Folders as Kaldi, Sphinx, LibriSpeech and Multilingual LibriSpeech lay them out."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nanoaudio.console import InputError
from nanoaudio.corpora import fitting
from nanoaudio.corpora.clips import Clip, Found, Skipped
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.splits import split_of
from nanoaudio.corpora.times import seconds

_SPHINX_MARKS = re.compile(r"</?s>|\(\d\)")  # its syntax for a sentence's ends, and for pronunciations


def _located(clip: Clip, folders: list[Path], context: Context) -> Found:
    """The clip with the real path of its audio, or why there is none."""
    try:
        clip.audio = context.finder.audio(clip.audio, folders)
    except InputError as error:
        return Skipped(clip.source, error, clip.split)
    return clip


# ---- Kaldi: https://kaldi-asr.org/doc/data_prep.html


class _Entry(NamedTuple):
    source: str
    value: str


def _kaldi_file(path: Path, context: Context) -> dict[str, _Entry]:
    found: dict[str, _Entry] = {}
    if path.is_file():
        for source, line in context.filled_lines(path):
            key, *value = line.split(maxsplit=1)
            if key in found:
                raise InputError(f"{source}: {key} is listed twice; keep one")
            found[key] = _Entry(source, "".join(value))
    return found


def _kaldi_segment(source: str, fields: list[str], recordings: dict[str, _Entry]) -> Clip:
    """From a recording's id, a start and an end, which is -1 for the recording's own."""
    if len(fields) < 3 or fields[0] not in recordings:
        raise InputError("expected an utterance, a recording from wav.scp, a start and an end")
    recording, start, end = fields[:3]
    name = recordings[recording].value
    if name.endswith("|"):
        raise InputError("wav.scp gives a command, and commands are never run; list the file's path")
    clip = Clip(source, name, start=seconds(start, "start"))
    if not re.fullmatch(r"-1(\.0*)?", end):
        clip.end = seconds(end, "end")
    return clip


def kaldi_clips(folder: Path, context: Context) -> Iterator[Found]:
    recordings = _kaldi_file(folder / "wav.scp", context)
    if not recordings:
        return
    texts = _kaldi_file(folder / "text", context)
    speakers = _kaldi_file(folder / "utt2spk", context)
    segments = _kaldi_file(folder / "segments", context)
    utterances = segments or recordings
    folders = [folder, *folder.absolute().parents[:2]]  # recipes write paths from two levels up

    for key in sorted(texts.keys() - utterances.keys()):
        yield Skipped(texts[key].source, f"{key} is not in {'segments' if segments else 'wav.scp'}; add it")
    clips, channels = [], []
    for key, entry in utterances.items():
        fields = entry.value.split() if segments and entry.value else [key, "0", "-1"]
        try:
            clip = _kaldi_segment(entry.source, fields, recordings)
        except InputError as error:
            yield Skipped(entry.source, error)
            continue
        if texts:
            clip.texts = [texts[key].value if key in texts else ""]
        if key in speakers:
            clip.speaker = speakers[key].value
        found = _located(clip, folders, context)
        if found is clip and len(fields) > 3:
            clips.append(clip)
            channels.append(fields[3])
        yield found
    fitting.set_channels(clips, channels, context)


# ---- Sphinx, in which AN4 is published


def sphinx_clips(folder: Path, context: Context) -> Iterator[Found]:
    for fileids in sorted(folder.glob("etc/*.fileids")):
        texts = {}
        for _, line in context.filled_lines(fileids.with_suffix(".transcription")):
            text, _, name = line.rpartition("(")  # <s> YES </s> (an251-fash-b)
            texts[name.rstrip(")").split("/")[-1]] = _SPHINX_MARKS.sub("", text)
        for source, name in context.filled_lines(fileids):
            text = texts.get(Path(name).name, "")
            clip = Clip(source, name, [text], speaker=Path(name).parent.name, split=split_of(fileids.stem))
            yield _located(clip, [folder / "wav"], context)


# ---- LibriSpeech. Its multilingual kin has one transcripts.txt, and audio/SPEAKER/BOOK/SPEAKER_BOOK_NUMBER.opus


def librispeech_clips(folder: Path, context: Context) -> Iterator[Found]:
    for chapter in sorted(folder.glob("[!.]*.trans.txt")):
        for source, line in context.filled_lines(chapter):
            name, *text = line.split(maxsplit=1)
            yield _located(Clip(source, name, text or [""], speaker=name.split("-")[0]), [folder], context)


def mls_clips(folder: Path, context: Context) -> Iterator[Found]:
    files = folder.glob("audio/*/*/*_*_*.*") if (folder / "transcripts.txt").is_file() else []
    if any(file.name.startswith(f"{file.parent.parent.name}_{file.parent.name}_") for file in files):
        for source, line in context.filled_lines(folder / "transcripts.txt"):
            name, *text = line.split(maxsplit=1)
            home = folder.joinpath("audio", *name.split("_")[:2])
            yield _located(Clip(source, name, text or [""], speaker=name.split("_")[0]), [home], context)
