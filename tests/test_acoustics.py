"""Noise and rooms."""

import numpy as np
import pytest
import soundfile
import torch
from helpers import beeps

from bench import rooms
from nanoaudio import acoustics, preprocess
from nanoaudio.console import InputError


def batch_of(*clips):
    audio, lengths = preprocess.pad([torch.as_tensor(clip) for clip in clips])
    return preprocess.Batch(list(range(len(clips))), audio, lengths, [""] * len(clips))


@pytest.fixture(autouse=True)
def few_generated(monkeypatch):
    monkeypatch.setattr(acoustics, "_N_GENERATED_ROOMS", 6)
    monkeypatch.setattr(acoustics, "_GENERATED_NOISE_SECONDS", 20)


@pytest.mark.slow
def test_a_share_of_the_clips_changes_by_the_seed_alone_and_padding_stays_zero():
    batch = batch_of(*(beeps("a" * (1 + i % 3), i) for i in range(60)))
    before = batch.audio.clone()
    torch.manual_seed(0)
    state = torch.get_rng_state()
    change = preprocess.Acoustics("generated", "generated")
    assert torch.equal(change(batch, 0).audio, before) and torch.equal(torch.get_rng_state(), state)
    changed = change(batch, 0.3)
    torch.manual_seed(0)
    assert torch.equal(preprocess.Acoustics("generated", "generated")(batch, 0.3).audio, changed.audio)
    assert 20 < (changed.audio != before).any(1).sum() < 42  # 51% get a room, a noise or both
    assert torch.equal(batch.audio, before) and torch.equal(changed.lengths, batch.lengths)
    assert not any(row[length:].any() for row, length in zip(changed.audio, batch.lengths, strict=True))
    assert changed.audio.abs().max() <= 1


def test_a_room_is_a_convolution_that_does_not_delay_the_direct_sound(tmp_path):
    response = np.zeros(3_000, np.float32)
    response[[700, 900, 2_500]] = 0.5, -0.9, 0.3  # an echo is louder than the direct sound
    soundfile.write(tmp_path / "room.wav", response, 16_000, "FLOAT")
    clips = [beeps("abc"), beeps("d")]
    batch = batch_of(*clips)
    wet = acoustics.reverberate(batch.audio, batch.lengths, acoustics.load_rooms(str(tmp_path)) * 2)
    for row, clip in zip(wet, clips, strict=True):
        expected = np.convolve(clip, response[700:])[: len(clip)]
        expected *= np.linalg.norm(clip) / np.linalg.norm(expected)
        np.testing.assert_allclose(row[: len(clip)], expected, atol=1e-5)


def test_noise_lies_below_each_clips_own_power():
    batch = batch_of(beeps("abcd"), 0.1 * beeps("a"))
    hum = torch.tensor([1.0, -1.0, 1.0])
    added = acoustics.add_noise(batch.audio, batch.lengths, [hum, hum], torch.tensor([20.0, 6.0])) - batch.audio
    assert (20 * (batch.audio.norm(dim=1) / added.norm(dim=1)).log10()).tolist() == pytest.approx([20, 6], abs=0.01)


def test_a_folder_is_read_within_a_bound(tmp_path, monkeypatch, capsys):
    with pytest.raises(InputError, match="no usable audio"):
        preprocess.Acoustics(str(tmp_path), None)
    for name, audio in {"a": beeps("abcd" * 5), "b": np.pad(beeps("a"), 50_000), "c": np.zeros(900)}.items():
        soundfile.write(tmp_path / f"{name}.wav", audio, 16_000)
    monkeypatch.setattr(acoustics, "MAX_NOISE_SECONDS", 3)
    noises = acoustics.load_noises(str(tmp_path))
    assert [len(noise) for noise in noises] == pytest.approx([16_000, 4_800], abs=5)
    assert [float(noise.square().mean()) for noise in noises] == pytest.approx([1, 1], abs=1e-3)
    assert "c.wav: silent" in capsys.readouterr().err


def test_the_noisy_copy_of_a_test_set_is_seeded(corpus, tmp_path):
    (tmp_path / "t.csv").write_text(f"audio,text\n{corpus / '0.wav'},ab")
    rooms.main(["gather", str(corpus / "1.wav"), str(tmp_path / "noise")])
    copies = []
    for name, seed in {"a": 0, "b": 0, "c": 1}.items():
        flags = ["--noise", str(tmp_path / "noise"), "--rooms", "generated", "--seed", str(seed)]
        rooms.main(["copy", str(tmp_path / "t.csv"), str(tmp_path / name), *flags])
        copies.append(preprocess.read_audio(tmp_path / name / "00000.flac"))
    assert np.array_equal(copies[0], copies[1]) and not np.array_equal(copies[0], copies[2])
    assert len(copies[0]) == len(preprocess.read_audio(corpus / "0.wav"))
    assert "00000.flac,ab" in (tmp_path / "a/test.csv").read_text()
