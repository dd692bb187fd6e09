"""Shuffled words, distorted log-mels, changes of speed, and masks."""

import numpy as np
import pytest
import torch
import yaml
from decoding import SYMBOLS, seeds
from helpers import assert_same_run, train
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio import checkpoints, preprocess, train_ctc

VOCAB = preprocess.Vocab(SYMBOLS)


def spoken(durations):
    """A batch in which each word is a number, and each of its frames holds that number. And its spaces."""
    numbers = iter(range(1, 1000))
    clips, texts, spaces = [], [], {}
    for i, words in enumerate(durations):
        names = [next(numbers) for _ in words]
        clips.append(torch.tensor(names).repeat_interleave(torch.tensor(words))[:, None].float())
        texts.append(" ".join(map(str, names)))
        spaces[i] = (np.cumsum(words)[:-1] / sum(words)).tolist()
    x, lengths = preprocess.pad(clips)
    return x, lengths, preprocess.Batch(list(spaces), x, 160 * lengths, texts), VOCAB, spaces


@pytest.mark.slow
@given(st.lists(st.lists(st.integers(1, 300), min_size=1, max_size=8), min_size=1, max_size=6), seeds)
def test_every_shuffled_word_keeps_its_frames(durations, seed):
    torch.manual_seed(seed)
    x, lengths, texts = preprocess.shuffle_words(*spoken(durations))
    heard = {}
    for clip, length, text in zip(x, lengths, texts, strict=True):
        words, n_frames = clip[:length, 0].long().unique_consecutive(return_counts=True)
        assert text == " ".join(map(str, words.tolist()))
        heard |= dict(zip(words.tolist(), n_frames.tolist(), strict=True))
    assert [heard[word] for word in sorted(heard)] == sum(durations, [])


def test_sentences_are_broken_up():
    torch.manual_seed(0)
    *_, texts = preprocess.shuffle_words(*spoken([[50] * 40] * 4))
    n_kept = sum(int((np.diff(list(map(int, text.split()))) == 1).sum()) for text in texts)
    assert 50 < n_kept < 110  # of 156 pairs of neighbours


def test_a_long_clip_that_cannot_be_cut_does_not_swell_the_batch():
    torch.manual_seed(0)
    x, *_ = before = spoken([[6000], [50] * 120, [50] * 120])
    assert preprocess.shuffle_words(*before)[0].numel() <= 2 * x.numel()


def test_spaces_are_found_between_their_words():
    path = [0, 2, 0, 0, 1, 0, 0, 3, 1, 2]
    heard = (torch.eye(4)[path] + 1e-6).log()
    assert train_ctc.space_times(heard, "a b a", VOCAB) == pytest.approx([0.45, 0.85])
    assert train_ctc.space_times(heard, "abab abab abab", VOCAB) == []  # it cannot fit


@pytest.mark.slow
@given(seeds, st.integers(1, 700))
def test_distortion_is_finite_and_takes_nothing_from_the_padding(seed, n_frames):
    torch.manual_seed(seed)
    lengths = torch.tensor([n_frames, 1 + n_frames // 2, 1])
    x = torch.randn(3, n_frames, 40)
    real = torch.arange(n_frames) < lengths[:, None]
    results = []
    for padding in 0, 5:
        torch.manual_seed(seed)
        results.append(preprocess.distort(torch.where(real[..., None], x, padding), lengths, 2))
    assert results[0].isfinite().all()
    torch.testing.assert_close(results[0][real], results[1][real])


def test_an_echo_follows_its_sound_and_dies_away():
    torch.manual_seed(0)
    x = torch.full((8, 6000, 1), -6.0)
    x[:, 5900] = 2
    echoed = preprocess._add_echo(x)
    assert (echoed[:, :5900] < -5.7).all()
    assert (echoed[:, 5901] > -1).all() and (echoed[:, 5901:5910].diff(dim=1) < 0).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags, shuffles, distorts",
    [
        ("--epochs 31", True, True),
        ("--epochs 31 --noise generated", True, False),
        ("--epochs 31 --rooms generated", True, False),
        ("--epochs 2", False, False),
        ("--minutes 1", False, False),
        ("--epochs 31 --model wav2vec2-tiny", False, False),
    ],
)
def test_both_are_for_many_epochs_on_log_mels(blobs, tmp_path, monkeypatch, flags, shuffles, distorts):
    monkeypatch.setattr("nanoaudio.models.Run.is_finished", lambda run: run.history.step > 0)
    train("train_ctc", blobs, tmp_path, f"{flags} --language-model false")
    settings = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (settings["shuffle"] > 0, settings["distort"] > 0) == (shuffles, distorts)
    assert not (tmp_path / "lm.pt").exists()


@pytest.mark.slow
def test_a_run_resumes_with_the_spaces_that_it_had_found(blobs, tmp_path):
    flags = "--steps 10 --shuffle 1 --distort 1 --val-every 3 --keep 9 --sizes layers=1 --language-model false"
    whole = train("train_ctc", blobs, tmp_path / "whole", flags)
    assert any(checkpoints.load_checkpoint(whole / "last.pt")["own"]["spaces"].values())
    resumed = train("train_ctc", blobs, tmp_path / "resumed", f"{flags} --resume {whole}/step-00000006.pt")
    assert_same_run(whole, resumed)


@pytest.mark.slow
def test_shuffling_may_begin_late(blobs, tmp_path):
    train("train_ctc", blobs, tmp_path, "--steps 4 --language-model false")
    train("train_ctc", blobs, tmp_path, "--steps 5 --language-model false --shuffle 1")
    assert checkpoints.load_checkpoint(tmp_path / "last.pt")["own"]["spaces"]


def test_augmentation_differs_by_clip_and_respects_lengths():
    lengths = torch.tensor([200] * 30 + [50])
    masks = preprocess.random_spans(lengths, 200, 0.2, 16)
    assert len({tuple(row.tolist()) for row in masks}) == 31 and not masks[-1, 50:].any()
    assert 0.15 < masks[:30].float().mean() < 0.22
    ramp = torch.arange(200.0)[None, :, None].expand(31, -1, 4)
    x, new = preprocess.change_speed(ramp, lengths, 0.2, 0, shortest=torch.tensor([198] + [0] * 30))
    assert new[0] >= 198 and len(set(new.tolist())) > 3 and ((new / lengths - 1).abs() <= 0.21).all()
    np.testing.assert_allclose(x[torch.arange(31), new - 1, 0], lengths - 1, atol=1e-3)


def test_babble_is_10_to_30_decibels_below_the_speech():
    x = torch.zeros(200, 5, 3)  # every clip has the same power
    added = (preprocess.LOG_MEL_SPREAD * preprocess._add_babble(x, torch.full([200], 5))[:, 0, 0]).expm1()
    decibels = 10 * added[added > 1e-5].log10()
    assert 70 < len(decibels) < 130
    assert -30.1 < decibels.min() < -27 and -13 < decibels.max() < -9.9
