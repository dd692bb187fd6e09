"""Apply a network that writes its own text, by its method `transcribe`."""

import numpy as np
from torch import Tensor

from nanoaudio import SAMPLE_RATE
from nanoaudio.inference import windows
from nanoaudio.inference.model import Model, Result


class TextModel(Model):
    own_flags: tuple[str, ...] = ("details", "report", "compare")
    reach = 0  # the samples in a piece of a long recording, if it bears more than a window

    def results(self, recordings: list[np.ndarray]) -> list[Result]:
        pairs = zip(self.texts(recordings), recordings, strict=True)
        return [{"text": text, "seconds": len(audio) / SAMPLE_RATE} for text, audio in pairs]

    def texts(self, recordings: list[np.ndarray]) -> list[str]:
        spans_of = [windows.quiet_spans(audio, self.window_samples, self.reach) for audio in recordings]
        pieces = [audio[span] for audio, spans in zip(recordings, spans_of, strict=True) for span in spans]
        texts = iter(self.in_batches(pieces, self._write))
        parts_of = [[next(texts) for _ in spans] for spans in spans_of]
        return [self.network.vocab.gap.join(part for part in parts if part) for parts in parts_of]

    def _write(self, audio: Tensor, lengths: Tensor) -> list[str]:
        return self.network.transcribe(audio, lengths)
