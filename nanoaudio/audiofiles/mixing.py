"""From blocks of any rate and any number of channels to 16 kHz mono."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
import soxr

from nanoaudio import SAMPLE_RATE
from nanoaudio.audiofiles.source import MAX_CHANNELS, Block, Blocks, check_limits
from nanoaudio.console import InputError

_CANCELLED = 0.1  # of the energy that unrelated channels would leave in their mean
_NOTHING = np.zeros(0, np.float32)


class Mixer:
    """Takes one channel, or the mean of all, block by block, so that memory holds the result and little else."""

    def __init__(self, blocks: Blocks, channel: int | None) -> None:
        self._channel = channel
        self.was_mono = True
        self._energies = np.zeros(MAX_CHANNELS)
        self._mixed_energy = 0.0  # of the channels' sum
        self.audio = self._join(blocks)

    def channels_cancel(self) -> bool:
        """As when one wire of a microphone is inverted."""
        return self._mixed_energy < _CANCELLED * self._energies.sum()

    def loudest_channel(self) -> int:
        return int(self._energies.argmax())

    def mono(self, samples: np.ndarray) -> np.ndarray:
        n_channels = samples.shape[1]
        if n_channels == 1:
            return samples[:, 0]
        self.was_mono = False
        if self._channel is not None:
            if not 0 <= self._channel < n_channels:
                raise InputError(f"it has channels 0 to {n_channels - 1}, and no {self._channel}; mend the table")
            return np.ascontiguousarray(samples[:, self._channel])
        mean = samples @ np.full(n_channels, 1 / n_channels, np.float32)
        self._energies[:n_channels] += [channel @ channel for channel in samples.T]
        self._mixed_energy += float(mean @ mean) * n_channels**2
        return mean

    def _join(self, blocks: Blocks) -> np.ndarray:
        out = bytearray()
        dtype = _NOTHING.dtype
        for mono in resampled(map(self._mono_block, blocks)):
            check_limits(SAMPLE_RATE, 1, len(out) / mono.itemsize / SAMPLE_RATE)
            out += mono.tobytes()
            dtype = mono.dtype
        return np.frombuffer(out, dtype)

    def _mono_block(self, block: Block) -> Block:
        check_limits(block.rate, block.samples.shape[1], 0)
        with np.errstate(over="ignore", invalid="ignore"):  # such samples are refused later
            return Block(self.mono(block.samples), block.rate)


def resampled(blocks: Blocks) -> Iterator[np.ndarray]:
    """Mono blocks at 16 kHz. Their rate may change on the way."""
    for rate, run in groupby(blocks, lambda block: block.rate):
        resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1) if rate != SAMPLE_RATE else None
        for block in run:
            yield resampler.resample_chunk(block.samples) if resampler else block.samples
        if resampler:
            yield resampler.resample_chunk(_NOTHING, last=True)
