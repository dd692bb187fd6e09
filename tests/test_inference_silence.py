import numpy as np
import pytest
from helpers import ROOT, beeps

from nanoaudio import infer, preprocess
from nanoaudio.audiofiles.silence import is_silent, sounding_spans


def hiss(seconds, db, smoothing=1):
    noise = np.random.default_rng(0).standard_normal(int(seconds * 16_000))
    noise = np.convolve(noise, np.ones(smoothing), "same")
    return (noise / noise.std() * 10 ** (db / 20)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0.5, 5, 60])
@pytest.mark.parametrize(("db", "smoothing"), [(-70, 1), (-55, 1), (-60, 40)])
def test_faint_hiss_and_hum_are_silence(seconds, db, smoothing):
    noise = hiss(seconds, db, smoothing)
    hum = 1e-3 * np.sin(2 * np.pi * 120 * np.arange(len(noise)) / 16_000)
    assert is_silent(noise) and is_silent(noise + hum + 0.1) and sounding_spans(noise, 320) == []


@pytest.mark.parametrize("db", [-55, -70])
def test_speech_as_faint_as_the_hiss_around_it_is_kept(db):
    speech = preprocess.read_audio(ROOT / "data/embedded/speech/left-music-zero-up-open.ogg")
    audio = hiss(12, db)
    audio[64_000 : 64_000 + len(speech)] += speech / speech.std() * 10 ** (db / 20)
    (span,) = sounding_spans(audio, 320)
    assert not is_silent(audio) and 48_000 < span.start <= 64_000 and 0 <= span.stop - 64_000 - len(speech) < 16_000


def test_louder_noise_is_passed_over_only_beside_much_louder_sound():
    noise = hiss(5, -40)
    assert not is_silent(noise) and sounding_spans(noise, 320) == [slice(0, len(noise))]
    (span,) = sounding_spans(np.concatenate([noise, beeps("ab cd"), noise]), 320)
    assert 70_000 < span.start < 80_000 < 90_000 < span.stop < 100_000


def test_words_keep_their_times_among_stretches_of_hiss(ctc_run):
    model, noise = infer.load(ctc_run), hiss(5, -60)
    alone, among = model.apply([noise, np.concatenate([noise, beeps("ab cd"), noise, beeps("bad"), noise])])
    assert alone["text"] == "" and among["text"] == "ab cd bad"
    assert [word["end"] for word in among["words"]] == pytest.approx([5.3, 5.6, 11.1], abs=0.3)


def test_a_faint_sound_after_a_pause_is_heard_beside_the_speech(ctc_run):
    model, noise = infer.load(ctc_run), hiss(5, -60)
    speech = beeps("ab cd")
    rustle = hiss(0.2, -40)
    shown = []
    model.network.encoder.log_mel.register_forward_pre_hook(lambda _, inputs: shown.extend(inputs[0]))
    model.transcribe(np.concatenate([speech, noise, rustle, noise]))
    (audio,) = shown
    assert len(speech) + len(rustle) < len(audio) < len(noise)
