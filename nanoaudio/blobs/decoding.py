"""From listed clips to their samples: each recording is decoded once, cut, checked and stored."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from nanoaudio import SAMPLE_RATE, SILENCE
from nanoaudio.audiofiles import decode, read_audio
from nanoaudio.audiofiles.silence import MIN_SECONDS
from nanoaudio.blobs.identity import FULL_SCALE, Sound, hash_samples, shorten, to_int16
from nanoaudio.blobs.notes import Notes
from nanoaudio.blobs.shards import Place, ShardWriter
from nanoaudio.console import InputError, progress
from nanoaudio.corpora import Clip, Corpus

_PIECE_SECONDS = 16  # audio with no text is cut to this, since attention makes longer pieces slow
_SLACK_SECONDS = 0.25  # a clip may end this far beyond its recording
_DOWNLOAD_SLACK_SECONDS = 1  # videos are cut at whole seconds
_LEVEL_STRIDE = 17  # samples
_QUEUED_PER_WORKER = 16  # recordings, so that one long file does not leave the other workers idle


@dataclass(slots=True)
class Stored:
    """A clip whose samples are in a shard."""

    clip: Clip
    order: int  # of its row in the sources
    place: Place
    digest: bytes
    sound: Sound
    level: float  # the mean size of its samples

    @property
    def seconds(self) -> float:
        return self.place.length / SAMPLE_RATE


@dataclass
class _Outcome:
    """What became of one recording's clips."""

    stored: list[Stored] = field(default_factory=list)
    skipped: list[tuple[Clip, str]] = field(default_factory=list)  # each with its reason
    warnings: list[str] = field(default_factory=list)


def cut(clip: Clip, recording: np.ndarray) -> np.ndarray:
    """The part of its recording that a clip names."""
    seconds = len(recording) / SAMPLE_RATE
    slack = _DOWNLOAD_SLACK_SECONDS if clip.maybe_cut else _SLACK_SECONDS
    if clip.maybe_cut and clip.end and seconds < clip.end - clip.start + slack:  # the file holds just that part
        clip.start = 0
        clip.end = None
    if clip.start > seconds or (clip.end or 0) > seconds + slack:
        raise InputError(f"it lies beyond the end of {clip.audio} ({seconds:.2f} s); give the times in seconds")
    first = round(clip.start * SAMPLE_RATE)
    last = None if clip.end is None else round(clip.end * SAMPLE_RATE)
    return recording[first:last]


def _content(clip: Clip) -> bytes | None:
    return clip.embedded() if clip.embedded else None


@dataclass
class _Recording:
    samples: np.ndarray

    @cached_property
    def digest(self) -> bytes:
        return hash_samples(self.samples)

    def identify(self, clip: Clip, part: np.ndarray) -> tuple[bytes, Sound]:
        """The digest and the identity of a clip, whose samples in 16 bits are `part`."""
        digest = self.digest if len(part) == len(self.samples) else hash_samples(part)
        start = round(clip.start * SAMPLE_RATE)
        return digest, Sound(shorten(digest), shorten(self.digest), start, len(part))


class ClipReader:
    """Clips of one recording, read in a row, decode it once."""

    def __init__(self) -> None:
        self._latest = ""
        self._channels: dict[int | None, _Recording] = {}  # of the latest recording: the turns of a call alternate

    def _recording(self, clip: Clip) -> _Recording:
        if clip.audio != self._latest:
            self._channels.clear()
            self._latest = clip.audio
        if clip.channel not in self._channels:
            self._channels[clip.channel] = _Recording(read_audio(clip.audio, clip.channel, _content(clip)))
        return self._channels[clip.channel]

    def __call__(self, clip: Clip) -> np.ndarray:
        """Its float32 samples."""
        whole = self._recording(clip).samples
        audio = cut(clip, whole)
        return audio if len(audio) == len(whole) else audio.copy()  # a view would keep all the rest in memory

    def identified(self, clip: Clip) -> tuple[np.ndarray, Sound]:
        """Its samples, rounded as a blob would hold them, and its identity."""
        recording = self._recording(clip)
        part = to_int16(cut(clip, recording.samples))
        return part / np.float32(FULL_SCALE), recording.identify(clip, part)[1]


def _pieces(clip: Clip, audio: np.ndarray, max_seconds: float) -> Iterator[tuple[Clip, np.ndarray]]:
    """A labelled clip stays whole; any other is cut into equal pieces."""
    max_samples = int(min(_PIECE_SECONDS, max_seconds) * SAMPLE_RATE)
    if clip.texts or len(audio) <= max_samples:
        yield clip, audio
        return
    start = clip.start
    for piece in np.array_split(audio, math.ceil(len(audio) / max_samples)):
        end = start + len(piece) / SAMPLE_RATE
        yield replace(clip, start=start, end=end), piece
        start = end


def _wrong_length(audio: np.ndarray, max_seconds: float) -> str | None:
    seconds = len(audio) / SAMPLE_RATE
    if seconds < MIN_SECONDS:
        return f"only {seconds:.3f} s long; clips need {MIN_SECONDS} s"
    if seconds > max_seconds:
        return f"{seconds:.0f} s long; cut it with infer.py --align, or raise --max-seconds"
    return None


def _is_silent(samples: np.ndarray) -> bool:
    return int(samples.max()) - int(samples.min()) < 2 * SILENCE * FULL_SCALE


def _other_clock(clips: list[Clip], seconds: float) -> str | None:
    """Times that overrun a recording, and would fit if they began sooner, do not count from its start."""
    timed = [clip for clip in clips if clip.end and not clip.maybe_cut]
    if len(timed) < 2:
        return None
    first, last = min(clip.start for clip in timed), max(clip.end or 0 for clip in timed)
    if last > seconds + _DOWNLOAD_SLACK_SECONDS and last - first <= seconds + _SLACK_SECONDS:
        return (
            f"the times run from {first:g} to {last:g} s, and {clips[0].audio} lasts {seconds:.2f} s; "
            "give the whole recording, or count the times from its start"
        )
    return None


def _store_recording(clips: dict[int, Clip], shards: ShardWriter, max_seconds: float) -> _Outcome:
    """Decode one recording, once, and store each of its clips or say why not."""
    first = next(iter(clips.values()))
    try:
        samples, warnings = decode(first.audio, first.channel, _content(first), allow_int16=True)
    except InputError as error:
        return _Outcome(skipped=[(clip, str(error)) for clip in clips.values()])
    if fault := _other_clock(list(clips.values()), len(samples) / SAMPLE_RATE):
        return _Outcome(skipped=[(clip, fault) for clip in clips.values()])
    recording = _Recording(samples)
    outcome = _Outcome(warnings=warnings)
    for order, clip in clips.items():
        try:
            audio = cut(clip, recording.samples)
        except InputError as error:
            outcome.skipped.append((clip, str(error)))
            continue
        for part, piece in _pieces(clip, audio, max_seconds):
            fault = _wrong_length(piece, max_seconds)  # first, so that hours of audio are not converted in vain
            if not fault:
                piece = to_int16(piece)
                fault = "silent; check the recording" if _is_silent(piece) else None
            if fault:
                outcome.skipped.append((clip, fault))
            else:
                digest, sound = recording.identify(part, piece)
                level = float(np.abs(piece[::_LEVEL_STRIDE], dtype=np.float32).mean())
                outcome.stored.append(Stored(part, order, shards.append(piece), digest, sound, level))
    return outcome


def _in_threads(work: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Generator[Any, None, None]:
    """map(), a bounded distance ahead. The decoders release the GIL, so threads run side by side."""
    pool = ThreadPoolExecutor(workers)
    pending: deque[Future[Any]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > _QUEUED_PER_WORKER * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def store_audio(corpus: Corpus, shards: ShardWriter, max_seconds: float, workers: int, notes: Notes) -> list[Stored]:
    """Write the clips' samples to shards. Memory holds one recording a worker. The corpus notes what is skipped."""
    recordings: dict[tuple[str, int | None], dict[int, Clip]] = defaultdict(dict)
    for order, clip in enumerate(corpus.clips):
        recordings[clip.audio, clip.channel][order] = clip
    store = partial(_store_recording, shards=shards, max_seconds=max_seconds)
    stored = []
    with closing(_in_threads(store, recordings.values(), workers)) as outcomes:
        for outcome in progress(outcomes, "decoding", len(recordings)):
            stored += outcome.stored
            notes.warnings += outcome.warnings
            for clip, reason in outcome.skipped:
                corpus.skip(clip.source, reason)
    shards.end()
    return sorted(stored, key=lambda item: item.order)
