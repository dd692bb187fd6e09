import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from helpers import WORDS, beeps, needs_int8

from nanoaudio import infer, models, preprocess
from nanoaudio.console import InputError
from nanoaudio.corpora import Corpus
from nanoaudio.inference import flags
from nanoaudio.nn import int8
from nanoaudio.search import viterbi


def test_files_are_answered_in_order_and_a_bad_one_stops_nothing(ctc_run, corpus, tmp_path, capsys):
    files, alone = (
        [str(corpus / name) for name in ("3.wav", "none.wav", "1.wav", "2.wav")],
        shutil.copy(ctc_run / "best.pt", tmp_path),
    )
    with pytest.raises(SystemExit, match="could not be read"):
        infer.main([alone, *files, "--format", "jsonl"])
    out, err = capsys.readouterr()
    texts = {clip.audio: clip.texts[0] for clip in Corpus().add(corpus / "speech.csv")}
    assert [(row["audio"], row["text"]) for row in map(json.loads, out.splitlines())] == [
        (f, texts[f]) for f in files if f in texts
    ]
    assert "none.wav: no such file" in err
    with pytest.raises(SystemExit, match="--steps does not apply"):
        infer.main([alone, files[0], "--steps", "3"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_subtitles_are_readable_and_read_back(kind, ctc_run, tmp_path):
    soundfile.write(tmp_path / "talk.wav", beeps(text := " ".join(WORDS * 10)), 16_000)
    infer.main([str(ctc_run), str(tmp_path), "--format", kind, "--out", str(tmp_path), "--beam", "4"])
    cues = Corpus().add(tmp_path)
    times = [time for cue in cues for time in (cue.start, cue.end)]
    assert (
        " ".join(cue.texts[0] for cue in cues) == text and times == sorted(times) and times[-1] <= len(text) / 10 + 0.2
    )
    assert len(cues) > 1 and max(map(len, (tmp_path / f"talk.{kind}").read_text().splitlines())) <= 42


def test_align_writes_a_manifest_despite_an_imperfect_transcript(ctc_run, tmp_path, capsys):
    spoken = ["cd cd cd", "ab bad dac", "dac ab", "bad bad ab dac"]
    soundfile.write(tmp_path / "book.wav", np.concatenate([beeps(f" {text} ") for text in spoken]), 16_000)
    (tmp_path / "book.txt").write_text("Ab bad\ndac. Dac, ab! Cd ab cd ab cd ab cd. Bad bad ab dac.")
    infer.main([str(ctc_run), str(tmp_path / "book.wav"), "--align", str(tmp_path / "book.txt")])
    out, err = capsys.readouterr()
    assert "not found" in err and all(json.loads(line)["score"] > 0.8 for line in out.splitlines())
    (tmp_path / "clips.jsonl").write_text(out)
    preprocess.main([str(tmp_path / "clips.jsonl"), "--out", str(tmp_path / "blob")])
    blob = preprocess.load(tmp_path / "blob")
    assert [blob.text(i) for i in range(3)] == spoken[1:]
    assert [json.loads(line)["start"] for line in out.splitlines()][1:] == pytest.approx([2.6, 3.6], abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [pytest.param("int8", marks=needs_int8), "bf16"])
def test_lower_precision_gives_the_same_words(precision, ctc_run, corpus, capsys, monkeypatch):
    monkeypatch.setattr(int8, "_NARROWEST", 64)
    outputs, log_ps, greedy = [], [], viterbi.greedy
    monkeypatch.setattr(viterbi, "greedy", lambda emissions: log_ps.append(emissions.log_p) or greedy(emissions))
    for name in "fp32", precision:
        infer.main([str(ctc_run), *(str(corpus / f"{i}.wav") for i in range(3)), "--format=jsonl", "--precision", name])
        outputs.append([json.loads(line) for line in capsys.readouterr().out.splitlines()])
    assert [row["text"] for row in outputs[0]] == [row["text"] for row in outputs[1]]
    assert 1e-4 < np.abs(log_ps[0] - log_ps[3]).max() < 1  # the flag took effect


@pytest.mark.slow
@needs_int8
@torch.no_grad()
def test_int8_stays_close_in_any_batch():
    torch.manual_seed(0)
    encoder = models.build_encoder("wav2vec2-small", layers=1).eval()
    clips = [torch.randn(8_000), 30 * torch.randn(12_000)]
    exact = encoder(*preprocess.pad(clips[:1]))[0][0]
    int8.quantise(encoder)
    assert not list(encoder.blocks[0].mlp[0].parameters())
    for batch in clips[:1], clips:
        assert (encoder(*preprocess.pad(batch))[0][0, : len(exact)] - exact).norm() < 0.1 * exact.norm()
    with pytest.raises(preprocess.InputError, match="for a CPU"):
        infer.load("runs/any", "cuda", precision="int8")


def test_devices_may_have_a_number(ctc_run):
    assert infer.load(ctc_run, torch.device("cpu", 0)).transcribe(beeps("ab")) == "ab"
    for device, message in ("cuda:7", "no such device number 7"), ("gpu", "unknown"), ("cuda:x", "unknown"):
        with pytest.raises(InputError, match=message):
            infer.load(ctc_run, device)


@pytest.mark.parametrize("value", ["nan", "inf", "-1e9", str(-(10**30))])
def test_every_number_is_checked(value):
    numeric = [action for action in flags.build_parser("")._actions if action.type]
    assert len(numeric) > 15
    for action in numeric:
        with pytest.raises(SystemExit, match=f"error: {action.option_strings[0]}: "):
            infer.main(["model", "a.wav", f"{action.option_strings[0]}={value}"])
