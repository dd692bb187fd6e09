"""Text, tables, layouts, audio files, blobs and batches."""

import csv
import io
import json
import shutil
import unicodedata
from contextlib import suppress

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch
from helpers import ROOT, SCRIPTS, beeps
from hypothesis import given
from hypothesis import strategies as st

import audiofiles
import preprocess
import train_ctc
from alphabet import Vocab, error_rates, is_unspaced, normalise
from audiofiles import read_audio
from console import InputError
from corpora import Corpus
from settings import parse


def lay_out(folder, files):
    """Write files; None stands for audio."""
    for i, (name, content) in enumerate(files.items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            soundfile.write(folder / name, beeps("ab cd bad dac", i), 16_000, format="WAV")
        else:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def prepare(*arguments, out):
    preprocess.main([*map(str, arguments), "--out", str(out)])
    rows = [json.loads(line) for line in (out / "manifest.jsonl").read_bytes().splitlines()]
    return rows, json.loads((out / "report.json").read_text())


# ---- Text


@given(st.text(), st.booleans(), st.booleans())
def test_normalising_twice_changes_nothing_in_either_unicode_form(text, keep_case, keep_punctuation):
    once = normalise(text, keep_case, keep_punctuation)
    assert normalise(once, keep_case, keep_punctuation) == once == unicodedata.normalize("NFC", once) == once.strip()
    assert normalise(unicodedata.normalize("NFD", text), keep_case, keep_punctuation) == once


@pytest.mark.parametrize(
    "text, expected",
    [
        ("Don’t ‘stop’ — well-known!", "don't stop well known"),
        ("İSTANBUL Straße ΟΔΟΣ", "istanbul straße οδος"),
        ("हिन्दी। می\u200cخواهم؟", "हिन्दी می\u200cخواهم"),
        ("col·legi пʼять ﬁn", "col·legi п'ять fin"),
        ("Işık haʼ ʼyan", "ışık haʼ ʼyan"),
        ("你好，世界。", "你好 世界"),
    ],
)
def test_normalise(text, expected):
    assert normalise(text) == expected


def test_vocabularies_and_rates():
    chinese = ["".join(map(chr, range(0x4E00 + i, 0x4E00 + i + 10))) for i in range(0, 3000, 10)]
    assert is_unspaced(chinese) and not is_unspaced(["ab cd"]) and len(Vocab.build(chinese, {})) == 3001
    pieces = Vocab.build(["the cat sat", "the hat"] * 5, {}, subwords=20)
    assert pieces.decode(pieces.encode("the cat hat")) == "the cat hat" and len(pieces.encode("the cat")) < 5
    assert error_rates(["a b c d", "e", ""], ["a b c d", "x", "y"])["wer"] == 2 / 5


# ---- Tables


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return lay_out(
        tmp_path_factory.mktemp("tables"), {"clips/é0.wav": None, "clips/é1.wav": None, "clips/é2.wav": None}
    )


cell = st.text(st.sampled_from("ab é\"',;|\t\\#=1\n\u2028"), min_size=1).filter(str.strip)


@given(
    st.lists(cell, min_size=1, max_size=3),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "My recordings\n\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["clips/é{}.wav", "clips\\é{}.wav", "é{}", " CLIPS/É{}.WAV "]),
)
def test_tables_read_back_however_they_were_saved(folder, texts, delimiter, encoding, newline, title, quoting, name):
    texts = [text.replace("\u2028", "x").replace("éé", "é") if encoding == "cp1252" else text for text in texts]
    file = io.StringIO()
    rows = [["File Name", "Transcript"], *([name.format(i), text] for i, text in enumerate(texts)), ["", ""]]
    csv.writer(file, delimiter=delimiter, lineterminator=newline, quoting=quoting).writerows(rows)
    (folder / "t.csv").write_bytes((title + file.getvalue()).encode(encoding))
    clips = Corpus(encoding="cp1252").add(folder / "t.csv")
    assert [(c.audio, c.texts) for c in clips] == [
        (str(folder / f"clips/é{i}.wav"), [t.strip()]) for i, t in enumerate(texts)
    ]


@given(st.lists(st.text().filter(lambda text: "\ufeff" not in text), min_size=1, max_size=3), st.booleans())
def test_json_lines_read_back(folder, texts, escaped):
    rows = [{"audio": f"e\u0301{i}.wav", "text": text} for i, text in enumerate(texts)]
    (folder / "t.jsonl").write_bytes("\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows).encode())
    assert [clip.texts for clip in Corpus().add(folder / "t.jsonl")] == [[text.strip()] for text in texts]


@given(st.binary(max_size=60) | st.text().map(str.encode), st.sampled_from([b"", b"audio,text\n", b'{"audio": ']))
def test_rubbish_is_refused_or_skipped(folder, content, head):
    (folder / "r.csv").write_bytes(head + content)
    try:
        assert not Corpus().add(folder / "r.csv")
    except InputError as error:
        assert "r.csv" in str(error)


@pytest.mark.parametrize(
    "table, texts",
    [
        ('audio,text\né0.wav,"never closed\né1.wav,plain\né2.wav,closes"', ['"never closed', "plain", 'closes"']),
        ('client_id\tpath\tsentence\nx\té0.wav\t"Hi\nx\té1.wav\t"Go" home', ['"Hi', '"Go" home']),
        ('é0|"1 raw|"one raw\né1|b b|b b"', ['"one raw', 'b b"']),
        ("audio,text\né0.wav,NA\né1.wav,007\né2.wav,null", ["NA", "007", "null"]),
        ('{"audio": "é0.wav", "text": 1.10}', ["1.10"]),
        ("é0.wav\tno header", ["no header"]),
        ("é0|Hello.|anna\né1|你好|spk1", ["Hello.", "你好"]),
        ("audio,text,label\né0,,sad", [""]),
        ("audio,text,speaker\né0,a,x\né1,b,y\né2,Hello, world,", ["a", "b"]),
    ],
)
def test_text_stays_text(folder, table, texts):
    assert [clip.texts[0] for clip in Corpus().add(lay_out(folder, {"q.csv": table}) / "q.csv")] == texts


def test_bad_lines_are_named(folder):
    table = "audio;start;end;text\né0;0,5;1,25;a\né0;x;1;b\nnone;0;1;c\né1;0;1;d;e\né1;2;1;f\né1;0\né1;;1;g"
    corpus = Corpus()
    assert [(c.start, c.end) for c in corpus.add(lay_out(folder, {"b.csv": table}) / "b.csv")] == [(0.5, 1.25)]
    assert [row["source"][-7:] for row in corpus.skipped] == [f"b.csv:{n}" for n in range(3, 9)]


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("привет мир", "cp1251"),
        ("było późno", "cp1250"),
        ("příliš", "cp1250"),
        ("こんにちは", "shift_jis"),
        ("çalışkan", "cp1254"),
    ],
)
def test_an_unknown_code_page_is_not_guessed(folder, text, encoding):
    lay_out(folder, {"a.wav": None, "e.csv": f"audio,text\na.wav,{text}".encode(encoding)})
    with pytest.raises(InputError, match="e.csv:2.*--encoding"):
        Corpus().add(folder / "e.csv")
    assert Corpus(encoding=encoding).add(folder / "e.csv")[0].texts == [text]


def test_western_code_page_and_named_columns(folder):
    lay_out(folder, {"w.csv": "Datei;Gesagt\né0;Größe, café’s".encode("cp1252")})
    assert Corpus({"audio": "Datei", "text": "Gesagt"}).add(folder / "w.csv")[0].texts == ["Größe, café’s"]
    with pytest.raises(InputError, match="--audio-column"):
        Corpus().add(folder / "w.csv")


def test_settings(tmp_path):
    config = (
        lay_out(tmp_path, {"c.yaml": "lr: 1e-3\r\nsteps: 5\r\nout: 010\r\ntime-mask:\t0,5".encode("utf-16")}) / "c.yaml"
    )
    cfg = parse(train_ctc.Config, "", ["--lr", "0.5", "--epochs", "2", "--config", str(config), "--overfit"])
    assert (cfg.lr, cfg.steps, cfg.epochs, cfg.out, cfg.time_mask, cfg.overfit) == (0.5, None, 2, "010", 0.5, True)
    for line in "stpes: 3", "steps: 1,500", "lr: -1", "seed: 2", "out: [a", "lr: !!python/object/apply:os.getpid []":
        config.write_text(f"seed: 1\n{line}")
        with pytest.raises(InputError, match="c.yaml:2"):
            parse(train_ctc.Config, "", ["--config", str(config)])


@pytest.mark.parametrize("recipe", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_recipes_parse(recipe):
    (script,) = [name for name in SCRIPTS if f"{name}.py" in recipe.read_text()]
    assert parse(__import__(script).Config, "", ["--config", str(recipe)]).steps


# ---- Layouts

VIDEO = "-0Gj8-vB1q4"
LAYOUTS = {  # files, then each clip's text, start, end and split
    "librispeech": (
        {
            "train-clean/1/2/1-2.trans.txt": "1-2-0 A B",
            "train-clean/1/2/1-2-0.flac": None,
            "dev-x/3/3-4.trans.txt": "3-4-0 C",
            "dev-x/3/3-4-0.flac": None,
        },
        [("C", 0, None, "val"), ("A B", 0, None, "train")],
    ),
    "ljspeech": ({"metadata.csv": "LJ-1|Dr. 1|Doctor one", "wavs/LJ-1.wav": None}, [("Doctor one", 0, None, "")]),
    "common voice": (
        {name: f"client_id\tpath\tsentence\nx\ta.mp3\t{name}" for name in ("dev.tsv", "other.tsv", "validated.tsv")}
        | {"clips/a.mp3": None},
        [("dev.tsv", 0, None, "val")],
    ),
    "nemo": (
        {"m.json": '{"audio_filepath": "/gone/a.wav", "offset": 0.5, "duration": 1, "text": "x"}', "a.wav": None},
        [("x", 0.5, 1.5, "")],
    ),
    "sphinx": (
        {"etc/an4_test.fileids": "s/a", "etc/an4_test.transcription": "<s> YES </s> (a)", "wav/s/a.sph": None},
        [("YES", 0, None, "test")],
    ),
    "audiofolder": (
        {"train/metadata.csv": "file_name,transcription\na.wav,x", "train/a.wav": None},
        [("x", 0, None, "train")],
    ),
    "kaldi": (
        {"k/wav.scp": "r wav/a.wav", "k/segments": "u r 0.5 1", "k/text": "u x y", "wav/a.wav": None},
        [("x y", 0.5, 1, "")],
    ),
    "beside": (
        {"a.wav": None, "a.txt": "x\ny", "b.wav": None, "b.LAB": "z", "c.wav": None, "._c.wav": "junk"},
        [("x y", 0, None, ""), ("z", 0, None, ""), ("", 0, None, "")],
    ),
    "subtitles": (
        {
            "a.wav": None,
            "a.srt": "1\n00:00:00,100 --> 00:00:00,500\n<i>x</i>\ny\n\n2\n00:00:01,000 --> 00:00:01,500\n42\n",
            "b.wav": None,
            "b.en.vtt": "WEBVTT\n\nNOTE no\n\n00:00.500 --> 00:01.000 line:0\n<v Al>p &amp; q",
        },
        [("x y", 0.1, 0.5, ""), ("42", 1, 1.5, ""), ("p & q", 0.5, 1, "")],
    ),
    "onsets": ({"t.csv": "file,Onset (s),Offset (s),text\na,1,1.5,x", "a.wav": None}, [("x", 1, 1.5, "")]),
    "one split named": (
        {"metadata.csv": "a.wav,x", "test.csv": "b.wav,y", "a.wav": None, "b.wav": None},
        [("x", 0, None, ""), ("y", 0, None, "test")],
    ),
    "folder names": (
        {"reading test/a.wav": None, "reading test/all.txt": "a.wav|x", "training data/test/b.wav": None},
        [("x", 0, None, ""), ("", 0, None, "test")],
    ),
    "audacity": (
        {"a.wav": None, "a.txt": "0.1\t0.5\tx\n\\\t100.0\t200.0\n0.6\t0.9\t"},
        [("x", 0.1, 0.5, ""), ("", 0.6, 0.9, "")],
    ),
    "rolling captions": (
        {
            "a.wav": None,
            "a.vtt": "WEBVTT\n\n00:00.0 --> 00:01.0\n \nx<00:00:00.5><c> y</c>\n\n00:01.0 --> 00:01.01\nx y\n \n\n"
            "00:01.01 --> 00:01.5\nx y\nz\n",
        },
        [("x y", 0, 1, ""), ("z", 1.01, 1.5, "")],
    ),
    "clotho": (
        {
            "clotho_captions_development.csv": 'file_name,caption_1,caption_2\n"a, b.wav",x,y',
            "development/a, b.wav": None,
        },
        [("x+y", 0, None, "train")],
    ),
    "audiocaps": (
        {"val.csv": f"audiocap_id,youtube_id,start_time,caption\n1,{VIDEO},30,x", f"v/Y{VIDEO}.wav": None},
        [("x", 30, 40, "val")],
    ),
    "musiccaps": (
        {"m.csv": f"ytid,start_s,end_s,caption\n{VIDEO},30,40,x", f"[{VIDEO}]-[30-40].wav": None},
        [("x", 30, 40, "")],
    ),
    "song describer": (
        {
            "s.csv": "caption_id,track_id,caption,is_valid_subset,path,duration\n1,7,x,True,07/7.mp3,200",
            "audio/07/7.2min.mp3": None,
        },
        [("x", 0, None, "")],
    ),
    "muscaps": (
        {"dataset_val.json": '[{"track_id": 7, "caption": {"raw": "x", "tokens": ["x"]}}]', "audio/7.npy": None},
        [("x", 0, None, "val")],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, tmp_path):
    files, expected = LAYOUTS[layout]
    corpus = Corpus()
    clips = corpus.add(lay_out(tmp_path, files))
    assert [("+".join(clip.texts).strip(), clip.start, clip.end, clip.split) for clip in clips] == expected
    assert not corpus.skipped and corpus.captions == (list(LAYOUTS).index(layout) >= list(LAYOUTS).index("clotho"))


def test_any_alphabet_prints_in_an_ascii_locale(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    prepare(lay_out(tmp_path / "in", {"a.wav": None, "a.txt": "да"}), out=tmp_path / "out")
    assert "ад".encode() in stdout.buffer.getvalue()


@pytest.mark.parametrize(
    "files, reason",
    [
        ({"t.csv": "audio,text\n/p/a.wav,x\n/q/a.wav,y"}, "both could mean"),
        ({"t.csv": "audio,from,to,text\na,0,1,x\na,1,2,y\na,2,3,z"}, "no end times"),
        ({"a.mp4": None, "a.txt": "x"}, "it is the text of a.mp4"),
        ({"a.lab": "0 2500000 sil"}, "unknown units"),
    ],
)
def test_ambiguous_sources_say_why(files, reason, tmp_path, capsys):
    with suppress(SystemExit):
        prepare(lay_out(tmp_path / "in", files | {"a.wav": None}), out=tmp_path / "out")
    assert reason in capsys.readouterr().err


def test_kaldi_commands_never_run(tmp_path):
    with pytest.raises(SystemExit, match="0 of 1"):
        prepare(lay_out(tmp_path, {"wav.scp": f"u touch {tmp_path}/ran |", "text": "u x"}), out=tmp_path / "out")
    assert not (tmp_path / "ran").exists()


# ---- Audio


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


# ---- Blobs and batches


def test_blob_holds_the_audio_and_splits_by_speaker(blobs, corpus):
    blob, rows = preprocess.load(blobs / "speech"), list(map(json.loads, (blobs / "speech/manifest.jsonl").open()))
    assert all(np.array_equal(blob.audio(i), read_audio(corpus / f"{i}.wav")) for i in range(40))
    train, val = ({row["speaker"] for row in rows if row["split"] == split} for split in ("train", "val"))
    assert val and not train & val and (blobs / "speech/overview.png").read_bytes().startswith(b"\x89PNG")


def test_a_recording_is_decoded_once_and_its_captions_stay_together(tmp_path, monkeypatch):
    rows = "".join(f"\n{i % 3}.wav,{i % 2},{i % 2 + 0.4},caption {i}" for i in range(12))
    lay_out(tmp_path, {"t.csv": "audio,start,end,caption" + rows} | dict.fromkeys(["0.wav", "1.wav", "2.wav"]))
    reads = []
    monkeypatch.setattr(preprocess, "decode", lambda path, **_: reads.append(path) or read_audio(path))
    monkeypatch.setattr(preprocess, "_SHARD_SAMPLES", 10_000)
    rows, _ = prepare(tmp_path / "t.csv", out=tmp_path / "out")
    assert len(reads) == 3 and [len(row["captions"]) for row in rows] == [2] * 6
    assert sorted(split for _, split in {(row["audio"], row["split"]) for row in rows}) == ["train", "train", "val"]
    assert np.array_equal(preprocess.load(tmp_path / "out").audio(5), read_audio(tmp_path / "2.wav")[16_000:22_400])


def test_copies_stay_on_one_side_and_leave_most_for_training(corpus, tmp_path):
    for i in range(100):
        shutil.copy(corpus / f"{i % 10}.wav", tmp_path / f"{i}.wav")
    splits = [row["split"] for row in prepare(tmp_path, out=tmp_path / "out")[0]]
    assert splits.count("val") in (10, 20) and "both splits" not in (tmp_path / "out/report.json").read_text()


def test_warnings(tmp_path):
    lay_out(
        tmp_path, {"a.wav": None, "t.csv": f"audio,text,split\na,room 7,train\na,room 7,train\na,ø{'x' * 9000},val"}
    )
    warnings = " ".join(prepare(tmp_path / "t.csv", out=tmp_path / "out")[1]["warnings"])
    assert all(word in warnings for word in ("digits", "duplicates", "both splits", "too long", "ø"))


def test_replacing_a_blob_harms_nobody(blobs, corpus, tmp_path, monkeypatch):
    out = shutil.copytree(blobs / "speech", tmp_path / "out")
    before, reader = {file.name: file.read_bytes() for file in out.glob("[!.]*")}, preprocess.load(out)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(preprocess.plots, "overview", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        prepare(corpus / "1.wav", out=out)
    assert before == {file.name: file.read_bytes() for file in out.glob("[!.]*")}
    with pytest.raises(SystemExit, match="would be overwritten"):
        prepare(out / "manifest.jsonl", out=out)
    prepare(corpus / "1.wav", out=out)
    assert len(preprocess.load(out)) == 1 and np.array_equal(reader.audio(39), read_audio(corpus / "39.wav"))
    (shard,) = out.glob("audio-*")
    shard.write_bytes(shard.read_bytes()[:-200])
    with pytest.raises(InputError, match="damaged"):
        preprocess.load(out)
    torch.save({"format": "nanoaudio blob", "version": 2}, out / "index.pt")
    with pytest.raises(InputError, match="newer"):
        preprocess.load(out)


@given(st.lists(st.integers(1, 500), min_size=1, max_size=60), st.integers(1, 2000), st.integers(0, 9))
def test_an_epoch_has_each_clip_once_within_budget(lengths, budget, seed):
    lengths, ids = np.array(lengths), range(len(lengths))
    plan = preprocess.Plan(ids, lengths, budget, seed)
    first, second = ([plan[epoch * len(plan) + step] for step in range(len(plan))] for epoch in (0, 1))
    assert sorted(sum(first, [])) == sorted(sum(second, [])) == list(ids)
    assert all(len(batch) == 1 or len(batch) * lengths[batch].max() <= budget for batch in first + second)
    assert preprocess.Plan(ids, lengths, budget, seed)[2 * len(plan) - 1] == second[-1]
    costs = [len(batch) * lengths[batch].max() ** 1.2 for batch in first]
    assert costs[0] == max(costs)


@given(st.integers(1, 20_000), st.floats(0, 1), st.sampled_from(["whole", "cut", "flipped", "tagged"]))
def test_the_quick_flac_reader_agrees_with_the_careful_one(tmp_path_factory, n_samples, where, damage):
    path = tmp_path_factory.mktemp("flac") / "a.flac"
    soundfile.write(path, np.random.default_rng(0).integers(-999, 999, n_samples, dtype=np.int16), 16_000)
    data = bytearray(path.read_bytes())
    at = int(where * (len(data) - 1))
    data[at] ^= 16 * (damage == "flipped")
    path.write_bytes(data[:at] if damage == "cut" else data + b"TAG".ljust(128) * (damage == "tagged"))
    outcomes = []
    for quick in True, False:
        try:
            audio = audiofiles.decode(path, allow_int16=quick)
            outcomes.append((audio / 32768 if audio.dtype == np.int16 else audio).tolist())
        except preprocess.InputError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]
    assert damage != "whole" or len(audiofiles._short_flac(path, n_samples)) == n_samples


def test_16_bit_files_are_stored_unchanged(tmp_path):
    samples = np.random.default_rng(0).integers(-32768, 32768, 600_000, dtype=np.int16)
    for name, audio in {"loud": samples, "silent": np.full(8_000, 900, np.int16), "other": samples[:8_000]}.items():
        soundfile.write(tmp_path / f"{name}.flac", audio, 16_000)
    (tmp_path / "t.csv").write_text("audio,text\nloud.flac,a\nsilent.flac,b\nother.flac,c")
    preprocess.main([str(tmp_path / "t.csv"), "--out", str(tmp_path / "out")])
    blob = preprocess.load(tmp_path / "out")
    assert len(blob) == 2 and np.array_equal(blob.audio(0), read_audio(tmp_path / "loud.flac"))
