"""--minutes, on a clock that moves only when a batch is read."""

import time
from types import SimpleNamespace

import pytest
import yaml
from helpers import SCRIPTS, metrics, train, weights
from torch.testing import assert_close

from nanoaudio import preprocess, rehearsal


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, seconds_a_batch=2.0)
    read = preprocess.Blob.batch

    def batch(*args, **kwargs):
        clock.now += clock.seconds_a_batch
        return read(*args, **kwargs)

    monkeypatch.setattr(preprocess.Blob, "batch", batch)
    monkeypatch.setattr(rehearsal, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=time.sleep))
    return clock


def steps_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())["steps"]


@pytest.mark.parametrize("script", SCRIPTS)
def test_the_whole_schedule_fits_the_minutes(script, clock, blobs, tmp_path):
    run = train(script, blobs, tmp_path, "--minutes 1")
    assert 45 < clock.now <= 62
    assert metrics(run)[-1]["step"] == steps_of(run)


def test_minutes_become_steps_that_a_resumed_run_keeps(clock, blobs, tmp_path, capsys):
    timed = train("train_ctc", blobs, tmp_path / "timed", "--minutes 1")
    counted = train("train_ctc", blobs, tmp_path / "counted", f"--steps {steps_of(timed)}")
    assert_close(weights(timed), weights(counted), rtol=0, atol=0)

    clock.seconds_a_batch /= 10
    train("train_ctc", blobs, timed, "--minutes 1")
    assert "has finished" in capsys.readouterr().err
