"""Tell whether two clips hold the same audio, whatever their paths, blobs and cuts.

A clip is known by a digest of its samples, and by where it lies in a recording that has a digest too.
Neither holds a path, a word or a sound.
"""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property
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


class Sounds:
    """A set of clips, with a row of numbers for each. `sound in sounds` tells whether it shares audio with any."""

    def __init__(self, sounds: Iterable[Sound] | np.ndarray = ()) -> None:
        self.rows = sounds if isinstance(sounds, np.ndarray) else np.array(list(sounds), np.int64).reshape(-1, 4)

    def __iter__(self) -> Iterator[Sound]:
        return map(Sound._make, self.rows.tolist())

    def __len__(self) -> int:
        return len(self.rows)

    def __or__(self, other: "Sounds") -> "Sounds":
        if not (self and other):
            return self or other
        return Sounds(np.unique(np.concatenate([self.rows, other.rows]), axis=0))

    @cached_property
    def _spans(self) -> np.ndarray:
        """Recordings, in order, with starts and ends. A clip is a recording too: it may be saved and cut again."""
        digest, recording, start, length = self.rows.T
        of_recordings = np.stack([recording, start, start + length])[:, recording != UNKNOWN_RECORDING]
        spans = np.hstack([[digest, 0 * start, length], of_recordings])
        return spans.take(spans[0].argsort(), axis=1)

    def __contains__(self, sound: Sound) -> bool:
        recordings = self._spans[0]
        for recording, start in (sound.digest, 0), (sound.recording, sound.start):
            first, last = recordings.searchsorted(recording), recordings.searchsorted(recording, "right")
            if first == last:
                continue
            _, starts, ends = self._spans[:, first:last]
            end = start + sound.length
            shared = np.minimum(ends, end) - np.maximum(starts, start)
            shorter = np.minimum(ends - starts, end - start)
            if (shared > np.minimum(_SHARED_SAMPLES, shorter // 2)).any():
                return True
        return False


# ---- As tensors, for an index or a data record


def pack(sounds: Sounds) -> dict[str, Tensor]:
    return {"clips": torch.from_numpy(sounds.rows)}


def unpack(packed: dict[str, Tensor]) -> np.ndarray:
    return packed["clips"].numpy()[:, : len(Sound._fields)]  # format 2 had one more column
