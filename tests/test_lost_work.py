"""No command costs the user a transcript, a model or a blob, and none sends their words or paths away."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, assert_same_run, lay_out, metrics, train

from nanoaudio import export, infer, preprocess, train_ctc
from nanoaudio.inference import formats


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_transcript_that_is_saved_during_the_job_stays(flags, ctc_run, tmp_path, monkeypatch, capsys):
    def render(*arguments, ours=formats.render):
        (tmp_path / "b.eaf").write_text("an afternoon's work")
        return ours(*arguments)

    monkeypatch.setattr(formats, "render", render)
    lay_out(tmp_path, {"a.wav": None, "b.wav": None})
    infer.main([str(ctc_run), str(tmp_path), "--format", "eaf", "--out", str(tmp_path), *flags])
    assert (tmp_path / "b.eaf").read_text() == "an afternoon's work"
    assert "saved while this job ran" in capsys.readouterr().err


def drafted(ctc_run, out, *inputs):
    """Each file under `out`, and the recording that it is of."""
    infer.main([str(ctc_run), *map(str, inputs), "--format", "jsonl", "--out", str(out)])
    return {file.relative_to(out).as_posix(): json.loads(file.read_text())["audio"] for file in out.rglob("*.jsonl")}


@pytest.mark.slow
def test_namesakes_each_get_a_file_and_keep_it(ctc_run, tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path, dict.fromkeys(["2020/a.wav", "2021/a.wav", "2021/b.wav", "2019/a.wav"])))
    out = tmp_path / "out"
    assert drafted(ctc_run, out, "2020") == {"a.jsonl": "2020/a.wav"}
    both = {"a.jsonl": "2020/a.wav", "2021/a.jsonl": "2021/a.wav", "b.jsonl": "2021/b.wav"}
    assert drafted(ctc_run, out, "2021") == both
    assert drafted(ctc_run, out, "2019", "2021", "2020", "--overwrite") == both | {"2019/a.jsonl": "2019/a.wav"}
    shutil.move("2021", "moved")
    assert len(drafted(ctc_run, out, "moved")) == 4
    (out / "a.jsonl").unlink()
    (out / "2019/a.jsonl").unlink()
    drafted(ctc_run, out, "2019")
    assert drafted(ctc_run, out, "2020")["2020/a.jsonl"] == "2020/a.wav"  # its first place is another's now


def test_two_formats_of_one_name_each_get_a_file(ctc_run, tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path, dict.fromkeys(["in/x/a.flac", "in/x/a.wav"])))
    assert drafted(ctc_run, tmp_path / "out", "in") == {"x/a.jsonl": "in/x/a.flac", "x/a.wav.jsonl": "in/x/a.wav"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["index.pt", "manifest.jsonl"])
def test_no_output_replaces_another_kind_of_ours(name, ctc_run, blobs, tmp_path):
    blob = shutil.copytree(blobs / "speech", tmp_path / "blob")
    before = (blob / name).read_bytes()
    for flags in f"--score {blob} --report", f"--lm {blob} --save-lm":
        with pytest.raises(SystemExit, match="another kind of file"):
            infer.main([str(ctc_run), *flags.split(), str(blob / name)])
        for _ in range(2):  # its own kind it does replace
            infer.main([str(ctc_run), *flags.split(), str(tmp_path / flags[-6:])])
    with pytest.raises(preprocess.InputError):
        export.export(ctc_run, "onnx", blob / name)
    assert (blob / name).read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("has_score", [True, False])
def test_going_back_keeps_a_better_best(has_score, blobs, tmp_path, monkeypatch):
    scores = iter([0.9, 0.1, 0.8, 0.5, 0.05])
    monkeypatch.setattr(train_ctc, "validate", lambda *_: {"loss": 1, "cer": next(scores)})
    flags = "--val-every 1 --keep 9"
    train("train_ctc", blobs, tmp_path, f"{flags} --steps 2")
    if not has_score:  # as version 0.2 wrote it
        torch.save(
            {key: value for key, value in torch.load(tmp_path / "best.pt").items() if key not in ("score", "run")},
            tmp_path / "best.pt",
        )
    best = (tmp_path / "best.pt").read_bytes()
    flags += f" --resume {tmp_path}/step-00000001.pt"
    for n_steps in 2, 3:
        train("train_ctc", blobs, tmp_path, f"{flags} --steps {n_steps}")
        assert (tmp_path / "best.pt").read_bytes() == best
    train("train_ctc", blobs, tmp_path, f"{flags} --steps 4")
    assert torch.load(tmp_path / "best.pt")["score"][0] == 0.05


@pytest.mark.slow
def test_overwrite_starts_a_new_run_but_only_once_that_can_be_saved(blobs, tmp_path):
    run = train("train_ctc", blobs, tmp_path / "run", "--steps 3 --keep 2 --model wav2letter-tiny")
    with pytest.raises(SystemExit, match="--subwords"):
        train("train_ctc", blobs, run, "--overwrite --subwords 2")
    assert metrics(run)[-1]["step"] == 3
    train("train_ctc", blobs, run, "--steps 2 --seed 5 --overwrite")
    assert_same_run(run, train("train_ctc", blobs, tmp_path / "fresh", "--steps 2 --seed 5"))
    assert sorted(file.name for file in run.glob("*.pt")) == [
        "best.pt",
        "data-record.pt",
        "early.pt",
        "last.pt",
        "lm.pt",
    ]
    assert "overwrite: false" in (run / "config.yaml").read_text()


@pytest.mark.slow
def test_wandb_gets_no_sentence_or_path(blobs, tmp_path):
    script = [
        sys.executable,
        ROOT / "train_ctc.py",
        "--data",
        blobs / "speech",
        "--out",
        tmp_path / "run",
        "--steps",
        "1",
    ]
    done = subprocess.run(script, env=os.environ | {"WAN": "1"}, capture_output=True, check=True)
    sent = b"".join(file.read_bytes() for file in (tmp_path / "run/wandb").glob("offline-*/*.wandb"))
    assert b"val_cer" in sent
    assert b"transcript: " in done.stderr and b"transcript: " not in sent
    assert str(blobs).encode() not in sent
    assert socket.gethostname().encode() not in sent or len(socket.gethostname()) < 5
    assert b"requirements.txt" not in sent


def test_git_ignores_the_pages_that_hold_audio():
    assert "*.html" in (ROOT / ".gitignore").read_text().split()
