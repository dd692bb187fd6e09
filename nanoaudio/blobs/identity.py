"""Tell whether two clips hold the same audio, whatever their paths, blobs and cuts.

A clip is known in three ways: by a digest of its samples, by where it lies in a recording that has a digest too, and
by the times of its loudest pulses. The last survives cutting into other files, a change of level and most re-encoding.
None of the three holds a path, a word or a spectrum.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanoaudio.audiofiles import SAMPLE_RATE

FULL_SCALE = 32768  # of 16-bit samples
UNKNOWN_RECORDING = 0  # blobs of version 0.2 and before do not say

_SHARED_SAMPLES = SAMPLE_RATE // 4  # neighbouring clips may share this much, as loose cuts do
_BLOCK = 32  # samples, 2 ms
_REACH = 8  # a pulse is the loudest sample within this many blocks either way, ...
_PROMINENCE = 1.04  # ... by this factor, which no steady tone has, ...
_QUIETEST = 1 / 20  # ... and it has this share of the clip's peak
_TRIPLES = ((1, 2), (1, 3), (2, 3))  # a pulse is looked up with two of the next three, since one may be lost
_JITTERS = np.array([(first << 20) + second for first, second in product((-1, 0, 1), repeat=2)])
_TOLERANCE = 2  # samples by which a pulse may move
_FEWEST_PULSES = 8  # fewer could coincide by chance, among a thousand hours
_LEAST_SHARE = 0.45  # of the pulses in the stretch that two clips would share
_MOST_CANDIDATES = 20  # that are checked for a clip
_MOST_PULSES = 4_000_000  # that a checkpoint holds: about 120 hours


class Sound(NamedTuple):
    """One clip's identity. Times are in samples."""

    digest: int
    recording: int
    start: int  # in the recording
    length: int
    pulses: np.ndarray  # from the clip's start


def to_int16(audio: np.ndarray) -> np.ndarray:
    if audio.dtype == np.int16:
        return audio
    return (audio * FULL_SCALE).round().clip(-FULL_SCALE, FULL_SCALE - 1).astype(np.int16)


def hash_samples(audio: np.ndarray) -> bytes:
    digest = hashlib.sha1()
    for start in range(0, len(audio), 1 << 22):  # a recording may be too long to convert whole
        digest.update(np.ascontiguousarray(to_int16(audio[start : start + (1 << 22)])).data)
    return digest.digest()


def shorten(digest: bytes) -> int:
    return int.from_bytes(digest[:8], signed=True)


def find_pulses(samples: np.ndarray) -> np.ndarray:
    """The times of the samples that stand clear of all around them: about eight a second in speech."""
    n_blocks = len(samples) // _BLOCK
    if n_blocks <= 2 * _REACH:
        return np.zeros(0, np.int32)
    blocks = np.abs(samples[: n_blocks * _BLOCK].clip(min=1 - FULL_SCALE)).reshape(n_blocks, _BLOCK)
    places = blocks.argmax(1)
    peaks = blocks[np.arange(n_blocks), places]
    inner = peaks[_REACH:-_REACH]

    def shifted(by: int) -> np.ndarray:
        return peaks[_REACH + by : n_blocks - _REACH + by]

    around = np.maximum.reduce([shifted(by) for by in range(-_REACH, _REACH + 1) if abs(by) > 1])
    is_top = (inner > shifted(-1)) & (inner >= shifted(1))
    stands_clear = (inner > _PROMINENCE * around) & (inner > _QUIETEST * peaks.max())
    chosen = _REACH + np.flatnonzero(is_top & stands_clear)
    return (chosen * _BLOCK + places[chosen]).astype(np.int32)


def _triples(pulses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Keys that are the same wherever a clip is cut, and the number of the pulse at which each begins."""
    times = pulses.astype(np.int64)
    firsts = [np.arange(len(times) - last) for _, last in _TRIPLES]
    keys = [
        ((times[first + middle] - times[first]) << 20) + times[first + last] - times[first]
        for first, (middle, last) in zip(firsts, _TRIPLES, strict=True)
    ]
    return np.concatenate(keys), np.concatenate(firsts)


def _coincide(sound: Sound, other: Sound, shift: int) -> bool:
    """Whether `sound` has the pulses of `other`, if it starts `shift` samples into it."""
    ours = sound.pulses + shift
    ours = ours[(ours >= 0) & (ours < other.length)]
    theirs = other.pulses[(other.pulses >= shift) & (other.pulses < shift + sound.length)]
    n_shared = (theirs.searchsorted(ours + _TOLERANCE, "right") > theirs.searchsorted(ours - _TOLERANCE)).sum()
    return bool(n_shared >= max(_FEWEST_PULSES, _LEAST_SHARE * (len(ours) + len(theirs)) / 2))


def _spans(sound: Sound) -> Iterator[tuple[int, int, int]]:
    """A clip is a part of its recording, and the whole of itself: it may be saved as a file and cut again."""
    yield sound.digest, 0, sound.length
    if sound.recording not in (UNKNOWN_RECORDING, sound.digest):
        yield sound.recording, sound.start, sound.start + sound.length


class Sounds:
    """A set of clips. `sound in sounds` tells whether it shares audio with any of them."""

    def __init__(self, sounds: Iterable[Sound] = ()) -> None:
        self.sounds = list({(sound.digest, sound.recording, sound.start): sound for sound in sounds}.values())

    def __iter__(self) -> Iterator[Sound]:
        return iter(self.sounds)

    def __len__(self) -> int:
        return len(self.sounds)

    def __or__(self, other: "Sounds") -> "Sounds":
        return Sounds(chain(self, other))

    def __contains__(self, sound: Sound) -> bool:
        return bool(self.sounds) and (self._overlaps(sound) or self._sounds_alike(sound))

    @cached_property
    def _spans_in(self) -> dict[int, np.ndarray]:
        spans = defaultdict(list)
        for recording, start, end in chain.from_iterable(map(_spans, self.sounds)):
            spans[recording].append((start, end))
        return {recording: np.array(rows).T for recording, rows in spans.items()}

    def _overlaps(self, sound: Sound) -> bool:
        for recording, start, end in _spans(sound):
            if recording in self._spans_in:
                starts, ends = self._spans_in[recording]
                shared = np.minimum(ends, end) - np.maximum(starts, start)
                shorter = np.minimum(ends - starts, end - start)
                if (shared > np.minimum(_SHARED_SAMPLES, shorter // 2)).any():
                    return True
        return False

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every triple's key in order, with its clip and its time. Those that span two clips do no harm."""
        pulses = np.concatenate([sound.pulses for sound in self.sounds])
        counts = [len(sound.pulses) for sound in self.sounds]
        owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        keys, firsts = _triples(pulses)
        order = keys.argsort()
        return keys[order], owners[firsts[order]], pulses[firsts[order]]

    def _sounds_alike(self, sound: Sound) -> bool:
        if len(sound.pulses) < _FEWEST_PULSES:
            return False
        known_keys, owners, times = self._index
        keys, firsts = _triples(sound.pulses)
        keys = (keys[:, None] + _JITTERS).ravel()
        lows, highs = known_keys.searchsorted(keys), known_keys.searchsorted(keys, "right")
        votes: Counter[tuple[int, int]] = Counter()  # for a clip, and a shift against it
        for i in np.flatnonzero(highs > lows):
            found = slice(lows[i], min(highs[i], lows[i] + _MOST_CANDIDATES))
            shifts = times[found] - sound.pulses[firsts[i // len(_JITTERS)]]
            votes.update(zip(owners[found].tolist(), shifts.tolist(), strict=True))
        likeliest = votes.most_common(_MOST_CANDIDATES)
        return any(_coincide(sound, self.sounds[owner], shift) for (owner, shift), _ in likeliest)


# ---- As tensors, for an index or a checkpoint


def pack(sounds: Iterable[Sound], bounded: bool = False) -> dict[str, Tensor]:
    """If `bounded`, the clips of a very large set lose their pulses, and are known only by their digests."""
    rows = []
    pulses = [np.zeros(0, np.int32)]
    n_pulses = 0
    for sound in sounds:
        kept = sound.pulses[:0] if bounded and n_pulses > _MOST_PULSES else sound.pulses
        rows.append((sound.digest, sound.recording, sound.start, sound.length, len(kept)))
        pulses.append(kept)
        n_pulses += len(kept)
    return {
        "clips": torch.tensor(rows, dtype=torch.long).view(-1, 5),
        "pulses": torch.from_numpy(np.concatenate(pulses)),
    }


def unpack(packed: dict[str, Tensor]) -> list[Sound]:
    rows = packed["clips"].numpy()
    pulses = np.split(packed["pulses"].numpy().copy(), rows[:, -1].cumsum())
    return [Sound(*row, own) for row, own in zip(rows[:, :-1].tolist(), pulses, strict=False)]  # type: ignore[call-arg]
