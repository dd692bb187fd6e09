"""Apply a diffusion recogniser."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from nanoaudio import train_diffusion
from nanoaudio.audiofiles import SAMPLE_RATE
from nanoaudio.console import InputError
from nanoaudio.inference import windows
from nanoaudio.inference.model import Model, Result

_RESAMPLING = {"resample", "jump", "progressive"}


class DiffusionModel(Model):
    sampler = train_diffusion.Sampler()
    watch: Callable[[str], None] | None = None  # is shown the text after each step

    def use_sampler(self, **settings: Any) -> None:
        """Change any of steps, guidance, resample, jump, progressive and seed."""
        if self.network.absorbing and settings.keys() & _RESAMPLING:
            raise InputError(
                "resampling is for uniform noise, and this model's is absorbing; train with --noise uniform"
            )
        self.sampler = replace(self.sampler, **settings)

    def results(self, recordings: list[np.ndarray]) -> list[Result]:
        # Text that is written whole cannot be joined frame by frame, so long audio is cut and not windowed.
        pieces_of = [windows.cut_where_quiet(audio, self.window_samples) for audio in recordings]
        texts = iter(self.in_batches(list(chain(*pieces_of)), self._sample))
        gap = " " if " " in self.network.vocab.ids else ""
        results = []
        for audio, pieces in zip(recordings, pieces_of, strict=True):
            parts = [next(texts) for _ in pieces]
            text = gap.join(part for part in parts if part)
            results.append({"text": text, "seconds": len(audio) / SAMPLE_RATE})
        return results

    def _sample(self, audio: Tensor, lengths: Tensor) -> list[str]:
        encoded = self.network.encode(audio, lengths)
        return train_diffusion.transcribe(self.network, encoded, self.sampler, self.watch)
