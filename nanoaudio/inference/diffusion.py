"""Apply a diffusion recogniser."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from nanoaudio import train_diffusion
from nanoaudio.console import InputError
from nanoaudio.inference import windows
from nanoaudio.inference.text import TextModel
from nanoaudio.search.beam import Emissions

SAMPLER_FLAGS = ("steps", "guidance", "resample", "jump", "progressive", "seed")
_RESAMPLING = {"resample", "jump", "progressive"}


class DiffusionModel(TextModel):
    own_flags = (*TextModel.own_flags, *SAMPLER_FLAGS, "show_steps")
    sampler = train_diffusion.Sampler()
    watch: train_diffusion.Watch = None

    @property
    def decoder(self) -> str:
        return f"sampling in {self.sampler.steps} steps, with a guidance of {self.sampler.guidance:g}"

    def use_sampler(self, **settings: Any) -> None:
        """Change any of steps, guidance, resample, jump, progressive and seed."""
        if self.network.absorbing and settings.keys() & _RESAMPLING:
            raise InputError(
                "resampling is for uniform noise, and this model's is absorbing; train with --noise uniform"
            )
        self.sampler = replace(self.sampler, **settings)

    def texts(self, recordings: list[np.ndarray]) -> list[str]:
        return self._in_windows(recordings) if self.network.drafts else super().texts(recordings)

    def _in_windows(self, recordings: list[np.ndarray]) -> list[str]:
        """A revised draft knows each symbol's frame, so long audio is joined from overlapping windows, as for CTC."""
        joined = windows.overlapping(recordings, self.window_samples, self.network.encoder.hop, self._hear)
        return [self.network.vocab.decode(whole.ids[:, 0].tolist()) for whole in joined]

    def _hear(self, pieces: list[np.ndarray]) -> list[Emissions]:
        revised = []
        for piece, path in zip(pieces, self.in_batches(pieces, self._revise), strict=True):
            ids = np.array(path or self._silence(len(piece)))[:, None]
            revised.append(Emissions(log_p=np.zeros(ids.shape), ids=ids))
        return revised

    def _silence(self, n_samples: int) -> list[int]:
        """Nothing in each frame, but for a space in the middle."""
        path = [0] * self._n_frames(n_samples)
        path[len(path) // 2] = self.network.vocab.ids.get(" ", 0)
        return path

    def _revise(self, audio: Tensor, lengths: Tensor) -> list[list[int]]:
        encoded = self.network.upper(*self.lower(audio, lengths), augment=0)
        return train_diffusion.revise(self.network, encoded, self.sampler, self.watch)

    def _write(self, audio: Tensor, lengths: Tensor) -> list[str]:
        encoded = self.network.upper(*self.lower(audio, lengths), augment=0)
        return train_diffusion.transcribe(self.network, encoded, self.sampler, self.watch)
