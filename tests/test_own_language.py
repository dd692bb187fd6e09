"""A run's own language model, its passages, and the figures that it ends with."""

import json
import re
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from decoding import doubtful
from helpers import WORDS, beeps, metrics, prepare, train, weights
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio import infer, preprocess, train_ctc
from nanoaudio.blobs.identity import Sound
from nanoaudio.blobs.passages import passages
from nanoaudio.inference import finishing
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.inference.windows import part_between_words
from nanoaudio.language import stored, tuning
from nanoaudio.language.tuning import Example
from nanoaudio.search.beam import BLANK, Emissions
from nanoaudio.timing import cuts

TINY = "--sizes layers=1,dim=32,hidden=32,planes=4"


def hearing(monkeypatch, misheard):
    """On validation, the model leans to the text that `misheard` makes of what was said."""

    def examples(model, source, corpus):
        blob = preprocess.load(source)
        said = map(blob.text, blob.split("val"))
        return [Example(doubtful(model.network.vocab, text, misheard(text), 0.6), text) for text in said], []

    monkeypatch.setattr(CtcModel, "examples", examples)


@pytest.fixture
def mishearing(monkeypatch):
    hearing(monkeypatch, lambda text: text.replace("bad", "bcd"))


def reading(model, **options):
    loaded = infer.load(model)
    if options:
        loaded.use_search(**options)
    return loaded.text_of(doubtful(loaded.network.vocab, "ab bad", "ab bcd", 0.6))


@pytest.mark.slow
def test_a_model_that_has_learnt_nothing_is_not_recommended(blobs, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(finishing, "_report", lambda *_: {"cer": 0.96, "wer": 1.0})
    train("train_ctc", blobs, tmp_path, f"{TINY} --steps 1")
    messages = capsys.readouterr().err
    assert "learnt almost nothing" in messages and "next:" not in messages


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_language_model_that_does_not_help_is_not_kept(blobs, tmp_path, monkeypatch):
    hearing(monkeypatch, lambda text: text)
    run = train("train_ctc", blobs, tmp_path, f"{TINY} --steps 1")
    assert not stored.read_content(run)["texts"]
    assert infer.load(run).search is None


@pytest.mark.slow
def test_another_runs_language_model_is_not_used(mishearing, blobs, tmp_path, capsys):
    first, second = (train("train_ctc", blobs, tmp_path / name, f"{TINY} --steps 1") for name in "ab")
    shutil.copy(first / "lm.pt", second)
    assert reading(second) == "ab bcd"
    assert "belongs to another run" in capsys.readouterr().err


@pytest.fixture(scope="module")
def own_words(corpus, tmp_path_factory):
    """A blob whose validation and test sentences each have a word that training lacks."""
    folder = tmp_path_factory.mktemp("own-words")
    said = {"train": "ab bad cd", "val": "ab bad dad", "test": "cab ab"}
    rows = [f"{corpus}/{i}.wav,{said[split]},{split}" for i, split in enumerate(8 * ["train"] + ["val", "test"])]
    (folder / "t.csv").write_text("\n".join(["audio,text,split", *rows]))
    prepare(folder / "t.csv", "--min-kept", 0, out=folder / "speech")
    return folder


@pytest.mark.slow
def test_no_held_out_sentence_gets_into_the_language_model(mishearing, own_words, tmp_path):
    def words():
        return [text.words.words for text in infer.load(run).search.lm.texts]

    (tmp_path / "book.txt").write_text("Abba dab. Ab bad\ndad! Cab ab. Add")
    (tmp_path / "words.txt").write_text("bab")
    (tmp_path / "more.yaml").write_text(f"lm_text: [{tmp_path}/book.txt, {tmp_path}/words.txt]")
    run = train("train_ctc", own_words, tmp_path / "run", f"{TINY} --steps 1")
    assert words() == [["ab", "bad", "cd"]]
    for flags in f"--lm-text {tmp_path}/book.txt --lm-text {tmp_path}/words.txt", f"--config {tmp_path}/more.yaml", "":
        train("train_ctc", own_words, run, f"{TINY} --steps 1 {flags}")
        assert words() == [["ab", "bad", "cd"], ["abba", "add", "dab"], ["bab"]]


@pytest.mark.slow
def test_a_score_says_if_further_text_holds_its_sentences(mishearing, own_words, corpus, tmp_path):
    (tmp_path / "book.txt").write_text("dac dac ab")
    (tmp_path / "t.csv").write_text(f"audio,text\n{corpus}/20.wav,dac dac ab\n{corpus}/21.wav,ab bad cd")
    run = train("train_ctc", own_words, tmp_path / "run", f"{TINY} --steps 1 --lm-text {tmp_path}/book.txt")
    assert infer.load(run).score(tmp_path / "t.csv")["flattered_by"] == {"language_model": 1}


def test_a_missing_text_is_refused_before_training(blobs, tmp_path):
    with pytest.raises(SystemExit, match="--lm-text .*none.txt"):
        train("train_ctc", blobs, tmp_path, f"{TINY} --steps 1 --lm-text {tmp_path}/none.txt")
    assert not (tmp_path / "last.pt").exists()


@pytest.mark.slow
def test_ruinous_training_on_changes_neither_best_pt_nor_its_figures(ctc_run, blobs, tmp_path, capsys):
    def closing_cer(flags):
        train("train_ctc", blobs, tmp_path, f"--init {ctc_run} {flags}")
        messages = capsys.readouterr().err
        assert "optimistic" in messages
        return re.search(r"clips, ([\d.]+%) of characters", messages)[1]

    before, best = closing_cer("--steps 2 --lr 1e-9 --keep 9 --val-every 1"), (tmp_path / "best.pt").read_bytes()
    for flags in "--steps 6 --lr 0.3", f"--steps 5 --lr 0.3 --resume {tmp_path}/step-00000001.pt":
        assert closing_cer(flags) == before == f"{infer.load(tmp_path).score(blobs / 'speech')['cer']:.1%}"
        assert (tmp_path / "best.pt").read_bytes() == best
        assert metrics(tmp_path)[-1]["val_cer"] > 0.5 > float(before[:-1]) / 100


@pytest.mark.slow
def test_ctrl_c_stops_the_tuning_and_the_same_command_ends_it(blobs, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(tuning, "tune", lambda *_: signal.raise_signal(signal.SIGINT) or tuning.OFF)
        train("train_ctc", blobs, tmp_path, f"{TINY} --steps 1")
    assert not (tmp_path / "lm.pt").exists()
    assert (train("train_ctc", blobs, tmp_path, f"{TINY} --steps 1") / "lm.pt").exists()


@pytest.mark.slow
def test_a_score_says_how_it_decoded_and_a_comparison_decodes_alike(mishearing, blobs, tmp_path, capsys):
    def score(*flags):
        infer.main([str(run), "--score", str(blobs / "speech"), *map(str, flags)])
        out, err = capsys.readouterr()
        return json.loads(out), err

    run = train("train_ctc", blobs, tmp_path / "run", f"{TINY} --steps 1")
    result, messages = score("--compare", shutil.copy(run / "best.pt", tmp_path))
    assert "its own language model" in result["decoder"] and "greedy" in result["compared"]["decoder"]
    assert f"{run} is decoded by {result['decoder']}" in messages and "not decoded alike" in messages
    result, messages = score("--compare", run, "--lm", "none")
    assert "greedy" in result["decoder"] == result["compared"]["decoder"] and "not decoded alike" not in messages
    assert result["compared"]["less_first"]["cer"]["difference"] == 0


@pytest.mark.slow
def test_a_blob_with_no_validation_trains(corpus, tmp_path, capsys):
    prepare(corpus / "speech.csv", "--val-fraction", 0, out=tmp_path / "speech")
    run = train("train_ctc", tmp_path, tmp_path / "run", f"{TINY} --steps 2")
    assert "the errors are unknown" in capsys.readouterr().err
    torch.testing.assert_close(weights(run, "best.pt"), weights(run))
    assert reading(run) == "ab bad"
    assert (run / "early.pt").exists()

    best = (run / "best.pt").read_bytes()
    train("train_ctc", tmp_path, run, f"{TINY} --steps 3")
    assert (run / "best.pt").read_bytes() == best  # nothing shows that the new one is better
    assert "in last.pt" in capsys.readouterr().err


def test_the_advice_on_training_on_every_clip_works(own_words, tmp_path):
    rows, _ = prepare(own_words / "t.csv", "--min-kept", 0, "--val-fraction", 0, out=tmp_path)
    assert [row["split"] for row in rows] == 9 * ["train"] + ["test"]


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


@pytest.mark.slow
def test_cuts_are_learnt_from_training_clips_too(ctc_run, talks, tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr(cuts, "fit", lambda *given: shown.extend(given) or ([1, 0, 0, 0], [0.5, 0.4]))
    run = train("train_ctc", talks, tmp_path, f"--init {ctc_run} --steps 1 --lr 1e-9 --passage-seconds 60")
    gap_cues, is_cut, seconds = shown
    assert len(seconds) == 12 and len(gap_cues) == len(is_cut) > is_cut.sum() >= 6
    assert infer.load(run).language.cut_lengths == [0.5, 0.4]


def test_neighbours_are_joined_with_their_texts(talks):
    blob = preprocess.load(talks / "speech")
    clips = blob.split("train", "speech")
    joined, (first, second) = blob.with_passages(clips, 60, " ")
    assert joined.unjoined([first, second]) == clips
    assert joined.text(first) == " ".join(map(blob.text, clips[:4]))
    assert np.array_equal(joined.audio(second), preprocess.read_audio(talks / "1.wav"))

    noisy, (sound,) = joined.with_nonspeech(1)
    assert len(noisy.audio(sound)) == noisy.lengths[sound] and not noisy.text(sound)
    assert [(len(each), len(each.texts), len(each.splits)) for each in (blob, joined)] == [(13,) * 3, (15,) * 3]
    assert not blob.parts


@pytest.mark.slow
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 20), st.integers(1, 5)), max_size=12), st.integers(0, 12))
def test_passages_hold_each_clip_once_and_span_no_long_gap(places, max_seconds):
    sounds = [Sound(0, recording, 8000 * start, 8000 * length) for recording, start, length in places]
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


@pytest.mark.slow
def test_a_model_of_passages_hears_them_whole_and_scores_each_clip(ctc_run, talks, tmp_path, monkeypatch):
    run = train("train_ctc", talks, tmp_path, f"--init {ctc_run} --steps 1 --lr 1e-9 --passage-seconds 12")
    heard, emissions = [], CtcModel.emissions
    monkeypatch.setattr(CtcModel, "emissions", lambda model, audios: heard.extend(audios) or emissions(model, audios))
    scores = infer.load(run).score(talks / "t.csv")
    assert (scores["clips"], scores["wer"]) == (4, 0)
    assert list(map(len, heard)) == [len(preprocess.read_audio(talks / "2.wav"))]


@pytest.mark.slow
@pytest.mark.parametrize("bias, n_utterances", [(99, 5), (-99, 1)])
def test_drafts_are_cut_as_the_run_has_learnt(bias, n_utterances, ctc_run, talks, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(cuts, "fit", lambda *_: ([bias, 0, 0, 0], []))
    run = train("train_ctc", talks, tmp_path, f"--init {ctc_run} --steps 1 --lr 1e-9")
    infer.main([str(run), str(talks / "bare.wav"), "--format", "clips", "--min-score", "0"])
    assert len(capsys.readouterr().out.splitlines()) == n_utterances


@pytest.mark.slow
def test_bare_audio_is_learnt_in_a_second_run_as_the_first_advises(ctc_run, talks, tmp_path, capsys):
    first = train("train_ctc", talks, tmp_path / "first", f"--init {ctc_run} --steps 1 --lr 1e-9")
    assert "1 clips have no text" in capsys.readouterr().err
    labels = tmp_path / "model-labelled.jsonl"
    infer.main([str(first), str(talks / "bare.wav"), str(talks / "0.wav"), "--format", "clips", "--out", str(labels)])
    rows, _ = prepare(talks / "t.csv", labels, out=tmp_path / "speech")
    assert " ".join(row["text"] for row in rows if row.get("model_labelled")) == "dac ab cd cd bad"  # none of 0.wav

    second = infer.load(train("train_ctc", tmp_path, tmp_path / "second", f"--init {first} --steps 1"))
    blob = preprocess.load(tmp_path / "speech")
    trained = second.data_record.trained
    assert [blob.sound(i) in trained for i in range(len(blob))] == [s == "train" for s in blob.splits]
    assert blob.splits.count("val") == 4


def test_a_file_of_the_users_named_like_ours_is_not_replaced(blobs, tmp_path):
    (tmp_path / "lm.pt").write_text("mine")
    with pytest.raises(SystemExit, match="lm.pt"):
        train("train_ctc", blobs, tmp_path, f"{TINY} --steps 1")
    assert (tmp_path / "lm.pt").read_text() == "mine"


@pytest.mark.slow
def test_the_advice_on_a_damaged_language_model_works(mishearing, blobs, tmp_path):
    run = train("train_ctc", blobs, tmp_path, f"{TINY} --steps 1")
    (run / "lm.pt").write_text("damaged")
    with pytest.raises(preprocess.InputError, match="repeat the training command.*--lm none"):
        reading(run)
    assert reading(run, lm="none") == "ab bcd"
    assert reading(train("train_ctc", blobs, run, f"{TINY} --steps 1")) == "ab bad"


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--overfit", "--lm-text {text} --lm-text {text}"])
def test_a_runs_settings_can_be_read_back(flags, blobs, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("ab cd")
    run = train("train_ctc", blobs, tmp_path / "run", f"{TINY} --steps 2 {flags.format(text=tmp_path / 'text.txt')}")
    train_ctc.main(["--config", str(run / "config.yaml")])
    assert "has finished" in capsys.readouterr().err


def test_the_time_of_lora_is_judged_by_frames_that_are_computed(ctc_run, blobs, monkeypatch, capsys):
    model, was_caching = infer.load(ctc_run), []
    model.is_caching = True
    monkeypatch.setattr(model, "emissions", lambda clips: was_caching.append(model.is_caching))
    cfg = SimpleNamespace(folders=["data"], out="run", lm_text=None)
    finishing._advise_lora(model, preprocess.load(blobs / "speech"), cfg, 60)
    assert set(was_caching) == {False} and "--lora 16" in capsys.readouterr().err
