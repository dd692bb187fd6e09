import io
import json
import sys
import tracemalloc
from itertools import repeat
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import soxr
from helpers import beeps

from nanoaudio import infer
from nanoaudio.inference import live

SPOKEN = ["ab cd bad", "dac ab dac", "bad cd"]
ROOM = np.random.default_rng(0).normal(0, 0.002, 40_000).astype(np.float32)
TALK = np.concatenate([part for text in SPOKEN for part in (ROOM, beeps(text))])
ENDS = np.cumsum([2.5 + len(beeps(text)) / 16_000 for text in SPOKEN]) - 0.1


class Microphone(io.BytesIO):
    """Gives a little at a time, and ends as a user ends it."""

    def read1(self, n_bytes):
        if self.tell() == len(self.getvalue()):
            raise KeyboardInterrupt
        return super().read1(min(n_bytes, 640))


@pytest.mark.parametrize(("form", "rate", "flags"), [("WAV", 44_100, ""), ("RAW", 16_000, "--sample-rate 16000")])
def test_each_utterance_is_printed_within_a_second_of_audio(form, rate, flags, ctc_run, monkeypatch):
    microphone, printed = Microphone(), []
    soundfile.write(microphone, soxr.resample(TALK, 16_000, rate), rate, "PCM_16", format=form)
    microphone.seek(0)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=microphone, isatty=lambda: False))
    monkeypatch.setattr("builtins.print", lambda line, **_: printed.append((line, microphone.tell() / 2 / rate)))
    infer.main([str(ctc_run), "-", "--format", "jsonl", *flags.split()])
    rows = [json.loads(line) for line, _ in printed]
    assert [row["text"] for row in rows] == SPOKEN
    assert [row["words"][-1]["end"] for row in rows] == pytest.approx(ENDS, abs=0.3)
    assert all(0 < heard - end < 1 for (_, heard), end in zip(printed, ENDS, strict=True))


def test_samples_with_no_header_are_not_guessed_at():
    with pytest.raises(live.InputError, match="--sample-rate"):
        list(live.decode_stream(io.BytesIO((TALK * 32767).astype("<i2").tobytes())))


def test_memory_is_flat_with_no_pause_and_with_no_speech():
    tracemalloc.start()
    sizes = [len(audio) for _, audio in live.utterances(repeat(beeps("ab cd bad"), 200), 128_000)]
    assert list(live.utterances(repeat(50 * ROOM, 100), 128_000)) == []
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(sizes) == 200 * len(beeps("ab cd bad")) and max(sizes) <= 128_000 and peak < 4e6


def test_an_array_may_have_any_sample_rate(ctc_run):
    model, audio = infer.load(ctc_run), soxr.resample(beeps("ab cd bad"), 16_000, 44_100)
    assert model.transcribe(audio, sample_rate=44_100) == "ab cd bad" != model.transcribe(audio)
    assert model.align(audio, "ab cd bad", sample_rate=44_100)[0]["end"] == pytest.approx(1.1, abs=0.1)
    with pytest.raises(live.InputError, match="in Hz"):
        model.transcribe(audio, sample_rate=44.1)
