"""Apply a network that writes its own text, by its method `transcribe`."""

import numpy as np
from torch import Tensor

from nanoaudio import SAMPLE_RATE
from nanoaudio.audiofiles import silence
from nanoaudio.inference.model import Model, Result


class TextModel(Model):
    own_flags: tuple[str, ...] = ("details", "report", "compare")
    reach = 0  # the samples in a piece of a long recording, if it bears more than a window

    def results(self, recordings: list[np.ndarray]) -> list[Result]:
        spans_of = [silence.quiet_spans(audio, self.window_samples, self.reach) for audio in recordings]
        pieces = [audio[span] for audio, spans in zip(recordings, spans_of, strict=True) for span in spans]
        texts = iter(self.in_batches(pieces, self._write))
        results = []
        for audio, spans in zip(recordings, spans_of, strict=True):
            parts = filter(None, [next(texts) for _ in spans])
            results.append({"text": self.network.vocab.gap.join(parts), "seconds": len(audio) / SAMPLE_RATE})
        return results

    def _write(self, audio: Tensor, lengths: Tensor) -> list[str]:
        return self.network.transcribe(audio, lengths)
