"""Everything that needs FFmpeg, read as a player would: the default track, on the container's clock, past glitches."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nanoaudio.audiofiles import mp3
from nanoaudio.audiofiles.source import Block, Blocks, Source, check_length, check_limits
from nanoaudio.console import InputError

# Playlists (hls, concat) are left out on purpose: they make FFmpeg open other files and URLs.
_FORMATS = "wav,w64,flac,mp3,ogg,mov,aac,matroska,avi,asf,amr,aiff,au,caf,nistsphere,wv,ac3,mpeg,mpegts,flv"
_RESTARTING_CLOCKS = ("mpeg", "mpegts", "ogg")  # in these a jump may be a new programme, and no gap
_LONGEST_GAP_SECONDS = 10  # which is how FFmpeg tells the two apart
_JITTER_SECONDS = 0.05  # timestamps are rounded, and codecs start a little early
_LENGTH_SLACK_SECONDS = 0.2  # encoders pad
_BEARABLE_SECONDS = 1  # of damage, or in a long file
_BEARABLE_SHARE = 0.05
_BLOCK_SAMPLES = 1 << 16


def open_container(target: Any, raw_format: str | None = None, options: dict[str, str] | None = None) -> Any:
    import av

    # Before 19, PyAV fails on tags that are not UTF-8 unless told to ignore them. From 19 on it has no such argument.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    options = {"format_whitelist": raw_format or _FORMATS} | (options or {})
    return av.open(target, "r", format=raw_format, options=options, **lenient)


def _choose_track(container: Any, source: Source) -> Any:
    from av.stream import Disposition

    tracks = list(container.streams.audio)
    if not tracks:
        raise InputError("it has no audio track; export it with sound")
    track = next((track for track in tracks if Disposition.default in track.disposition), tracks[0])
    if len(tracks) > 1:
        source.warnings.append(
            f"it has {len(tracks)} audio tracks, and the default one, number {tracks.index(track) + 1}, is read; "
            "export any other as a file of its own"
        )
    if track.codec_context is None:
        if b"embedded-shorten" in source.head:
            raise InputError("there is no decoder for this SPHERE file's shorten compression; convert it with sph2pipe")
        raise InputError("PyAV has no decoder for its audio codec; convert it to WAV or FLAC")
    if track.codec_context.name == "flac":
        track.codec_context.options = {"err_detect": "crccheck+explode"}  # or damage would come out as loud noise
    return track


def _start(container: Any) -> float:
    """The timestamp, in seconds, that a player shows as zero."""
    return (container.start_time or 0) / 1e6


def _declared_end(container: Any, track: Any, source: Source) -> float:
    """Where the audio ends, in seconds on a player's clock; 0 if the file does not say for certain."""
    names = container.format.name.split(",")
    if "webm" in names and len(container.streams) == 1:
        return (container.duration or 0) / 1e6 - _start(container)
    is_exact = "flac" in names or "mp4" in names or ("mp3" in names and mp3.lacks_bytes(source))
    if not is_exact or not track.duration:
        return 0
    return float(((track.start_time or 0) + track.duration) * track.time_base) - _start(container)


def frames(container: Any, track: Any) -> Iterator[Any]:
    """The track's frames, with None for each packet that cannot be decoded."""
    import av

    packets = container.demux(track)
    if container.format.name == "mp3":
        packets = mp3.resynchronised(packets)
    try:
        for packet in packets:
            try:
                yield from [None] if packet is None else track.decode(packet)
            except av.FFmpegError:
                yield None
    except av.InvalidDataError:  # the container itself breaks off
        yield None


class Floats:
    """Turns frames into float blocks, of `n_samples` if that is given. The format may change in mid-stream."""

    def __init__(self, n_samples: int | None = None) -> None:
        self._n_samples = n_samples
        self._resampler: Any = None
        self._format: tuple[int, int, str] | None = None

    def add(self, frame: Any) -> Blocks:
        import av

        frame_format = (frame.sample_rate, frame.layout.nb_channels, frame.format.name)
        if frame_format != self._format:
            yield from self.flush()
            self._format = frame_format
            self._resampler = av.AudioResampler(format="flt", frame_size=self._n_samples)
        yield from self._blocks(frame)

    def flush(self) -> Blocks:
        if self._format:
            self._format = None
            yield from self._blocks(None)

    def _blocks(self, frame: Any) -> Blocks:
        for block in self._resampler.resample(frame):
            if block:
                yield Block(block.to_ndarray().reshape(block.samples, -1), block.sample_rate)


def _silence(seconds: float, frame: Any) -> Blocks:
    n_samples = round(seconds * frame.sample_rate)
    for first in range(0, n_samples, _BLOCK_SAMPLES):
        shape = (min(_BLOCK_SAMPLES, n_samples - first), frame.layout.nb_channels)
        yield Block(np.zeros(shape, np.float32), frame.sample_rate)


def _check_damage(source: Source, lost: float, seconds: float, first_at: float) -> None:
    bearable = min(seconds / 2, max(_BEARABLE_SECONDS, _BEARABLE_SHARE * seconds))
    if lost > bearable:
        raise InputError(f"damaged: {lost:.1f} s of its {seconds:.1f} s cannot be decoded; copy or export it again")
    if lost:
        source.warnings.append(f"it has bad frames, the first at {first_at:.1f} s; at least {lost:.2f} s is lost")
    else:
        source.warnings.append("it ends with padding, a tag or a broken frame; read up to there")


def _play(container: Any, source: Source) -> Blocks:
    track = _choose_track(container, source)
    declared = _declared_end(container, track, source)
    may_restart = container.format.name in _RESTARTING_CLOCKS
    origin = _start(container)
    floats = Floats(_BLOCK_SAMPLES)
    position = 0.0  # seconds given out so far
    damaged_at: list[float] = []
    lost = 0.0
    n_bad = 0  # packets since the last good one
    frame_seconds = 0.0

    for frame in frames(container, track):
        if frame is None:
            n_bad += 1
            continue
        gap = 0 if frame.time is None else frame.time - origin - position
        if may_restart and position and abs(gap) > _LONGEST_GAP_SECONDS:
            origin += gap
            gap = 0
        check_limits(frame.sample_rate, frame.layout.nb_channels, max(declared, position + gap))
        frame_seconds = frame.samples / frame.sample_rate
        if container.format.name == "mp3" and position:  # it has no clock, but its frames are equally long
            gap = n_bad * frame_seconds
        is_hole = gap > _JITTER_SECONDS
        if n_bad or (is_hole and position and container.format.name in ("flac", "ogg")):  # these two drop bad data
            damaged_at.append(position)
            lost += max(gap, n_bad * frame_seconds)
        if is_hole or (n_bad and gap > 0):  # a late start, a pause in the recording, or what was lost
            yield from floats.flush()
            yield from _silence(gap, frame)
            position += gap
        yield from floats.add(frame)
        position += frame_seconds
        n_bad = 0
    yield from floats.flush()

    if n_bad and not position:
        raise InputError("damaged or not audio: none of it can be decoded; export it again")
    if declared - position > _LENGTH_SLACK_SECONDS:
        check_length(source, position, declared, _LENGTH_SLACK_SECONDS)
    if n_bad:  # as a rule a tag or padding, which takes no time
        damaged_at.append(position)
        lost += (n_bad - 1) * frame_seconds
    if damaged_at:
        _check_damage(source, lost, position, damaged_at[0])


def ffmpeg_blocks(source: Source) -> Blocks:
    import av

    source.file.seek(0)
    target = f"file:{Path(source.file.name).absolute()}" if source.on_disk else source.file
    try:
        with open_container(target) as container:
            yield from _play(container, source)
    except MemoryError:  # PyAV's is an FFmpegError too
        raise
    except av.FFmpegError as error:
        raise InputError(f"truncated, damaged or not audio ({error.strerror}); export it again") from error
