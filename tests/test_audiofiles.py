"""Audio files."""

import av
import numpy as np
import pytest
import soundfile
import soxr
from helpers import beeps, lay_out, prepare

from nanoaudio import preprocess
from nanoaudio.audiofiles import read_audio
from nanoaudio.console import InputError


def encode(path, audio, container, codec, rate, options=None):
    with av.open(str(path), "w", container, options) as file:
        stream = file.add_stream(codec, rate=rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(np.stack([soxr.resample(audio, 16_000, rate)] * 2), "fltp", "stereo")
        frame.sample_rate = rate
        file.mux(stream.encode(frame) + stream.encode(None))
    return path


@pytest.mark.parametrize(
    "container, codec, rate, options",
    [
        ("wav", "pcm_s24le", 48_000, None),
        ("wav", "pcm_mulaw", 8_000, None),
        ("flac", "flac", 44_100, None),
        ("aiff", "pcm_s16be", 22_050, None),
        ("mp3", "mp3", 44_100, None),
        ("mp3", "mp3", 32_000, {"write_xing": "0"}),
        ("mp4", "aac", 44_100, None),
        ("webm", "libopus", 48_000, None),
        ("ogg", "libopus", 48_000, None),
    ],
)
def test_formats_are_read_whole_whatever_their_name(container, codec, rate, options, tmp_path):
    audio = beeps("ab cd bad dac " * 3)
    path = encode(tmp_path / "any:name.wav", audio, container, codec, rate, options)
    read = read_audio(path)
    assert 0 <= len(read) - len(audio) + 2 < 1_500 and read.std() == pytest.approx(audio.std(), rel=0.1)
    if not options:  # a bare MP3 stream does not say how long it is
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        with pytest.raises(InputError, match="truncated"):
            read_audio(path)


def test_tags_that_are_not_utf8_do_no_harm(tmp_path):
    mp3 = encode(tmp_path / "a.mp3", beeps("abcd"), "mp3", "mp3", 44_100, {"id3v2_version": "0"}).read_bytes()
    title = b"TIT2" + (5).to_bytes(4) + b"\0\0" + b"\3caf\xe9"  # it claims UTF-8, and is Latin-1
    (tmp_path / "b.mp3").write_bytes(b"ID3\4\0\0" + len(title).to_bytes(4) + title + mp3)
    assert np.array_equal(read_audio(tmp_path / "b.mp3"), read_audio(tmp_path / "a.mp3"))


@pytest.mark.parametrize("container", ["NIST", "AU", "W64", "RF64", "AIFF"])
def test_truncated_pcm_is_noticed(container, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", beeps("abcd"), 16_000, format=container)
    assert len(read_audio(path)) == 9_600
    path.write_bytes(path.read_bytes()[:9_000])
    with pytest.raises(InputError, match="truncated"):
        read_audio(path)


def test_chained_ogg_is_read_whole(tmp_path):
    parts = [encode(tmp_path / name, beeps("abcd" * 2), "ogg", "libopus", 48_000).read_bytes() for name in "ab"]
    assert len(read_audio(lay_out(tmp_path, {"c.ogg": b"".join(parts)}) / "c.ogg")) == pytest.approx(32_000, abs=700)


def test_bad_audio_is_skipped_by_name(tmp_path):
    good = beeps("ab cd")
    floats = {"loud": 8 * good, "tiny": good[:100], "silent": 0 * good, "nan": np.append(good, np.nan)}
    lay_out(
        tmp_path / "in", {"empty.wav": b"", "words.mp3": "hello", "list.mp3": "ffconcat version 1.0\nfile loud.wav"}
    )
    for name, audio in floats.items():
        soundfile.write(tmp_path / f"in/{name}.wav", audio, 16_000, "FLOAT")
    soundfile.write(tmp_path / "in/slow.wav", good, 10)
    with pytest.raises(SystemExit, match="only 1 of 8"):
        prepare(tmp_path / "in", out=tmp_path / "out")
    _, report = prepare(tmp_path / "in", "--min-kept", 0, out=tmp_path / "out")
    reasons = {row["source"].rpartition("/")[2]: row["reason"] for row in report["skipped"]}
    expected = {"empty.wav": "empty", "words.mp3": "not audio", "list.mp3": "not audio", "tiny.wav": "only 0.006 s"}
    for name, reason in (expected | {"silent.wav": "silent;", "nan.wav": "NaN", "slow.wav": "10 Hz"}).items():
        assert reason in reasons[name]
    np.testing.assert_allclose(preprocess.load(tmp_path / "out").audio(0), good / np.abs(good).max(), atol=1e-4)
