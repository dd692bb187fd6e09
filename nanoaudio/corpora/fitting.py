"""What only the recordings themselves can settle: the unit of whole-number times, and how channels are counted."""

import os
from collections.abc import Callable
from functools import cache
from statistics import median
from typing import NamedTuple

import soundfile

from nanoaudio import SAMPLE_RATE, audiofiles
from nanoaudio.console import InputError
from nanoaudio.corpora.clips import Clip, Undecided
from nanoaudio.corpora.context import Context

_LONGEST_SENTENCE = 100  # seconds; whole-number clips that are usually longer suggest a finer unit
_SLACK_SECONDS = 1
_LEAST_COVERED = 0.2  # times that fit in a recording's first fifth may well be in some coarser unit
_SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_MIXED = ("", "mono", "stereo", "both", "all", "mix", "-1")


class _Header(NamedTuple):
    rate: int = 0
    channels: int = 0
    seconds: float = 0


def _header(audio: str) -> _Header:
    """What libsndfile knows of a file without decoding it."""
    try:
        with soundfile.SoundFile(os.fsencode(audio)) as file:
            return _Header(file.samplerate, file.channels, file.frames / file.samplerate)
    except (RuntimeError, TypeError):
        return _Header()


def duration(audio: str) -> float:
    try:
        return _header(audio).seconds or len(audiofiles.read_audio(audio)) / SAMPLE_RATE
    except InputError:  # it will be named when it is decoded
        return 0


def _sample_rate(audio: str) -> int:
    rate = _header(audio).rate
    if not rate:
        raise Undecided(f"{audio}: its times count samples, and its sample rate cannot be read; write seconds")
    return rate


def rescale(clips: list[Clip], per_second: Callable[[str], float] = _sample_rate) -> None:
    per_second = cache(per_second)
    for clip in clips:
        clip.start /= per_second(clip.audio)
        clip.end = clip.end and clip.end / per_second(clip.audio)


def fit_units(clips: list[Clip], context: Context) -> None:
    """Whisper writes milliseconds and SpeechBrain samples, and neither says so. Take the unit that fits the audio."""
    lengths = [clip.end - clip.start for clip in clips if clip.end]
    are_whole = not any(clip.start % 1 or (clip.end or 0) % 1 or clip.maybe_cut for clip in clips)
    if not are_whole or not lengths or median(lengths) <= _LONGEST_SENTENCE:
        return
    last = max(clips, key=lambda clip: clip.end or 0)
    end, seconds = last.end or 0, duration(last.audio)
    rates = {"seconds": 1, "milliseconds": 1000, "samples": _header(last.audio).rate or SAMPLE_RATE}
    unit = next((unit for unit, rate in rates.items() if end / rate <= seconds + _SLACK_SECONDS), "seconds")
    covers = end / rates[unit] >= _LEAST_COVERED * seconds
    if covers and context.applies("time-units", last.source, f"{end:.0f} seconds", f"{end:.0f} {unit}", is_text=False):
        rescale(clips, _sample_rate if unit == "samples" else lambda _: 1000)


def set_channels(clips: list[Clip], names: list[str], context: Context, from_zero: bool = False) -> None:
    """Give each clip the channel that is named for it: 0, 1, ... or 1, 2, ... or A and B, or left and right."""
    names = [name.lower().removesuffix(".0") for name in names]
    numbers = {name: int(name) for name in names if name.isdecimal() and len(name) <= 2}
    if unknown := set(names).difference(numbers, _SIDES, _MIXED):
        return context.warn(clips[0].source, f"{min(unknown)!r} is no audio channel, so all are mixed; write 0 or 1")
    n_channels = cache(lambda audio: _header(audio).channels or 2)
    named = [(clip, name) for clip, name in zip(clips, names, strict=True) if name and n_channels(clip.audio) > 1]
    may_be_from_one = not from_zero and "0" not in numbers
    must_be = may_be_from_one and any(numbers.get(name) == n_channels(clip.audio) for clip, name in named)
    is_from_one = must_be and context.applies("channels-from-one", clips[0].source, "1", "0", is_text=False)
    if named and set(numbers) == {"1"} and not from_zero:
        context.warn(clips[0].source, "channels are counted from 0, so 1 is the second; or write left and right")
    for clip, name in named:
        clip.channel = numbers[name] - is_from_one if name in numbers else _SIDES.get(name)
