"""Choose a decoder by a file's content, and say by name what is wrong with one that none can read."""

import io
import re
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile

from nanoaudio.audiofiles import containers, plain
from nanoaudio.audiofiles.mixing import Mixer
from nanoaudio.audiofiles.source import Source
from nanoaudio.console import InputError, OutOfMemory, is_out_of_memory, say_or_count

SUFFIXES = frozenset(
    """.wav .wave .flac .mp3 .ogg .oga .opus .m4a .m4b .aac .mp4 .mov .mkv .mka .webm .avi .wma .amr .3gp .aif .aiff
    .aifc .au .caf .sph .w64 .rf64 .wv .npy .m4v .mpg .mpeg .ts .mts .m2ts .wmv .flv .ac3""".split()
)
_STAND_INS = {  # how each begins
    rb"\Z": "the file is empty; copy it again",
    rb"version .*\soid sha256:": "a Git LFS pointer, not the audio; run git lfs pull",
    rb"[./]*(git/)?annex/objects/": "a git-annex pointer, not the audio; run git annex get",
    rb"(?i)\s*<(!doctype html|html)": "a web page, not audio; download it again",
}


class Decoded(NamedTuple):
    samples: np.ndarray
    warnings: list[str]  # each names the file


def _mix(source: Source, channel: int | None, allow_int16: bool) -> Mixer:
    source.warnings.clear()
    if source.head.startswith(b"\x93NUMPY"):
        return Mixer(plain.npy_blocks(source), channel)
    if plain.suits_soundfile(source):
        try:
            return Mixer(plain.soundfile_blocks(source, allow_int16), channel)
        except (soundfile.SoundFileError, plain.Unsuited, ValueError):
            pass
    return Mixer(containers.ffmpeg_blocks(source), channel)


def _samples(source: Source, channel: int | None, allow_int16: bool) -> np.ndarray:
    for start, message in _STAND_INS.items():
        if re.match(start, source.head, re.DOTALL):
            raise InputError(message)
    quick = plain.quick_flac(source) if allow_int16 and not channel else None
    if quick is not None:
        return quick
    mixer = _mix(source, channel, allow_int16)
    if mixer.channels_cancel():
        loudest = mixer.loudest_channel()
        del mixer  # its audio may be gigabytes
        mixer = _mix(source, loudest, allow_int16)
        source.warnings.append("its channels cancel each other, so one is inverted; only the loudest is read")
    if channel and mixer.was_mono:
        source.warnings.append(f"channel {channel} is asked for, and it has only one; that one is read")
    return mixer.audio


def _within_full_scale(audio: np.ndarray) -> np.ndarray:
    if audio.dtype == np.int16:
        return audio
    peak = np.maximum(audio.max(initial=0), -audio.min(initial=0))
    if not np.isfinite(peak):
        raise InputError("it holds NaN or infinite samples; export it again")
    if peak > 1:
        audio /= peak
    return audio


def _open(path: Path, content: bytes | None) -> BinaryIO:
    if content is not None:
        return io.BytesIO(content)
    if not path.is_file():
        raise InputError("no such file; check the path")
    return open(path, "rb", buffering=0)  # libsndfile shares the descriptor, and so its position


def decode(
    path: str | Path, channel: int | None = None, content: bytes | None = None, allow_int16: bool = False
) -> Decoded:
    """One channel of a file, counted from 0, or the mean of all. Given its `content`, `path` is only a name.

    With `allow_int16`, a file that is already as a blob stores it may come back as it is.
    """
    try:
        with _open(Path(path), content) as file:
            source = Source(file)
            audio = _within_full_scale(_samples(source, channel, allow_int16))
    except (InputError, OSError, MemoryError) as error:
        if is_out_of_memory(error):
            raise OutOfMemory(f"{path}: not enough memory to decode it, at 230 MB an hour; split it") from None
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    return Decoded(audio, [f"{path}: {warning}" for warning in source.warnings])


def read_audio(path: str | Path, channel: int | None = None, content: bytes | None = None) -> np.ndarray:
    """The whole file as float32 samples in [-1, 1]: mono, 16 kHz. The content decides the format, not the name."""
    samples, warnings = decode(path, channel, content)
    for warning in warnings:
        say_or_count(f"warning: {warning}")
    return samples
