"""Flags and YAML."""

import importlib
from contextlib import ExitStack

import pytest
import torch
import yaml
from helpers import ROOT, SCRIPTS, lay_out

from nanoaudio import models, train_ctc
from nanoaudio.console import InputError
from nanoaudio.training.settings import chosen_layers, parse


def test_settings(tmp_path):
    config = (
        lay_out(tmp_path, {"c.yaml": "lr: 1e-3\r\nsteps: 5\r\nout: 010\r\ntime-mask:\t0,5".encode("utf-16")}) / "c.yaml"
    )
    cfg = parse(train_ctc.Config, "", ["--lr", "0.5", "--epochs", "2", "--config", str(config), "--overfit"])
    assert (cfg.lr, cfg.steps, cfg.epochs, cfg.out, cfg.time_mask, cfg.overfit) == (0.5, None, 2, "010", 0.5, True)
    for line in "stpes: 3", "steps: 1,500", "lr: -1", "seed: 2", "out: [a", "lr: !!python/object/apply:os.getpid []":
        config.write_text(f"seed: 1\n{line}")
        with pytest.raises(InputError, match="c.yaml:2"):
            parse(train_ctc.Config, "", ["--config", str(config)])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_each_recipe_builds_its_model_with_its_own_values(recipe, blobs, monkeypatch):
    (name,) = [name for name in SCRIPTS if f"{name}.py" in recipe.read_text()]
    script, written = importlib.import_module(name), yaml.safe_load(recipe.read_text())
    flags = ["--config", str(recipe), "--data", str(blobs / SCRIPTS[name])]
    needs_a_run = " --init runs/" in recipe.read_text()
    cfg = parse(script.Config, "", flags + ["--init", str(ROOT / "tests/released/v2/ctc.pt")] * needs_a_run)
    if cfg.init:  # nothing is downloaded
        encoder = models.build_encoder("wav2vec2-tiny", layers=12)
        monkeypatch.setattr(
            models, "pretrained_encoder", lambda *_, **__: (encoder, {"spec": {"task": "ssl"}, "taps": []})
        )
    run = models.Run(cfg, torch.device("cpu"), ExitStack())
    ids = [] if name == "pretrain_ssl" else [run.data.split("train")]
    assert script.build(run, cfg, *ids).spec["encoder"]
    assert {key: getattr(cfg, key) for key in written} == written


@pytest.mark.parametrize("text, layers", [("last", [6]), ("0, 2-4", [0, 2, 3, 4]), ("5-last", [5, 6])])
def test_chosen_layers(text, layers):
    assert chosen_layers(text, 6) == layers


@pytest.mark.parametrize("text", ["", "7", "3-9", "4-2", "-1", "top"])
def test_layers_that_do_not_exist(text):
    with pytest.raises(InputError, match="from 0 to 6"):
        chosen_layers(text, 6)
