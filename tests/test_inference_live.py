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
from nanoaudio.audiofiles.streams import decode_stream
from nanoaudio.console import InputError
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


@pytest.mark.slow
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
    with pytest.raises(InputError, match="--sample-rate"):
        list(decode_stream(io.BytesIO((TALK * 32767).astype("<i2").tobytes())))


@pytest.mark.slow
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
    with pytest.raises(InputError, match="in Hz"):
        model.transcribe(audio, sample_rate=44.1)


def test_speech_in_steady_noise_is_all_kept():
    speech = np.concatenate([np.zeros(16_000, np.float32), beeps("ab cd bad dac ab ab ab cd")] * 3)
    noise = np.random.default_rng(0).normal(0, speech.std(), len(speech)).astype(np.float32)  # 0 dB
    kept = np.zeros(len(speech), bool)
    for start, audio in live.utterances([speech + noise], 128_000):
        kept[round(16_000 * start) :][: len(audio)] = True
    assert kept[np.abs(speech) > 0.1].all()
    assert not kept.all()


def piped(samples, form, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, 16_000, format=form, **options)
    return file.getvalue()


def test_opposed_channels_on_a_pipe_give_the_loudest(capsys):
    data = piped(np.stack([TALK, -0.9 * TALK], 1), "WAV", subtype="FLOAT")
    assert np.allclose(np.concatenate(list(decode_stream(io.BytesIO(data)))), TALK)
    assert "cancel" in capsys.readouterr().err


def test_a_header_beats_the_sample_rate_flag():
    data = piped(TALK, "WAV", subtype="FLOAT")
    assert np.array_equal(np.concatenate(list(decode_stream(io.BytesIO(data), 8000))), TALK)


def test_a_pipe_goes_on_past_bad_frames():
    data = piped(TALK, "MP3")
    damaged = data[:3000] + bytes(range(200)) * 2 + data[3400:]
    assert sum(map(len, decode_stream(io.BytesIO(damaged)))) > 0.9 * len(TALK)
