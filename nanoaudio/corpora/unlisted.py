"""A folder with a list of clips is read through that list. Make sure that it hides nothing in silence."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from nanoaudio.console import InputError, counted, some
from nanoaudio.corpora import tables
from nanoaudio.corpora.clips import Clip, Found, Undecided, clips_of
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import fold


def _letters_by_recording(clips: list[Clip]) -> dict[str, str]:
    """What people say is said in each. Empty for one that nobody has transcribed."""
    texts: dict[str, list[str]] = defaultdict(list)
    for clip in sorted(clips, key=lambda clip: clip.start):
        texts[clip.audio] += [] if clip.model_labelled else clip.texts[:1]
    return {audio: "".join(filter(str.isalnum, fold("".join(said)))) for audio, said in texts.items()}


def check(folder: Path, listed: list[Found], read: list[Path], others: Iterable[Found], context: Context) -> None:
    """`listed` came from the tables `read`, or from a toolkit's files. `others` is what the folder has without them."""
    in_list = _letters_by_recording(clips_of(listed))
    try:
        in_folder = _letters_by_recording(clips_of(others))
    except InputError as error:
        _transcripts_are_hidden(folder, read, f"other transcripts lie there too ({error})", context)
        return

    unlisted = [audio for audio in in_folder if audio not in in_list]
    if unlisted:  # links are followed only now, since that is slow
        real = set(map(os.path.realpath, in_list))
        unlisted = [audio for audio in unlisted if os.path.realpath(audio) not in real]
    contradicted = [audio for audio in in_list if in_folder.get(audio) not in (None, "", in_list[audio])]
    transcribed = [audio for audio in unlisted if in_folder[audio]] + contradicted
    bare = [audio for audio in unlisted if not in_folder[audio]]
    if transcribed:
        _transcripts_are_hidden(folder, read, f"it lacks the text that lies beside {_recordings(transcribed)}", context)
    if bare:
        context.warn(folder, f"not read, since not in {_lists(read)}: {_recordings(bare)}")


def _lists(read: list[Path]) -> str:
    return tables.listed(read) or "its list of clips"


def _recordings(paths: list[str]) -> str:
    names = some(list(map(os.path.basename, paths)), 3)
    return f"{counted(len(paths), 'recording')} ({names})"


def _transcripts_are_hidden(folder: Path, read: list[Path], cause: str, context: Context) -> None:
    """A corpus's own index may leave things out on purpose. Any other table may be just notes."""
    if not read or any(map(tables.is_index, read)) or not context.wants_text:
        fix = "to read the rest, move that away"
        context.warn(folder, f"only {_lists(read)} was read, and {cause}; {fix}")
        return
    raise Undecided(
        f"{folder}: {tables.listed(read)} lists clips, but {cause}; "
        f"move the table away to read the transcripts, or give {read[0]} as the source to read it alone"
    )
