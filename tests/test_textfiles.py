"""Tables as people save them."""

import csv
import gzip
import io
import json
import re

import pytest
from helpers import lay_out
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio.console import InputError
from nanoaudio.corpora import Corpus
from nanoaudio.textfiles import lines, read_lines


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return lay_out(
        tmp_path_factory.mktemp("tables"), {"clips/é0.wav": None, "clips/é1.wav": None, "clips/é2.wav": None}
    )


cell = st.text(st.sampled_from("ab é\"',;|\t\\#=1\n\u2028"), min_size=1).filter(str.strip)


@pytest.mark.slow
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
    clips = Corpus(encoding=None if encoding == "utf-8" else "cp1252").add(folder / "t.csv")
    assert [(c.audio, c.texts) for c in clips] == [
        (str(folder / f"clips/é{i}.wav"), [t.strip()]) for i, t in enumerate(texts)
    ]


@pytest.mark.slow
@given(st.lists(st.text().filter(lambda text: "\ufeff" not in text), min_size=1, max_size=3), st.booleans())
def test_json_lines_read_back(folder, texts, escaped):
    rows = [{"audio": f"e\u0301{i}.wav", "text": text} for i, text in enumerate(texts)]
    (folder / "t.jsonl").write_bytes("\n".join(json.dumps(row, ensure_ascii=escaped) for row in rows).encode())
    assert [clip.texts for clip in Corpus().add(folder / "t.jsonl")] == [[text.strip()] for text in texts]


@pytest.mark.slow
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
        ("é0|Hello.|\né1|你好|你好", ["Hello.", "你好"]),
        ("text first,é0.wav", ["text first"]),
        ('audio,text\né0,"' + "a, " * 50_000 + 'b"', ["a, " * 50_000 + "b"]),
        ("audio,text,label\né0,,sad", [""]),
        ("audio,text,speaker\né0,a,x\né1,b,y\né2,Hello, world,", ["a", "b"]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_text_stays_text(folder, table, texts):
    assert [clip.texts[0] for clip in Corpus().add(lay_out(folder, {"q.csv": table}) / "q.csv")] == texts


def test_bad_lines_are_named(folder):
    table = "audio;start;end;text\né0;0,5;1,25;a\né0;x;1;b\nnone;0;1;c\né1;0;1;d;e\né1;2;1;f\né1;0\né1;;1;g"
    corpus = Corpus()
    assert [(c.start, c.end) for c in corpus.add(lay_out(folder, {"b.csv": table}) / "b.csv")] == [(0.5, 1.25)]
    assert [row.source[-7:] for row in corpus.skipped] == [f"b.csv:{n}" for n in range(3, 9)]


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
def test_a_guessed_code_page_is_named(folder, text, encoding, capsys):
    lay_out(folder, {"a.wav": None, "e.csv": f"audio,text\na.wav,{text}".encode(encoding)})
    assert Corpus(encoding=encoding).add(folder / "e.csv")[0].texts == [text]
    assert not capsys.readouterr().err
    assert Corpus().add(folder / "e.csv")[0].texts == [text]
    assert re.search(
        "e.csv: not UTF-8, so read as (windows|cp).*as in .*" + text + ".*--encoding", capsys.readouterr().err
    )


def test_western_code_page_and_named_columns(folder):
    lay_out(folder, {"w.csv": "Datei;Gesagt\né0;Größe, café’s".encode("cp1252")})
    assert Corpus({"audio": "Datei", "text": "Gesagt"}).add(folder / "w.csv")[0].texts == ["Größe, café’s"]
    with pytest.raises(InputError, match="--audio-column"):
        Corpus().add(folder / "w.csv")


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("q.jsonl", "{'audio': 'é0.wav'}", "q.jsonl:1: not valid JSON"),
        ("q.json", '[\n{"audio": "é0.wav",\n"text": x}]', "q.json:3: not valid JSON"),
        ("q.json", "[" + '{"a":' * 100_000, "nested too deeply"),
        ("q.csv", "a" * (lines.MAX_LINE + 1), "longer than 1,000,000"),
        ("q.csv.gz", gzip.compress(b"a" * 5 * lines.MAX_LINE, mtime=0), "longer than 1,000,000"),
        ("q.csv.gz", gzip.compress(b"audio,text", mtime=0)[:-5], "damaged gzip"),
        ("q.csv", b"PK\x03\x04", "an archive"),
        ("q.xlsx", b"PK\x03\x04", "workbook cannot be read"),
        ("q.parquet", b"PAR1", "not a whole parquet file"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_refusals_name_their_cause(folder, name, content, cause):
    with pytest.raises(InputError, match=cause):
        Corpus().add(lay_out(folder, {name: content}) / name)


def test_a_json_cell_has_the_limit_of_a_line(folder):
    corpus = Corpus()
    rows = [{"audio": "é0", "text": "a" * (lines.MAX_LINE + 1)}, {"audio": "é1", "text": "b"}]
    assert [clip.texts for clip in corpus.add(lay_out(folder, {"l.json": json.dumps(rows)}) / "l.json")] == [["b"]]
    assert "longer than 1,000,000" in str(corpus.skipped[0].reason)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_has_a_limit_packed_or_not(folder, pack, monkeypatch):
    monkeypatch.setattr(lines, "MAX_BYTES", 1000)
    assert len(read_lines(lay_out(folder, {"m": pack(b"a\n" * 500)}) / "m")) == 501
    with pytest.raises(InputError, match="split it"):
        read_lines(lay_out(folder, {"m": pack(b"a\n" * 501)}) / "m")
