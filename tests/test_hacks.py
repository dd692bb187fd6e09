"""What docs/hacking.md promises to someone who changes the code."""

import json
import re
import shutil
import sys
import textwrap
import types

import pytest
import soundfile
import torch
from helpers import ROOT, arguments, assert_same_run, beeps, lay_out, metrics, stop_at, train, weights

from nanoaudio import infer, models, preprocess, train_ctc
from nanoaudio.corpora import Corpus, layouts, toolkits

BRIEFLY = "--steps 2 --sizes layers=1"
pytestmark = pytest.mark.usefixtures("forget_the_hacks")


def train_as(network, blobs, out):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train_ctc.models, "CTC", network)
        return train("train_ctc", blobs, out, BRIEFLY)


@pytest.mark.slow
def test_a_subclass_of_an_encoder_trains_and_opens(blobs, tmp_path):
    class Mine(models.Conformer):
        kind = "mine"

    models.PRESETS["mine"] = models.PRESETS["conformer-tiny"] | {"kind": "mine"}
    train("train_ctc", blobs, tmp_path, f"{BRIEFLY} --model mine")
    assert type(infer.load(tmp_path).network.encoder) is Mine


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_new_task_needs_only_a_method_that_transcribes(blobs, tmp_path):
    class Counter(models.CTC):
        task = "counting"

    train_as(Counter, blobs, tmp_path)
    with pytest.raises(preprocess.InputError, match="give it a method transcribe"):
        infer.load(tmp_path)
    Counter.transcribe = lambda self, audio, lengths: [str(int(n)) for n in lengths]
    audio = beeps("ab")
    assert infer.load(tmp_path).transcribe(audio) == str(len(audio))


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_run_notes_its_versions_at_each_start(blobs, tmp_path):
    for steps in 2, 3:
        train("train_ctc", blobs, tmp_path, f"--sizes layers=1 --steps {steps}")
    rows = [json.loads(line) for line in (tmp_path / "versions.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [0, 2]
    assert torch.__version__.startswith(rows[0]["packages"]["torch"].partition("+")[0])


def examples(heading):
    section = (ROOT / "docs/hacking.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


@pytest.fixture
def edited(monkeypatch, blobs):
    """Train with a copy of train_ctc.py, in which each (anchor, code) stands in place of the anchor."""

    def run(edits, out, flags):
        source = (ROOT / "train_ctc.py").read_text()
        for anchor, code in edits.items():
            assert source.count(anchor) == 1, anchor
            source = source.replace(anchor, code)
        module = types.ModuleType("edited")
        monkeypatch.setitem(sys.modules, "edited", module)
        exec(source, vars(module))
        module.main(arguments("train_ctc", blobs, out, f"{BRIEFLY} --language-model false {flags}"))
        return out

    return run


def before(anchor, code):
    return {f"\n    {anchor}": f"\n{textwrap.indent(code, '    ')}\n    {anchor}"}


@pytest.mark.slow
def test_the_example_of_a_loss(edited, tmp_path):
    setting, term = examples("Change a loss")
    edits = before("subwords: int", setting) | before("count = len(labels)", term)
    plain, rewarded = (metrics(edited(edits, tmp_path / weight, f"--entropy {weight}"))[-1] for weight in ("0", "1"))
    assert plain["loss"] == pytest.approx(0.7 * plain["loss_ctc"] + 0.3 * plain["loss_intermediate"])
    assert rewarded["loss"] < 0.7 * rewarded["loss_ctc"] + 0.3 * rewarded["loss_intermediate"] - 0.1


def test_the_example_of_a_scripts_own_state(edited, tmp_path):
    (code,) = examples("Keep state of your own")
    resume = '    run.resume(optimizer, **{"spaces": spaces} if cfg.shuffle else {})\n'
    update = f"optimizer.step()\n            {code.rpartition(': ')[2]}"
    edited({resume: textwrap.indent(code, "    "), "optimizer.step()\n": update}, tmp_path, "")
    assert torch.load(tmp_path / "last.pt")["own"]["average"]["n_averaged"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("is_moving", [False, True])
def test_the_example_of_a_teacher(is_moving, edited, ctc_run, blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ctc_run, "runs/teacher")
    (code,) = examples("Add a second decoder, or a teacher")
    term = "loss = loss + (states[-1].mean() - model.teacher(batch.audio, batch.lengths)[0].square().mean()) ** 2"
    edits = before("encoder = model.encoder\n    if cfg.init", code) | before("count = len(labels)", term)
    if is_moving:
        edits["optimizer.step()\n"] = "optimizer.step()\n            model.teacher.project.weight.data *= 0.5\n"
    whole = edited(edits, tmp_path / "whole", "")
    assert any(key.startswith("teacher.") for key in weights(whole)) == is_moving
    assert is_moving or not list(whole.glob("frozen-*"))
    infer.load(whole).transcribe(beeps("ab"))
    stop_at(monkeypatch, 1)
    with pytest.raises(SystemExit, match="143"):
        edited(edits, tmp_path / "broken", "")
    assert_same_run(edited(edits, tmp_path / "broken", ""), whole)


@pytest.mark.slow
@pytest.mark.parametrize("script", ["train_ctc", "train_diffusion", "train_caption"])
def test_the_example_of_an_encoder_with_no_blocks(script, blobs, tmp_path):
    (code,) = examples("Add an encoder")
    exec(code, dict(vars(models)))
    batch_sizes = "--batch-seconds 24 --steps 3"  # of which some are not among the usual shapes
    run = train(script, blobs, tmp_path, f"--model lstm-tiny --precision bf16 {batch_sizes}")
    assert metrics(run)[-1]["skipped"] == 0
    encoder, clips = infer.load(run).network.encoder, [torch.tensor(beeps(text)) for text in ("ab", "ab cd")]
    alone, _ = encoder(*preprocess.pad(clips[:1]))
    torch.testing.assert_close(encoder(*preprocess.pad(clips))[0][:1, : alone.shape[1]], alone, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_examples_that_use_a_run(blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = train("train_ctc", blobs, tmp_path / "runs/mine", f"{BRIEFLY} --val-every 1 --keep 5")
    soundfile.write("recording.wav", beeps("ab cd"), 16_000)
    names = {}
    for code in examples("Use an encoder from Python") + examples("Average checkpoints"):
        exec(code, names)
    assert len(names["states"]) == 2 and names["states"][-1].equal(names["frames"])
    first, second = (weights(run, f"step-0000000{step}.pt")["head.weight"] for step in (1, 2))
    model = infer.load(run / "average.pt")
    torch.testing.assert_close(model.network.head.weight, (first + second) / 2)
    assert not first.equal(second) and model.data_record.trained


def test_the_example_of_a_layout(tmp_path, monkeypatch):
    (code,) = examples("Add a corpus layout")
    exec(code, names := dict(vars(toolkits)))
    mine = layouts.Layout(names["is_mine"], names["mine_clips"])
    monkeypatch.setattr(layouts, "FOLDER_LAYOUTS", [mine, *layouts.FOLDER_LAYOUTS])
    lay_out(tmp_path, {"prompts": "one=ab cd", "wav/one.wav": None})
    assert [clip.texts for clip in Corpus().add(tmp_path)] == [["ab cd"]]


@pytest.mark.slow
def test_a_second_decoder_leaves_the_ctc_head_usable(blobs, corpus, tmp_path, capsys):
    class Joint(models.CTC):
        def __init__(self, encoder, vocab):
            super().__init__(encoder, vocab)
            self.decoder = torch.nn.Linear(1, 1)

        def transcribe(self, audio, lengths):
            return ["by the decoder"] * len(lengths)

    def printed(flags):
        infer.main([str(run), str(corpus / "0.wav"), *flags.split()])
        return capsys.readouterr().out

    run = train_as(Joint, blobs, tmp_path / "joint")
    assert "by the decoder" in printed("")
    assert "words" in json.loads(printed("--lm none --format jsonl"))
    assert "by the decoder" not in printed("--format srt")
    for script in "train_ctc", "pretrain_ssl", "train_diffusion":
        train(script, blobs, tmp_path / script, f"--init {run} --steps 1")
        assert "left out its decoder" in capsys.readouterr().err


@pytest.mark.slow
def test_frozen_weights_are_written_once(ctc_run, blobs, tmp_path, monkeypatch):
    flags = f"--init {ctc_run} --val-every 1 --variants 1"
    train("train_diffusion", blobs, tmp_path, f"{flags} --steps 1")  # as a release that kept them in each checkpoint
    monkeypatch.setattr("nanoaudio.training.run._APART_FROM_WEIGHTS", 1000)
    train("train_diffusion", blobs, tmp_path, f"{flags} --steps 2")
    (frozen,) = tmp_path.glob("frozen-*.pt")
    written = frozen.stat().st_mtime_ns
    train("train_diffusion", blobs, tmp_path, f"{flags} --steps 4")
    assert frozen.stat().st_mtime_ns == written
    assert "encoder.project.weight" not in torch.load(tmp_path / "last.pt")["weights"]
    opened = infer.load(tmp_path / "last.pt").network.encoder
    assert opened.project.weight.equal(weights(ctc_run, "best.pt")["encoder.project.weight"])
