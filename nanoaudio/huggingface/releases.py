"""Find a released model's files, on the hub or in a folder, and read them without running any code."""

import errno
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanoaudio.console import InputError, is_out_of_memory

Weights = dict[str, Tensor]
_MAX_JSON_BYTES = 64 * 2**20


def _split_language(name: str) -> tuple[str, str]:
    """MMS holds many languages, and NAME:LANGUAGE chooses one."""
    chosen = re.fullmatch(r"(..+):([\w-]+)", name)
    if chosen and not Path(name).exists():
        return chosen[1], chosen[2]
    return name, ""


def is_release(name: str) -> bool:
    """Whether a name is a model's folder, or could be owner/model and not a mistyped run folder."""
    name, _ = _split_language(name)
    path = Path(name).expanduser()
    if path.exists():
        return (path / "config.json").is_file()
    owner = name.partition("/")[0]
    if owner == "runs" or Path(owner).is_dir() or name.endswith(".pt"):
        return False
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))


def _load_safetensors(file: Path) -> Weights:
    from safetensors.torch import load_file

    return load_file(file)


def _load_pickled(file: Path) -> Weights:
    return dict(torch.load(file, "cpu", weights_only=True))


def _load(load: Callable[[Path], Weights], file: Path) -> Weights:
    try:
        return load(file)
    except Exception as error:  # a damaged file can fail in any way
        if is_out_of_memory(error) or isinstance(error, PermissionError):
            raise
        raise InputError(f"{file}: missing, damaged, or not plain weights; download it again") from error


class Release:
    """Only the small files are fetched at first, so that a model of the wrong kind is refused at once."""

    def __init__(self, name: str) -> None:
        self.name, self.language = _split_language(name)
        self.folder = Path(self.name).expanduser()
        self.on_hub = not self.folder.is_dir()
        self.fetch("*.json")
        self.config = self.json("config.json")
        nested = self.json("processor_config.json").get("feature_extractor")
        self.processor: dict[str, Any] = nested if isinstance(nested, dict) else self.json("preprocessor_config.json")

    def fetch(self, pattern: str) -> None:
        if not self.on_hub:
            return
        from huggingface_hub import constants, snapshot_download

        try:
            self.folder = Path(snapshot_download(self.name, allow_patterns=[pattern]))
        except Exception as error:
            if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in str(error):
                full = f"the disk of {constants.HF_HUB_CACHE} is full"
                raise InputError(f"{self.name}: {full}; make room, or set HF_HOME to another place") from error
            cause = f"no such file or folder, and Hugging Face did not supply it ({type(error).__name__})"
            raise InputError(f"{self.name}: {cause}; check the name, the network and your login") from error

    def json(self, file_name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / file_name
        if not path.exists():
            return {}
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise InputError(f"{path}: larger than {_MAX_JSON_BYTES >> 20} MB, so not a model's; download it again")
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path}: not a JSON object ({error}); download it again") from error

    def require(self, supported: dict[str, Any]) -> None:
        """Refuse a config that departs from these values."""
        for key, value in supported.items():
            if (self.config.get(key) or value) != value:
                raise InputError(f"{self.name}: {key}={self.config[key]} is not supported; choose a model without it")

    def settings(self, table: dict[str, tuple[str, Any]]) -> dict[str, Any]:
        """Values of the config by our names, given each one's name there and its default."""
        return {ours: self.config.get(theirs, default) for ours, (theirs, default) in table.items()}

    def weights(self) -> Weights:
        """Safetensors are mapped: a tensor that is never used is never read."""
        for file_name, load in ("model.safetensors", _load_safetensors), ("pytorch_model.bin", _load_pickled):
            shards = self.json(f"{file_name}.index.json").get("weight_map", {}).values()
            self.fetch(file_name.replace(".", "*."))
            files = {file_name} if (self.folder / file_name).exists() else {Path(shard).name for shard in shards}
            weights: Weights = {}
            for file in sorted(files):
                weights |= _load(load, self.folder / file)
            if weights:
                return weights
        raise InputError(f"{self.name}: no model.safetensors or pytorch_model.bin; download the weights too")

    def language_weights(self) -> Weights:
        """The adapters and the head of the language that was asked for."""
        file_name = f"adapter.{self.language}.safetensors"
        self.fetch(file_name)
        if not (self.folder / file_name).exists():
            raise InputError(f"{self.name}: it has no {file_name}; give one of the languages in its vocab.json")
        return _load(_load_safetensors, self.folder / file_name)
