"""The settings that every training script takes, and how a dataclass of them becomes flags and YAML."""

import argparse
import math
import re
from collections.abc import Sequence
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, get_args

from nanoaudio.console import InputError, suggest
from nanoaudio.textfiles import read_settings

_TRUTH = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)


def option(default: Any, help: str, *choices: str, low: float = 0, high: float = math.inf) -> Any:
    """A setting. A default of None is filled in to suit the data and the model. Numbers lie in [low, high]."""
    return field(default=default, metadata={"help": help, "choices": choices, "low": low, "high": high})


@dataclass
class RunConfig:
    data: str = option("data/demo", "a folder written by preprocess.py")
    out: str = option(None, "the run's folder; the same command with the same folder resumes (a new one)")
    model: str = option(None, "the encoder's preset; see docs/training.md")
    init: str = option(None, "start from a checkpoint, a run folder, or a Hugging Face name or folder")
    resume: str = option(None, "continue from this checkpoint, in place of the folder's last.pt")
    seed: int = option(0, "of the weights, the batches and the augmentation", high=2**32)
    steps: int = option(None, "updates in all", low=1)
    epochs: float | None = option(None, "passes over the data, in place of --steps", low=1e-9)
    batch_seconds: float = option(None, "padded audio in one update, over all ranks", low=0.01)
    accumulate: int = option(1, "pieces to compute each update in: less memory for the same clips", low=1)
    optimizer: str = option("adamw", "the two Adams are fused", "adamw", "adam", "muon", "sgd", "adadelta")
    lr: float = option(None, "the peak learning rate", low=1e-12)
    schedule: str = option("onecycle", "of the learning rate", "onecycle", "linear", "exponential", "plateau")
    warmup: float = option(0.15, "the share of the steps in which the rate rises", high=1)
    lr_decay: float = option(0.1, "the rate's factor over the run (exponential) or at each plateau", high=1)
    plateau_patience: int = option(3, "validations with no new best that make a plateau", low=1)
    patience: int = option(0, "stop after this many validations with no new best; 0 never does")
    weight_decay: float = option(0.05, "on matrices, not on biases or norms")
    clip: float = option(5.0, "the largest gradient norm", low=1e-9)
    dropout: float = option(None, "the share of activations dropped", high=0.99)
    overfit: bool = option(False, "train and validate on one batch, with no augmentation, to check the set-up")
    val_every: int = option(None, "steps between validations", low=1)
    log_every: int = option(None, "steps between rows of metrics.jsonl", low=1)
    save_minutes: float = option(10.0, "save this often, as well as at every validation")
    keep: int = option(0, "how many numbered checkpoints to keep")
    tensorboard: bool = option(False, "also log to TensorBoard; WAN=1 in the environment logs to wandb")
    nprocs: int = option(None, "processes on this machine (one a GPU, or one)", low=1)
    device: str = option("auto", "where to compute", "auto", "cuda", "mps", "cpu")
    precision: str = option("auto", "bf16 or else fp16 on CUDA, fp32 elsewhere", "auto", "fp32", "bf16", "fp16")
    compile: bool = option(False, "torch.compile the blocks")
    recompute: bool = option(False, "activation checkpointing: less memory, more time")
    shard_optimizer: bool = option(False, "divide the optimiser's state among the ranks")

    # Settings that may change on resuming with no effect on the weights, and those that may not change at all.
    HARMLESS: ClassVar[Sequence[str]] = "data out resume save_minutes keep tensorboard nprocs patience cache_gb".split()
    FIXED: ClassVar[Sequence[str]] = ["freeze_layers", "freeze_convs", "freeze_encoder", "freeze_words"]

    def fill(self, **defaults: Any) -> None:
        """Give values to the settings that the user left open."""
        for name, value in defaults.items():
            if getattr(self, name) is None:
                setattr(self, name, value)

    def rate(self, adam: float) -> float:
        """The default learning rate, given the one that suits Adam."""
        return {"sgd": 20 * adam, "adadelta": 0.6}.get(self.optimizer, adam)


def _convert(setting: Field[Any], text: str, where: str) -> Any:
    kind: Any = (get_args(setting.type) or [setting.type])[0]
    choices, low, high = (setting.metadata[key] for key in ("choices", "low", "high"))
    if kind is str and (not choices or text.lower() in choices):
        return text.lower() if choices else text
    if kind is bool and text.lower() in _TRUTH:
        return _TRUTH[text.lower()]
    if kind in (int, float):
        try:  # 0,5 is a half, but 1,500 could be either
            number = float(text if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text) else text.replace(",", "."))
            if math.isfinite(number) and low <= number <= high and kind(number) == number:
                return kind(number)
        except ValueError:
            pass
    bounds = f"from {low:g} to {high:g}" if high < math.inf else "above 0" if 0 < low < 1e-3 else f"of at least {low:g}"
    wanted = {bool: "true or false", int: f"a whole number {bounds}", float: f"a number {bounds}"}
    raise InputError(f"{where}: {setting.name} is {text!r}; give {wanted.get(kind) or 'one of ' + ', '.join(choices)}")


def parse(config: type[RunConfig], description: str | None, argv: list[str] | None) -> RunConfig:
    """Defaults, then the YAML file, then flags, wherever they stand on the line."""
    settings = {setting.name: setting for setting in fields(config)}
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file of these settings")
    for name, setting in settings.items():
        flag, choices = "--" + name.replace("_", "-"), setting.metadata["choices"]
        shape: Any = {"nargs": "?", "const": "true"} if setting.type is bool else {}
        help = setting.metadata["help"] + ("" if setting.default is None else f" ({setting.default})")
        metavar = "|".join(choices) or {bool: "false", str: "NAME"}.get(setting.type, "N")  # type: ignore[arg-type]
        parser.add_argument(flag, metavar=metavar, help=help, **shape)
        if "_" in name:
            parser.add_argument("--" + name, help=argparse.SUPPRESS, **shape)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        flags = ["--" + name.replace("_", "-") for name in settings]
        raise InputError(f"{unknown[0]} is not a flag of this script; {suggest(unknown[0].split('=')[0], flags)}")
    from_flags = [
        ("--" + n.replace("_", "-"), n, text) for n, text in vars(args).items() if n in settings and text is not None
    ]
    values: dict[str, Any] = {}
    for layer in read_settings(Path(args.config)) if args.config else [], from_flags:
        given = {}
        for where, name, text in layer:
            if name not in settings:
                raise InputError(f"{where}: {name} is not a setting of this script; {suggest(name, list(settings))}")
            if text is not None:
                given[name] = _convert(settings[name], text, where)
            if "steps" in given and "epochs" in given:
                raise InputError(f"{where}: both steps and epochs are set; keep one")
        if "steps" in given or "epochs" in given:  # either overrides both
            values |= {"steps": None, "epochs": None}
        values |= given
    return config(**values)
