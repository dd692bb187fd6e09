"""From listed clips to their samples: each recording is decoded once, cut, checked and stored."""

import math
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from nanoaudio import SAMPLE_RATE, SILENCE
from nanoaudio.audiofiles import decode, read_audio
from nanoaudio.audiofiles.silence import MIN_SECONDS
from nanoaudio.blobs.identity import FULL_SCALE, Sound, hash_samples, shorten, to_int16
from nanoaudio.blobs.shard_writer import Place, ShardWriter
from nanoaudio.console import InputError, progress
from nanoaudio.corpora import Clip, Corpus, Skipped

_PIECE_SECONDS = 16  # audio with no text is cut to this, since attention makes longer pieces slow
_SLACK_SECONDS = 0.25  # a clip may end this far beyond its recording
_DOWNLOAD_SLACK_SECONDS = 1  # videos are cut at whole seconds
_FRAME = 640  # samples
_ALIGN = "give its text times: python infer.py facebook/wav2vec2-base-960h --align FOLDER --format eaf --out timed"


@dataclass(slots=True)
class Stored:
    """A clip whose samples are in a shard."""

    clip: Clip
    order: int  # of its row in the sources
    place: Place
    digest: bytes
    sound: Sound
    sounding_seconds: float

    @property
    def seconds(self) -> float:
        return self.place.length / SAMPLE_RATE


_Outcome = tuple[list[Stored], list[Skipped], list[str]]  # of one recording's clips, with its warnings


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


def _pieces(clip: Clip, n_samples: int, max_seconds: float) -> list[Clip]:
    """Equal pieces of a long clip that has no text. Any other has none."""
    n_pieces = math.ceil(n_samples / int(min(_PIECE_SECONDS, max_seconds) * SAMPLE_RATE))
    if clip.texts or n_pieces <= 1:
        return []
    size, n_longer = divmod(n_samples, n_pieces)
    edges = [clip.start + (i * size + min(i, n_longer)) / SAMPLE_RATE for i in range(n_pieces + 1)]
    return [replace(clip, start=start, end=end, maybe_cut=False) for start, end in pairwise(edges)]


def _checked(clip: Clip, audio: np.ndarray, max_seconds: float) -> np.ndarray:
    """Its samples in 16 bits. The length comes first, so that hours of audio are not converted in vain."""
    seconds = len(audio) / SAMPLE_RATE
    if seconds < MIN_SECONDS:
        raise InputError(f"only {seconds:.3f} s long; clips need {MIN_SECONDS} s")
    if seconds > max_seconds:
        raise InputError(f"{seconds:.0f} s long; raise --max-seconds, or {'cut it in two' if clip.end else _ALIGN}")
    samples = to_int16(audio)
    if int(samples.max()) - int(samples.min()) < 2 * SILENCE * FULL_SCALE:
        raise InputError("silent; check the recording")
    return samples


def _sounding_seconds(samples: np.ndarray) -> float:
    """How long a steady sound of the same power would last: faint noise around a word adds next to nothing."""
    powers = 1 + samples[: len(samples) // _FRAME * _FRAME].reshape(-1, _FRAME)[:, ::7].var(1)
    return float(powers.sum() ** 2 / (powers**2).sum()) * _FRAME / SAMPLE_RATE


def _check_clock(clips: list[Clip], seconds: float, corpus: Corpus) -> None:
    """Times that overrun a recording, and would fit if they began sooner, do not count from its start."""
    timed = [clip for clip in clips if clip.end and not clip.maybe_cut]
    first = min((clip.start for clip in timed), default=0)
    last = max((clip.end or 0 for clip in timed), default=0)
    if len(timed) > 1 and last > seconds + _DOWNLOAD_SLACK_SECONDS and last - first <= seconds + _SLACK_SECONDS:
        fault = f"the times run from {first:g} to {last:g} s, and {clips[0].audio} lasts {seconds:.2f} s"
        if corpus.applies("other-clock", clips[0].source, fault, "skipped", is_text=False):
            raise InputError(f"{fault}; give the whole recording, or count the times from its start")


def _store_recording(clips: dict[int, Clip], corpus: Corpus, shards: ShardWriter, max_seconds: float) -> _Outcome:
    """Decode one recording, once, and store each of its clips or say why not."""
    first = next(iter(clips.values()))
    try:
        samples, warnings = decode(first.audio, first.channel, _content(first), allow_int16=True)
        _check_clock(list(clips.values()), len(samples) / SAMPLE_RATE, corpus)
    except InputError as error:
        return [], [Skipped(clip.source, error) for clip in clips.values()], []
    recording = _Recording(samples)
    stored, skipped = [], []
    waiting = list(clips.items())
    for order, clip in waiting:
        try:
            audio = cut(clip, samples)
            if pieces := _pieces(clip, len(audio), max_seconds):
                waiting += [(order, piece) for piece in pieces]
                continue
            part = _checked(clip, audio, max_seconds)
        except InputError as error:
            skipped.append(Skipped(clip.source, error))
            continue
        digest, sound = recording.identify(clip, part)
        stored.append(Stored(clip, order, shards.append(part), digest, sound, _sounding_seconds(part)))
    return stored, skipped, warnings


def store_audio(corpus: Corpus, shards: ShardWriter, max_seconds: float, workers: int) -> list[Stored]:
    """Write the clips' samples to shards. Memory holds one recording a worker. The corpus notes what is skipped."""
    recordings: dict[tuple[str, int | None], dict[int, Clip]] = defaultdict(dict)
    for order, clip in enumerate(corpus.clips):
        recordings[clip.audio, clip.channel][order] = clip
    store = partial(_store_recording, corpus=corpus, shards=shards, max_seconds=max_seconds)
    stored = []
    pool = ThreadPoolExecutor(workers)  # the decoders release the GIL
    try:
        for kept, skipped, warnings in progress(pool.map(store, recordings.values()), "decoding", len(recordings)):
            stored += kept
            corpus.skipped += skipped
            corpus.remarks += [f"warning: {warning}" for warning in warnings]
    finally:
        pool.shutdown(cancel_futures=True)
    shards.end()
    return sorted(stored, key=lambda item: item.order)
