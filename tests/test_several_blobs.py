"""Several blobs as one corpus, and blobs that are large."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
from helpers import ROOT, SCRIPTS, WORDS, arguments, assert_same_run, beeps, metrics, prepare, stop_at
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio import blobs as blob_files
from nanoaudio import infer, models, preprocess, train_ctc
from nanoaudio.blobs import blob as blob_module
from nanoaudio.blobs import shards
from nanoaudio.blobs.identity import Sound, Sounds


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """Blobs of other clips than `blobs` has, with a letter of their own."""
    folder = tmp_path_factory.mktemp("others")
    speech, captions = ["audio,text,split"], ["audio,caption_1,split"]
    for i in range(12):
        soundfile.write(folder / f"{i}.wav", beeps(f"{WORDS[i % 4]} ab", seed=500 + i), 16_000)
        speech.append(f"{i}.wav,{WORDS[i % 4]} az,{'val' if i < 3 else 'train'}")
        captions.append(f"{i}.wav,it ends with ab,{'val' if i < 3 else 'train'}")
    for name, rows in {"speech": speech, "captions": captions}.items():
        (folder / f"{name}.csv").write_text("\n".join(rows))
        prepare(folder / f"{name}.csv", out=folder / f"other-{name}")
    return folder


def train_on(script, blobs, further, out, flags="--steps 2"):
    __import__(script).main([*arguments(script, blobs, out, flags), "--data", str(further)])
    return out


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_each_script_trains_on_both_and_validates_each(script, blobs, others, tmp_path, capsys):
    kind = SCRIPTS[script]
    row = metrics(train_on(script, blobs, others / f"other-{kind}", tmp_path))[-1]
    assert f"{len(preprocess.load(blobs / kind).split('train')) + 9} clips" in capsys.readouterr().err
    low, high = sorted([row[f"val_loss/{kind}"], row[f"val_loss/other-{kind}"]])
    assert low < row["val_loss"] < high


@pytest.mark.slow
def test_a_blobs_figure_is_what_it_scores_alone(ctc_run, blobs, others, tmp_path):
    flags = f"--init {ctc_run} --steps 1 --lr 1e-9"
    row = metrics(train_on("train_ctc", blobs, others / "other-speech", tmp_path, flags))[-1]
    model = infer.load(tmp_path)
    assert "z" in model.network.vocab.symbols
    model.use_search("none")
    assert row["val_cer/other-speech"] == pytest.approx(model.score(others / "other-speech", "val")["cer"], abs=1e-4)
    assert row["val_cer/other-speech"] > row["val_cer/speech"]
    other = preprocess.load(others / "other-speech")
    assert [other.sound(i) in model.data_record.trained for i in range(12)] == [False] * 3 + [True] * 9


@pytest.mark.slow
def test_a_run_on_two_resumes_and_refuses_one(blobs, others, tmp_path, monkeypatch):
    whole = train_on("train_ctc", blobs, others / "other-speech", tmp_path / "whole")
    stop_at(monkeypatch, 1)
    with pytest.raises(SystemExit, match="143"):
        train_on("train_ctc", blobs, others / "other-speech", tmp_path / "broken")
    with pytest.raises(SystemExit, match="other data"):
        train_ctc.main(arguments("train_ctc", blobs, tmp_path / "broken", "--steps 2"))
    train_ctc.main(["--config", str(tmp_path / "broken/config.yaml")])
    assert_same_run(tmp_path / "broken", whole)


def test_what_one_blob_trains_on_does_not_validate_for_another(blobs, others, corpus, tmp_path, capsys):
    shutil.copytree(others / "other-speech", tmp_path / "speech")
    prepare(
        others / "speech.csv", corpus / "speech.csv", "--ignore-splits", "--val-fraction", "0", out=tmp_path / "all"
    )
    with pytest.raises(SystemExit, match="trained on all its validation clips"):
        train_on("train_ctc", tmp_path, tmp_path / "all", tmp_path / "run")


@pytest.mark.slow
def test_blobs_that_do_not_go_together_are_refused(blobs, others, tmp_path):
    prepare(others / "speech.csv", "--keep-case", out=tmp_path / "cased")
    copy = shutil.copytree(blobs / "speech", tmp_path / "copy")
    faults = {
        tmp_path / "cased": "differ in --keep-case",
        copy: "same clips",
        others / "other-captions": "holds captions",
    }
    for further, fault in faults.items():
        with pytest.raises(SystemExit, match=fault):
            train_on("train_ctc", blobs, further, tmp_path / "run")
    train_on("pretrain_ssl", blobs, others / "other-captions", tmp_path / "run")  # it needs no text


def test_blobs_of_every_format_join(blobs, others):
    folders = [ROOT / "tests/released/v1/speech", blobs / "speech", others / "other-speech"]
    joined, first = blob_files.open_blob(*folders), 0
    for alone in map(preprocess.load, folders):
        for i in range(len(alone)):
            assert joined.audio(first + i).equal(alone.audio(i))
            assert (joined.text(first + i), joined.sound(first + i)) == (alone.text(i), alone.sound(i))
        first += len(alone)
    assert joined.rules["version"] == preprocess.load(blobs / "speech").rules["version"]


@given(st.lists(st.lists(st.text('ab"\\[], é\n'), max_size=3), min_size=1))
def test_texts_are_found_in_the_index_without_parsing_it_all(texts):
    splits = ["train"] * len(texts)
    stored = torch.frombuffer(bytearray(json.dumps({"texts": texts, "splits": splits}).encode()), dtype=torch.uint8)
    index = {"labels": stored, "places": torch.zeros(len(texts), 3), "shards": [], "digests": None}
    blob = blob_files.Blob(ROOT, index | {"kind": "speech", "fingerprint": ""})
    assert list(blob.texts) == texts and blob.texts[-1] == texts[-1] and blob.splits == splits
    assert not any(texts) or blob.split("train", "speech") == [i for i, each in enumerate(texts) if each]


def test_shards_past_the_limit_are_mapped_only_while_they_are_read(corpus, blobs, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_SAMPLES", 2000)
    monkeypatch.setattr(blob_module, "_MOST_MAPPED_SHARDS", 3)
    monkeypatch.setattr(blob_module, "_SHARED_FROM_BYTES", 0)
    prepare(corpus / "speech.csv", out=tmp_path)
    many, one = preprocess.load(tmp_path), preprocess.load(blobs / "speech")
    assert many.batch(range(40)).audio.equal(one.batch(range(40)).audio) and list(many.texts) == list(one.texts)
    assert len(list(tmp_path.glob("audio-*"))) == 40 and len(many._folders[0]._shards) == 3
    assert shards.SHARD_NAME.fullmatch("audio-0123abcd-100000.pcm")


def test_a_record_of_sounds_does_not_grow_by_repeats():
    sounds = Sounds(Sound(-i, 7, 100 * i, 50) for i in range(1, 5))
    assert sorted(sounds | sounds | Sounds()) == sorted(sounds)


@pytest.mark.slow
@given(st.text("aab c", min_size=1, max_size=30), st.integers(1, 12_000), st.sampled_from([0, 12]))
def test_the_quick_bound_misses_no_clip_that_is_too_short(text, n_samples, subwords):
    class OneClip:
        lengths = np.array([n_samples])

        def text(self, _):
            return text

    encoder = models.build_encoder("conformer-tiny", layers=0)
    model = models.CTC(encoder, preprocess.Vocab.build(["aab c aa ab ab", "cc ba"], {}, subwords))
    is_short = encoder.n_frames(torch.tensor(n_samples)) < models.frames_needed(model.vocab.encode(text))
    assert bool(train_ctc.too_short(model, OneClip(), [0])) == is_short


@pytest.mark.parametrize("seconds, is_idle", [(1, True), (8, False)])
def test_ranks_that_would_get_no_clip_are_named(seconds, is_idle, blobs, tmp_path, monkeypatch, capsys):
    def planning(run, cfg):
        run.world = 4
        run.plan(run.data.split("train"), epochs=1, min_steps=1)

    models.launch(planning, train_ctc.Config, "", arguments("train_ctc", blobs, tmp_path, f"--batch-seconds {seconds}"))
    assert ("fewer clips than the 4 ranks" in capsys.readouterr().err) == is_idle
