"""Tell whether two clips hold the same audio, whatever their paths, blobs and cuts.

A clip is known by a digest of its samples, and by where it lies in a recording that has a digest too.
Neither holds a path, a word or a sound.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nanoaudio import SAMPLE_RATE

FULL_SCALE = 32768  # of 16-bit samples
UNKNOWN_RECORDING = 0  # blobs of version 0.2 and before do not say

_SHARED_SAMPLES = SAMPLE_RATE // 4  # neighbouring clips may share this much, as loose cuts do


class Sound(NamedTuple):
    """One clip's identity. Times are in samples."""

    digest: int
    recording: int
    start: int  # in the recording
    length: int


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


def _spans(sound: Sound) -> Iterator[tuple[int, int, int]]:
    """A clip is a part of its recording, and the whole of itself: it may be saved as a file and cut again."""
    yield sound.digest, 0, sound.length
    if sound.recording not in (UNKNOWN_RECORDING, sound.digest):
        yield sound.recording, sound.start, sound.start + sound.length


class Sounds:
    """A set of clips. `sound in sounds` tells whether it shares audio with any of them."""

    def __init__(self, sounds: Iterable[Sound] = ()) -> None:
        self.sounds = list(dict.fromkeys(sounds))

    def __iter__(self) -> Iterator[Sound]:
        return iter(self.sounds)

    def __len__(self) -> int:
        return len(self.sounds)

    def __or__(self, other: "Sounds") -> "Sounds":
        return Sounds(chain(self, other))

    @cached_property
    def _spans_in(self) -> dict[int, np.ndarray]:
        spans = defaultdict(list)
        for recording, start, end in chain.from_iterable(map(_spans, self.sounds)):
            spans[recording].append((start, end))
        return {recording: np.array(rows).T for recording, rows in spans.items()}

    def __contains__(self, sound: Sound) -> bool:
        for recording, start, end in _spans(sound):
            if recording in self._spans_in:
                starts, ends = self._spans_in[recording]
                shared = np.minimum(ends, end) - np.maximum(starts, start)
                shorter = np.minimum(ends - starts, end - start)
                if (shared > np.minimum(_SHARED_SAMPLES, shorter // 2)).any():
                    return True
        return False


# ---- As tensors, for an index or a data record


def pack(sounds: Iterable[Sound]) -> dict[str, Tensor]:
    """The last column counts a clip's `pulses`, a fingerprint that release 0.3 expects."""
    clips = torch.tensor([(*sound, 0) for sound in sounds], dtype=torch.long).view(-1, 5)
    return {"clips": clips, "pulses": torch.zeros(0, dtype=torch.int32)}


def unpack(packed: dict[str, Tensor]) -> list[Sound]:
    return list(map(Sound._make, packed["clips"][:, :-1].tolist()))
