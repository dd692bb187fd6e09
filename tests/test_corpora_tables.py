"""Tables of every shape: their columns, times, channels and splits."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import lay_out
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoaudio.console import InputError
from nanoaudio.corpora import Corpus
from nanoaudio.corpora.splits import split_of
from nanoaudio.corpora.times import seconds


@pytest.fixture
def read(tmp_path):
    """Read a table beside a.wav and b.wav, which last 1.5 s."""
    lay_out(tmp_path, {"a.wav": None, "b.wav": None})

    def read(table, name="t.csv", **columns):
        corpus = Corpus(columns)
        corpus.add(lay_out(tmp_path, {name: table}) / name)
        return corpus

    return read


def labels(corpus):
    return [(Path(clip.audio).stem, *clip.texts) for clip in corpus.clips]


def times(corpus):
    return [(clip.start, clip.end) for clip in corpus.clips]


ROWS = [{"audio": "a.wav", "text": "x"}, {"audio": "b.wav", "text": "y"}]


@pytest.mark.slow
@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "document",
    [
        ROWS,
        {"version": 1, "licences": [{"name": "cc"}], "data": ROWS},
        {"corpus": {"items": ROWS}},
        {"u1": ROWS[0], "u2": ROWS[1]},
        {"a.wav": "x", "b.wav": "y"},
        {"a.wav": {"text": "x"}, "b.wav": {"text": "y"}},
        {"audios": [{"path": row["audio"], "segments": [{"start": 0, "end": 1, "text": row["text"]}]} for row in ROWS]},
        [row | {"words": [{"text": "no", "start": 0, "end": 1}]} for row in ROWS],
    ],
)
def test_json_of_any_shape(read, document, indent):
    corpus = read(json.dumps(document, indent=indent), "t.json")
    assert labels(corpus) == [("a", "x"), ("b", "y")] and not corpus.skipped


def test_json_keys_name_splits(read):
    corpus = read(json.dumps({"train": ROWS[:1], "test": ROWS[1:]}), "t.json")
    assert [clip.split for clip in corpus.clips] == ["train", "test"]


json_keys = st.sampled_from(
    "audio text start end data a.wav file stop supervisions recording channel tier split".split()
)
json_values = st.recursive(
    st.sampled_from([None, True, 0, 1.5, 900, "", "a.wav", "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(json_keys, inner, max_size=5),
    max_leaves=10,
)


@pytest.mark.slow
@given(json_values, st.dictionaries(json_keys, json_values, max_size=4))
@settings(max_examples=60)
def test_any_json_is_read_or_refused(read, value, cells):
    try:
        corpus = read(json.dumps([value, ROWS[0] | cells]), "t.json")
    except InputError as error:
        assert "t.json" in str(error) or "a.wav" in str(error)
    else:
        assert all(isinstance(text, str) for clip in corpus.clips for text in clip.texts)


@pytest.mark.parametrize("header", ["", "Nr;Datei;Wer;Gesagt\n", "id;file;who;said\n"])
def test_columns_by_number(read, header):
    corpus = read(header + "1;a.wav;Ann Example;x\n2;b.wav;Bo Sample;y", audio="2", text="4", speaker="3")
    assert labels(corpus) == [("a", "x"), ("b", "y")] and corpus.clips[1].speaker == "Bo Sample"


@pytest.mark.parametrize("table", ["a|Ann Example|yes\nb|Bo Sample|no", "a.wav,1.5,yes\nb.wav,1.5,no"])
def test_the_text_is_not_guessed_among_columns(read, table, tmp_path):
    with pytest.raises(InputError, match=r"--text-column: 2 \(.*3 \('yes'\)"):
        read(table)
    with pytest.raises(InputError, match="--text-column"):
        Corpus().add(tmp_path)
    assert labels(read(table, text="3")) == [("a", "yes"), ("b", "no")]


@pytest.mark.parametrize("table", ["a|Dr X|doctor x|\nb|y|y|", '"a"|"Dr X"|"doctor x"\n"b"|"y"|"y"'])
def test_ljspeech_as_a_spreadsheet_saves_it(read, table):
    assert labels(read(table)) == [("a", "doctor x"), ("b", "y")]


def test_durations_are_no_transcripts(read):
    with pytest.raises(InputError, match="no header"):
        read("a.wav,1.5\nb.wav,1.25")


def test_a_text_column_of_paths(read, tmp_path):
    lay_out(tmp_path, {"txt/a.txt": "x\n", "txt/b.srt": "00:00:00,5 --> 00:00:01,0\ny"})
    corpus = read("audio,text\na,txt\\a.txt\nb,txt/b.srt\nb,txt/gone.txt")
    assert labels(corpus) == [("a", "x"), ("b", "y")] and times(corpus) == [(0, None), (0.5, 1)]
    assert corpus.skipped[0].source == "txt/gone.txt" and "No such file" in corpus.skipped[0].reason


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, table",
    [
        ("a.csv", "text,start,end\nx,0.25,0.5\ny,0.5,1.25"),
        ("a.tsv", "start\tend\ttext\n250\t500\tx\n500\t1250\ty"),
        ("a.tsv", "start\tstop\ttext\n4000\t8000\tx\n8000\t20000\ty"),
        ("a.tsv", "Begin Time - hh:mm:ss.ms\tEnd Time - msec\ttext\n0:00:00.25\t500\tx\n0:00:00.5\t1250\ty"),
        (
            "a.json",
            '{"text": "x y", "segments": [{"start": 0.25, "end": 0.5, "text": "x"}, '
            '{"start": 0.5, "end": 1.25, "text": "y"}]}',
        ),
        ("a.txt", "[00:00.250 --> 00:00.500]  x\n[00:00.500 --> 00:01.250]  y"),
        ("a.txt", "[0.25s -> 0.50s] x\n[0.50s -> 1.25s] y"),
        ("a.txt", "250\t500\tx\n500\t1250\ty"),
        ("a.txt", "t\tAnn\t00:00:00.25\t0.25\t00:00:00.5\t0.5\tx\nt\tAnn\t00:00:00.5\t0.5\t00:00:01.25\t1.25\ty"),
        ("a.txt", "00:00:00,25 --> 00:00:00,5\nx\n\n00:00:00,5 --> 00:00:01,25\ny"),
    ],
)
def test_timed_text_beside_its_recording(read, name, table, tmp_path):
    corpus = read(table, name)
    assert labels(corpus) == [("a", "x"), ("a", "y")] and times(corpus) == [(0.25, 0.5), (0.5, 1.25)]
    assert [clip for clip in Corpus().add(tmp_path) if clip.texts] == corpus.clips


@pytest.mark.parametrize("text", ["[00:01] x\n[00:02] y", "0:01\nx\n0:02\ny", "a 1 Ann 0.0 0.5 x\na 1 Ann 0.5 1.0 y"])
def test_times_never_become_words(read, text):
    with pytest.raises(InputError, match="it has times"):
        read(text, "a.txt")


@pytest.mark.parametrize("text", ["10:30 is late", "3 4 five", "1, 2, 3, go"])
def test_numbers_may_start_a_transcript(read, text):
    assert labels(read(text, "a.txt")) == [("a", text)]


@pytest.mark.parametrize("text", ["1234.5", "1234,5", "1,234.5", "1.234,5", "1\xa0234,5", "20:34.5", "1234500 ms"])
def test_ways_to_write_a_time(text):
    assert seconds(text, "start") == 1234.5


@pytest.mark.parametrize(
    "start, end, expected", [("1,200.5", "1,203", 1203), ("1.200,5", "1.203", 1203), ("0,250", "1,203", 1.203)]
)
def test_other_cells_tell_thousands_from_decimals(read, start, end, expected):
    assert read(f"audio;start;end;text\na;{start};{end};x").clips[0].end == expected


def test_an_ambiguous_comma_is_named(read):
    assert "thousands or decimals" in str(read('audio,Start (ms),End (ms),text\na,0,"1,500",x').skipped[0].reason)


def test_a_duration_alone_is_ignored(read):
    assert times(read("audio,text,duration\na,x,n/a\nb,y,-1\na,z,2.5 s")) == [(0, None)] * 3


@pytest.mark.parametrize(
    "header, columns",
    [
        ("beg,end", {"start": "beg"}),
        ("start,fin", {"end": "fin"}),
        ("von,bis", {"start": "von", "end": "3"}),
    ],
)
def test_an_unknown_time_column_is_refused_with_advice_that_works(read, header, columns, tmp_path):
    table = f"audio,{header},text\na,0,0.5,x\na,0.5,1,y"
    with pytest.raises(InputError, match=f"--{next(iter(columns))}-column"):
        read(table)
    with pytest.raises(InputError, match="-column"):
        Corpus().add(tmp_path)
    assert times(read(table, **columns)) == [(0, 0.5), (0.5, 1)]


@pytest.mark.parametrize(
    "names, channels",
    [("0 1", [0, 1]), ("1 2", [0, 1]), ("B A", [1, 0]), ("left both", [0, None]), ("BBC 1", [None] * 2)],
)
def test_named_channels(read, names, channels, tmp_path):
    soundfile.write(tmp_path / "call.wav", np.zeros((1600, 2)), 16_000)
    table = "audio,channel,text\n" + "".join(f"call,{name},x\n" for name in names.split())
    assert [clip.channel for clip in read(table).clips] == channels
    segments = "".join(f"u{name} r 0 1 {name}\n" for name in names.split())
    kaldi = lay_out(tmp_path / "k", {"wav.scp": "r ../call.wav", "segments": segments})
    assert [clip.channel for clip in Corpus().add(kaldi)] == channels


def test_model_labels_are_marked(read):
    assert [clip.model_labelled for clip in read("audio,text,model_labelled\na,x,True\nb,y,false").clips] == [
        True,
        False,
    ]


@pytest.mark.parametrize(
    "split, names",
    [
        ("train", "train-clean-100 cv-valid-train train_nodev train_no_dev TrainSet"),
        ("val", "dev cv-valid-dev train_dev dev_train validation"),
        ("test", "cv-valid-test train_test testset held-out tst-COMMON eval92"),
        ("", "validated contest latest devices cv-invalid"),
    ],
)
def test_split_names(split, names):
    assert {split_of(name) for name in names.split()} == {split}


def test_doubtful_split_values_never_reach_training(read):
    table = "audio,text,split\na,x,train\na,x,holdout\na,x,development\na,x,unassigned"
    corpus = read(table)
    assert [clip.split for clip in corpus.clips] == ["train", "test", "val"]
    assert "'unassigned' is unknown" in str(corpus.skipped[0].reason)
    assert [clip.split for clip in read(table, split="none").clips] == [""] * 4


def test_splits_from_folders_and_from_the_names_of_sources(tmp_path):
    table = "file_name,text\ntrain/a.wav,x\ntest/s/a.wav,y"
    lay_out(tmp_path, {"metadata.csv": table, "train/a.wav": None, "test/s/a.wav": None})
    lay_out(tmp_path, {"lists/all.csv": table.replace("\nt", "\n../t"), "lists/dev.csv": "../train/a.wav,x"})
    expected = {".": ["train", "test"], "metadata.csv": ["train", "test"], "lists/all.csv": ["train", "test"]}
    for source, splits in (expected | {"test": ["test"], "lists/dev.csv": ["val"]}).items():
        assert [clip.split for clip in Corpus().add(tmp_path / source)] == splits


def test_a_list_of_everything_does_not_bring_back_test_clips(tmp_path):
    lay_out(tmp_path, {"all.csv": "a.wav,x\nb.wav,y", "test.csv": "b.wav,y", "a.wav": None, "b.wav": None})
    assert [(clip.texts, clip.split) for clip in Corpus().add(tmp_path)] == [(["x"], ""), (["y"], "test")]


def test_workbooks(tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["Notes on the text"])
    for name, text in [("Train", 'say "a,\nb"'), ("Test", 7), ("Old", "no")]:
        sheet = book.create_sheet(name)
        for row in [
            ["My recordings"],
            [],
            [None, "File", "Start", "End", "Text"],
            [None, 12, 0.5, time(0, 0, 1), text],
        ]:
            sheet.append(row)
    sheet.sheet_state = "hidden"
    book.save(lay_out(tmp_path, {"12.wav": None, "~$t.xlsx": "open"}) / "t.xlsx")
    clips = Corpus().add(tmp_path)
    assert [(clip.texts, clip.start, clip.end, clip.split) for clip in clips] == [
        (['say "a, b"'], 0.5, 1, "train"),
        (["7"], 0.5, 1, "test"),
    ]
    assert clips[0].source.endswith("t.xlsx:Train:4")


def write_parquet(path, rows, **options):
    import pyarrow.parquet

    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, **options)


@pytest.mark.parametrize("group_rows", [7, 1000])
def test_embedded_audio_is_fetched_in_any_order(tmp_path, group_rows):
    rows = [{"sound": {"bytes": b"%d" % i, "path": "same.wav"}, "sentence": str(i), "ids": [i]} for i in range(200)]
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", rows, row_group_size=group_rows)
    clips = Corpus().add(tmp_path)
    assert len({clip.audio for clip in clips}) == 200 and {clip.split for clip in clips} == {"test"}
    clips += [clips[i] for i in np.random.default_rng(0).permutation(200)[:40]]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda clip: [clip.embedded().decode()], clips)) == [clip.texts for clip in clips]


def test_parquet_that_names_its_files(tmp_path, monkeypatch):
    rows = [{"audio": {"bytes": None, "path": "a.wav"}, "captions": ["x", "y"]}]
    write_parquet(lay_out(tmp_path, {"a.wav": None}) / "metadata.parquet", rows)
    (clip,) = Corpus().add(tmp_path)
    assert (clip.audio, clip.texts, clip.embedded) == (str(tmp_path / "a.wav"), ["x", "y"], None)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(InputError, match="metadata.parquet.*pip install pyarrow"):
        Corpus().add(tmp_path)


def test_a_far_stray_cell_is_refused_before_it_takes_gigabytes(tmp_path):
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active.append(["audio", "text"])
    workbook.active["CQ1048576"] = "x"
    workbook.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="column CQ and row 1048576"):
        Corpus().add(tmp_path / "t.xlsx")
