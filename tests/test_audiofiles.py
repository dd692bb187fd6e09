"""Audio files."""

import io

import av
import numpy as np
import pytest
import soundfile
import soxr
from helpers import beeps, lay_out, prepare
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio import preprocess
from nanoaudio.audiofiles import decode, plain, read_audio
from nanoaudio.audiofiles.source import Source
from nanoaudio.console import InputError


def encode(path, audio, container, codec, rate, options=None):
    bit_rate = 96_000 if (codec, rate) == ("mp3", 44_100) else 0  # 0 is the default, at which av 19.2 fails there
    with av.open(str(path), "w", container, options) as file:
        stream = file.add_stream(codec, rate=rate, layout="stereo", bit_rate=bit_rate)
        frame = av.AudioFrame.from_ndarray(np.stack([soxr.resample(audio, 16_000, rate)] * 2), "fltp", "stereo")
        frame.sample_rate = rate
        file.mux(stream.encode(frame) + stream.encode(None))
    return path


@pytest.mark.slow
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
    with pytest.raises(InputError, match=r"a\.wav: truncated"):
        read_audio(path)


def test_chained_ogg_is_read_whole(tmp_path):
    parts = [encode(tmp_path / name, beeps("abcd" * 2), "ogg", "libopus", 48_000).read_bytes() for name in "ab"]
    assert len(read_audio(lay_out(tmp_path, {"c.ogg": b"".join(parts)}) / "c.ogg")) == pytest.approx(32_000, abs=700)


def test_bad_audio_is_skipped_by_name(tmp_path):
    good = beeps("ab cd")
    floats = {"loud": 8 * good, "tiny": good[:100], "silent": 0 * good, "nan": np.r_[good, np.nan]}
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


@given(
    st.integers(1, 20_000),
    st.floats(0, 1, allow_subnormal=False),
    st.sampled_from(["whole", "cut", "flipped", "tagged"]),
)
def test_the_quick_flac_reader_agrees_with_the_careful_one(n_samples, where, damage):
    file = io.BytesIO()
    soundfile.write(file, np.random.default_rng(0).integers(-999, 999, n_samples, np.int16), 16_000, format="FLAC")
    data = bytearray(file.getvalue())
    at = int(where * (len(data) - 1))
    if damage == "flipped":
        data[at] ^= 16
    content = bytes({"cut": data[:at], "tagged": data + b"TAG".ljust(128)}.get(damage, data))
    outcomes = []
    for quick in True, False:
        try:
            audio = decode("a.flac", content=content, allow_int16=quick).samples
            outcomes.append((audio / 32768 if audio.dtype == np.int16 else audio).tolist())
        except InputError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]
    assert damage != "whole" or len(plain.quick_flac(Source(io.BytesIO(content)))) == n_samples


@pytest.fixture(scope="module")
def mp3(tmp_path_factory):
    """4.4 s of it."""
    path = tmp_path_factory.mktemp("mp3") / "a.mp3"
    return encode(path, beeps("ab cd bad dac " * 3), "mp3", "mp3", 44_100, {"id3v2_version": "0"}).read_bytes()


def id3(n_bytes):
    return b"ID3\4\0\0" + bytes([0, 0, n_bytes >> 7, n_bytes & 127]) + bytes(n_bytes)


def test_an_mp3_is_read_past_small_faults(mp3, tmp_path):
    middle = len(mp3) // 2
    glitch = mp3[:middle] + b"\xff\xfb\x90\x00" + b"\xff" * 600 + mp3[middle + 604 :]
    faulty = {mp3 + bytes(20_000): 4.4, mp3 + b"LYRICSBEGIN" + b"la " * 99: 4.4, mp3 + id3(99) + mp3: 8.8, glitch: 4.4}
    for content, seconds in faulty.items():
        (tmp_path / "a.mp3").write_bytes(content)
        audio, warnings = decode(tmp_path / "a.mp3")
        assert len(audio) / 16_000 == pytest.approx(seconds, abs=0.15) and "a.mp3: it " in warnings[0]
        assert np.array_equal(decode("held in a table", content=content).samples, audio)


def test_an_mp3_loses_only_the_frames_that_are_damaged(mp3, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 48_000).astype(np.float32)
    whole = encode(tmp_path / "a.mp3", noise, "mp3", "mp3", 16_000).read_bytes()
    middle = len(whole) // 2
    false_header = b"\xff\xfb\xe0\x00"  # of a frame that is ten times as long as these
    audio, warnings = decode("a.mp3", content=whole[:middle] + bytes(150) + false_header + whole[middle + 154 :])
    assert np.count_nonzero(audio[2000:-2000] == 0) <= 3 * 576
    assert "bad frames" in warnings[0]
    with pytest.raises(InputError, match="damaged: "):  # as a download that was given up leaves it
        decode("a.mp3", content=whole[:1000] + bytes(middle) + whole[1000 + middle :])
    joined = decode("a.mp3", content=whole + id3(16_000) + mp3).samples  # with a picture, and at another rate
    assert len(joined) / 16_000 == pytest.approx(3 + 4.4, abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [bytes(3000), np.random.default_rng(0).bytes(3000), bytes(200)])
def test_damage_in_an_mp3_does_not_move_what_follows(damage, tmp_path):
    audio = np.random.default_rng(0).normal(0, 0.01, 20 * 16_000).astype(np.float32)
    audio[15 * 16_000 :][:80] = 0.9
    whole = encode(tmp_path / "a.mp3", audio, "mp3", "mp3", 44_100).read_bytes()
    damaged = whole[:30_000] + damage + whole[30_000 + len(damage) :]
    click = decode("a.mp3", content=damaged).samples[10 * 16_000 :].argmax() / 16_000 + 10
    assert click == pytest.approx(15, abs=0.06)


def test_lost_audio_is_refused(mp3):
    with pytest.raises(InputError, match="truncated: it holds 5.%"):
        decode("a.mp3", content=id3(5_000) + mp3[: int(0.55 * len(mp3))])
    file = io.BytesIO()
    soundfile.write(file, beeps("abcd" * 80), 16_000, format="FLAC")
    flac = file.getvalue()
    for n_bytes in 10, len(flac) // 3:
        damaged = flac[:20_000] + bytes(n_bytes) + flac[20_000 + n_bytes :]
        if n_bytes > 10:
            with pytest.raises(InputError, match="damaged: "):
                decode("a.flac", content=damaged)
        else:  # what follows the damage stays in its place
            audio, warnings = decode("a.flac", content=damaged)
            assert np.array_equal(audio[50_000:], decode("a.flac", content=flac).samples[50_000:])
            assert "bad frames" in warnings[0]


def test_a_header_that_is_a_little_off_gets_a_warning():
    file = io.BytesIO()
    soundfile.write(file, beeps("ab"), 16_000, format="WAV")
    audio, warnings = decode("a.wav", content=file.getvalue()[:-1_000])
    assert len(audio) == 5_900 and "0.031 s shorter" in warnings[0]


def test_an_ogg_file_needs_no_end_mark(tmp_path):
    ogg = encode(tmp_path / "a.ogg", beeps("abcd" * 8), "ogg", "libopus", 48_000).read_bytes()
    audio, warnings = decode("a.ogg", content=ogg[: ogg.rindex(b"OggS")])
    assert len(audio) > 2.9 * 16_000 and "no end mark" in warnings[0]


def record(path, container, tracks, default=0):
    """Each track is a list of the seconds at which a one-second tone starts; track n sounds at n + 1 tenths."""
    with av.open(str(path), "w", container) as file:
        streams = [file.add_stream("libopus", rate=48_000, layout="mono") for _ in tracks]
        streams[default].disposition = av.stream.Disposition.default.value
        for number, (stream, starts) in enumerate(zip(streams, tracks, strict=True)):
            tone = (number + 1) / 10 * np.sin(np.arange(960, dtype=np.float32) * np.pi / 48)
            for at in (48_000 * start + offset for start in starts for offset in range(0, 48_000, 960)):
                frame = av.AudioFrame.from_ndarray(tone[None], "flt", "mono")
                frame.sample_rate, frame.pts = 48_000, at
                file.mux(stream.encode(frame))
            file.mux(stream.encode(None))
    return path


def test_the_default_track_is_read_on_the_containers_clock(tmp_path):
    audio, warnings = decode(record(tmp_path / "a.mkv", "matroska", [[0], [2, 4]], default=1))
    levels = [np.abs(audio[16_000 * second :][1_600:14_400]).max() for second in range(5)]
    assert levels == pytest.approx([0, 0, 0.2, 0, 0.2], abs=0.03) and "2 audio tracks" in warnings[0]
    audio, warnings = decode(record(tmp_path / "a.webm", "webm", [[2]]))  # a player starts where the sound does
    assert len(audio) == pytest.approx(16_000, abs=400) and not warnings


def test_channels_are_chosen_mixed_or_found_to_cancel(tmp_path):
    left, right = beeps("ab"), beeps("cd")
    soundfile.write(tmp_path / "call.wav", np.c_[left, right], 16_000, "FLOAT")
    soundfile.write(tmp_path / "inverted.wav", np.c_[0.9 * left, -left], 16_000, "FLOAT")
    assert np.array_equal(read_audio(tmp_path / "call.wav", channel=1), right)
    np.testing.assert_allclose(read_audio(tmp_path / "call.wav"), (left + right) / 2, atol=1e-6)
    with pytest.raises(InputError, match="channels 0 to 1"):
        read_audio(tmp_path / "call.wav", channel=2)
    audio, warnings = decode(tmp_path / "inverted.wav")
    assert np.array_equal(audio, -left) and "cancel" in warnings[0]


SPHERE = b"NIST_1A\n   1024\nchannel_count -i 1\nsample_rate -i 8000\nsample_n_bytes -i 1\n"


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"version 1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"/annex/objects/SHA256E-s9--00.wav\n", "git annex get"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "web page"),
        ((SPHERE + b"sample_coding -s27 ulaw,embedded-shorten-v2.00\nend_head\n").ljust(2_000), "sph2pipe"),
    ],
    ids=["lfs", "annex", "html", "shorten"],
)
def test_what_cannot_be_read_is_named_for_what_it_is(content, cause):
    with pytest.raises(InputError, match=cause):
        decode("a.wav", content=content)


def test_lack_of_memory_names_the_file(corpus, monkeypatch):
    monkeypatch.setattr(soundfile.SoundFile, "read", lambda *args, **kwargs: bytearray(2**58))
    with pytest.raises(InputError, match="0.wav: not enough memory"):
        read_audio(corpus / "0.wav")


def test_a_channel_that_a_mono_file_lacks_gets_a_warning(tmp_path):
    soundfile.write(tmp_path / "mono.wav", beeps("ab"), 16_000)
    assert "it has only one" in decode(tmp_path / "mono.wav", 1, None)[1][0]
    assert not decode(tmp_path / "mono.wav", 0, None)[1]
