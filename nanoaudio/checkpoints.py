"""The checkpoint format: opening one, whoever wrote it and whenever.

A checkpoint is a dictionary of tensors and plain data. `spec` describes the network, `weights` is its state, and
`clip_seconds` the length of the clips that it was trained on. runfolder.py adds what resuming needs.
"""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from nanoaudio import huggingface, storage
from nanoaudio.alphabet import Vocab
from nanoaudio.console import say

Checkpoint = dict[str, Any]
VERSION = 2

# Version 1 numbered a block's norms.
_CONFORMER_NORMS = ["before", "convolution", "depthwise", "attention", "after", "final"]
_DENOISER_NORMS = ["attention", "mlp"]


def _name_norms(key: str) -> str:
    numbered = re.fullmatch(r"(encoder\.blocks|layers)(\.\d+\.)norms\.(\d)(\..+)", key)
    if not numbered:
        return key
    stack, layer, number, rest = numbered.groups()
    names = _DENOISER_NORMS if stack == "layers" else _CONFORMER_NORMS
    return f"{stack}{layer}{names[int(number)]}_norm{rest}"


def read(path: Path, fix: str) -> Checkpoint:
    """One of our files, in today's form. `fix` is the advice to give if it cannot be read."""
    saved = storage.load_tensors(path, "checkpoint", VERSION, fix)
    if saved["version"] == 1:
        saved["weights"] = {_name_norms(key): weight for key, weight in saved["weights"].items()}
    if "vocab" in saved["spec"]:  # fields that it lacks get their defaults
        saved["spec"]["vocab"] = asdict(Vocab(**saved["spec"]["vocab"]))
    return saved


def write(path: Path, content: Checkpoint) -> None:
    storage.save_tensors(path, "checkpoint", VERSION, content)


def _best_in(folder: Path) -> Path:
    best, last = folder / "best.pt", folder / "last.pt"
    if last.exists() and not best.exists():
        say(f"{folder} has no best.pt; using last.pt")
        return last
    return best


def load_checkpoint(name: str | Path) -> Checkpoint:
    """Open a checkpoint file, a run folder's best, or a Hugging Face name or folder."""
    path = Path(name).expanduser()
    if (path / "config.json").is_file():
        return huggingface.read(str(path))
    if not path.exists() and huggingface.is_hub_name(str(name)):
        return huggingface.read(str(name))
    if path.is_dir():
        path = _best_in(path)
    return read(path, fix="give a run folder, a whole checkpoint from one, or a Hugging Face name")


class uninitialised(torch.overrides.TorchFunctionMode):
    """Build networks without drawing the random weights that a checkpoint is about to replace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__.endswith(("uniform_", "normal_")):
            return args[0] if args else kwargs["tensor"]
        with torch.random.fork_rng(devices=[], enabled=func.__name__.startswith("rand")):
            return func(*args, **kwargs)
