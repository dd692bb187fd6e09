"""A run's own language model, and how a run uses all its data."""

import shutil

import numpy as np
import pytest
import soundfile
import torch
from decoding import doubtful
from helpers import WORDS, assert_same_run, beeps, metrics, prepare, stop_at, train, weights
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio import infer, preprocess, train_ctc
from nanoaudio.blobs.identity import Sound
from nanoaudio.blobs.passages import passages
from nanoaudio.inference.windows import part_between_words
from nanoaudio.language import stored
from nanoaudio.search.beam import BLANK, Emissions
from nanoaudio.timing import cuts

TINY = "--sizes layers=1,dim=32,hidden=32,planes=4"


@pytest.fixture
def mishearing(monkeypatch):
    """In validation, the model leans to bcd wherever bad was said."""

    def emissions(run, model, ids, lower):
        said = {i: run.data.text(i) for i in ids}
        return {i: doubtful(model.vocab, text, text.replace("bad", "bcd"), 0.6) for i, text in said.items()}

    monkeypatch.setattr(train_ctc, "emissions", emissions)


def reading(model, **options):
    loaded = infer.load(model)
    if options:
        loaded.use_search(**options)
    return loaded.text_of(doubtful(loaded.network.vocab, "ab bad", "ab bcd", 0.6))


def test_a_language_model_that_helps_is_used_unasked(mishearing, blobs, tmp_path, capsys):
    run = train("train_ctc", blobs, tmp_path / "run", f"{TINY} --steps 1")
    *_, last_line = messages = capsys.readouterr().err.splitlines()
    assert any("0.0% of characters" in line and "with the language model" in line for line in messages)
    assert last_line.startswith(f"next: python infer.py {run}")
    assert reading(run) == reading(run / "best.pt") == "ab bad"
    assert reading(run, lm="none") == "ab bcd"
    assert reading(shutil.copy(run / "best.pt", tmp_path)) == "ab bcd"
    assert b"bad\ncd" in (run / "lm.pt").read_bytes()
    assert b"bad\ncd" not in (run / "best.pt").read_bytes()


def test_a_language_model_that_does_not_help_is_not_kept(blobs, tmp_path, monkeypatch):
    def faultless(run, model, ids, lower):
        return {i: doubtful(model.vocab, run.data.text(i), run.data.text(i), 0) for i in ids}

    monkeypatch.setattr(train_ctc, "emissions", faultless)
    run = train("train_ctc", blobs, tmp_path, f"{TINY} --steps 1")
    assert not stored.read_content(run)["texts"]
    assert infer.load(run).search is None


def test_another_runs_language_model_is_not_used(mishearing, blobs, tmp_path):
    first, second = (train("train_ctc", blobs, tmp_path / name, f"{TINY} --steps 1") for name in "ab")
    shutil.copy(first / "lm.pt", second)
    assert reading(second) == "ab bcd"


def test_further_text_joins_a_finished_run_without_the_validation_sentences(mishearing, blobs, tmp_path):
    blob = preprocess.load(blobs / "speech")
    validated = max(map(blob.text, blob.split("val")), key=len)
    (tmp_path / "book.txt").write_text(f"abba dab\n{validated}\n")
    (tmp_path / "words.txt").write_text("cab")
    (tmp_path / "more.yaml").write_text(f"lm_text: [{tmp_path}/book.txt, {tmp_path}/words.txt]")
    run = train("train_ctc", blobs, tmp_path / "run", f"{TINY} --steps 1")
    for flags in f"--lm-text {tmp_path}/book.txt --lm-text {tmp_path}/words.txt", f"--config {tmp_path}/more.yaml":
        train("train_ctc", blobs, run, f"{TINY} --steps 1 {flags}")
        _, book, words = infer.load(run).search.lm.texts
        assert (book.words.words, words.words.words) == (["abba", "dab"], ["cab"])


def test_a_missing_text_is_refused_before_training(blobs, tmp_path):
    with pytest.raises(SystemExit, match="--lm-text .*none.txt"):
        train("train_ctc", blobs, tmp_path, f"{TINY} --steps 1 --lm-text {tmp_path}/none.txt")
    assert not (tmp_path / "last.pt").exists()


def test_the_kept_model_learns_validation_and_its_score_stays_honest(blobs, tmp_path):
    run = train("train_ctc", blobs, tmp_path / "run", f"{TINY} --steps 10 --learn-validation 0.3")
    blob = preprocess.load(blobs / "speech")
    val = [blob.sound(i) for i in blob.split("val")]
    assert all(sound in infer.load(run).experience.trained for sound in val)
    assert not any(sound in infer.load(run / "heldout.pt").experience.trained for sound in val)
    torch.testing.assert_close(weights(run, "best.pt"), weights(run))

    scores = infer.load(run).score(blobs / "speech")
    assert scores["held_out"]
    assert scores["cer"] == infer.load(run / "heldout.pt").score(blobs / "speech")["cer"]
    assert scores["clips"] == len(val)

    train("train_ctc", blobs, tmp_path / "next", f"--steps 1 --init {run}")  # it can still validate
    before = (run / "heldout.pt").read_bytes()
    train("train_ctc", blobs, run, f"{TINY} --steps 30 --learn-validation 0.3 --val-every 1")
    assert (run / "heldout.pt").read_bytes() == before


def test_a_blob_with_no_validation_trains(corpus, tmp_path, capsys):
    prepare(corpus / "speech.csv", "--val-fraction", 0, out=tmp_path / "speech")
    run = train("train_ctc", tmp_path, tmp_path / "run", f"{TINY} --steps 2")
    assert "the errors are unknown" in capsys.readouterr().err
    torch.testing.assert_close(weights(run, "best.pt"), weights(run))
    assert reading(run) == "ab bad"


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    """Recordings that are cut into clips, and one with no text."""
    folder, rng = tmp_path_factory.mktemp("talks"), np.random.default_rng(0)
    rows = ["audio,start,end,text,split"]
    for number, split in enumerate(["train", "train", "val"]):
        said = [" ".join(rng.choice(WORDS, 2)) for _ in range(4)]
        clips = [beeps(text, seed=10 * number + i) for i, text in enumerate(said)]
        soundfile.write(folder / f"{number}.wav", np.concatenate(clips), 16_000)
        edges = np.cumsum([0, *map(len, clips)]) / 16_000
        rows += [f"{number}.wav,{edges[i]},{edges[i + 1]},{text},{split}" for i, text in enumerate(said)]
    (folder / "t.csv").write_text("\n".join(rows))
    soundfile.write(folder / "bare.wav", beeps("dac ab cd cd bad", seed=99), 16_000)
    prepare(folder / "t.csv", folder / "bare.wav", out=folder / "speech")
    return folder


def test_cuts_are_learnt_from_training_passages_too(talks, mishearing, tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(cuts, "examples", lambda words, times, *_: shown.append(len(times)) or [])
    train("train_ctc", talks, tmp_path, f"{TINY} --steps 1 --passage-seconds 60")
    assert shown == [3, 3]  # the cuts in one recording of each split


def test_neighbours_are_joined_with_their_texts(talks):
    blob = preprocess.load(talks / "speech")
    clips = blob.split("train", "speech")
    first, second = blob.join(clips, 60, " ")
    assert blob.unjoined([first, second]) == clips
    assert blob.text(first) == " ".join(map(blob.text, clips[:4]))
    assert np.array_equal(blob.audio(second), preprocess.read_audio(talks / "1.wav"))


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 20), st.integers(1, 5)), max_size=12), st.integers(0, 12))
def test_passages_hold_each_clip_once_and_span_no_long_gap(places, max_seconds):
    sounds = [Sound(0, recording, 8000 * start, 8000 * length, None) for recording, start, length in places]
    runs = passages(sounds, max_seconds)
    assert sorted(i for run in runs for i in run) == list(range(len(sounds)))
    for run in runs:
        assert len(run) == 1 or sum(sounds[i].length for i in run) <= 16_000 * max_seconds
        for before, after in zip(run, run[1:], strict=False):
            assert sounds[before].recording == sounds[after].recording != 0
            assert 0 <= sounds[after].start - sounds[before].start - sounds[before].length <= 16_000


@pytest.mark.parametrize("frame, n_first", [(1, 3), (3, 3), (4, 4), (6, 3), (9, 9)])
def test_a_word_that_a_cut_would_split_goes_to_one_clip(frame, n_first):
    path = np.array([2, BLANK, 3, 1, BLANK, 2, 3, BLANK, BLANK, BLANK])[:, None]  # 1 is the space
    first, second = part_between_words(Emissions(np.zeros(path.shape), path), [frame], space=1)
    assert (len(first.ids), len(second.ids)) == (n_first, len(path) - n_first)


def test_a_model_of_passages_scores_each_clip(ctc_run, talks, tmp_path):
    run = train("train_ctc", talks, tmp_path, f"--init {ctc_run} --steps 1 --lr 1e-9 --passage-seconds 12")
    scores = infer.load(run).score(talks / "t.csv")
    assert (scores["clips"], scores["wer"]) == (4, 0)


def test_bare_audio_is_labelled_and_trained_on_and_that_resumes_exactly(ctc_run, talks, tmp_path, monkeypatch):
    flags = f"--init {ctc_run} --steps 10 --lr 1e-5 --self-train --learn-validation 0.2"
    whole = train("train_ctc", talks, tmp_path / "whole", flags)
    assert list(torch.load(whole / "last.pt")["own"]["labels"].values()) == ["dac ab cd cd bad"]
    blob = preprocess.load(talks / "speech")
    assert blob.sound(blob.bare()[0]) in infer.load(whole).experience.pretrained
    for step in 4, 9:
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
            stop_at(patch, step)
            train("train_ctc", talks, tmp_path / "broken", flags)
    assert_same_run(train("train_ctc", talks, tmp_path / "broken", flags), whole)
    assert metrics(whole)[-1]["step"] == 10


def test_a_file_of_the_users_named_like_ours_is_not_replaced(blobs, tmp_path):
    (tmp_path / "lm.pt").write_text("mine")
    with pytest.raises(SystemExit, match="lm.pt"):
        train("train_ctc", blobs, tmp_path, f"{TINY} --steps 1")
    assert (tmp_path / "lm.pt").read_text() == "mine"


def test_the_advice_on_a_damaged_language_model_works(mishearing, blobs, tmp_path):
    run = train("train_ctc", blobs, tmp_path, f"{TINY} --steps 1")
    (run / "lm.pt").write_text("damaged")
    with pytest.raises(preprocess.InputError, match="repeat the training command.*--lm none"):
        reading(run)
    assert reading(run, lm="none") == "ab bcd"
    assert reading(train("train_ctc", blobs, run, f"{TINY} --steps 1")) == "ab bad"


@pytest.mark.parametrize("flags", ["--overfit", "--learn-validation 0.5 --lm-text {text} --lm-text {text}"])
def test_a_runs_settings_can_be_read_back(flags, blobs, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("ab cd")
    run = train("train_ctc", blobs, tmp_path / "run", f"{TINY} --steps 2 {flags.format(text=tmp_path / 'text.txt')}")
    train_ctc.main(["--config", str(run / "config.yaml")])
    assert "has finished" in capsys.readouterr().err
