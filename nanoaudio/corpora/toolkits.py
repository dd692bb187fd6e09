"""Folders as Kaldi, Sphinx, LibriSpeech and Multilingual LibriSpeech lay them out."""

import re
from collections.abc import Iterator
from pathlib import Path

from nanoaudio.console import InputError
from nanoaudio.corpora import fitting
from nanoaudio.corpora.clips import Clip, Found, Skipped
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.splits import split_of
from nanoaudio.corpora.times import seconds, span

_SPHINX_MARKS = re.compile(r"</?s>|\(\d\)")  # its syntax for a sentence's ends, and for pronunciations


def located(clip: Clip, folders: list[Path], context: Context) -> Found:
    """The clip with the real path of its audio, or why there is none."""
    try:
        clip.audio = context.finder.audio(clip.audio, folders)
    except InputError as error:
        return Skipped(clip.source, error, clip.split)
    return clip


# ---- Kaldi: https://kaldi-asr.org/doc/data_prep.html


def _kaldi_file(path: Path, context: Context) -> dict[str, str]:
    found: dict[str, str] = {}
    for source, line in context.filled_lines(path) if path.is_file() else []:
        key, *value = line.split(maxsplit=1)
        if key in found:
            raise InputError(f"{source}: {key} is listed twice; keep one")
        found[key] = "".join(value)
    return found


def kaldi_clips(folder: Path, context: Context) -> Iterator[Found]:
    files = ("wav.scp", "text", "utt2spk", "segments")
    recordings, texts, speakers, segments = (_kaldi_file(folder / name, context) for name in files)
    listing = folder / ("segments" if segments else "wav.scp")
    segments = segments or {key: f"{key} 0 -1" for key in recordings}
    for key in sorted(texts.keys() - segments.keys()):
        yield Skipped(f"{folder / 'text'}:{key}", f"it is not in {listing.name}; add it")

    clips, channels = [], []
    for key, segment in segments.items():
        recording, start, end, channel, *_ = [*segment.split(), "", "", "", ""]
        source, name = f"{listing}:{key}", recordings.get(recording, "")
        try:
            if not name or name.endswith("|"):
                raise InputError(f"wav.scp must give the path of {recording}, for commands are never run; add that")
            first, last = (seconds(start, "start"), None) if re.fullmatch(r"-1(\.0*)?", end) else span(start, end)
            audio = context.finder.audio(name, [folder, *folder.absolute().parents[:2]])  # recipes run two levels up
            clips.append(Clip(source, audio, [texts.get(key, "")] if texts else [], first, last, speakers.get(key, "")))
            channels.append(channel)
        except InputError as error:
            yield Skipped(source, error)
    fitting.set_channels(clips, channels, context)
    yield from clips


# ---- Sphinx, in which AN4 is published


def sphinx_clips(folder: Path, context: Context) -> Iterator[Found]:
    for fileids in sorted(folder.glob("etc/*.fileids")):
        texts = {}
        for _, line in context.filled_lines(fileids.with_suffix(".transcription")):
            text, _, name = line.rpartition("(")  # <s> YES </s> (an251-fash-b)
            texts[name.rstrip(")").split("/")[-1]] = text
        for source, name in context.filled_lines(fileids):
            text = texts.get(Path(name).name, "")
            clip = Clip(source, name, [text], speaker=Path(name).parent.name, split=split_of(fileids.stem))
            context.rewrite("markup", clip, _SPHINX_MARKS.sub("", text))
            yield located(clip, [folder / "wav"], context)


# ---- LibriSpeech. Its multilingual kin has one transcripts.txt, and audio/SPEAKER/BOOK/SPEAKER_BOOK_NUMBER.opus


def librispeech_clips(folder: Path, context: Context) -> Iterator[Found]:
    for chapter in sorted(folder.glob("[!.]*.trans.txt")):
        for source, line in context.filled_lines(chapter):
            name, *text = line.split(maxsplit=1)
            yield located(Clip(source, name, text or [""], speaker=name.split("-")[0]), [folder], context)


def is_mls(folder: Path) -> bool:
    files = folder.glob("audio/*/*/*_*_*.*") if (folder / "transcripts.txt").is_file() else []
    return any(file.name.startswith(f"{file.parent.parent.name}_{file.parent.name}_") for file in files)


def mls_clips(folder: Path, context: Context) -> Iterator[Found]:
    for source, line in context.filled_lines(folder / "transcripts.txt"):
        name, *text = line.split(maxsplit=1)
        home = folder.joinpath("audio", *name.split("_")[:2])
        yield located(Clip(source, name, text or [""], speaker=name.split("_")[0]), [home], context)
