"""Corpus layouts."""

import gzip
import io
import json
import os
from contextlib import suppress

import pytest
from helpers import lay_out, prepare

from nanoaudio.corpora import Corpus

VIDEO = "-0Gj8-vB1q4"
SUPERVISION = {"recording_id": "r", "start": 0.25, "duration": 0.5, "channel": 0, "text": "x"}
RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}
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
    "kaldi to the end": ({"wav.scp": "r a.wav", "segments": "u r 0.5 -1.0", "a.wav": None}, [("", 0.5, None, "")]),
    "mls": (
        {"dev/transcripts.txt": "1_2_0\tx", "dev/segments.txt": "1_2_0\turl", "dev/audio/1/2/1_2_0.opus": None},
        [("x", 0, None, "val")],
    ),
    "fleurs": (
        {"test.tsv": "7\t1.wav\tX.\tx\tx |\t32000\tMALE", "audio/test/1.wav": None, "audio/train/1.wav": None},
        [("x", 0, None, "test")],
    ),
    "fairseq": (
        {"train.tsv": "/gone/s\na.wav\t16000\n", "train.ltr": "A B | C |\n", "s/a.wav": None},
        [("AB C", 0, None, "train")],
    ),
    "speechbrain": (
        {
            "d.json": '{"u": {"wav": {"file": "{data_root}/a.wav", "start": 8000, "stop": 16000}, "words": "x"}}',
            "a.wav": None,
        },
        [("x", 0.5, 1, "")],
    ),
    "lhotse cuts": (
        {"c.jsonl": json.dumps({"start": 0.25, "supervisions": [SUPERVISION], "recording": RECORDING}), "a.wav": None},
        [("x", 0.5, 1, "")],
    ),
    "lhotse manifests": (
        {
            "supervisions_dev.jsonl.gz": gzip.compress(json.dumps(SUPERVISION).encode()),
            "recordings_dev.jsonl.gz": gzip.compress(json.dumps(RECORDING).encode()),
            "a.wav": None,
        },
        [("x", 0.25, 0.75, "val")],
    ),
    "spontaneous speech": (
        {"t.tsv": "audio_file\ttranscription\na.mp3\tx", "audios/a.mp3": None},
        [("x", 0, None, "")],
    ),
    "audio in subfolders": ({"t.csv": "a,x", "wav/s1/a.wav": None}, [("x", 0, None, "")]),
    "a name that starts with a space": ({"t.csv": "audio,text\n a.wav,x", " a.wav": None}, [("x", 0, None, "")]),
    "a tree of drafts": (
        {f"{sub}a.clips.jsonl": '{"audio": "a.wav", "text": "x", "model_labelled": true}' for sub in ("", "s/")}
        | {"a.wav": None, "s/a.wav": None},
        [("x", 0, None, ""), ("x", 0, None, "")],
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
    assert "а д".encode() in stdout.buffer.getvalue()


@pytest.mark.parametrize(
    "files, reason",
    [
        ({"t.csv": "audio,text\n/p/a.wav,x\n/q/a.wav,y"}, "both could mean"),
        ({"t.csv": "audio,text\na,w\na,x\na,y\na,z"}, "no end times"),
        ({"t.csv": "audio,start,text\na,0,x\na,0.5,y"}, "no end times"),
        ({"a.mp4": None, "a.txt": "x"}, "it is the text of a.mp4"),
        ({"a.lab": "0 2500000 sil"}, "no start and end in seconds"),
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


def test_an_unreadable_subfolder_is_named_and_passed_over(tmp_path, monkeypatch, capsys):
    lay_out(tmp_path, {"a.wav": None, "lost+found/b.wav": None})
    monkeypatch.setattr(os, "access", lambda path, mode: "lost" not in path.name)  # root may read anything
    assert [clip.audio for clip in Corpus().add(tmp_path)] == [str(tmp_path / "a.wav")]
    assert "lost+found: skipped" in capsys.readouterr().err


def test_equal_warnings_become_a_count(tmp_path, capsys):
    files = {f"{i}.wav": None for i in range(8)} | {
        f"{i}.{suffix}": "ab" for i in range(8) for suffix in ("lab", "txt")
    }
    Corpus().add(lay_out(tmp_path, files))
    *shown, count = capsys.readouterr().err.splitlines()
    assert len(shown) == 5
    assert count.startswith("... and 3 more")
