"""--minutes, on a clock that moves only when a batch is read."""

from types import SimpleNamespace

import pytest
import yaml
from helpers import SCRIPTS, metrics, train

from nanoaudio import preprocess, train_ctc
from nanoaudio.training import pacing


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, seconds_a_batch=2.0)
    read = preprocess.Blob.batch

    def batch(*args, **kwargs):
        clock.now += clock.seconds_a_batch
        return read(*args, **kwargs)

    monkeypatch.setattr(preprocess.Blob, "batch", batch)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def steps_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())["steps"]


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_the_whole_schedule_fits_the_minutes(script, clock, blobs, tmp_path):
    run = train(script, blobs, tmp_path, "--minutes 1")
    assert 45 < clock.now <= 62
    assert metrics(run)[-1]["step"] == steps_of(run)


@pytest.mark.slow
def test_minutes_become_steps_that_a_resumed_run_keeps(clock, blobs, tmp_path, capsys):
    train("train_ctc", blobs, tmp_path, "--minutes 1")
    clock.seconds_a_batch /= 10
    train("train_ctc", blobs, tmp_path, "--minutes 1")
    assert "has finished" in capsys.readouterr().err


@pytest.mark.slow
def test_a_timed_run_follows_the_schedule_of_its_length(clock, blobs, tmp_path):
    timed = train("train_ctc", blobs, tmp_path / "timed", "--minutes 1 --log-every 1")
    counted = train("train_ctc", blobs, tmp_path / "counted", f"--steps {steps_of(timed)} --log-every 1")
    rates = [[row["lr"] for row in metrics(run)[-10:]] for run in (timed, counted)]
    assert rates[0] == pytest.approx(rates[1])


@pytest.mark.slow
def test_the_script_trains_once(clock, blobs, tmp_path, monkeypatch):
    calls = []
    loop = train_ctc.train
    monkeypatch.setattr(train_ctc, "train", lambda *args: calls.append(loop(*args)))
    train("train_ctc", blobs, tmp_path, "--minutes 1")
    assert len(calls) == 1
