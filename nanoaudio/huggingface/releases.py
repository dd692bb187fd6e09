"""Find a released model's files, on the hub or in a folder, and read them without running any code."""

import errno
import json
import re
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanoaudio.console import InputError, is_out_of_memory

Weights = dict[str, Tensor]
_ADAPTER = "adapter_config.json"  # as PEFT saves LoRA
_MAX_JSON_BYTES = 64 * 2**20


def _split(name: str) -> tuple[str, str | None, str]:
    """The parts of NAME@REVISION:LANGUAGE. MMS holds many languages."""
    parts = re.fullmatch(r"(..+?)(?:@((?:refs/[\w.-]+/)?[\w.-]+))?(?::([\w-]+))?", name)
    if not parts or Path(name).exists():
        return name, None, ""
    return parts[1], parts[2], parts[3] or ""


def is_release(name: str) -> bool:
    """Whether a name is a model's folder, or could be owner/model and not a mistyped run folder."""
    name, _, _ = _split(name)
    path = Path(name).expanduser()
    if path.exists():
        return (path / "config.json").is_file() or (path / _ADAPTER).is_file()
    owner = name.partition("/")[0]
    if owner == "runs" or Path(owner).is_dir() or name.endswith(".pt"):
        return False
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))


def _load(file: Path) -> Weights:
    from safetensors.torch import load_file

    try:
        return load_file(file) if file.suffix == ".safetensors" else dict(torch.load(file, "cpu", weights_only=True))
    except Exception as error:  # a damaged file can fail in any way
        if is_out_of_memory(error) or isinstance(error, PermissionError):
            raise
        raise InputError(f"{file}: missing, damaged, or not plain weights; download it again") from error


def _first_cause(error: BaseException) -> str:
    """The library wraps what went wrong in general advice."""
    while error.__cause__ and type(error).__name__ == "LocalEntryNotFoundError":
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"


def _download(name: str, file_name: str, revision: str | None) -> Path:
    """From the cache if it is there. Else by its name, since some mirrors serve a model's files but list none."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(name, file_name, revision=revision), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(name, file_name, revision=revision))
    except Exception as error:
        if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in str(error):  # its own has no number
            full = f"the disk of {constants.HF_HUB_CACHE} is full"
            raise InputError(f"{name}: {full}; make room, or set HF_HOME to another place") from error
        raise InputError(
            f"{name}: no such file or folder, and Hugging Face did not supply it ({_first_cause(error)}); "
            "check the name, the network and your login, or fetch its files another way and give their folder. "
            "To use only what has been downloaded, set HF_HUB_OFFLINE=1"
        ) from error


def _means_absent(error: BaseException | None) -> bool:
    """Whether the hub says that a file does not exist, or may not be asked. A failed request says neither."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code == HTTPStatus.NOT_FOUND
    return isinstance(error, errors.OfflineModeIsEnabled)


def _download_if_there(name: str, file_name: str, revision: str) -> None:
    from huggingface_hub import try_to_load_from_cache

    if try_to_load_from_cache(name, file_name, revision=revision):  # the cache also knows which files a model lacks
        return
    try:
        _download(name, file_name, revision)
    except InputError as error:
        if not _means_absent(error.__cause__):
            raise


class Release:
    """Each file is fetched when it is first needed, so that a model of the wrong kind is refused at once."""

    def __init__(self, name: str) -> None:
        self.name, revision, self.language = _split(name)
        self.folder = Path(self.name).expanduser()
        self.on_hub = not self.folder.is_dir()
        if self.on_hub:
            self.folder = _download(self.name, "config.json", revision).parent  # it is named after its commit
        if not (self.folder / "config.json").exists():
            base = self.json(_ADAPTER).get("base_model_name_or_path", "its base model")
            fix = "merge the two with PEFT's merge_and_unload(), save that, and give its folder"
            raise InputError(f"{name}: it is only an adapter for {base}; {fix}")
        self.config = self.json("config.json")
        is_at_hand = (self.folder / "preprocessor_config.json").exists()  # the hub need not then be asked for the other
        is_wanted = not is_at_hand or (self.folder / "processor_config.json").exists()
        nested = self.json("processor_config.json").get("feature_extractor") if is_wanted else None
        self.processor: dict[str, Any] = nested if isinstance(nested, dict) else self.json("preprocessor_config.json")

    def path(self, file_name: str) -> Path:
        """Where one of the model's files lies, if the model has it."""
        is_whole = (self.folder / ".gitattributes").exists() and any(self.folder.glob("*model*"))  # by `hf download`
        if self.on_hub and not is_whole:
            _download_if_there(self.name, file_name, self.folder.name)
        return self.folder / file_name

    def json(self, file_name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.path(file_name)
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
        for file_name in "model.safetensors", "pytorch_model.bin":
            weights: Weights = {}
            for part in self._parts(file_name):
                weights |= _load(self.path(part))
            if weights:
                return weights
        fix = "check the name and the network" if self.on_hub else "download the weights too"
        raise InputError(f"{self.name}: no model.safetensors or pytorch_model.bin; {fix}")

    def _parts(self, file_name: str) -> list[str]:
        """The file of weights itself, or the shards that it was cut into."""
        if self.path(file_name).exists():
            return [file_name]
        shards = self.json(f"{file_name}.index.json").get("weight_map", {}).values()
        return sorted({Path(shard).name for shard in shards})

    def language_weights(self) -> Weights:
        """The adapters and the head of the language that was asked for."""
        file_name = f"adapter.{self.language}.safetensors"
        path = self.path(file_name)
        if not path.exists():
            raise InputError(f"{self.name}: it has no {file_name}; give one of the languages in its vocab.json")
        return _load(path)
