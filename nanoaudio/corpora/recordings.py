"""Audio files, each with the text that lies beside it if there is any."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from nanoaudio.console import InputError
from nanoaudio.corpora.clips import Clip, Found, Skipped
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import entries, fold, is_audio
from nanoaudio.corpora.plain_text import text_clips
from nanoaudio.corpora.subtitles import SUBTITLES, subtitle_clips

_READERS = {".srt": subtitle_clips, ".vtt": subtitle_clips, ".lab": text_clips, ".txt": text_clips}


def _text_beside(audio: Path, context: Context) -> Path | None:
    for suffix in _READERS:
        for name in (audio.stem, audio.name):
            for match in context.finder.lookalikes(audio.parent, name + suffix):
                return audio.parent / match
    with_language = re.compile(re.escape(fold(audio.stem)) + r"\.[a-z]{2,3}(-\w+)?\.(srt|vtt)")  # talk.en.vtt
    listing = context.finder.listing(audio.parent)
    found = [listing[name][0] for name in listing if name.endswith(SUBTITLES) and with_language.fullmatch(name)]
    if len(found) > 1:
        raise InputError(f"it has subtitles {' and '.join(found)}; keep the spoken language's")
    return audio.parent / found[0] if found else None


def is_recording(path: Path) -> bool:
    return is_audio(path.name)


def recording_clips(audio: Path, context: Context) -> Iterator[Found]:
    text = None
    try:
        text = _text_beside(audio, context)
        if not text:
            yield Clip(str(audio), os.path.abspath(audio))
            return
        owner = context.text_owners.setdefault(text, audio.name)
        if owner != audio.name:
            raise InputError(f"it is the text of {owner}, so {audio.name} is left out; rename them if they differ")
        yield from _READERS[text.suffix.lower()](text, os.path.abspath(audio), context)
    except InputError as error:
        yield Skipped(str(text or audio), str(error))


def folder_clips(folder: Path, context: Context) -> Iterator[Found]:
    for entry in entries(folder):
        if is_audio(entry.name) and entry.suffix != ".npy" and not entry.is_dir():
            yield from recording_clips(entry, context)
