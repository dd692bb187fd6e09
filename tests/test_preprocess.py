"""Blobs and batches."""

import json
import shutil

import no_curves
import numpy as np
import pytest
import soundfile
import torch
from helpers import contents, lay_out, prepare
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio import audiofiles, plots, preprocess
from nanoaudio.audiofiles import read_audio
from nanoaudio.blobs import decoding, shard_writer, shards
from nanoaudio.console import InputError


def test_blob_holds_the_audio_and_splits_by_speaker(blobs, corpus):
    blob, rows = preprocess.load(blobs / "speech"), list(map(json.loads, (blobs / "speech/manifest.jsonl").open()))
    assert all(np.array_equal(blob.audio(i), read_audio(corpus / f"{i}.wav")) for i in range(40))
    train, val = ({row["speaker"] for row in rows if row["split"] == split} for split in ("train", "val"))
    assert val and not train & val


def test_a_recording_is_decoded_once_and_its_captions_stay_together(tmp_path, monkeypatch):
    rows = "".join(f"\n{i % 3}.wav,{i % 2},{i % 2 + 0.4},caption {i}" for i in range(12))
    lay_out(tmp_path, {"t.csv": "audio,start,end,caption" + rows} | dict.fromkeys(["0.wav", "1.wav", "2.wav"]))
    reads = []
    monkeypatch.setattr(decoding, "decode", lambda path, *_, **__: reads.append(path) or audiofiles.decode(path))
    monkeypatch.setattr(shards, "SHARD_SAMPLES", 10_000)
    rows, _ = prepare(tmp_path / "t.csv", out=tmp_path / "out")
    assert len(reads) == 3 and [len(row["captions"]) for row in rows] == [2] * 6
    assert sorted(split for _, split in {(row["audio"], row["split"]) for row in rows}) == ["train", "train", "val"]
    assert np.array_equal(preprocess.load(tmp_path / "out").audio(5), read_audio(tmp_path / "2.wav")[16_000:22_400])


def test_copies_stay_on_one_side_and_leave_most_for_training(corpus, tmp_path):
    for i in range(100):
        shutil.copy(corpus / f"{i % 10}.wav", tmp_path / f"{i}.wav")
    rows, report = prepare(tmp_path, out=tmp_path / "out")
    assert [row["split"] for row in rows].count("val") in (10, 20)
    assert not report["left_out"]


def test_warnings(tmp_path):
    lay_out(
        tmp_path,
        {
            "a.wav": None,
            "b.wav": None,
            "t.csv": f"audio,text,split\na,room 7,train\na,room 7,train\nb,ø{'x' * 9000},val",
        },
    )
    warnings = " ".join(prepare(tmp_path / "t.csv", out=tmp_path / "out")[1]["warnings"])
    assert all(word in warnings for word in ("digits", "duplicated", "too long"))


def test_replacing_a_blob_harms_nobody(blobs, corpus, tmp_path, monkeypatch):
    out = shutil.copytree(blobs / "speech", tmp_path / "out")
    before, reader = contents(out), preprocess.load(out)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(shard_writer.ShardWriter, "wait_for_disk", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        prepare(corpus / "1.wav", out=out)
    assert before == contents(out)
    with pytest.raises(SystemExit, match="would be overwritten"):
        prepare(out / "manifest.jsonl", out=out)
    prepare(corpus / "1.wav", out=out)
    assert len(preprocess.load(out)) == 1 and np.array_equal(reader.audio(39), read_audio(corpus / "39.wav"))
    (shard,) = out.glob("audio-*")
    shard.write_bytes(shard.read_bytes()[:-200])
    with pytest.raises(InputError, match="damaged"):
        preprocess.load(out)
    torch.save({"format": "nanoaudio blob", "version": 99}, out / "index.pt")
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


def test_16_bit_files_are_stored_unchanged(tmp_path):
    samples = np.random.default_rng(0).integers(-32768, 32768, 600_000, dtype=np.int16)
    for name, audio in {"loud": samples, "silent": np.full(8_000, 900, np.int16), "other": samples[:8_000]}.items():
        soundfile.write(tmp_path / f"{name}.flac", audio, 16_000)
    (tmp_path / "t.csv").write_text("audio,text\nloud.flac,a\nsilent.flac,b\nother.flac,c")
    preprocess.main([str(tmp_path / "t.csv"), "--out", str(tmp_path / "out")])
    blob = preprocess.load(tmp_path / "out")
    assert len(blob) == 2 and np.array_equal(blob.audio(0), read_audio(tmp_path / "loud.flac"))


@pytest.mark.parametrize(
    "flag", ["--min-kept 50", "--min-kept nan", "--val-fraction nan", "--max-seconds nan", "--workers 0", "--drop ("]
)
def test_a_senseless_flag_is_refused_by_name(flag, corpus, tmp_path):
    with pytest.raises(SystemExit, match=f"error: {flag.split()[0]}[: ]"):
        prepare(corpus / "0.wav", *flag.split(), out=tmp_path)


def test_the_text_rules_travel_with_the_blob(tmp_path):
    lay_out(tmp_path, {"a.wav": None, "a.txt": "Ka: (sighs) 한국어."})
    _, report = prepare(tmp_path / "a.wav", "--keep", ":", "--drop", r"\(.*?\)", out=tmp_path / "out")
    blob = preprocess.load(tmp_path / "out")
    vocab = preprocess.Vocab.build([blob.text(0)], blob.rules)
    assert blob.text(0) == "ka: 한국어" and report["removed_signs"] == {".": 1}
    assert vocab.decode(vocab.encode(vocab.normalise("A: (ka) 건!"))) == "a: 건"


def test_signs_that_look_like_letters_stop_for_a_choice(tmp_path):
    source = lay_out(tmp_path / "in", {"a.wav": None, "a.txt": "'aba ka:t"})
    with pytest.raises(SystemExit, match='--keep="\':" or --remove'):
        prepare(source, out=tmp_path / "out")
    assert prepare(source, "--keep=':", out=tmp_path / "out")[0][0]["text"] == "'aba ka:t"
    assert prepare(source, "--keep='", "--remove=:", out=tmp_path / "out")[0][0]["text"] == "'aba ka t"


@pytest.mark.parametrize("second, n_kept", [("good morning al", 3), ("and then we left", 1)])
def test_transcripts_of_one_whole_recording_must_be_alike(second, n_kept, tmp_path):
    lay_out(tmp_path, {"a.wav": None, "b.wav": None, "t.csv": f"audio,text\na,Good morning all\na,{second}\nb,bye"})
    assert len(prepare(tmp_path / "t.csv", "--min-kept", 0, out=tmp_path / "out")[0]) == n_kept


@pytest.mark.slow
def test_a_blob_gets_its_picture(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "overview", no_curves.real_overview)
    lay_out(tmp_path, {"in/a.wav": None, "in/a.txt": "costs $\\frac{ and $"})
    prepare(tmp_path / "in", "--keep-punctuation", out=tmp_path / "out")
    assert (tmp_path / "out/overview.png").read_bytes().startswith(b"\x89PNG")


def test_columns_are_chosen_by_flag(tmp_path):
    table = "audio,text,who,t0,t1,part\na.wav,ab,Ann,0.2,0.7,train\nb.wav,cd,Bob,0.8,1.4,val"
    lay_out(tmp_path, {"a.wav": None, "b.wav": None, "t.csv": table})
    flags = "--speaker-column who --start-column t0 --end-column t1 --split-column part".split()
    rows, _ = prepare(tmp_path / "t.csv", *flags, out=tmp_path / "out")
    found = [(row["speaker"], row["start"], row["end"], row["split"]) for row in rows]
    assert found == [("Ann", 0.2, 0.7, "train"), ("Bob", 0.8, 1.4, "val")]


@pytest.mark.parametrize("kind", ["speech", "captions", "audio"])
def test_kind_says_what_the_text_is(kind, corpus, tmp_path):
    prepare(corpus / "speech.csv", "--kind", kind, out=tmp_path)
    assert preprocess.load(tmp_path).kind == kind


def test_joined_clips_keep_the_order_of_their_texts():
    x, lengths = preprocess.pad([torch.full((2, 1), 1.0), torch.full((1, 1), 2.0)])
    batch = preprocess.Batch([0, 1], x, lengths, ["one", "two"])
    joined, _, texts = preprocess.join_pairs(x, lengths, batch, preprocess.Vocab(["", " "]))
    assert (joined.flatten().tolist(), texts) == ([1, 1, 2], ["one two"])
