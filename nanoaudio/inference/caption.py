"""Apply a captioner."""

from pathlib import Path

import numpy as np
from torch import Tensor

from nanoaudio import SAMPLE_RATE, alphabet, plots, storage, train_caption
from nanoaudio.console import InputError
from nanoaudio.corpora import Clip
from nanoaudio.inference.model import Audio, Model, Result, to_samples
from nanoaudio.timing.words import join


class CaptionModel(Model):
    own_flags = ("beam", "length_penalty", "attention")
    writes_captions = True
    width = 3  # of the beam
    length_penalty = 1.0

    @property
    def decoder(self) -> str:
        return f"a beam search of width {self.width}, with a length penalty of {self.length_penalty:g}"

    def draw_attention(self, audio: Audio, path: str | Path) -> None:
        """Save a PNG of where the model listened for each word."""
        samples = to_samples(audio)
        (described,) = self.in_batches([samples], self._describe)
        if not described:
            raise InputError(f"{audio}: silent, so there is no caption to draw; check the recording")
        words, attention = described
        with storage.replacing(Path(path), record=True) as file:
            plots.attention(file, samples, words, attention.numpy())

    def results(self, recordings: list[np.ndarray]) -> list[Result]:
        results = []
        for audio, described in zip(recordings, self.in_batches(recordings, self._describe), strict=True):
            words = described[0] if described else []
            results.append({"text": join(words), "seconds": len(audio) / SAMPLE_RATE})
        return results

    def compare(self, clips: list[Clip], texts: list[str], details: int) -> Result:
        rules = self.network.options["rules"]
        references = []
        for clip in clips:
            captions = [alphabet.normalise_by(rules, text) for text in clip.texts]
            with_words = [caption for caption in captions if caption]
            references.append(with_words or captions)
        return train_caption.score([train_caption.split(text) for text in texts], references)

    def _describe(self, audio: Tensor, lengths: Tensor) -> list[tuple[list[str], Tensor]]:
        frames = self.network.encode(audio, lengths)
        return train_caption.describe(self.network, frames, self.width, self.length_penalty)
