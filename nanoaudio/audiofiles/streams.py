"""Audio as it arrives on a pipe. It is decoded as a file's is, but nothing can be read twice."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nanoaudio.audiofiles import containers
from nanoaudio.audiofiles.mixing import Mixer, resampled
from nanoaudio.audiofiles.source import Block
from nanoaudio.console import InputError, say_or_count

_NO_READING_AHEAD = {"probesize": "32", "analyzeduration": "1", "max_probe_packets": "1"}
_HEADERS = (b"RIFF", b"RF64", b"OggS", b"fLaC", b"ID3")
_HEAD_BYTES = 4


class _Pipe:
    """Hands FFmpeg whatever has arrived, without waiting for more. Ctrl-C ends the stream, so that no word is lost."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.interrupted = False
        self.head = b""
        self.head = self.read(_HEAD_BYTES)

    def read(self, n_bytes: int) -> bytes:
        if self.head:
            head, self.head = self.head, b""
            return head
        try:
            return b"" if self.interrupted else self._stream.read1(n_bytes)
        except KeyboardInterrupt:
            self.interrupted = True
            return b""


def _mono(container: Any) -> Iterator[Block]:
    """The mean of the channels, or the loudest while they cancel each other."""
    track = container.streams.audio[0]
    mixer = Mixer(iter(()), None)
    floats = containers.Floats()
    has_cancelled = False
    for frame in containers.frames(container, track):
        if frame is None:
            say_or_count("warning: standard input has a bad frame; it is passed over")
            continue
        for block in floats.add(frame):
            samples = np.nan_to_num(block.samples, posinf=0, neginf=0)
            mono = mixer.mono(samples)
            if mixer.channels_cancel():
                if not has_cancelled:
                    say_or_count("warning: standard input: its channels cancel each other; only the loudest is read")
                mono, has_cancelled = samples[:, mixer.loudest_channel()], True
            yield Block(mono, block.rate)


def decode_stream(stream: Any, raw_rate: int | None = None) -> Iterator[np.ndarray]:
    """16 kHz mono samples from a binary stream. With `raw_rate` it has no header, and is 16-bit mono at that rate."""
    import av

    pipe = _Pipe(stream)
    if raw_rate and pipe.head.startswith(_HEADERS):
        say_or_count("standard input has a header, which is read in place of --sample-rate")
        raw_rate = None
    options = {"sample_rate": str(raw_rate)} if raw_rate else {"ignore_length": "1"}  # a recorder cannot know it
    try:
        with containers.open_container(pipe, "s16le" if raw_rate else None, _NO_READING_AHEAD | options) as container:
            if not container.streams.audio:
                raise InputError("standard input has no audio track; pipe in sound")
            yield from resampled(_mono(container))
    except (av.FFmpegError, ValueError) as error:
        if not pipe.interrupted:
            raise InputError(
                f"standard input: not a stream of audio ({getattr(error, 'strerror', error)}); pipe in WAV "
                "(ffmpeg -i INPUT -f wav -), or give --sample-rate for raw 16-bit mono samples"
            ) from error
