"""Files that the walk through a folder has not used. No transcript is passed over in silence."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from nanoaudio.console import InputError, counted, some
from nanoaudio.corpora import recordings, tables
from nanoaudio.corpora.clips import Found, Undecided, clips_of
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import files_under, fold, is_audio
from nanoaudio.corpora.subtitles import SUBTITLES
from nanoaudio.corpora.transcripts import PLAIN, is_transcript

_PAPERWORK = re.compile(
    r"^(read.?me|licen[cs]e|copy(ing|right)|notice|changelog|citation|credits|md5|sha\d)"
    r"|\.(pfsx?|rttm|py|sh|log|ini|m3u8?|cue|[ic]mdi|md5|sha\d+|bak|00\d|pdf|zip|npz|pt)$",
    re.IGNORECASE,
)
_WITH_ZEROS = (b"\xff\xfe", b"\xfe\xff", b"PK", b"\xd0\xcf", b"\x1f\x8b")  # UTF-16, Word, Excel and gzip


def _is_unused_text(path: Path, context: Context) -> bool:
    is_known = path in context.used or path in context.tables or is_audio(path.name) or _PAPERWORK.search(path.name)
    if is_known or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        head = file.read(1000)
    if path.suffix.lower() == ".json":  # downloads come with one
        return bool(re.search(rb'(?i)"(text|transcript|sentence)', head))
    return head.startswith(_WITH_ZEROS) or (head != b"" and 0 not in head)


def _unused(files: Iterable[Path], context: Context) -> list[Path]:
    return [file for file in files if _is_unused_text(file, context)]


def _name(path: str | Path) -> str:
    return fold(Path(path).stem)


def texts_elsewhere(folder: Path, found: list[Found], context: Context) -> list[Found]:
    """Give each unlabelled recording the one text file of its name in the tree, as txt/a.txt is to wav/a.wav."""
    unlabelled = [clip for clip in clips_of(found) if not clip.texts and clip.end is None]
    texts = defaultdict(list)
    for text in _unused(files_under(folder), context) if unlabelled and context.wants_text else []:
        texts[_name(text)].append(text)
    n_namesakes = Counter(map(_name, {clip.audio for clip in clips_of(found)}))
    more: list[Found] = []
    for clip in unlabelled:
        own = texts[_name(clip.audio)]
        if len(own) == n_namesakes[_name(clip.audio)] == 1 and own[0].suffix.lower() in PLAIN + SUBTITLES:
            read = recordings.transcribed(Path(clip.audio), own, context)
            tokens = [token for part in clips_of(read) for token in "".join(part.texts).split()]
            has_words = 2 * sum(any(map(str.isalpha, token)) for token in tokens) > len(tokens)  # and not measurements
            if has_words and context.applies("texts-elsewhere", clip.source, "no text", str(own[0]), is_text=False):
                more += [replace(item, split=clip.split) for item in read]
            else:
                context.used.discard(own[0])
    return more


def check_texts(folder: Path, context: Context) -> None:
    """Stop if some recordings have no text, and some text has no recording."""
    clips = [clip for clip in context.clips if clip.given_as == str(folder)]
    unlabelled = sorted({clip.audio for clip in clips if not clip.texts})
    names = set(map(_name, unlabelled))
    labelled = {_name(clip.audio) for clip in clips} - names
    files = [file for file in files_under(folder) if _name(file) not in labelled]
    if not unlabelled or not context.is_on("files-check"):
        for file in _unused(filter(recordings.is_timed_transcript, files), context):
            context.warn(file, "not read, since no recording has its name")
    elif texts := _unused(files, context):
        texts.sort(key=lambda text: _name(text) in names)
        one_of_each_kind = {(text.parent, text.suffix): str(text) for text in texts}
        raise InputError(
            f"{folder}: found no text for {_recordings(unlabelled)}, and yet it holds unused files such as "
            f"{some(sorted(one_of_each_kind.values()))}; put NAME.txt beside each recording, or give a table as the "
            f"source, or {tables.HOW_TO_MAKE}. To ignore them, give --kind audio or --without files-check"
        )


def _recordings(paths: list[str]) -> str:
    return f"{counted(len(paths), 'recording')} ({some(list(map(os.path.basename, paths)), 3)})"


def check_list(folder: Path, found: list[Found], read: list[Path], context: Context) -> None:
    """For a folder that is read through a list. A corpus's own index may leave things out on purpose."""
    files = files_under(folder)
    audio = [os.path.abspath(file) for file in files if is_audio(file.name)]
    listed = {clip.audio for clip in clips_of(found)}
    lists = tables.listed(read) or "its list of clips"
    names = set(map(_name, audio))
    texts = _unused(filter(is_transcript, files), context)
    texts = [text for text in texts if _name(text) in names or text.suffix.lower() not in PLAIN]
    texts = [text for text in texts if not context.ledger_of(text.parent).is_unedited(text)]
    if texts and context.wants_text:
        cause = f"other transcripts lie there too, such as {texts[0]}"
        if read and not any(map(tables.is_index, read)):
            fix = f"move the table away to read the transcripts, or give {read[0]} as the source to read it alone"
            raise Undecided(f"{folder}: {lists} lists clips, but {cause}; {fix}")
        context.warn(folder, f"only {lists} was read, and {cause}; to read those, move that away")
    if unlisted := [path for path in audio if path not in listed]:
        real = set(map(os.path.realpath, listed))  # links are followed only now, since that is slow
        if unlisted := [path for path in unlisted if os.path.realpath(path) not in real]:
            context.warn(folder, f"not read, since not in {lists}: {_recordings(unlisted)}")
