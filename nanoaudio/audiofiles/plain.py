"""Files that hold one stream and no clock: WAV and its kin, FLAC, a sound Ogg file, and NumPy arrays."""

import re
from typing import Any

import numpy as np
import soundfile

from nanoaudio import SAMPLE_RATE
from nanoaudio.audiofiles.source import Block, Blocks, Source, check_length, check_limits
from nanoaudio.console import InputError

_PCM_MAGIC = (b"RIFF", b"RF64", b"riff", b"fLaC", b"FORM", b"NIST", b".snd", b"caff")
_BLOCK_SAMPLES = 1 << 19
_HEADER_SLACK_SECONDS = 0.1  # recorders count the header as audio, or lose their last buffer
_UNKNOWN_BYTES = 0x7FFF0000  # a declared size from here up means that the writer did not know it
_UNKNOWN_SAMPLES = 2**62
_WRONG_SIZE = re.compile(r"(?:data|SSND|riff|Riff size|Data Size) +: (?P<declared>\d+) \(should be (?P<found>\d+)\)")
_QUICK_FLAC_SAMPLES = 600 * SAMPLE_RATE  # it is held in memory twice

# An Ogg page's header: RFC 3533, section 6.
_OGG_MAX_PAGE_BYTES = 65_307
_OGG_FLAGS = 5
_OGG_END_OF_STREAM = 4
_OGG_SERIAL = slice(14, 18)
_OGG_HEADER_BYTES = 27  # the last of them counts the segments, whose sizes follow


class Unsuited(Exception):
    """libsndfile cannot read all of this file. FFmpeg may, or may say why not."""


def _ogg_is_plain(source: Source) -> bool:
    """Whether it is one stream with a proper end. libsndfile silently cuts others short."""
    tail = source.read(max(0, source.size - _OGG_MAX_PAGE_BYTES), _OGG_MAX_PAGE_BYTES)
    if b"OggS\0" not in tail:
        return False
    page = tail[tail.rindex(b"OggS\0") :]
    n_segments = page[_OGG_HEADER_BYTES - 1] if len(page) >= _OGG_HEADER_BYTES else 0
    body = _OGG_HEADER_BYTES + n_segments
    if len(page) < body + sum(page[_OGG_HEADER_BYTES:body]):
        raise InputError("truncated: it stops within an Ogg page; copy it again")
    if not page[_OGG_FLAGS] & _OGG_END_OF_STREAM:
        source.warnings.append("it has no end mark, so it may have been cut; read as far as it goes")
        return False
    return page[_OGG_SERIAL] == source.head[_OGG_SERIAL]


def suits_soundfile(source: Source) -> bool:
    """libsndfile is the faster reader of most that it reads, but it silently cuts short some MP3s."""
    if source.head.startswith(b"OggS"):
        return _ogg_is_plain(source)
    return source.head.startswith(_PCM_MAGIC)


def _share_present(source: Source, file: soundfile.SoundFile) -> float:
    """How much of the declared audio is there. libsndfile believes the file's size, and only logs the header's."""
    sizes = _WRONG_SIZE.search(file.extra_info)
    if sizes and 0 < int(sizes["declared"]) < _UNKNOWN_BYTES:
        return int(sizes["found"]) / int(sizes["declared"])
    sphere = re.search(rb"sample_count -i ([1-9]\d*)", source.head)
    if sphere:
        return file.frames * file.channels / int(sphere[1])
    return 1


def soundfile_blocks(source: Source, allow_int16: bool) -> Blocks:
    source.file.seek(0)
    with soundfile.SoundFile(source.file.fileno() if source.on_disk else source.file, closefd=False) as file:
        if not 0 < file.frames < _UNKNOWN_SAMPLES:
            raise Unsuited("written to a pipe, so the header has no length")
        seconds = file.frames / file.samplerate
        check_limits(file.samplerate, file.channels, seconds)
        share = _share_present(source, file)
        if 0 < share < 1:
            check_length(source, seconds, seconds / share, _HEADER_SLACK_SECONDS)
        as_stored = (file.subtype, file.channels, file.samplerate) == ("PCM_16", 1, SAMPLE_RATE)
        dtype = "int16" if allow_int16 and as_stored else "float32"
        n_read = 0
        while True:
            samples = file.read(_BLOCK_SAMPLES, dtype=dtype, always_2d=True)
            if not len(samples):
                break
            n_read += len(samples)
            yield Block(samples, file.samplerate)
        if n_read < file.frames:
            raise Unsuited("it stopped at some damage, or stepped over it")


def quick_flac(source: Source) -> np.ndarray | None:
    """A 16 kHz, 16-bit mono clip, as one packet for FFmpeg's decoder, which is the faster. None for anything else."""
    if not source.head.startswith(b"fLaC"):
        return None
    import av

    n_samples = int.from_bytes(source.head[21:26]) % 2**36  # RFC 9639, section 8.2
    rate = int.from_bytes(source.head[18:21]) >> 4
    largest_size = 4 * n_samples + 65_536  # twice its samples, and tags
    if rate != SAMPLE_RATE or not 0 < n_samples <= _QUICK_FLAC_SAMPLES or source.size > largest_size:
        return None
    codec: Any = av.CodecContext.create("flac", "r")
    codec.thread_count = 1
    codec.options = {"err_detect": "crccheck+explode"}
    try:
        frames = codec.decode(av.Packet(source.read(0, source.size)))
    except av.FFmpegError:
        return None
    if not frames or codec.format.name != "s16" or codec.channels != 1:
        return None
    data = b"".join([memoryview(frame.planes[0])[: 2 * frame.samples] for frame in frames])  # planes are padded
    return np.frombuffer(data, np.int16) if len(data) == 2 * n_samples else None


def npy_blocks(source: Source) -> Blocks:
    """MusCaps stores 16 kHz waveforms as NumPy files."""
    source.file.seek(0)
    try:
        if source.on_disk:  # mapping refuses a header that promises more than the file has
            audio = np.load(source.file.name, mmap_mode="r", allow_pickle=False).squeeze()
        else:
            audio = np.load(source.file, allow_pickle=False).squeeze()
        if audio.ndim != 1 or (audio.dtype.kind != "f" and audio.dtype != np.int16):
            raise ValueError(f"{audio.dtype} of shape {audio.shape}")
    except (ValueError, EOFError) as error:
        raise InputError("not a waveform; save one channel of 16 kHz floats, or use WAV") from error
    full_scale = 32768 if audio.dtype == np.int16 else 1
    yield Block(audio.astype(np.float32)[:, None] / full_scale, SAMPLE_RATE)
