import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import soundfile
from helpers import SPOKEN, beeps, lay_out, prepare, talk

from nanoaudio import infer
from nanoaudio.corpora import Corpus
from nanoaudio.inference import formats, sources
from nanoaudio.inference.places import files_for


@pytest.fixture
def talks(tmp_path):
    """Two recordings of the same name, each with two utterances."""
    for year in "2020", "2021":
        talk(tmp_path / "in" / year / "talk.wav", seed=int(year))
    return tmp_path / "in"


@pytest.mark.parametrize(
    ("inputs", "audios", "expected"),
    [
        ("in", "in/x/a.wav", "x/a.eaf"),
        ("in/x/a.wav in/y/b.1.wav", "in/x/a.wav in/y/b.1.wav", "a.eaf b.1.eaf"),
        ("in/x in/y", "in/x/a.wav in/y/a.wav", "a.eaf y/a.eaf"),
        ("in", "in/x/a.wav in/x/a.mp3 in/x/b.wav", "x/a.eaf x/a.mp3.eaf x/b.eaf"),
    ],
)
def test_outputs_mirror_the_inputs(inputs, audios, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path, dict.fromkeys(audios.split(), "")))
    paths = files_for(audios.split(), inputs.split(), Path("out"), ".eaf")
    assert paths == [Path("out", name) for name in expected.split()]


@pytest.mark.slow
@pytest.mark.parametrize("form", formats.SUFFIXES)
def test_a_job_goes_on_and_keeps_corrections(form, ctc_run, talks, capsys):
    command = [str(ctc_run), str(talks), "--format", form, "--out", str(talks / "drafts")]
    corrected, missing = (talks / "drafts" / year / f"talk{formats.SUFFIXES[form]}" for year in ("2020", "2021"))
    infer.main(command)
    corrected.write_text("mine")
    missing.unlink()
    infer.main(command)
    assert corrected.read_text() == "mine" and "dac" in missing.read_text()
    assert "kept 1 file (1 edited" in capsys.readouterr().err
    infer.main([*command, "--overwrite"])
    assert "dac" in corrected.read_text() and not (talks / "drafts/drafts").exists()


def test_model_labelled_clips_join_the_real_ones(ctc_run, talks, corpus, tmp_path, capsys):
    infer.main([str(ctc_run), str(talks), "--format", "clips", "--min-score", "1"])
    assert capsys.readouterr().out == ""
    infer.main([str(ctc_run), str(talks), "--format", "clips"])
    (tmp_path / "auto.jsonl").write_text(lines := capsys.readouterr().out)
    rows = list(map(json.loads, lines.splitlines()))
    assert [row["text"] for row in rows] == 2 * SPOKEN and all(row["model_labelled"] is True for row in rows)
    stored, _ = prepare(corpus / "speech.csv", tmp_path / "auto.jsonl", "--val-fraction", "0.8", out=tmp_path / "blob")
    assert [row["split"] for row in stored if "talk" in row["audio"]] == 4 * ["train"]


@pytest.mark.skipif(sys.platform != "linux", reason="others refuse such names")
def test_file_names_stay_text(ctc_run, corpus, tmp_path, capsys):
    names = sorted(str(tmp_path / f"{name}.wav") for name in ("new\nline", "esc\x1b[31m", "caf\udce9", "x\u2028\x9b"))
    for name in names:
        shutil.copy(corpus / "0.wav", name)
    for form in "text", "jsonl":
        infer.main([str(ctc_run), str(tmp_path), "--format", form])
        lines = capsys.readouterr().out.splitlines()
        assert len(lines) == 4 and all(line.replace("\t", "").isprintable() for line in lines)
    assert [json.loads(line)["audio"] for line in lines] == names


@pytest.mark.slow
@pytest.mark.parametrize("form", ["eaf", "textgrid"])
def test_corrected_drafts_are_read_back_with_no_flag(form, ctc_run, talks, tmp_path):
    infer.main([str(ctc_run), str(talks), "--format", form, "--out", str(tmp_path / "project/drafts")])
    draft = tmp_path / "project/drafts/2021" / f"talk{formats.SUFFIXES[form]}"
    draft.write_text(draft.read_text().replace("dac ab", "dac cd ab"))
    stored, _ = prepare(tmp_path / "project/drafts", out=tmp_path / "blob")
    assert [row["text"] for row in stored] == ["dac cd ab"]
    assert [Path(row["audio"]).resolve().parent for row in stored] == [talks / "2021"]


def test_an_unreadable_subfolder_is_named(tmp_path, monkeypatch, capsys):
    def scandir(path, scan=os.scandir):
        if "lost+found" in str(path):
            raise PermissionError(13, "Permission denied", str(path))
        return scan(path)

    lay_out(tmp_path, {"a.wav": None, "lost+found/b.wav": None})
    monkeypatch.setattr(os, "scandir", scandir)
    assert [clip.audio for clip in sources.recordings([str(tmp_path)], Corpus())] == [str(tmp_path / "a.wav")]
    assert "lost+found: skipped" in capsys.readouterr().err


def test_the_words_of_a_part_are_timed_from_the_start_of_its_recording(ctc_run, tmp_path, capsys):
    soundfile.write(tmp_path / "a.wav", beeps("ab ab ab cd"), 16_000)
    (tmp_path / "parts.csv").write_text("audio,start,end\na.wav,0.9,1.3")
    infer.main([str(ctc_run), str(tmp_path / "parts.csv"), "--format", "jsonl"])
    (word,) = json.loads(capsys.readouterr().out)["words"]
    assert (word["start"], word["end"]) == pytest.approx((1.0, 1.2), abs=0.11)
