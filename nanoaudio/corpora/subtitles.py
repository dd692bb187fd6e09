"""SRT and WebVTT: each cue is a clip."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

from nanoaudio.console import InputError
from nanoaudio.corpora.clips import Clip, Found, Skipped
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.times import seconds

SUBTITLES = (".srt", ".vtt")
_WORD_TIME = re.compile(r"<\d\d:[\d:.]+><c>")
_NOT_SPEECH = re.compile(r"<[^>]*>|\{\\[^}]*\}|\[[^]]*\]")  # tags, [applause]


def subtitle_clips(path: Path, audio: str, context: Context) -> Iterator[Found]:
    lines = context.read_lines(path)
    rolling = any(_WORD_TIME.search(line) for line in lines)  # YouTube repeats the line before
    if not rolling:
        lines = [line.strip() for line in lines]
    cues = [index for index, line in enumerate(lines) if "-->" in line]
    if not cues:
        raise InputError("it has no cues; export the subtitles again")
    for index, following in zip(cues, [*cues[1:], len(lines)], strict=True):
        body = lines[index + 1 : following]
        if "" in body:
            body = body[: body.index("")]
        elif body and body[-1].isdigit():
            body.pop()
        if rolling:
            body = [line for line in body[1:] if line.strip()]
            if not body:
                continue
        source = f"{path}:{index + 1}"
        text = html.unescape(_NOT_SPEECH.sub("", " ".join(body)))
        start, _, rest = lines[index].partition("-->")
        end = "".join(rest.split()[:1])
        try:
            yield Clip(source, audio, [text], seconds(start.strip(), "start"), seconds(end, "end"))
        except InputError as error:
            yield Skipped(source, str(error))
