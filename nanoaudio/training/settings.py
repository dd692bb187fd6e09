"""The settings that every training script takes, and how a dataclass of them becomes flags and YAML."""

import argparse
import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, get_args

from nanoaudio.console import InputError, new_parser, say, suggest

Names = list[str]  # a setting of this type may be repeated, and is a list in YAML
Defaults = dict[str, Any]  # values by the names of settings
_Given = Iterable[tuple[str, str, str | None]]  # where each setting stands, its name, and its value as text
_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")
_COMMON = "data out model init minutes steps epochs".split()  # --help lists these first
_ALTERNATIVES = [["steps", "epochs", "minutes"], ["val_every", "val_epochs"]]  # ways to say one thing
_GIVEN = "given"


def option(default: Any, help: str, *choices: str, low: float = 0, high: float = math.inf, on_resume: str = "") -> Any:
    """A setting. A default of None is filled in to suit the data and the model. Numbers lie in [low, high].

    A resumed run may change it, and says so; a finished one refuses. `on_resume` has words for the exceptions:
    "fixed" never changes, "kept" stays as it was unless it is given, "free" has no effect on the weights, and
    "machine" has none but on their rounding.
    """
    metadata = {"help": help, "choices": choices, "low": low, "high": high, "on_resume": on_resume.split()}
    return field(default=default, metadata=metadata)


@dataclass
class RunConfig:
    data: Names = option(("data/demo",), "a folder written by preprocess.py; may be repeated", on_resume="free")
    out: str = option(None, "the run's folder, new by default; the same command resumes it", on_resume="free")
    model: str = option(None, "the encoder's preset; see docs/training.md", on_resume="kept")
    sizes: str = option(None, "changes to the sizes of --model, such as dim=256,layers=6")
    init: str = option(None, "start from a checkpoint, a run folder, or a Hugging Face name or folder")
    resume: str = option(None, "continue from this checkpoint, in place of the folder's last.pt", on_resume="free")
    seed: int = option(0, "the random seed of the weights, the batches and the augmentation", high=2**32)
    steps: int = option(None, "how many updates of the weights to train for", low=1)
    epochs: float | None = option(None, "how many passes over the data to train for, in place of --steps", low=1e-9)
    minutes: float | None = option(None, "how long to train for, in place of --steps", low=1e-9, on_resume="free")
    batch_seconds: float = option(None, "the batch size, in seconds of padded audio over all processes", low=0.01)
    accumulate: int = option(1, "gradient accumulation: micro-batches a step", low=1, on_resume="machine")
    optimizer: str = option(
        None, "the optimiser (muon for a head, else adamw)", "adamw", "adam", "muon", "sgd", "adadelta"
    )
    momentum: float = option(0.9, "Adam's first beta, or SGD's momentum", high=0.9999)
    beta2: float = option(0.98, "Adam's second beta", high=0.99999)
    eps: float = option(1e-6, "Adam's epsilon", low=1e-30)
    lr: float = option(None, "the peak learning rate", low=1e-12)
    schedule: str = option("onecycle", "the learning-rate schedule", "onecycle", "linear", "exponential", "plateau")
    warmup: float = option(0.15, "the share of the steps over which the learning rate rises", high=1)
    cycle_momentum: bool = option(False, "with onecycle, take the momentum from 0.95 to 0.85 and back")
    lr_decay: float = option(0.1, "the learning rate's factor over a run (exponential) or at each plateau", high=1)
    plateau_patience: int = option(3, "how many validations with no new best make a plateau", low=1)
    patience: int = option(0, "early stopping: stop after so many validations with no new best", on_resume="free")
    weight_decay: float = option(None, "the weight decay of matrices; biases and norms have none (0.05)")
    clip: float = option(5.0, "gradient clipping: the largest norm, or 0 for none")
    dropout: float = option(None, "the dropout rate", high=0.99)
    overfit: bool = option(False, "as a check, train and validate on one unaugmented batch", on_resume="fixed")
    val_every: int = option(None, "how many steps lie between validations", low=1)
    val_epochs: float | None = option(None, "how many epochs lie between validations", low=1e-9)
    log_every: int = option(None, "how many steps lie between rows of metrics.jsonl", low=1, on_resume="free")
    save_minutes: float = option(10.0, "save a checkpoint this often, and at every validation", on_resume="free")
    overwrite: bool = option(False, "start a new run although --out holds a model or your files", on_resume="free")
    keep: int = option(0, "how many numbered checkpoints to keep", on_resume="free")
    tensorboard: bool = option(False, "log to TensorBoard too; WAN=1 in front logs to wandb", on_resume="free")
    nprocs: int = option(None, "how many processes train on this machine (one a GPU)", low=1, on_resume="free")
    device: str = option("auto", "the device to train on", "auto", "cuda", "mps", "cpu", on_resume="machine")
    precision: str = option("auto", "the floating-point type", "auto", "fp32", "bf16", "fp16", on_resume="machine")
    cache_precision: str = option(
        "auto", "the number type of a large frozen encoder", "auto", "fp32", "bf16", "fp16", "int8", on_resume="machine"
    )
    cache_gb: float = option(4.0, "each process's memory for a frozen encoder's features", on_resume="free")
    compile: bool = option(False, "torch.compile the blocks", on_resume="machine")
    recompute: bool = option(False, "activation checkpointing: less memory, more time", on_resume="machine")
    shard_optimizer: bool = option(False, "ZeRO: shard the optimiser's state over the processes", on_resume="machine")

    def __post_init__(self) -> None:
        self.usual = {setting.name: setting.default for setting in fields(self)}  # what each would be, if not given
        self.reasons = {name: "default" for name, value in self.usual.items() if value}  # why each is as it is
        self.data = list(self.data)
        self.flags: dict[str, Any] = {}  # what the command line gave

    @property
    def folders(self) -> list[Path]:
        """Those of --data."""
        return [Path(name).expanduser() for name in self.data]

    def named(self, *on_resume: str) -> list[str]:
        """The settings that have any of these words."""
        return [setting.name for setting in fields(self) if set(on_resume) & set(setting.metadata["on_resume"])]

    def use_defaults(self, defaults: Defaults, reason: str = "default") -> None:
        """Give values to the settings that are still open."""
        self.usual |= defaults
        for name, value in defaults.items():
            if getattr(self, name) is None and value is not None:
                setattr(self, name, value)
                self.reasons[name] = reason

    def only_with(self, need: str, is_met: Any, *names: str, is_fatal: bool = True) -> None:
        """Refuse these settings, or warn of them, if they ask for something and would be ignored."""
        for name in () if is_met else names:
            if self.reasons.pop(name, "") == _GIVEN and getattr(self, name) not in (0, self.usual[name]):
                fault = f"{_flag(name)} has no effect without {need}; leave it out"
                if is_fatal:
                    raise InputError(fault)
                say(f"warning: {fault}")

    def recipe(self) -> str:
        """The settings that decide what is learnt, a line for each reason."""
        left_out = self.named("free", "machine")
        lines = defaultdict(list)
        for name, reason in self.reasons.items():
            if name not in left_out and getattr(self, name) is not None:
                lines[reason].append(f"{_flag(name)} {getattr(self, name)}")
        return "\n  ".join(["the recipe:", *(f"{reason}: {' '.join(flags)}" for reason, flags in lines.items())])


def chosen_layers(text: str, n_layers: int) -> list[int]:
    """Read the value of --layers, such as last, 16-24 or 3,6."""
    layers: list[int] = []
    for part in text.replace("last", str(n_layers)).split(","):
        ends = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        if not span or span[-1] > n_layers:
            raise InputError(f"--layers {text}: give numbers or ranges from 0 to {n_layers}, such as 1-{n_layers}")
        layers += span
    return layers


def chosen_sizes(text: str | None, known: Collection[str]) -> dict[str, Any]:
    """Read the value of --sizes. A size is a number, true, false or a word."""
    sizes = {}
    for part in re.findall(r"[^\s,]+", re.sub(r"\s*=\s*", "=", text or "")):
        name, _, value = part.partition("=")
        if name not in known or not value:
            raise InputError(f"--sizes {text}: write NAME=VALUE, with names among {', '.join(known)}")
        try:
            sizes[name] = json.loads(value.lower())
        except ValueError:
            sizes[name] = value
    return sizes


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _type_of(setting: Field[Any]) -> Any:
    """`float` for both `float` and `float | None`."""
    alternatives = get_args(setting.type)
    return alternatives[0] if alternatives else setting.type


def _read_number(text: str) -> float:
    """NaN if it is none. 0,5 is a half, but 1,500 could be either."""
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        return math.nan
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def _describe_range(low: float, high: float) -> str:
    if high < math.inf:
        return f"from {low:g} to {high:g}"
    if 0 < low < 1e-3:
        return "above 0"
    return f"of at least {low:g}"


def _convert(setting: Field[Any], text: str, where: str) -> Any:
    kind = _type_of(setting)
    if setting.type == Names:
        if text:
            return text.splitlines()
        wanted = "a path"
    elif kind is str:
        choices = setting.metadata["choices"]
        if not choices:
            return text
        if text.lower() in choices:
            return text.lower()
        wanted = f"one of {', '.join(choices)}"
    elif kind is bool:
        if text.lower() in _TRUE + _FALSE:
            return text.lower() in _TRUE
        wanted = "true or false"
    else:
        low, high = setting.metadata["low"], setting.metadata["high"]
        number = _read_number(text)
        if math.isfinite(number) and low <= number <= high and kind(number) == number:
            return kind(number)
        noun = "a whole number" if kind is int else "a number"
        wanted = f"{noun} {_describe_range(low, high)}"
    raise InputError(f"{where}: {setting.name} is {text!r}; give {wanted}")


def _add_flag(parser: Any, setting: Field[Any]) -> None:
    help = setting.metadata["help"]
    default: Any = setting.default
    if default is not None:
        help += f" ({default[0] if setting.type == Names else default})"
    placeholder = {bool: "false", str: "NAME"}.get(_type_of(setting), "N")
    metavar = "|".join(setting.metadata["choices"]) or placeholder
    bare: Any = {"nargs": "?", "const": "true"} if setting.type is bool else {}
    action = "append" if setting.type == Names else None
    parser.add_argument(_flag(setting.name), action=action, metavar=metavar, help=help, **bare)


def _parser(settings: dict[str, Field[Any]], description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(description, usage="%(prog)s [--data FOLDER] [--out FOLDER] [--SETTING VALUE]...")
    parser.allow_abbrev = False
    common = parser.add_argument_group("what most runs need")
    own = parser.add_argument_group("this method")
    shared = parser.add_argument_group("optimising, logging and hardware")
    common.add_argument("--config", metavar="FILE", help="a YAML file of these settings")
    for name, setting in settings.items():
        if name in _COMMON:
            _add_flag(common, setting)
        elif hasattr(RunConfig, name):
            _add_flag(shared, setting)
        else:
            _add_flag(own, setting)
    return parser


def _values(given: _Given, settings: dict[str, Field[Any]]) -> dict[str, Any]:
    """Read one source of settings: the YAML file, or the flags."""
    values: dict[str, Any] = {}
    for where, name, text in given:
        if name not in settings:
            raise InputError(f"{where}: {name} is not a setting of this script; {suggest(name, list(settings))}")
        if text is None:
            continue
        for other in next((names for names in _ALTERNATIVES if name in names), []):
            if values.get(other):
                raise InputError(f"{where}: both {other} and {name} are set; keep one")
            values[other] = None  # a flag overrides whichever of them the file has
        values[name] = _convert(settings[name], text, where)
    return values


def _with_hyphens(word: str) -> str:
    """wandb agent writes --weight_decay=0.1."""
    return re.sub(r"^--\w+", lambda flag: flag[0].replace("_", "-"), word)


def _refuse_idle_settings(cfg: RunConfig) -> None:
    """Those that the optimiser and the schedule would ignore."""
    decays = cfg.schedule in ("exponential", "plateau")  # a flag may replace the schedule of a recipe that sets these
    cfg.only_with("--schedule exponential or plateau", decays, "lr_decay", is_fatal=False)
    cfg.only_with("--schedule plateau", cfg.schedule == "plateau", "plateau_patience", is_fatal=False)
    cfg.only_with("--schedule onecycle", cfg.schedule == "onecycle", "cycle_momentum")
    cfg.only_with("--cycle-momentum false", not cfg.cycle_momentum, "momentum")
    cfg.only_with("an optimiser that has momentum", cfg.optimizer != "adadelta", "momentum", "cycle_momentum")
    cfg.only_with("--optimizer adamw, adam or muon", cfg.optimizer not in ("sgd", "adadelta"), "beta2", "eps")


def parse(config: type[RunConfig], description: str | None, argv: list[str] | None) -> RunConfig:
    """Defaults, then the YAML file, then flags, wherever they stand on the line."""
    settings = {setting.name: setting for setting in fields(config)}
    words = map(_with_hyphens, sys.argv[1:] if argv is None else argv)
    args, unknown = _parser(settings, description).parse_known_args(list(words))
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise InputError(f"{unknown[0]} is not a flag of this script; {suggest(flag, list(map(_flag, settings)))}")
    in_file: _Given = []
    if args.config:
        from nanoaudio.textfiles import read_settings

        in_file = read_settings(Path(args.config), [name for name in settings if settings[name].type == Names])
    given = {name: "\n".join(value) if isinstance(value, list) else value for name, value in vars(args).items()}
    in_flags = [(_flag(name), name, given[name]) for name in settings]
    values = _values(in_file, settings) | _values(in_flags, settings)
    cfg = config(**values)
    cfg.flags = {name: value for name, value in vars(args).items() if value is not None}
    inherited = set(cfg.named("machine")) - cfg.flags.keys()  # a run's config.yaml holds what its machine chose
    cfg.reasons |= {name: _GIVEN for name, value in values.items() if value is not None and name not in inherited}
    _refuse_idle_settings(cfg)
    if cfg.sizes and cfg.init:
        raise InputError(f"--init {cfg.init} brings its own encoder; leave out --sizes")
    return cfg
