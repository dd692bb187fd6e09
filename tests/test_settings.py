"""Flags and YAML."""

import pytest
from helpers import ROOT, SCRIPTS, lay_out

from nanoaudio import train_ctc
from nanoaudio.console import InputError
from nanoaudio.settings import parse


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


@pytest.mark.parametrize("recipe", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_recipes_parse(recipe):
    (script,) = [name for name in SCRIPTS if f"{name}.py" in recipe.read_text()]
    assert parse(__import__(script).Config, "", ["--config", str(recipe)]).steps
