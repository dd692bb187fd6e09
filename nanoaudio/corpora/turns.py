"""Who speaks when, from an RTTM file beside a recording, as pyannote and other diarisers write it."""

from pathlib import Path

from nanoaudio.console import InputError
from nanoaudio.corpora.clips import Clip
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import fold
from nanoaudio.corpora.times import seconds

_SPEAKER_FIELD = 7  # after the type, the file, the channel, the start, the duration and two that are not used


def rttm_beside(audio: Path) -> Path | None:
    return next((path for path in (audio.with_suffix(".rttm"), audio.with_suffix(".RTTM")) if path.is_file()), None)


def turns(path: Path, audio: str, context: Context) -> list[Clip]:
    """In order, and with no text. A file that lists several recordings gives those of this one."""
    by_recording: dict[str, list[Clip]] = {}
    for source, line in context.filled_lines(path):
        fields = line.split()
        if fields[0] != "SPEAKER":
            continue
        try:
            if len(fields) <= _SPEAKER_FIELD:
                raise InputError("too few fields; write SPEAKER FILE 1 START DURATION <NA> <NA> NAME")
            start = seconds(fields[3], "start")
            end = start + seconds(fields[4], "duration")
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        clip = Clip(source, audio, start=start, end=end, speaker=fields[_SPEAKER_FIELD])
        by_recording.setdefault(fold(fields[1]), []).append(clip)
    own = next(iter(by_recording.values())) if len(by_recording) == 1 else by_recording.get(fold(path.stem))
    if not own:
        raise InputError(f"{path}: it has no SPEAKER line for {path.stem}; write it again, or move it away")
    return sorted(own, key=lambda clip: clip.start)
