import importlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from nanoaudio import checkpoints, models, preprocess
from nanoaudio.nn import int8_product

ROOT = Path(__file__).parent.parent
WORDS = ["ab", "cd", "bad", "dac"]
SPOKEN = ["ab cd bad", "dac ab"]
# A script joins the tests of test_run.py by being named here, with the blob that it trains on.
SCRIPTS = {"train_ctc": "speech", "pretrain_ssl": "speech", "train_diffusion": "speech", "train_caption": "captions"}
needs_int8 = pytest.mark.skipif(not int8_product.is_available(), reason="this torch has no int8 products")


def beeps(text, seed=0):
    """A tenth of a second for each character: a tone for a letter, faint noise for a space."""
    t = np.arange(1600) / 16_000
    tones = [np.hanning(1600) * np.sin(2 * np.pi * 400 * 1.7 ** "abcd".find(c) * t) * (c != " ") for c in f" {text} "]
    audio = 0.3 * np.concatenate(tones)
    return (audio + np.random.default_rng(seed).normal(0, 0.002, len(audio))).astype(np.float32)


def arguments(script, blobs, out, flags=""):
    """A flag takes the place of an earlier one, with no warning of that."""
    given = {
        "--data": [str(blobs / SCRIPTS[script])],
        "--out": [str(out)],
        "--batch-seconds": ["4"],
        "--device": ["cpu"],
    }
    texts = []
    for flag, *values in map(str.split, re.split(r"\s+(?=--)", flags.strip()) if flags.strip() else []):
        if flag == "--lm-text":
            texts += [flag, *values]
        else:
            given[flag] = values
    return [word for flag, values in given.items() for word in (flag, *values)] + texts


def train(script, blobs, out, flags=""):
    importlib.import_module(f"nanoaudio.{script}").main(arguments(script, blobs, out, flags))
    return out


def start(script, blobs, out, flags=""):
    command = [sys.executable, ROOT / f"{script}.py", *arguments(script, blobs, out, flags)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)


def metrics(out):
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in row.items() if "second" not in key and "memory" not in key} for row in rows]


def weights(out, name="last.pt"):
    return checkpoints.load_checkpoint(out / name)["weights"]


def assert_same_run(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)
    assert metrics(a) == metrics(b)


def lay_out(folder, files):
    """Write files; None stands for audio."""
    for i, (name, content) in enumerate(files.items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            soundfile.write(folder / name, beeps("ab cd bad dac", i), 16_000, format="WAV")
        else:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def prepare(*arguments, out):
    preprocess.main([*map(str, arguments), "--out", str(out)])
    rows = [json.loads(line) for line in (out / "manifest.jsonl").read_bytes().splitlines()]
    return rows, json.loads((out / "report.json").read_text())


def talk(path, seed):
    """A recording of two utterances, which lie at 0 to 1.1 s and 3.6 to 4.4 s."""
    path.parent.mkdir(parents=True, exist_ok=True)
    audio = np.concatenate([beeps(SPOKEN[0], seed), np.zeros(40_000), beeps(SPOKEN[1], seed + 1000)])
    soundfile.write(path, audio, 16_000)
    return path


def stop_at(monkeypatch, step, number=signal.SIGTERM):
    end_step = models.Run.end_step

    def signalling(run, grad_norm):
        if run.history.step + 1 == step:
            signal.raise_signal(number)
        end_step(run, grad_norm)

    monkeypatch.setattr(models.Run, "end_step", signalling)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*")}
