"""Every setting of the training scripts has its effect."""

import re
from dataclasses import fields
from functools import cache
from importlib import import_module

import pytest
import torch
from helpers import ROOT, SCRIPTS, metrics, train, weights

from nanoaudio.nn import layers
from nanoaudio.training import runfolder
from nanoaudio.training.feature_cache import FeatureCache

pytestmark = pytest.mark.slow

BASE = "--steps 3 --batch-seconds 2 --sizes layers=2,dim=32,hidden=32,planes=4"
# For each way to train: the script, its flags, and further flags that must each change the weights.
CHANGES = {
    "ctc": (
        "train_ctc",
        BASE,
        """--seed 1, --batch-seconds 3, --optimizer sgd, --lr 0.01, --schedule linear, --weight-decay 1, --clip 0.001,
        --dropout 0.3, --overfit, --precision bf16, --subwords 9, --speed 0, --warp 0, --time-mask 0.9,
        --channel-mask 0.9, --join 1, --intermediate 0, --consistency 1, --noise generated, --rooms generated,
        --shuffle 1, --distort 1, --momentum 0.5, --beta2 0.5, --eps 0.1, --cycle-momentum, --ramp 0, --average clips,
        --nonspeech-seconds 9, --freeze-convs, --freeze-layers 1, --freeze-steps 2, --sizes layers=1""",
    ),
    "noise": ("train_ctc", f"{BASE} --noise generated", "--disturb 0"),
    "schedule": ("train_ctc", f"{BASE} --steps 5 --schedule exponential", "--warmup 0.8, --lr-decay 0.5"),
    "head": (
        "train_ctc",
        "--steps 2 --init {ctc} --layers 2 --nonspeech-seconds 0",
        "--layers 1, --head conformer, --head-blocks 1, --lora 2, --cache-precision bf16",
    ),
    "lora": ("train_ctc", "--steps 2 --init {ctc} --lora 2", "--lora 3, --lora-lr 0.1, --distort 0, --warp 0.3"),
    "bestrq": (
        "pretrain_ssl",
        f"{BASE} --objective bestrq",
        """--objective wav2vec2, --crop-seconds 0.3, --mask-prob 0.9, --mask-length 1, --codes 8, --groups 1,
        --layer-drop 0.9""",
    ),
    "contrastive": (
        "pretrain_ssl",
        "--steps 3 --batch-seconds 2 --model wav2vec2-tiny --sizes layers=1",
        """--negatives 2, --diversity 9, --feature-penalty 9, --feature-gradient 1, --temperature 9,
        --min-temperature 1.9, --temperature-decay 0.99""",
    ),
    "diffusion": (
        "train_diffusion",
        BASE,
        "--noise uniform, --layers 1, --align false, --draft, --drop-audio 0.9, --augment 0, --join 1, --average clips",
    ),
    "uniform": ("train_diffusion", f"{BASE} --noise uniform --steps 1", "--cross-entropy 1, --denoiser small"),
    "cached": ("train_diffusion", "--steps 2 --init {ctc}", "--variants 1"),
    "caption": (
        "train_caption",
        "--steps 2 --batch-seconds 2",
        """--decoder late, --width 32, --tagging 0, --min-count 28, --freeze-words, --freeze-encoder, --shift 0,
        --channel-mask 0.9, --chunk-seconds 1""",
    ),
    "pooled": ("train_caption", "--steps 2 --init {bestrq} --layers 1-2", "--frame-seconds 0.1, --layers 1"),
}
CASES = [(way, " ".join(flags.split())) for way, (_, _, listed) in CHANGES.items() for flags in listed.split(",")]


@pytest.fixture(scope="module")
def trained(blobs, tmp_path_factory):
    """The weights after training in one of those ways, with further flags."""

    @cache
    def folder(way, flags):
        script, base, _ = CHANGES[way]
        base = re.sub(r"{(\w+)}", lambda other_way: str(folder(other_way[1], "")), base)
        return train(script, blobs, tmp_path_factory.mktemp(way), f"{base} {flags}")

    return lambda way, flags="": weights(folder(way, flags))


def are_equal(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


@pytest.mark.parametrize("way", CHANGES)
def test_the_same_flags_give_the_same_weights(way, trained):
    assert are_equal(trained(way), trained(way, "--seed 0"))


@pytest.mark.parametrize("way, flags", CASES)
def test_a_flag_changes_the_weights(way, flags, trained):
    assert not are_equal(trained(way), trained(way, flags))


def test_every_setting_is_given_in_some_test():
    tests = "".join(file.read_text("utf-8") for file in ROOT.glob("tests/test_*.py"))
    for script in SCRIPTS:
        for setting in fields(import_module(f"nanoaudio.{script}").Config):
            flag = f"--{setting.name.replace('_', '-')}"
            is_given = bool(re.search(rf"{flag}(?![\w-])", tests))
            assert is_given, flag


def test_recompute_runs_blocks_twice_for_the_same_weights(trained, blobs, tmp_path, monkeypatch):
    calls = []
    checkpoint = layers.checkpoint
    monkeypatch.setattr(layers, "checkpoint", lambda *args, **options: calls.append(1) or checkpoint(*args, **options))
    run = train("train_ctc", blobs, tmp_path, f"{BASE} --recompute")
    assert len(calls) == 3 * 2
    torch.testing.assert_close(weights(run), trained("ctc"))


def test_compile_compiles_each_block(blobs, tmp_path, monkeypatch):
    compiled = []
    monkeypatch.setattr(layers.Block, "compile", lambda block, **_: compiled.append(block))
    train("train_ctc", blobs, tmp_path, f"{BASE} --compile")
    assert len(compiled) == 2


@pytest.mark.parametrize("minutes, n_saves", [(10, 1), (0, 3)])
def test_save_minutes_saves_between_validations(minutes, n_saves, blobs, tmp_path, monkeypatch):
    saves = []
    monkeypatch.setattr(runfolder.RunFolder, "write", lambda *args: saves.append(args))
    train("train_ctc", blobs, tmp_path, f"{BASE} --save-minutes {minutes} --language-model false")
    assert len(saves) == n_saves


def test_epochs_set_the_length(blobs, tmp_path):
    run = train("train_ctc", blobs, tmp_path, "--sizes layers=1,dim=32 --batch-seconds 20 --epochs 2")
    assert metrics(run)[-1]["epoch"] == 2


@pytest.mark.parametrize("gigabytes, is_kept", [(1, True), (0, False)])
def test_cache_gb_bounds_what_is_kept_in_memory(gigabytes, is_kept, blobs, tmp_path, monkeypatch):
    n_kept = []
    read = FeatureCache.__call__
    monkeypatch.setattr(FeatureCache, "__call__", lambda cache, *a: n_kept.append(len(cache.kept)) or read(cache, *a))
    train("train_ctc", blobs, tmp_path, f"{BASE} --freeze-layers 1 --cache-gb {gigabytes}")
    assert any(n_kept) == is_kept


@pytest.mark.parametrize(
    "script, function, flags, is_as_asked",
    [
        ("train_diffusion", "transcribe", "--sample-steps 3", lambda model, encoded, sampler: sampler.steps == 3),
        ("train_diffusion", "validate", "--val-clips 2", lambda run, model, ids, *_: len(ids) <= 2),
        ("train_caption", "describe", "--beam 4", lambda model, encoded, beam: beam == 4),
    ],
)
def test_validation_follows_its_flags(script, function, flags, is_as_asked, blobs, tmp_path, monkeypatch):
    module = import_module(f"nanoaudio.{script}")
    real = getattr(module, function)
    calls = []
    monkeypatch.setattr(module, function, lambda *args, **named: calls.append(args) or real(*args, **named))
    train(script, blobs, tmp_path, f"--steps 1 {flags}")
    assert is_as_asked(*calls[0])
