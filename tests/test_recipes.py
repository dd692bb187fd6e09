"""A command is a recipe: what it resolves to, that it says so, and that no flag is ignored."""

import json
import signal
import time

import pytest
import yaml
from foreign import theirs
from helpers import SCRIPTS, arguments, assert_same_run, lay_out, prepare, stop_at, train

from nanoaudio import infer, train_ctc
from nanoaudio.inference import outputs
from nanoaudio.training import ranks, settings

TINY = "--sizes layers=1,dim=32,hidden=32,planes=4"
SETTINGS = "optimizer lr batch_seconds dropout shuffle distort speed passage_seconds nonspeech_seconds freeze_steps"
RESOLVED = {
    "--epochs 30": ["adamw", 3e-3, 12, 0, 0, 0, 0.15, 0, 0, 0],
    "--epochs 31": ["adamw", 3e-3, 12, 0.1, 0.7, 1, 0.15, 0, 0, 0],
    "--epochs 31 --optimizer muon --noise generated": ["muon", 6e-3, 12, 0.1, 0.7, 0, 0.15, 0, 0, 0],
    "--init {Wav2Vec2Bert}": ["muon", 1.5e-2, 30, 0.2, 0, 0, 0.25, 12, 240, 0],
    "--init {Wav2Vec2Bert} --lora 16": ["muon", 3e-3, 14, 0.2, 0, 0.5, 0.12, 12, 60, 0],
    "--init {Wav2Vec2}": ["adamw", 1e-3, 12, 0.1, 0, 0, 0.15, 0, 0, 50],
}


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in ("Wav2Vec2Bert", "Wav2Vec2")}
    for family, folder in folders.items():
        theirs(family, "Model", folder)
    return folders


@pytest.mark.slow
@pytest.mark.parametrize("command", RESOLVED)
def test_what_a_command_resolves_to(command, releases, blobs, tmp_path, monkeypatch, capsys):
    def stop(*_):
        raise SystemExit("resolved")

    monkeypatch.setattr(train_ctc, "feature_reader", stop)
    with pytest.raises(SystemExit, match="resolved"):
        train_ctc.main(f"--data {blobs}/speech --out {tmp_path} {command.format(**releases)}".split())
    settings, printed = yaml.safe_load((tmp_path / "config.yaml").read_text()), capsys.readouterr().err
    assert [settings[name] for name in SETTINGS.split()] == RESOLVED[command]
    for name in [*SETTINGS.split(), "steps"]:
        assert f"--{name.replace('_', '-')} {settings[name]}" in printed
    reason = next(line for line in printed.splitlines() if "--shuffle" in line)
    assert ("over-30-epochs" in reason) == ("31" in command)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words, row",
    [("new conformer-tiny", {}), ("new pretrained", {}), ("conformer wav2vec2", {}), ("head", {"rate": 1})],
)
def test_a_row_of_defaults_that_cannot_apply_is_an_error(words, row, blobs, tmp_path, monkeypatch):
    monkeypatch.setitem(train_ctc.DEFAULTS, words, row)
    with pytest.raises(SystemExit, match=f'the defaults for "{words}"'):
        train("train_ctc", blobs, tmp_path, "--steps 1")


@pytest.mark.slow
def test_a_finished_run_refuses_other_settings(blobs, tmp_path):
    train("train_ctc", blobs, tmp_path, f"{TINY} --steps 2 --lr 0.01")
    train("train_ctc", blobs, tmp_path, f"{TINY} --steps 2 --lr 0.01 --accumulate 2 --keep 1")
    for flags, named in ("--steps 2 --lr 0.01 --seed 7", "seed"), ("--steps 2", "lr"), ("--steps 1 --lr 0.01", "steps"):
        with pytest.raises(SystemExit, match=f"has finished, with other settings .{named}"):
            train("train_ctc", blobs, tmp_path, f"{TINY} {flags}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "script, flags",
    [
        ("train_ctc", "--disturb 0.9"),
        ("train_ctc", "--head conformer"),
        ("train_ctc", "--lora 16"),
        ("train_ctc", "--lora-lr 0.1"),
        ("train_ctc", "--head-blocks 2"),
        ("train_ctc", "--lm-text book.txt --language-model false"),
        ("train_ctc", "--cycle-momentum --schedule linear"),
        ("train_ctc", "--momentum 0.8 --cycle-momentum"),
        ("train_ctc", "--momentum 0.8 --optimizer adadelta"),
        ("train_ctc", "--beta2 0.999 --optimizer sgd"),
        ("train_ctc", "--cache-gb 1 --freeze-layers 1 --noise generated"),
        *((script, flags) for script in SCRIPTS for flags in ["--cache-gb 1", "--cache-precision fp32"]),
        ("train_ctc", "--intermediate 0.3 --model wav2letter-tiny"),
        ("train_ctc", "--compile --model wav2letter-tiny"),
        ("train_ctc", "--dropout 0.3 --model musicnn-tiny"),
        ("pretrain_ssl", "--negatives 9 --objective bestrq"),
        ("pretrain_ssl", "--layer-drop 0.3 --overfit"),
        ("train_diffusion", "--cross-entropy 1"),
        ("train_diffusion", "--variants 3"),
        ("train_caption", "--frame-seconds 2"),
        ("train_caption", "--shift 1 --freeze-encoder"),
    ],
)
def test_training_refuses_a_flag_that_it_would_ignore(script, flags, blobs, tmp_path):
    with pytest.raises(SystemExit, match=f"{flags.split()[0]} has no effect without"):
        train(script, blobs, tmp_path, f"--steps 1 {flags}")


def test_the_idle_settings_of_another_schedule_are_named(capsys):
    settings.parse(train_ctc.Config, "", "--schedule linear --lr-decay 0.5 --plateau-patience 2".split())
    assert capsys.readouterr().err.count("has no effect without --schedule") == 2


@pytest.mark.parametrize(
    "line",
    [
        "a.wav --split val",
        "a.wav --details 3",
        "a.wav --min-score 0",
        "a.wav --hotword-bonus 2",
        "a.wav --max-seconds 5",
    ]
    + ["--score=a --format srt", "--audit=a --beam 4", "--audit=a --tune b"],
)
def test_infer_refuses_a_flag_that_it_would_ignore(line):
    with pytest.raises(SystemExit, match=f"{line.split()[1]} has no effect without"):
        infer.main(["model", *line.split()])


@pytest.mark.parametrize(
    "command, line",
    [
        (train_ctc, "--steps 1 --steps 2"),
        (train_ctc, "--lr-decay 1 --lr_decay=0"),
        (infer, "--score a --score b model"),
    ],
)
def test_a_flag_with_two_values_is_refused(command, line):
    with pytest.raises(SystemExit, match=f"{line.split()[0]} is given twice"):
        command.main(line.split())


@pytest.mark.parametrize("flag", ["--best-by wer", "--val-every 7", "--val-epochs 2"])
def test_a_setting_that_needs_validation_says_when_there_is_none(flag, tmp_path, capsys):
    source = lay_out(tmp_path / "in", {"a.wav": None, "t.csv": "a.wav,ab"})
    prepare(source, "--val-fraction", 0, out=tmp_path / "speech")
    train("train_ctc", tmp_path, tmp_path / "run", f"{TINY} --steps 1 {flag}")
    assert f"{flag.split()[0]} has no effect without validation clips" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="--schedule has no effect without validation clips"):
        train("train_ctc", tmp_path, tmp_path / "plateau", f"{TINY} --steps 1 --schedule plateau")


def test_a_flag_that_only_this_machine_leaves_idle_says_so(blobs, tmp_path, capsys):
    train("train_ctc", blobs, tmp_path, f"{TINY} --steps 1 --shard-optimizer")
    assert "--shard-optimizer has no effect here" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_runs_own_settings_serve_as_a_recipe(script, blobs, tmp_path):
    first = train(script, blobs, tmp_path / "a", "--steps 2 --val-epochs 1")
    assert_same_run(train(script, blobs, tmp_path / "b", f"--config {first}/config.yaml"), first)


@pytest.mark.slow
def test_a_branch_from_a_finished_run_says_that_it_has_finished(blobs, tmp_path, capsys):
    train("train_ctc", blobs, tmp_path / "a", f"{TINY} --steps 1")
    train("train_ctc", blobs, tmp_path / "b", f"{TINY} --steps 1 --resume {tmp_path}/a")
    assert "has finished" in capsys.readouterr().err


def test_commands_to_paste_are_quoted(blobs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my tapes").touch()
    with pytest.raises(SystemExit, match="preprocess.py 'my tapes' --out"):
        train_ctc.main(["--data", "my tapes"])
    stop_at(monkeypatch, 1)
    with pytest.raises(SystemExit, match="143"):
        train_ctc.main(arguments("train_ctc", blobs, "a & b", TINY))
    assert "--out 'a & b'" in capsys.readouterr().err


def test_a_second_ctrl_c_ends_a_step_that_takes_long(monkeypatch):
    with ranks.StopSignals() as signals:
        for _ in range(2):  # as a launcher passes on what the terminal has sent already
            signal.raise_signal(signal.SIGINT)
        assert signals.received == signal.SIGINT
        later = time.monotonic() + 60
        monkeypatch.setattr(time, "monotonic", lambda: later)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.slow
def test_ctrl_c_keeps_the_lines_that_are_done_and_an_earlier_whole_file(ctc_run, corpus, tmp_path, monkeypatch):
    def transcribe(n_before_ctrl_c=None):
        def until_ctrl_c(*args, answers=outputs._answers):
            for number, answer in enumerate(answers(*args)):
                if number == n_before_ctrl_c:
                    raise KeyboardInterrupt
                yield answer

        with monkeypatch.context() as patch:
            patch.setattr(outputs, "_answers", until_ctrl_c)
            infer.main([str(ctc_run), *(f"{corpus}/{i}.wav" for i in range(3)), "--out", str(tmp_path / "a.jsonl")])

    def n_lines():
        return {file.name.partition("-")[0]: len(list(map(json.loads, file.open()))) for file in tmp_path.glob("a.*")}

    with pytest.raises(SystemExit, match="130"):
        transcribe(2)
    assert n_lines() == {"a.jsonl": 2}
    transcribe()
    with pytest.raises(SystemExit, match="130"):
        transcribe(1)
    assert n_lines() == {"a.jsonl": 3, "a.jsonl.unfinished": 1}
    transcribe()
    assert n_lines() == {"a.jsonl": 3, "a.jsonl.unfinished": 1}
