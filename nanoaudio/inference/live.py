"""Audio as it arrives on a pipe, cut into utterances at its pauses. Only the utterance under way is held."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from nanoaudio.audiofiles import SAMPLE_RATE
from nanoaudio.console import InputError

# As for files, playlists are left out: they make FFmpeg open other files and URLs.
_STREAMS = "wav,w64,au,caf,aiff,flac,ogg,mp3,aac,matroska,mpegts,flv"
_NO_READING_AHEAD = {"probesize": "32", "analyzeduration": "1", "max_probe_packets": "1"}
_STEP = SAMPLE_RATE // 10  # loudness is measured in tenths of a second, which are the unit below
_PAUSE_STEPS = 5
_MARGIN_STEPS = 2  # of a pause, kept on either side of an utterance
_FLOOR_STEPS = 50  # the room's noise is the quietest of these last ones
_ABOVE_FLOOR_DB = 6  # speech is at least this far above the room's noise,
_BELOW_PEAK_DB = 30  # and no further than this below the loudest moment of its utterance


class Utterance(NamedTuple):
    start: float  # seconds since the stream began
    audio: np.ndarray


class _Pipe:
    """Hands FFmpeg whatever has arrived, without waiting for more. Ctrl-C ends the stream, so that no word is lost."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.interrupted = False

    def read(self, n_bytes: int) -> bytes:
        try:
            return b"" if self.interrupted else self._stream.read1(n_bytes)
        except KeyboardInterrupt:
            self.interrupted = True
            return b""


def decode_stream(stream: Any, raw_rate: int | None = None) -> Iterator[np.ndarray]:
    """16 kHz mono samples from a binary stream. With `raw_rate` it has no header, and is 16-bit mono at that rate."""
    import av

    options = dict(_NO_READING_AHEAD)
    if raw_rate:
        options["sample_rate"] = str(raw_rate)
    else:
        options |= {"format_whitelist": _STREAMS, "ignore_length": "1"}  # a recorder cannot know its WAV's length
    pipe: Any = _Pipe(stream)
    to_mono = av.AudioResampler("flt", "mono", SAMPLE_RATE)
    try:
        with av.open(pipe, "r", format="s16le" if raw_rate else None, options=options) as container:
            if not container.streams.audio:
                raise InputError("standard input has no audio track; pipe in sound")
            for frame in chain(container.decode(audio=0), [None]):
                for block in to_mono.resample(frame):
                    yield np.nan_to_num(block.to_ndarray()[0], posinf=0, neginf=0)
    except (av.FFmpegError, ValueError) as error:
        if not pipe.interrupted:
            raise InputError(
                f"standard input: not a stream of audio ({getattr(error, 'strerror', error)}); pipe in WAV "
                "(ffmpeg -i INPUT -f wav -), or give --sample-rate for raw 16-bit mono samples"
            ) from error


def _steps(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The same samples, a step at a time. The last may be shorter."""
    waiting = np.zeros(0, np.float32)
    for block in blocks:
        waiting = np.concatenate([waiting, block])
        while len(waiting) >= _STEP:
            yield waiting[:_STEP]
            waiting = waiting[_STEP:]
    if len(waiting) > 1:
        yield waiting


def _decibels(audio: np.ndarray) -> float:
    """Of the differences between samples, in which rumble and hum count for little."""
    return float(10 * np.log10(np.diff(audio).var() + 1e-12))


def utterances(blocks: Iterable[np.ndarray], max_samples: int) -> Iterator[Utterance]:
    """Yield each utterance half a second into the pause after it. One with no pause is cut where it is quietest."""
    steps: list[np.ndarray] = []  # since the last cut
    levels: list[float] = []
    recent: deque[float] = deque(maxlen=_FLOOR_STEPS)
    n_done = 0  # steps before those
    max_steps = max(2 * _PAUSE_STEPS, max_samples // _STEP)

    def has_speech() -> bool:
        return bool(levels) and max(levels) > min(recent) + _ABOVE_FLOOR_DB

    for step in _steps(blocks):
        steps.append(step)
        levels.append(_decibels(step))
        recent.append(levels[-1])
        quiet = max(min(recent) + _ABOVE_FLOOR_DB, max(levels) - _BELOW_PEAK_DB)
        if len(levels) >= _PAUSE_STEPS and max(levels[-_PAUSE_STEPS:]) <= quiet:
            cut = len(steps) - _PAUSE_STEPS + _MARGIN_STEPS
        elif len(steps) >= max_steps:
            cut = max_steps // 2 + int(np.argmin(levels[max_steps // 2 :]))
        else:
            continue
        if has_speech():
            yield Utterance(n_done * _STEP / SAMPLE_RATE, np.concatenate(steps[:cut]))
        n_done += cut
        del steps[:cut], levels[:cut]
    if has_speech():
        yield Utterance(n_done * _STEP / SAMPLE_RATE, np.concatenate(steps))
