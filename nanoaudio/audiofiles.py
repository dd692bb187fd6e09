"""Decode any audio or video file to 16 kHz mono. Preprocessing and inference both read through here."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr

from nanoaudio.console import InputError

SAMPLE_RATE = 16_000
MAX_HOURS, MAX_CHANNELS, MIN_RATE, MAX_RATE = 24, 64, 1_000, 768_000
SUFFIXES = frozenset(
    """.wav .wave .flac .mp3 .ogg .oga .opus .m4a .m4b .aac .mp4 .mov .mkv .mka .webm .avi .wma .amr .3gp .aif .aiff
    .aifc .au .caf .sph .w64 .rf64 .wv .npy""".split()
)
# Playlists (hls, concat) are left out on purpose: they make FFmpeg open other files and URLs.
_CONTAINERS = "wav,w64,flac,mp3,ogg,mov,aac,matroska,avi,asf,amr,aiff,au,caf,nistsphere,wv,ac3,mpeg,mpegts,flv"
_PCM_MAGIC = (b"RIFF", b"RF64", b"riff", b"fLaC", b"FORM", b"NIST", b".snd", b"caff")
_Blocks = Iterator[tuple[np.ndarray, int]]  # (samples, channels), and their rate


def _check(rate: int, channels: int, seconds: float) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise InputError(f"a sample rate of {rate} Hz is outside {MIN_RATE} to {MAX_RATE}; resample it")
    if channels > MAX_CHANNELS:
        raise InputError(f"{channels} channels are more than {MAX_CHANNELS}; mix them down")
    if seconds > MAX_HOURS * 3600:
        raise InputError(f"longer than {MAX_HOURS} hours; split it")


def _truncated(found: float, declared: float) -> InputError:
    return InputError(f"truncated: it holds {found / declared:.0%} of what its header declares; copy it again")


def _short_flac(path: Path, n_samples: int) -> np.ndarray | None:
    """A mono 16-bit clip, as one packet for FFmpeg's decoder, which is the faster. None if anything is amiss."""
    import av

    if n_samples > 600 * SAMPLE_RATE or path.stat().st_size > 4 * n_samples + 65_536:
        return None
    codec: Any = av.CodecContext.create("flac", "r")
    codec.thread_count, codec.options = 1, {"err_detect": "crccheck+explode"}
    try:
        frames = codec.decode(av.Packet(path.read_bytes()))
    except av.FFmpegError:
        return None
    if sum(frame.samples for frame in frames) != n_samples or codec.format.name != "s16" or codec.channels != 1:
        return None
    return np.concatenate([np.frombuffer(frame.planes[0], np.int16, frame.samples) for frame in frames])


def _soundfile_blocks(path: Path, head: bytes, allow_int16: bool) -> _Blocks:
    with open(path, "rb") as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
        if not 0 < file.frames < 2**62:
            raise ValueError("written to a pipe, so the header has no length")
        _check(file.samplerate, file.channels, file.frames / file.samplerate)
        if "lacks an end-of-stream" in file.extra_info or "ended unexpectedly" in file.extra_info:
            raise InputError("truncated: its last Ogg page is missing; copy it again")
        sizes = re.search(r"(?:data|SSND|riff|Riff size|Data Size) +: (\d+) \(should be (\d+)\)", file.extra_info)
        if sizes and int(sizes[2]) < 0.99 * int(sizes[1]) and int(sizes[1]) < 0x7FFF0000:  # above: "unknown"
            raise _truncated(int(sizes[2]), int(sizes[1]))
        sphere = re.search(rb"sample_count -i (\d+)", head)
        if sphere and file.frames * file.channels < 0.99 * int(sphere[1]):
            raise _truncated(file.frames, int(sphere[1]))
        ready = allow_int16 and (file.subtype, file.channels, file.samplerate) == ("PCM_16", 1, SAMPLE_RATE)
        if ready and head.startswith(b"fLaC") and (samples := _short_flac(path, file.frames)) is not None:
            yield samples[:, None], SAMPLE_RATE
            return
        while len(block := file.read(1 << 19, dtype="int16" if ready else "float32", always_2d=True)):
            yield block, file.samplerate


def _av_blocks(path: Path, head: bytes) -> _Blocks:
    import av

    options = {"format_whitelist": _CONTAINERS}
    # Before 19, PyAV fails on tags that are not UTF-8 unless told to ignore them. From 19 on it has no such argument.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with av.open(f"file:{path.absolute()}", options=options, **lenient) as container:
            if not container.streams.audio:
                raise InputError("it has no audio track; export it with sound")
            stream, seconds = container.streams.audio[0], 0.0
            exact = container.format.name in ("flac", "mov,mp4,m4a,3gp,3g2,mj2") or re.search(b"Xing|Info", head)
            declared = float((stream.duration or 0) * (stream.time_base or 0)) if exact else 0
            if "webm" in container.format.name and len(container.streams) == 1:
                declared = (container.duration or 0) / av.time_base
            setup, to_float = None, av.AudioResampler()
            for frame in chain(container.decode(stream), [None]):
                blocks = []
                if frame and setup != (setup := (frame.sample_rate, frame.layout.nb_channels, frame.format.name)):
                    blocks = to_float.resample(None)  # the format may change in mid-stream
                    _check(frame.sample_rate, frame.layout.nb_channels, declared)
                    to_float = av.AudioResampler(format="flt", frame_size=1 << 16)
                for block in blocks + to_float.resample(frame):
                    if block:
                        seconds += block.samples / block.sample_rate
                        yield block.to_ndarray().reshape(block.samples, -1), block.sample_rate
            if seconds < 0.99 * declared - 0.2:
                raise _truncated(seconds, declared)
    except av.FFmpegError as error:
        raise InputError(f"truncated, damaged or not audio ({error.strerror}); export it again") from error


def _npy_blocks(path: Path) -> _Blocks:
    """MusCaps stores 16 kHz waveforms as NumPy files."""
    try:
        audio = np.load(path, mmap_mode="r", allow_pickle=False).squeeze()
        if audio.ndim != 1 or (audio.dtype.kind != "f" and audio.dtype != np.int16):
            raise ValueError(f"{audio.dtype} of shape {audio.shape}")
    except (ValueError, EOFError) as error:
        raise InputError("not a waveform; save one channel of 16 kHz floats, or use WAV") from error
    yield audio.astype(np.float32)[:, None] / (32768 if audio.dtype == np.int16 else 1), SAMPLE_RATE


def _suits_soundfile(head: bytes, tail: bytes) -> bool:
    """libsndfile is the faster reader, but it silently cuts short some MP3s, and Ogg files of chained streams."""
    last_page = tail[tail.rfind(b"OggS\0") :]
    return head.startswith(_PCM_MAGIC) or head.startswith(b"OggS") and last_page[14:18] == head[14:18]  # serial numbers


def _join(blocks: _Blocks) -> np.ndarray:
    """Mix and resample block by block, so that memory holds the result and little else."""
    out, rate, resampler, nothing = bytearray(), SAMPLE_RATE, None, np.zeros(0, np.float32)
    mono = nothing
    for block, block_rate in blocks:
        if block_rate != rate:
            out += resampler.resample_chunk(nothing, last=True).tobytes() if resampler else b""
            rate, resampler = block_rate, soxr.ResampleStream(block_rate, SAMPLE_RATE, 1)
        channels = block.shape[1]
        mono = block[:, 0] if channels == 1 else block @ np.full(channels, 1 / channels, np.float32)
        out += (resampler.resample_chunk(mono) if resampler else mono).tobytes()
        _check(rate, channels, len(out) / mono.itemsize / SAMPLE_RATE)
    out += resampler.resample_chunk(nothing, last=True).tobytes() if resampler else b""
    return np.frombuffer(out, mono.dtype)


def read_audio(path: str | Path) -> np.ndarray:
    """The whole file as float32 samples in [-1, 1]: mono, 16 kHz. The content decides the format, not the name."""
    return decode(Path(path), allow_int16=False)


def decode(path: Path, allow_int16: bool) -> np.ndarray:
    """read_audio, but a file that is already as a blob stores it may come back as it is."""
    try:
        if not path.is_file():
            raise InputError("no such file; check the path")
        with open(path, "rb") as file:
            head = file.read(1024)
            file.seek(max(0, path.stat().st_size - 65_536))
            tail = file.read()
        if not head:
            raise InputError("the file is empty; copy it again")
        audio = _join(_npy_blocks(path)) if head.startswith(b"\x93NUMPY") else None
        if _suits_soundfile(head, tail):
            try:
                audio = _join(_soundfile_blocks(path, head, allow_int16))
            except (soundfile.SoundFileError, ValueError):
                pass  # FFmpeg may read it, or say why not
        if audio is None:
            audio = _join(_av_blocks(path, head))
        if audio.dtype == np.int16:
            return audio
        peak = np.maximum(audio.max(initial=0), -audio.min(initial=0))
        if not np.isfinite(peak):
            raise InputError("it holds NaN or infinite samples; export it again")
    except (InputError, OSError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    if peak > 1:
        audio /= peak
    return audio
