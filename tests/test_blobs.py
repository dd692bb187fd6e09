"""What a blob promises: its samples, its index, and the files around it."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, beeps, contents, lay_out, prepare

from nanoaudio import preprocess
from nanoaudio.audiofiles import read_audio
from nanoaudio.blobs import decoding, shard_writer
from nanoaudio.console import InputError
from nanoaudio.corpora import Clip, Corpus
from nanoaudio.inference import sources


@pytest.fixture(params=["released", "current"])
def folder(request, blobs, tmp_path):
    """A copy of a blob of each format."""
    original = ROOT / "tests/released/v1/speech" if request.param == "released" else blobs / "speech"
    return shutil.copytree(original, tmp_path / "blob")


def test_a_digest_depends_on_the_samples_alone(tmp_path):
    released = preprocess.load(ROOT / "tests/released/v1/speech")
    prepare(ROOT / "tests/released/v1/0.wav", out=tmp_path)
    assert preprocess.load(tmp_path).digest(0) == released.digest(0)
    assert len({released.digest(i) for i in range(6)}) == 6


def test_damaged_samples_are_noticed(folder):
    (shard,) = folder.glob("audio-*")
    data = bytearray(shard.read_bytes())
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    blob = preprocess.load(folder)
    with pytest.raises(InputError, match=f"{shard.name}: damaged"):
        blob.batch(range(len(blob)))


def clips_of(blob):
    return sources._open_blob(blob.folder).clips


def test_clips_do_not_depend_on_the_manifest(folder):
    blob = preprocess.load(folder)
    before = clips_of(blob)
    lines = (folder / "manifest.jsonl").read_text().splitlines()
    assert [clip.audio for clip in before] == [json.loads(line)["audio"] for line in lines]
    for edited in lines[::-1], lines[1:], ["{"]:
        (folder / "manifest.jsonl").write_text("\n".join(edited))
        for clip, old in zip(clips_of(blob), before, strict=True):
            assert (clip.texts, clip.split) == (old.texts, old.split)
            assert clip.audio in (old.audio, clip.source)  # its own name or a number, and never another's


def test_a_blob_is_replaced_even_where_files_in_use_cannot_be_deleted(folder, corpus, monkeypatch):
    unlink = Path.unlink

    def as_on_windows(path, **flags):
        if path.name.startswith("audio-"):
            raise PermissionError
        unlink(path, **flags)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", as_on_windows)
        prepare(corpus / "1.wav", out=folder)
    assert len(preprocess.load(folder)) == 1 and len(list(folder.glob("audio-*"))) == 2
    prepare(corpus / "1.wav", out=folder)
    assert len(list(folder.glob("audio-*"))) == 1


@pytest.mark.parametrize("name", ["index.pt", "manifest.jsonl", "report.json", "overview.png"])
def test_the_users_files_and_edits_are_not_replaced_unasked(name, corpus, tmp_path):
    lay_out(tmp_path, {name: "mine", "audio-overview-draft.pt": "mine"})
    for _ in "their own file", "their edit of ours":
        with pytest.raises(SystemExit, match=f"{name} would be overwritten"):
            prepare(corpus / "1.wav", out=tmp_path)
        assert (tmp_path / name).read_text() == "mine"
        prepare(corpus / "1.wav", "--overwrite", out=tmp_path)
        (tmp_path / name).write_text("mine")
    assert (tmp_path / "audio-overview-draft.pt").exists()


def test_a_full_disk_leaves_the_earlier_blob(folder, corpus, monkeypatch):
    def full(file):
        file.close()
        raise OSError(28, "No space left on device")

    before = contents(folder)
    monkeypatch.setattr(shard_writer, "_sync_and_close", full)
    with pytest.raises(SystemExit, match="No space left"):
        prepare(corpus / "1.wav", out=folder)
    assert before == contents(folder)


def test_a_models_labels_are_only_trained_on(corpus, tmp_path):
    rows = [f"{corpus}/{i}.wav,ab,{i >= 2},{'test' if i == 39 else ''}" for i in range(40)]
    lay_out(tmp_path, {"t.csv": "\n".join(["audio,text,model_labelled,split", *rows])})
    rows, report = prepare(tmp_path / "t.csv", "--val-fraction", 0.5, out=tmp_path / "out")
    assert [row["split"] for row in rows if row.get("model_labelled")] == ["train"] * 37
    assert {row["split"] for row in rows[:2]} == {"train", "val"} and len(report["skipped"]) == 1
    assert sum(clip["model_labelled"] for clip in preprocess.load(tmp_path / "out").origins()) == 37


def test_channels_of_embedded_audio_are_stored_and_read_alike(tmp_path, monkeypatch):
    sides, file = [beeps("ab"), beeps("cd")], io.BytesIO()
    soundfile.write(file, np.stack(sides, 1), 16_000, format="WAV")
    corpus = Corpus()
    corpus.clips = [Clip(f"row {i}", "call", ["a"], 0.1, 0.3, channel=i % 2, embedded=file.getvalue) for i in range(4)]
    monkeypatch.setattr(preprocess, "read_sources", lambda args: corpus)
    rows, _ = prepare("table.parquet", out=tmp_path)
    assert [row["channel"] for row in rows] == [0, 1, 0, 1]

    reads = []
    monkeypatch.setattr(decoding, "read_audio", lambda *args: reads.append(args) or read_audio(*args))
    blob, read = preprocess.load(tmp_path), decoding.ClipReader()
    for i, clip in enumerate(corpus.clips):
        assert np.array_equal(read(clip), blob.audio(i))
        np.testing.assert_allclose(blob.audio(i), sides[i % 2][1_600:4_800], atol=1e-4)
    assert len(reads) == 2


def test_many_equal_faults_become_a_count(corpus, tmp_path, capsys):
    rows = [f"wrong/{i}.wav,go" for i in range(200)] + [f"{corpus}/0.wav,go", f"{corpus}/1.wav,?"]
    lay_out(tmp_path, {"t.csv": "\n".join(["audio,text", *rows])})
    _, report = prepare(tmp_path / "t.csv", "--min-kept", 0, out=tmp_path / "out")
    messages = capsys.readouterr().err
    assert messages.count("skipped ") == 6 and "195 more" in messages and "no words" in messages
    assert len(report["skipped"]) == 201


def test_a_folder_that_torch_cannot_open_is_refused_at_once(corpus, tmp_path):
    with pytest.raises(SystemExit, match="not UTF-8"):
        prepare(corpus / "0.wav", out=tmp_path / "caf\udce9")


@pytest.mark.parametrize("max_samples", [None, 8_000, 10**6])
def test_prefetching_changes_no_batch_and_no_random_number(max_samples, blobs):
    outcomes = []
    for foreseen in [], [3, 1, 2], [4]:
        blob = preprocess.load(blobs / "speech")
        torch.manual_seed(0)
        blob.prefetch(foreseen, max_samples)
        batch = blob.batch([3, 1, 2], max_samples=max_samples)
        outcomes.append((batch.audio, batch.lengths, torch.rand(())))
    torch.testing.assert_close(outcomes[1:], outcomes[:1] * 2, atol=0, rtol=0)
    assert max_samples == 8_000 or batch.audio[0, : batch.lengths[0]].equal(blob.audio(3))


def test_a_cap_on_memory_is_not_called_damage(blobs, monkeypatch):
    def refuse(*args, **kwargs):
        raise RuntimeError("unable to mmap 9 bytes from file: Cannot allocate memory (12)")

    monkeypatch.setattr(torch, "from_file", refuse)
    with pytest.raises(InputError, match=r"\.pcm: not enough memory"):
        preprocess.load(blobs / "speech")


def test_advice_never_sends_a_blob_into_the_users_recordings(corpus, tmp_path):
    for source in corpus, corpus / "speech.csv":
        with pytest.raises(InputError, match="if that is your data.*--out data/NAME$"):
            preprocess.load(source)
    with pytest.raises(InputError, match="SOURCE --out .*unmade$"):
        preprocess.load(tmp_path / "unmade")


def test_each_split_has_only_its_own_clips(tmp_path):
    rows = "audio,text,split\na.wav,ab,train\nb.wav,cd,val\nc.wav,bad,test"
    lay_out(tmp_path, {"a.wav": None, "b.wav": None, "c.wav": None, "t.csv": rows})
    soundfile.write(tmp_path / "b.wav", beeps("cd"), 16_000)
    soundfile.write(tmp_path / "c.wav", beeps("bad"), 16_000)
    prepare(tmp_path / "t.csv", out=tmp_path / "out")
    blob = preprocess.load(tmp_path / "out")
    texts = {name: [blob.text(i) for i in blob.split(name)] for name in ("train", "val", "test")}
    assert texts == {"train": ["ab"], "val": ["cd"], "test": ["bad"]}


def test_each_epoch_has_other_batches():
    plan = preprocess.Plan(range(60), np.arange(1000, 1060), batch_samples=7000, seed=0)
    epochs = [{frozenset(plan[epoch * len(plan) + step]) for step in range(len(plan))} for epoch in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]


def test_long_clips_are_cropped_at_random_places(blobs):
    blob = preprocess.load(blobs / "speech")
    torch.manual_seed(0)
    crops = [blob.batch([0], max_samples=800).audio[0] for _ in range(4)]
    assert len({tuple(crop.tolist()) for crop in crops}) == 4


@pytest.mark.slow
def test_a_small_corpus_holds_out_little_and_loses_no_speaker(tmp_path):
    rows = ["audio,start,end,text,speaker"]
    for number in range(5):
        soundfile.write(tmp_path / f"{number}.wav", np.random.default_rng(number).normal(0, 0.1, 16_000 * 300), 16_000)
        rows += [f"{number}.wav,{start},{start + 4},ab cd bad dac ab,s{number % 3}" for start in range(0, 300, 4)]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    clips, _ = prepare(tmp_path / "t.csv", out=tmp_path / "blob")
    held = [clip for clip in clips if clip["split"] == "val"]
    assert 0.05 <= len(held) / len(clips) < 0.06
    assert len({clip["audio"] for clip in held}) > 1
    assert len({(clip["audio"], clip["start"] // 12) for clip in held}) == len(held) / 3  # whole passages
