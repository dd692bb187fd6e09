"""Synthetic sounds that are no speech. A recogniser that has heard only speech finds words in anything."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from nanoaudio import SAMPLE_RATE
from nanoaudio.blobs.identity import to_int16

Random = np.random.Generator


def _between(rng: Random, low: float, high: float) -> float:
    """Evenly on a log scale."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def coloured(rng: Random, sound: np.ndarray) -> np.ndarray:
    """Through a random smooth filter, with a few resonances."""
    spectrum = np.fft.rfft(sound)
    octaves = np.log2(np.linspace(30, SAMPLE_RATE / 2, len(spectrum)))
    n_points = rng.integers(3, 14)
    decibels = np.interp(octaves, np.linspace(5, 13, n_points), rng.normal(0, rng.uniform(3, 14), n_points))
    return np.fft.irfft(spectrum * 10 ** (decibels / 20), len(sound))


def _note(rng: Random, t: np.ndarray, hertz: float, harmonics: np.ndarray, glide: float) -> np.ndarray:
    vibrato = rng.choice([0, 0.015]) * np.sin(2 * np.pi * rng.uniform(4, 7) * t)
    bend = glide * np.sin(np.pi * rng.uniform(0.5, 3) * t / t[-1] + rng.uniform(0, 6))
    pitch = hertz * 2 ** (vibrato + bend)
    phase = 2 * np.pi * pitch.cumsum() / SAMPLE_RATE
    audible = harmonics[: max(1, int(SAMPLE_RATE / 2 / pitch.max()))]
    return sum(level * np.sin(k * phase) for k, level in enumerate(audible, 1))  # type: ignore[return-value]


def _events(rng: Random, n_samples: int) -> np.ndarray:
    """One source: notes of an instrument, calls that glide, or knocks and bursts of noise."""
    kind = rng.choice(["notes", "calls", "noises"], p=[0.35, 0.25, 0.4])
    harmonics = rng.uniform(0.1, 1, 16) / np.arange(1, 17) ** rng.uniform(0, 2)
    hertz = _between(rng, 60, 1500) if kind == "notes" else _between(rng, 150, 4000)
    spacing, attack = _between(rng, 0.1, 3), _between(rng, 0.002, 0.2)
    decay, duty = _between(rng, 0.01, 5), rng.uniform(0.4, 1.3)
    sound = np.zeros(n_samples)
    start = int(rng.uniform(0, 0.4) * SAMPLE_RATE)
    while start < n_samples - 100:
        seconds = spacing * rng.choice([1, 1, 0.5, 2, rng.uniform(0.3, 2)])
        t = np.arange(min(int(duty * seconds * SAMPLE_RATE), n_samples - start)) / SAMPLE_RATE
        rise = np.minimum(t / attack, 1)
        release = np.minimum((t[-1] - t) / 0.02, 1)
        envelope = rise * np.exp(-t / decay) * release
        event = rng.normal(0, 1, len(t))
        if kind != "noises":
            pitch = hertz * 2 ** (rng.integers(-7, 8) / 12)
            event = _note(rng, t, pitch, harmonics, rng.uniform(0, 0.6) * (kind == "calls")) + event * 0.02
        sound[start : start + len(t)] += rng.uniform(0.3, 1) * envelope * event
        start += int(seconds * SAMPLE_RATE)
    sound = coloured(rng, sound)
    return sound / (np.abs(sound).max() + 1e-9)


def _scene(rng: Random) -> np.ndarray:
    """One or two sources over a steady noise, perhaps in a room."""
    n_samples = int(rng.integers(2, 8)) * SAMPLE_RATE
    sound = sum(_events(rng, n_samples) for _ in range(rng.integers(1, 3)))
    if rng.random() < 0.5:
        echoes = rng.normal(0, 0.05, n_samples) * np.exp(-np.arange(n_samples) / SAMPLE_RATE / _between(rng, 0.03, 0.3))
        sound = sound + np.fft.irfft(np.fft.rfft(sound) * np.fft.rfft(echoes), n_samples)
    floor = coloured(rng, rng.normal(0, 1, n_samples))
    scene = sound + floor / floor.std() * _between(rng, 1e-4, 0.5)
    return to_int16(scene / np.abs(scene).max() * _between(rng, 0.05, 0.9))


def sounds(seconds: float) -> Iterator[np.ndarray]:
    """Always the same ones, so that their features are cached once."""
    for number in count():
        if seconds <= 0:
            return
        scene = _scene(np.random.default_rng(number))
        seconds -= len(scene) / SAMPLE_RATE
        yield scene
