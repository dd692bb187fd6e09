"""From listed clips to their samples: each recording is decoded once, cut, checked and stored."""

import hashlib
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nanoaudio.audiofiles import SAMPLE_RATE, decode, read_audio
from nanoaudio.blobs.blob import FULL_SCALE
from nanoaudio.blobs.shards import Place, ShardWriter
from nanoaudio.console import InputError, progress
from nanoaudio.corpora import Clip, Corpus

MIN_SECONDS = 0.1
SILENCE = 1e-4  # a peak below this, -80 dB, is no sound
_PIECE_SECONDS = 30  # audio with no text is cut into pieces no longer than this
_SLACK_SECONDS = 0.25  # a clip may end this far beyond its recording
_DOWNLOAD_SLACK_SECONDS = 1  # videos are cut at whole seconds


@dataclass(slots=True)
class Stored:
    """A clip whose samples are in a shard."""

    clip: Clip
    order: int  # of its row in the sources
    place: Place
    digest: str  # SHA-1 of its 16-bit samples

    @property
    def seconds(self) -> float:
        return self.place.length / SAMPLE_RATE


class _Decoded(NamedTuple):
    clip: Clip
    order: int
    samples: np.ndarray
    digest: str


class _Skipped(NamedTuple):
    source: str
    reason: str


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


def clip_reader() -> Callable[[Clip], np.ndarray]:
    """A function from a clip to its float32 samples. Clips of one recording, read in a row, decode it once."""
    recording = lru_cache(1)(read_audio)
    return lambda clip: cut(clip, recording(clip.audio))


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


def _to_int16(audio: np.ndarray) -> np.ndarray:
    if audio.dtype == np.int16:
        return audio
    return (audio * FULL_SCALE).round().clip(-FULL_SCALE, FULL_SCALE - 1).astype(np.int16)


def _fault(samples: np.ndarray, max_seconds: float) -> str | None:
    """Why these samples make no clip, if they do not."""
    seconds = len(samples) / SAMPLE_RATE
    if seconds < MIN_SECONDS:
        return f"only {seconds:.3f} s long; clips need {MIN_SECONDS} s"
    if seconds > max_seconds:
        return f"{seconds:.0f} s long; cut it with infer.py --align, or raise --max-seconds"
    if int(samples.max()) - int(samples.min()) < 2 * SILENCE * FULL_SCALE:
        return "silent; check the recording"
    return None


def _decode_recording(clips: dict[int, Clip], max_seconds: float) -> list[_Decoded | _Skipped]:
    """Decode one recording, once. Each of its clips comes back with its samples, or with why it is skipped."""
    try:
        recording = decode(Path(next(iter(clips.values())).audio), allow_int16=True)
    except InputError as error:
        return [_Skipped(clip.source, str(error)) for clip in clips.values()]
    results: list[_Decoded | _Skipped] = []
    for order, clip in clips.items():
        try:
            audio = cut(clip, recording)
        except InputError as error:
            results.append(_Skipped(clip.source, str(error)))
            continue
        for part, piece in _pieces(clip, audio, max_seconds):
            samples = _to_int16(piece)
            fault = _fault(samples, max_seconds)
            if fault:
                results.append(_Skipped(clip.source, fault))
            else:
                results.append(_Decoded(part, order, samples, hashlib.sha1(samples.data).hexdigest()))
    return results


def _in_threads(work: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Iterator[Any]:
    """map(), a bounded distance ahead. The decoders release the GIL, so threads run side by side."""
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def store_audio(corpus: Corpus, shards: ShardWriter, max_seconds: float, workers: int) -> list[Stored]:
    """Write the clips' samples to shards, and return the clips in the sources' order. The corpus notes the rest."""
    recordings: dict[str, dict[int, Clip]] = defaultdict(dict)
    for order, clip in enumerate(corpus.clips):
        recordings[clip.audio][order] = clip
    decoded = _in_threads(partial(_decode_recording, max_seconds=max_seconds), recordings.values(), workers)
    stored = []
    for results in progress(decoded, "decoding", len(recordings)):
        for result in results:
            if isinstance(result, _Skipped):
                corpus.skip(result.source, result.reason)
            else:
                stored.append(Stored(result.clip, result.order, shards.append(result.samples), result.digest))
    shards.finish()
    return sorted(stored, key=lambda item: item.order)
