"""Put clean clips in other rooms and under other noises: generated ones, or the user's own recordings."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nanoaudio import SAMPLE_RATE, SILENCE
from nanoaudio.blobs import Batch, nonspeech, pad, send
from nanoaudio.console import InputError, progress, say_or_count
from nanoaudio.nn.kernels import round_up
from nanoaudio.nn.layers import valid_mask

GENERATED = "generated"
SNR_DB = (0, 25)  # the speech is this much louder than the noise
ECHO_DB = (-12, 0)  # a room's echo is turned down by this much, as if the microphone were nearer
MAX_ROOM_SECONDS = 2
MAX_NOISE_SECONDS = 1200  # of all files together: 77 MB
MAX_FILES = 400  # of a larger folder, evenly spread ones are read
_N_GENERATED_ROOMS = 128
_GENERATED_NOISE_SECONDS = 240
_DIRECT_SAMPLES = SAMPLE_RATE // 400  # the direct sound is a response's first 2.5 ms
_ONSET = 0.3  # of its peak: the direct sound is the first to arrive, and not always the loudest
_TINY = 1e-12


# ---- The sounds. Generated ones are the same in every run, and leave torch's generator alone.


def _generate_room(rng: np.random.Generator) -> np.ndarray:
    """A click, and then noise that dies away exponentially."""
    rt60 = 0.2 * 10 ** rng.random()  # seconds to fall by 60 dB: from a bedroom's 0.2 to a church's 2
    seconds = np.arange(int(rt60 * SAMPLE_RATE)) / SAMPLE_RATE
    response = nonspeech.coloured(rng, rng.normal(size=len(seconds))) * 10 ** (-3 * seconds / rt60)
    response[:_DIRECT_SAMPLES] = 0
    echo_db = rng.uniform(0, 12)  # over the direct sound
    response *= 10 ** (echo_db / 20) / np.linalg.norm(response)
    response[0] = 1
    return response


def _read_folder(source: str, shorten: Callable[[np.ndarray, int], np.ndarray]) -> list[np.ndarray]:
    """What `shorten(audio, n_files)` keeps of each file below a folder."""
    from nanoaudio.audiofiles import SUFFIXES, decode

    folder = Path(source).expanduser()
    found = [folder] if folder.is_file() else sorted(folder.rglob("[!.]*"))
    files = [file for file in found if file.suffix.lower() in SUFFIXES]
    if len(files) > MAX_FILES:
        files = [files[i * len(files) // MAX_FILES] for i in range(MAX_FILES)]
    sounds = []
    for file in progress(files, f"reading {folder.name}", len(files)):
        try:
            audio = decode(file).samples
            if np.abs(audio).max(initial=0) < SILENCE:
                raise InputError(f"{file}: silent; check the recording")
            sounds.append(shorten(audio, len(files)).copy())  # a view would keep the whole file in memory
        except InputError as error:
            say_or_count(f"skipped {error}")
    if not sounds:
        raise InputError(f'{source}: found no usable audio; give a folder of recordings, or "{GENERATED}"')
    return sounds


def _shorten_noise(audio: np.ndarray, n_files: int) -> np.ndarray:
    """This file's share of the memory, around its loudest moment."""
    sounding = np.abs(audio) >= SILENCE
    audio = audio[sounding.argmax() : len(audio) - sounding[::-1].argmax()]
    n_samples = MAX_NOISE_SECONDS * SAMPLE_RATE // n_files
    start = min(np.abs(audio).argmax() - n_samples // 2, len(audio) - n_samples)
    return audio[max(0, start) :][:n_samples]


def _shorten_room(audio: np.ndarray, n_files: int) -> np.ndarray:
    """From the direct sound on, so that words stay where their labels are."""
    level = np.abs(audio)
    onset = np.argmax(level >= _ONSET * level.max())
    return audio[onset:][: MAX_ROOM_SECONDS * SAMPLE_RATE]


def load_noises(source: str) -> list[Tensor]:
    """Sounds of unit power."""
    sounds = nonspeech.sounds(_GENERATED_NOISE_SECONDS) if source == GENERATED else _read_folder(source, _shorten_noise)
    return [torch.from_numpy(sound / np.sqrt(np.mean(sound**2.0))).float() for sound in sounds]


def load_rooms(source: str) -> list[Tensor]:
    """Impulse responses, with the direct sound at sample 0."""
    generated = map(_generate_room, map(np.random.default_rng, range(_N_GENERATED_ROOMS)))
    responses = generated if source == GENERATED else _read_folder(source, _shorten_room)
    return [torch.from_numpy(response).float() for response in responses]


# ---- The arithmetic, on audio of shape (B, samples) that is zero beyond its lengths


def _within_full_scale(audio: Tensor) -> Tensor:
    return audio / audio.abs().amax(1, keepdim=True).clamp(min=1)


def reverberate(audio: Tensor, lengths: Tensor, responses: Sequence[Tensor]) -> Tensor:
    """Convolve each clip with its response. It keeps its length and its power."""
    n_samples = audio.shape[1]
    taps, _ = pad([response[:n_samples] for response in responses], audio.device)
    size = round_up(n_samples + taps.shape[1])  # libraries keep a plan for each size
    spectrum = torch.fft.rfft(audio, size) * torch.fft.rfft(taps, size)
    wet = torch.fft.irfft(spectrum, size)[:, :n_samples] * valid_mask(audio, lengths)
    gain = audio.norm(dim=1, keepdim=True) / wet.norm(dim=1, keepdim=True).clamp(min=_TINY)
    return _within_full_scale(wet * gain)


def add_noise(audio: Tensor, lengths: Tensor, noises: Sequence[Tensor], snr_db: Tensor) -> Tensor:
    """Add to each clip its noise of unit power, looped from a random point, `snr_db` (B,) below the clip's power."""
    n_samples = audio.shape[1]
    loops = []
    for noise in noises:
        start = int(torch.randint(len(noise), ()))
        if start + n_samples > len(noise):
            noise = noise.repeat((start + n_samples) // len(noise) + 1)
        loops.append(noise[start : start + n_samples])
    noise = send(torch.stack(loops), audio.device) * valid_mask(audio, lengths)
    level = audio.norm(dim=1) / send(lengths.sqrt(), audio.device)  # root mean square
    gain = level * send(10 ** (-snr_db / 20), audio.device)
    return _within_full_scale(audio + gain[:, None] * noise)


def draw(sounds: Sequence[Tensor], count: int) -> list[Tensor]:
    return [sounds[i] for i in torch.randint(len(sounds), (count,)).tolist()]


class Acoustics:
    """`noise` and `rooms` are each "generated", a folder of audio, or None. Rooms are impulse responses."""

    def __init__(self, noise: str | None, rooms: str | None) -> None:
        self.noises = load_noises(noise) if noise else []
        self.rooms = load_rooms(rooms) if rooms else []

    def __call__(self, batch: Batch, share: float) -> Batch:
        """Each clip gets a room with chance `share`, and then a noise with that chance, by torch's CPU generator."""
        audio = batch.audio
        for sounds, change in (self.rooms, self._move), (self.noises, self._disturb):
            if not sounds or not share:
                continue
            chosen = torch.nonzero(torch.rand(len(audio)) < share)[:, 0]
            if len(chosen):
                rows = send(chosen, audio.device)
                audio = audio.index_copy(0, rows, change(audio[rows], batch.lengths[chosen]))
        return replace(batch, audio=audio)

    def _move(self, audio: Tensor, lengths: Tensor) -> Tensor:
        echo_gains = 10 ** (torch.empty(len(audio)).uniform_(*ECHO_DB) / 20)
        responses = [
            torch.cat([room[:_DIRECT_SAMPLES], gain * room[_DIRECT_SAMPLES:]])
            for room, gain in zip(draw(self.rooms, len(audio)), echo_gains, strict=True)
        ]
        return reverberate(audio, lengths, responses)

    def _disturb(self, audio: Tensor, lengths: Tensor) -> Tensor:
        snr_db = torch.empty(len(audio)).uniform_(*SNR_DB)
        return add_noise(audio, lengths, draw(self.noises, len(audio)), snr_db)
