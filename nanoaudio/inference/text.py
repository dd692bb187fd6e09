"""Apply a network that writes its own text, by its method `transcribe`."""

from itertools import chain

import numpy as np
from torch import Tensor

from nanoaudio import SAMPLE_RATE
from nanoaudio.inference import windows
from nanoaudio.inference.model import Model, Result


class TextModel(Model):
    own_flags: tuple[str, ...] = ("details", "report", "compare")

    def results(self, recordings: list[np.ndarray]) -> list[Result]:
        pairs = zip(self.texts(recordings), recordings, strict=True)
        return [{"text": text, "seconds": len(audio) / SAMPLE_RATE} for text, audio in pairs]

    def texts(self, recordings: list[np.ndarray]) -> list[str]:
        """Text that is written whole cannot be joined frame by frame, so long audio is cut where it is quiet."""
        pieces_of = [windows.cut_where_quiet(audio, self.window_samples) for audio in recordings]
        texts = iter(self.in_batches(list(chain(*pieces_of)), self._write))
        parts_of = [[next(texts) for _ in pieces] for pieces in pieces_of]
        return [self.network.vocab.gap.join(part for part in parts if part) for parts in parts_of]

    def _write(self, audio: Tensor, lengths: Tensor) -> list[str]:
        return self.network.transcribe(audio, lengths)
