"""What docs/hacking.md promises to someone who changes the code."""

import json

import pytest
import torch
from helpers import beeps, train, weights

from nanoaudio import infer, models, preprocess, train_ctc

BRIEFLY = "--steps 2 --sizes layers=1"
pytestmark = pytest.mark.usefixtures("forget_the_hacks")


def train_as(network, blobs, out):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train_ctc.models, "CTC", network)
        return train("train_ctc", blobs, out, BRIEFLY)


def test_a_subclass_of_an_encoder_trains_and_opens(blobs, tmp_path):
    class Mine(models.Conformer):
        kind = "mine"

    models.PRESETS["mine"] = models.PRESETS["conformer-tiny"] | {"kind": "mine"}
    train("train_ctc", blobs, tmp_path, f"{BRIEFLY} --model mine")
    assert type(infer.load(tmp_path).network.encoder) is Mine


def test_weights_of_a_subclass_are_used_or_refused(blobs, tmp_path):
    class Scaled(models.CTC):
        def __init__(self, encoder, vocab):
            super().__init__(encoder, vocab)
            self.scale = torch.nn.Parameter(torch.ones(()))

        def emit(self, frames):
            return super().emit(self.scale * frames)

    train_as(Scaled, blobs, tmp_path)
    assert infer.load(tmp_path).network.scale == weights(tmp_path, "best.pt")["scale"] != 1

    models.NETWORKS["Scaled"] = models.CTC  # as if the edit had been undone
    with pytest.raises(preprocess.InputError, match="would not use the model's weights scale"):
        infer.load(tmp_path)
    del models.NETWORKS["Scaled"]
    with pytest.raises(preprocess.InputError, match="Scaled, is unknown; in infer.py, import"):
        infer.load(tmp_path)


def test_a_new_task_needs_only_a_method_that_transcribes(blobs, tmp_path):
    class Counter(models.CTC):
        task = "counting"

    train_as(Counter, blobs, tmp_path)
    with pytest.raises(preprocess.InputError, match="give it a method transcribe"):
        infer.load(tmp_path)
    Counter.transcribe = lambda self, audio, lengths: [str(int(n)) for n in lengths]
    audio = beeps("ab")
    assert infer.load(tmp_path).transcribe(audio) == str(len(audio))


def test_sizes_change_a_preset(blobs, tmp_path):
    train("train_ctc", blobs, tmp_path, "--steps 2 --sizes dim=48,layers=2")
    encoder = infer.load(tmp_path).network.encoder
    assert (encoder.dim, len(encoder.blocks)) == (48, 2)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--sizes depth=2", "names among .*layers"),
        ("--sizes dim", "write NAME=VALUE"),
        ("--sizes dim=wide", "do not fit conformer-tiny"),
        ("--sizes dim=50,heads=4", "do not fit conformer-tiny"),
        ("--sizes dim=48 --init elsewhere", "brings its own encoder"),
    ],
)
def test_sizes_that_cannot_be_are_refused(flags, message, blobs, tmp_path):
    with pytest.raises(SystemExit, match=message):
        train("train_ctc", blobs, tmp_path, f"--steps 2 {flags}")


def test_a_run_notes_its_versions_at_each_start(blobs, tmp_path):
    for steps in 2, 3:
        train("train_ctc", blobs, tmp_path, f"--sizes layers=1 --steps {steps}")
    rows = [json.loads(line) for line in (tmp_path / "versions.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [0, 2]
    assert torch.__version__.startswith(rows[0]["packages"]["torch"].partition("+")[0])
