"""Who speaks when, from an RTTM file beside a recording, as pyannote and other diarisers write it."""

import re
from pathlib import Path

from nanoaudio.console import InputError
from nanoaudio.corpora.clips import Clip
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import fold
from nanoaudio.corpora.times import seconds

_TURN = re.compile(  # names may have spaces in them, so the two numbers before <NA> tell where the fields lie
    r"""SPEAKER \s+ (?P<file>\S.{0,300}?) \s+ \S+ \s+ (?P<start>[-\d.]\S*) \s+ (?P<duration>[-\d.]\S*)
    \s+ [^\d\s]\S* \s+ \S+ \s+ (?P<speaker>\S.{0,100}?) (?:\s+ (?:<NA>|[\d.]+)){0,2}""",
    re.VERBOSE,
)


def rttm_beside(audio: Path) -> Path | None:
    return next((path for path in (audio.with_suffix(".rttm"), audio.with_suffix(".RTTM")) if path.is_file()), None)


def turns(path: Path, audio: str, context: Context) -> list[Clip]:
    """In order, and with no text. A file that lists several recordings gives those of this one."""
    by_recording: dict[str, list[Clip]] = {}
    for source, line in context.filled_lines(path):
        if line.split()[0] != "SPEAKER":
            continue
        try:
            turn = _TURN.fullmatch(" ".join(line.split()))
            if not turn:
                raise InputError("it is no turn; write SPEAKER FILE 1 START DURATION <NA> <NA> NAME")
            start = seconds(turn["start"], "start")
            end = start + seconds(turn["duration"], "duration")
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        clip = Clip(source, audio, start=start, end=end, speaker=turn["speaker"])
        by_recording.setdefault(fold(turn["file"]), []).append(clip)
    own = next(iter(by_recording.values())) if len(by_recording) == 1 else by_recording.get(fold(path.stem))
    if not own:
        raise InputError(f"{path}: it has no SPEAKER line for {path.stem}; write it again, or move it away")
    return sorted(own, key=lambda clip: clip.start)
