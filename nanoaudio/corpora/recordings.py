"""Recordings, each with the transcript that lies beside it or links to it, if there is one."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from urllib.parse import unquote

from nanoaudio.console import InputError
from nanoaudio.corpora import elan, tables, transcripts
from nanoaudio.corpora.clips import Author, Clip, Found, Skipped, Undecided, author_of
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import entries, fold, is_audio
from nanoaudio.corpora.subtitles import SUBTITLES
from nanoaudio.corpora.table_files import TABLES, is_table
from nanoaudio.corpora.transcripts import PLAIN, TIERED
from nanoaudio.textfiles.lines import suffix_of, unpacked

_PREFERENCE = (*TIERED, *SUBTITLES, *PLAIN, *TABLES)
_LANGUAGE = re.compile(r"\.[a-z]{2,3}(-\w+)?$")  # talk.en.vtt


@lru_cache(maxsize=1)  # a shell pattern gives thousands of files from one folder
def _texts_by_name(folder: Path, context: Context) -> dict[str, list[Path]]:
    """A folder's transcripts, by the name of the recording that each would belong to."""
    texts = defaultdict(list)
    for file in entries(folder):
        is_wanted = suffix_of(file) in _PREFERENCE and (context.wants_text or suffix_of(file) not in TIERED)
        if is_wanted and file not in context.tables and os.path.isfile(file):
            stem = fold(unpacked(file).stem)
            texts[_LANGUAGE.sub("", stem) if suffix_of(file) in SUBTITLES else stem].append(file)
            if suffix_of(file) in SUBTITLES and _LANGUAGE.search(stem):
                texts[stem].append(file)
    return texts


def _texts_of(audio: Path, folder: Path, context: Context) -> list[Path]:
    """Those in a folder that are named after it. Subtitles in a language count only if there is no other transcript."""
    names = fold(audio.stem), fold(audio.name)
    texts = [text for name in names for text in _texts_by_name(folder, context)[name]]
    named = [text for text in texts if fold(unpacked(text).stem) in names]
    return list(dict.fromkeys(named if any(map(transcripts.is_transcript, named)) else texts))


@contextmanager
def _about(path: Path) -> Iterator[None]:
    """An error within it names the file, once."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {str(error).removeprefix(f'{path}: ')}") from error


def recording_of(path: Path, context: Context) -> str:
    """The audio that a transcript links to, or else the one that is named like it."""
    with _about(path):
        links = elan.linked_media(path, context) if path.suffix.lower() == ".eaf" else []
    for link in filter(os.path.isfile, links):
        return os.path.abspath(link)
    without_language = path.with_stem(_LANGUAGE.sub("", path.stem) or path.stem)
    for text in [path, without_language] if suffix_of(path) in SUBTITLES else [path]:
        if audio := context.finder.audio_near(text):
            return audio
    wanted = unquote(os.path.basename(links[0])) if links else f"{path.stem}.wav"
    raise InputError(f"{path}: found no recording for it; put {wanted}, or the like, beside it")


def read_transcript(path: Path, audio: str, context: Context) -> list[Found]:
    """Of any kind, for a recording that is known. Nothing, if it is a table about something else."""
    with _about(path):
        if is_table(path) or (suffix_of(path) in PLAIN and tables.looks_like_a_table(path, context)):
            found = tables.clips_beside(path, audio, context)
            if found or is_table(path):
                return found
            fix = "name its columns with --text-column, --start-column and --end-column"
            raise Undecided(f"it is a table, and not a text; {fix}")
        return transcripts.read(path, audio, context)


def transcribed(audio: Path, texts: list[Path], context: Context) -> list[Found]:
    """The clips from the best of a recording's transcripts, or else the bare recording. A person's beats any draft."""
    languages = {text.stem: text.name for text in texts if suffix_of(text) in SUBTITLES}
    if len(languages) > 1 and fold(audio.stem) not in map(fold, languages):
        return [Skipped(str(audio), f"it has subtitles {' and '.join(languages.values())}; keep the spoken language's")]
    readings: dict[Path, list[Found]] = {}
    for text in sorted(texts, key=lambda text: _PREFERENCE.index(suffix_of(text))):
        readings[text] = transcripts.or_skipped(read_transcript, text, os.path.abspath(audio), context)
        if readings[text] and author_of(readings[text]) == Author.PERSON:
            break
    best = min(filter(readings.get, readings), key=lambda text: author_of(readings[text]), default=None)
    if not best:
        return [Clip(str(audio), os.path.abspath(audio))]
    for other in texts:
        if other != best and suffix_of(other) != ".json" and readings.get(other) != []:  # downloads come with one
            context.warn(other, f"not read, since its recording has another transcript, a {suffix_of(best)} file")
    context.used.update(texts)
    is_own_work = all(item.author == Author.PERSON for item in readings[best])
    if is_own_work and (rival := context.transcript_of.setdefault(os.path.abspath(audio), best)) != best:
        raise Undecided(f"{rival} and {best} both transcribe {audio.name}; give only one of their folders")
    return readings[best]


def folder_clips(folder: Path, context: Context) -> Iterator[Found]:
    files = [entry for entry in entries(folder) if not os.path.isdir(entry)]
    linked = defaultdict(list)  # ELAN and Praat files by their recordings, which may lie elsewhere
    for text in sorted(files, key=lambda file: len(file.name)):  # talk.eaf comes before "talk copy.eaf"
        if text.suffix.lower() in TIERED and context.wants_text:
            try:
                linked[Path(recording_of(text, context))].append(text)
            except (InputError, OSError) as error:
                yield Skipped(str(text), InputError(error))

    done = {fold(audio.stem) for audio in linked if audio.parent == Path(os.path.abspath(folder))}
    others = [file for file in files if is_audio(file.name) and file.suffix != ".npy" and fold(file.stem) not in done]
    owners: dict[Path, str] = {}
    for audio in [*linked, *others]:
        texts = [text for text in _texts_of(audio, folder, context) if suffix_of(text) not in TIERED]
        shared = [text for text in texts if owners.setdefault(text, audio.name) != audio.name and text in context.used]
        if shared and audio not in linked:
            fix = f"so {audio.name} is left out; rename them if they differ"
            yield Skipped(str(shared[0]), f"it is the text of {owners[shared[0]]}, {fix}")
        else:
            yield from transcribed(audio, linked.get(audio, []) + texts, context)


def is_timed_transcript(path: Path) -> bool:
    return path.suffix.lower() in TIERED + SUBTITLES


def file_clips(path: Path, context: Context) -> list[Found]:
    """Of a recording, a transcript or a table that is given by its name."""
    if is_audio(path.name):
        return transcribed(path, _texts_of(path, path.parent, context), context)
    if is_timed_transcript(path) or (path.suffix.lower() in PLAIN and context.finder.audio_named(path)):
        return read_transcript(path, recording_of(path, context), context)
    return tables.table_clips(path, context)
