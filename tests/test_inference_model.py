import shutil

import numpy as np
import pytest
import torch
from helpers import WORDS, beeps, lay_out
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoaudio import infer, preprocess
from nanoaudio.audiofiles import read_audio
from nanoaudio.blobs import decoding
from nanoaudio.corpora import Clip
from nanoaudio.search.beam import Emissions


@pytest.fixture(scope="module")
def model(ctc_run):
    return infer.load(ctc_run)


@settings(max_examples=40)
@given(st.integers(1_600, 400_000) | st.sampled_from([n * 64_000 + d for n in (2, 3) for d in (-1, 0, 1, 640)]))
def test_pieces_give_each_frame_at_its_time_and_a_space_between_them(model, n_samples):
    def numbered(audio, lengths):  # the audio is a ramp, so a piece knows where it starts
        counts = model.network.encoder.n_frames(lengths).tolist()
        frames = [round(float(row[0]) / 640) + np.arange(n)[:, None] for row, n in zip(audio, counts, strict=True)]
        pieces.extend(lengths.tolist())
        return [Emissions(*[(100 + ids).repeat(len(model.network.vocab), 1)] * 2) for ids in frames]

    pieces = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "_top_symbols", numbered)
        (joined,) = model._in_pieces([np.arange(n_samples, dtype=np.float32)])
    path = joined.ids[:, 0]
    assert len(path) == model.network.encoder.n_frames(torch.tensor(n_samples))
    assert path[path != 100 + np.arange(len(path))].tolist() == [model.network.vocab.ids[" "]] * (len(pieces) - 1)
    assert max(pieces) <= 8 * 16_000 + 640


def test_long_recordings_silence_and_word_times(model):
    text = " ".join(np.random.default_rng(1).choice(WORDS, 80))
    long, *empty = model.apply([beeps(text), np.zeros(300_000), np.ones(3), np.zeros(0)])
    assert long["text"] == text and [(result["text"], result["words"]) for result in empty] == [("", [])] * 3
    starts = 0.1 * np.cumsum([1] + [len(word) + 1 for word in text.split()[:-1]])
    assert np.abs([word["start"] for word in long["words"]] - starts).max() < 0.2
    assert all(word["start"] < word["end"] <= long["seconds"] and 0 < word["confidence"] <= 1 for word in long["words"])


@pytest.mark.slow
@pytest.mark.parametrize(("lost", "split", "skipped"), [("train", None, 0), ("test", None, 1), ("train", "all", 1)])
def test_only_the_scored_split_must_be_whole(lost, split, skipped, ctc_run, tmp_path):
    table = tmp_path / "t.csv"
    lay_out(tmp_path, dict.fromkeys(["0.wav", "1.wav"]))
    table.write_text(f"audio,text,split\n0.wav,ab,train\n1.wav,ab,test\ngone.wav,ab,{lost}")
    assert infer.load(ctc_run).score(table, split)["skipped"] == skipped


def test_a_blobs_score_does_not_depend_on_its_manifest(model, blobs, tmp_path):
    blob = shutil.copytree(blobs / "speech", tmp_path / "blob")
    before = model.score(blob, "train", details=3)
    lines = (blob / "manifest.jsonl").read_text().splitlines()
    (blob / "manifest.jsonl").write_text("\n".join(reversed(lines[1:])))
    assert model.score(blob, "train", details=3) == before


def test_one_path_is_not_taken_for_a_list_of_letters(model, corpus):
    with pytest.raises(preprocess.InputError, match="put this one in a list"):
        model.apply(str(corpus / "0.wav"))


def test_progress_counts_a_pool_when_all_of_it_is_done(model, monkeypatch):
    counted = []
    monkeypatch.setattr("tqdm.tqdm.update", lambda _, n=1: counted.append(n))
    answers = model.for_each_clip([Clip("", "")] * 10, lambda _: np.zeros(100 * 16_000, np.float32), lambda pool: pool)
    next(answers)
    assert counted == [4]
    assert len(list(answers)) == 9 and counted == [4, 4, 2]


@pytest.mark.slow
def test_each_recording_is_decoded_once_for_any_order_of_rows_and_two_models(ctc_run, tmp_path, monkeypatch, capsys):
    decoded = []
    monkeypatch.setattr(decoding, "read_audio", lambda *named: decoded.append(1) or read_audio(*named))
    rows = [f"{name}.wav,{start},{start + 0.4},ab" for start in (0, 0.4, 0.8) for name in "ab"]
    lay_out(tmp_path, {"a.wav": None, "b.wav": None, "t.csv": "\n".join(["audio,start,end,text", *rows])})
    infer.main([str(ctc_run), "--score", str(tmp_path / "t.csv"), "--compare", str(ctc_run)])
    assert len(decoded) == 2
    capsys.readouterr()
    infer.main([str(ctc_run), str(tmp_path / "t.csv")])
    assert [line.split(".wav")[0][-1] for line in capsys.readouterr().out.splitlines()] == list("ababab")
    assert len(decoded) == 4


def test_a_batch_that_runs_out_of_memory_is_halved(model):
    def compute(audio, lengths):
        if len(audio) > 2:
            raise RuntimeError("CUDA out of memory")
        return lengths.tolist()

    pieces = [beeps("a" * n) for n in range(1, 8)]
    assert model.in_batches(pieces, compute) == list(map(len, pieces))
