"""Apply a diffusion recogniser."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from nanoaudio import train_diffusion
from nanoaudio.console import InputError
from nanoaudio.inference import windows
from nanoaudio.inference.text import TextModel

SAMPLER_FLAGS = ("steps", "guidance", "resample", "jump", "progressive", "seed")
_RESAMPLING = {"resample", "jump", "progressive"}


class DiffusionModel(TextModel):
    own_flags = (*TextModel.own_flags, *SAMPLER_FLAGS, "show_steps")
    sampler = train_diffusion.Sampler()
    watch: train_diffusion.Watch = None

    @property
    def decoder(self) -> str:
        return f"sampling in {self.sampler.steps} steps, with a guidance of {self.sampler.guidance:g}"

    @property
    def reach(self) -> int:  # type: ignore[override]
        return windows.SURE_OF_A_PAUSE if self.network.drafts else 0

    def use_sampler(self, **settings: Any) -> None:
        """Change any of steps, guidance, resample, jump, progressive and seed."""
        if self.network.absorbing and settings.keys() & _RESAMPLING:
            raise InputError(
                "resampling is for uniform noise, and this model's is absorbing; train with --noise uniform"
            )
        self.sampler = replace(self.sampler, **settings)

    def _write(self, audio: Tensor, lengths: Tensor) -> list[str]:
        encoded = self.network.upper(*self.lower(audio, lengths), augment=0)
        return train_diffusion.transcribe(self.network, encoded, self.sampler, self.watch)
