"""The kinds of file that transcribe one recording."""

from collections.abc import Callable, Iterable
from pathlib import Path

from nanoaudio.console import InputError
from nanoaudio.corpora import drafts
from nanoaudio.corpora.clips import Author, Found, Skipped, Undecided
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.elan import eaf_clips
from nanoaudio.corpora.plain_text import text_clips
from nanoaudio.corpora.praat import textgrid_clips
from nanoaudio.corpora.subtitles import SUBTITLES, subtitle_clips

Reader = Callable[[Path, str, Context], Iterable[Found]]  # takes the file, and the absolute path of its audio

TIERED = (".eaf", ".textgrid")
PLAIN = (".lab", ".txt")
READERS: dict[str, Reader] = {  # by suffix, in order of preference
    ".eaf": eaf_clips,
    ".textgrid": textgrid_clips,
    **dict.fromkeys(SUBTITLES, subtitle_clips),
    **dict.fromkeys(PLAIN, text_clips),
}
_SIGNS: dict[bytes, Reader] = {
    b"<ANNOTATION_DOCUMENT": eaf_clips,
    b'"ooTextFile': textgrid_clips,
    b"[Script Info]": subtitle_clips,
    b"WEBVTT": subtitle_clips,
}
_HEAD_BYTES = 1000


def is_transcript(path: Path) -> bool:
    return path.suffix.lower() in READERS


def _reader_for(path: Path) -> Reader:
    """A file is what it holds, whatever its suffix."""
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES).replace(b"\0", b"")  # in UTF-16 too
    known = (reader for sign, reader in _SIGNS.items() if sign in head)
    return next(known, READERS.get(path.suffix.lower(), text_clips))


def read(path: Path, audio: str, context: Context) -> list[Found]:
    context.used.add(path)
    found = list(_reader_for(path)(path, audio, context))
    if all(item.author == Author.PERSON for item in found):  # it holds no mark
        author = drafts.author_by_ledger(path, context.ledger_of(path.parent))
        for item in found:
            item.author = author
    return found


def or_skipped(reader: Reader, path: Path, audio: str, context: Context) -> list[Found]:
    """One of many files. Its fault stops the command only if the user has a choice to make."""
    try:
        return list(reader(path, audio, context))
    except Undecided:
        raise
    except InputError as error:
        return [Skipped(str(path), error)]
    except OSError as error:
        return [Skipped(str(path), f"{error.strerror}; check the path and its permissions")]
