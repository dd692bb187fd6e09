"""From blocks of any rate and any number of channels to 16 kHz mono."""

from typing import Any

import numpy as np
import soxr

from nanoaudio import SAMPLE_RATE
from nanoaudio.audiofiles.source import MAX_CHANNELS, Blocks, check_limits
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
        mono = _NOTHING
        rate = SAMPLE_RATE
        resampler: Any = None
        for block in blocks:
            check_limits(block.rate, block.samples.shape[1], len(out) / mono.itemsize / SAMPLE_RATE)
            if block.rate != rate:
                out += _drain(resampler)
                rate = block.rate
                resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1)
            with np.errstate(over="ignore", invalid="ignore"):  # such samples are refused later
                mono = self.mono(block.samples)
            out += (resampler.resample_chunk(mono) if resampler else mono).tobytes()
        out += _drain(resampler)
        return np.frombuffer(out, mono.dtype)


def _drain(resampler: Any) -> bytes:
    return resampler.resample_chunk(_NOTHING, last=True).tobytes() if resampler else b""
