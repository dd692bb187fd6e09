"""The checkpoint format: opening one, whoever wrote it and whenever.

A checkpoint is a dictionary of tensors and plain data. `spec` describes the network, `weights` is its state, and
`clip_seconds` the length of the clips that it was trained on. runfolder.py adds what resuming needs.
What is private lies beside it, in the data record: which clips it has heard, and the text rules that hold words.
The frozen weights of a large encoder lie in a file of their own, beside it, which `frozen` names.
"""

import copy
import hashlib
import math
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Required, TypedDict

import torch
from torch import Tensor, nn

from nanoaudio import huggingface, old_checkpoints, storage
from nanoaudio.console import InputError, is_out_of_memory, say, some
from nanoaudio.data_record import DataRecord

Checkpoint = dict[str, Any]
VERSION = 3  # only its text rules are new since 2
EARLY = "early.pt"
DATA_RECORD = "data-record.pt"
LANGUAGE_MODEL = "lm.pt"
TEACHER = "teacher."  # a network's part of this name serves only in training
MAX_LAYERS = 1000
MAX_SIZE = 1 << 24  # of any other number that describes a network

_NO_MODEL = "give a run folder, a whole checkpoint from one, or a Hugging Face name"


class Spec(TypedDict, total=False):
    """The description of a network, as plain data. One of your own may add any keys."""

    task: Required[str]
    network: str  # the name of its class
    encoder: Required[dict[str, Any]]  # its kind, and its class's arguments
    vocab: dict[str, Any]  # a recogniser's
    words: list[str]  # a captioner's
    options: dict[str, Any]  # of a captioner or a denoiser
    objective: str  # of pretraining, with ...
    quantiser: dict[str, int]  # ... wav2vec 2.0's sizes,
    sizes: dict[str, int]  # or BEST-RQ's


@contextmanager
def interpreting_spec(model: str | Path) -> Iterator[None]:
    """Wrap the use of a model's description. A whole file may still come from newer code, or from edited code."""
    try:
        yield
    except InputError as error:
        if str(model) not in str(error):  # what builds a network does not know its file
            error.args = (f"{model}: {error}",)
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise InputError(
            f"{model}: this code cannot build the model that it describes ({cause:.200}); "
            "upgrade nanoaudio, or use the code that wrote it"
        ) from error


def _check_sizes(name: str, value: Any) -> None:
    """Building a billion layers would not fail, but go on for ever."""
    if isinstance(value, dict):
        for key, inner in value.items():
            _check_sizes(key, inner)
    elif isinstance(value, (list, tuple)):
        for inner in value:
            _check_sizes(name, inner)
    elif isinstance(value, (int, float)):
        limit = MAX_LAYERS if name.endswith(("layers", "blocks")) else MAX_SIZE
        if not abs(value) <= limit:
            raise ValueError(f"{name} is {value}, and the limit is {limit}")


def _check_header(saved: Checkpoint) -> None:
    spec = saved["spec"]
    _check_sizes("spec", spec)
    if not isinstance(spec["task"], str) or not isinstance(spec["encoder"]["kind"], str):
        raise TypeError("it names no task or no encoder")
    if not 0 < saved["clip_seconds"] < math.inf:
        raise ValueError(f"clip_seconds is {saved['clip_seconds']}")
    if not all(isinstance(weight, Tensor) for weight in saved["weights"].values()):
        raise TypeError("not all of its weights are tensors")


def read(path: Path, fix: str, verify: bool = True) -> Checkpoint:
    """One of our files, in today's form. `fix` is the advice to give if it cannot be read."""
    saved = storage.load_tensors(path, "checkpoint", VERSION, fix, verify)
    if not isinstance(saved.get("spec"), dict) or not isinstance(saved.get("weights"), dict):
        raise InputError(f"{path}: it holds no model; {fix}")
    with interpreting_spec(path):
        _check_header(saved)
        old_checkpoints.upgrade(saved)
    with suppress(InputError):  # a model that came without it cannot tell what it has heard, and says so
        record = storage.load_tensors(path.with_name(DATA_RECORD), "data record", 1, "", verify)
        if record["run"] == saved.get("run"):
            saved["experience"] = record["experience"]
            _rules_in(saved["spec"]).update(record["rules"])
    return saved


def _rules_in(spec: Any) -> dict[str, Any]:
    return spec.get("vocab", spec.get("options", {})).get("rules", {})


def write(path: Path, content: Checkpoint) -> None:
    spec = copy.deepcopy(content["spec"])
    for private in "drop", "replace", "tier":
        _rules_in(spec).pop(private, None)
    weights = content["weights"]
    if "state" not in content:  # nothing resumes from it, and it should fit in a mail
        weights = {key: weight.half() if is_adapter(key) else weight for key, weight in weights.items()}
    storage.save_tensors(path, "checkpoint", VERSION, content | {"spec": spec, "weights": weights})


def write_data_record(folder: Path, model: Checkpoint, data_record: DataRecord) -> None:
    record = {"run": model["run"], "rules": _rules_in(model["spec"]), "experience": data_record.packed()}
    storage.save_tensors(folder / DATA_RECORD, "data record", 1, record)


def is_adapter(key: str) -> bool:
    return key.endswith((".lora_a", ".lora_b"))


def plain_key(key: str) -> str:
    """As a weight is named with no LoRA around its layer."""
    return key.replace(".frozen.", ".")


def frozen_weights(model: Any) -> dict[str, Tensor]:
    """Those of its encoder, by their keys in the model."""
    named = model.encoder.named_parameters("encoder")
    return {plain_key(key): w.detach() for key, w in named if not w.requires_grad and not is_adapter(key)}


def digest(weights: dict[str, Tensor]) -> str:
    def checksum(weight: Tensor) -> int:
        return zlib.crc32(weight.cpu().flatten().view(torch.uint8).numpy().data)

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        checksums = dict(zip(weights, threads.map(checksum, weights.values()), strict=True))
    return hashlib.sha1(repr(checksums).encode()).hexdigest()[:12]


def frozen_name(weights: dict[str, Tensor]) -> str:
    return f"frozen-{digest(weights)}.pt"


def write_frozen(path: Path, weights: dict[str, Tensor]) -> None:
    storage.save_tensors(path, "frozen encoder", 2, {"weights": weights})


def read_frozen(path: Path) -> dict[str, Tensor]:
    """Its name is its checksum."""
    fix = "this model needs it beside it, so copy the whole run folder, or repeat its training command to restore it"
    weights = storage.load_tensors(path, "frozen encoder", 2, fix, verify=False, permanent=True).get("weights", {})
    if frozen_name(weights) != path.name:
        raise InputError(f"{path}: damaged, for its weights have changed; {fix}")
    return weights


def _from_the_release(saved: Checkpoint, missing: Path) -> dict[str, Tensor]:
    """A checkpoint that came without its frozen weights names the release that has them."""
    release = str(saved["release"])
    say(f"{missing.name} is not beside the model, so its weights are taken from {release}")
    encoder = saved["spec"]["encoder"]
    released = huggingface.read_pinned(release, encoder.get("base", encoder))["weights"]
    frozen = {
        key: released.get(key.replace("encoder.base.", "encoder."), torch.zeros(0)) for key in saved["frozen_keys"]
    }
    if frozen_name(frozen) != missing.name:
        raise InputError(f"{release}: its weights are not those under this model; copy the whole run folder")
    return frozen


def _with_frozen_weights(saved: Checkpoint, folder: Path) -> Checkpoint:
    if "frozen" in saved:
        path = folder / Path(str(saved["frozen"])).name
        frozen = _from_the_release(saved, path) if saved.get("release") and not path.exists() else read_frozen(path)
        saved["weights"] |= frozen
        saved["n_frozen"] = sum(weight.numel() for weight in frozen.values())
    return saved


def _set_adapters_apart(saved: Checkpoint, merge: bool) -> None:
    weights = saved["weights"]
    adapters = saved["adapters"] = {key: weights.pop(key).float() for key in list(weights) if is_adapter(key)}
    for layer in {key.rpartition(".")[0] for key in adapters} if merge else ():
        a, b = adapters[f"{layer}.lora_a"], adapters[f"{layer}.lora_b"]
        weights[f"{layer}.weight"].addmm_(b, a)  # a mapped page is replaced by our own, and the file stays as it is


def load_weights(network: nn.Module, weights: dict[str, Tensor], mapped: bool, is_cut: bool = False) -> None:
    """`mapped` weights are not copied: the network reads them from their file. One that `is_cut` leaves some unused."""
    shapes = {key: weight.shape for key, weight in network.state_dict().items()}
    if any(shapes.get(key, weight.shape) != weight.shape for key, weight in weights.items()):
        raise InputError("the model's weights do not have the sizes that it states; copy it again, whole")
    misfits = network.load_state_dict(weights, strict=False, assign=mapped)
    missing, unused = ([key for key in keys if not key.startswith(TEACHER)] for keys in misfits)
    if missing:
        raise InputError(f"the model lacks {len(missing)} of its weights, such as {missing[0]}; copy it again, whole")
    if unused and not is_cut:
        raise InputError(f"this code would not use the model's weights {some(unused)}; use the code that wrote it")


def folder_of(name: str | Path) -> Path | None:
    """Where a checkpoint of ours lies. None for a Hugging Face name or folder."""
    path = Path(name).expanduser()
    is_run_folder = (path / "best.pt").exists() or (path / "last.pt").exists()
    if not is_run_folder and huggingface.is_release(str(name)):
        return None
    return path if path.is_dir() else path.parent


def _own_file(name: str | Path) -> Path | None:
    """The checkpoint that a name means, if it is one of ours."""
    path = Path(name).expanduser()
    if not folder_of(name):
        return None
    if (path / "last.pt").exists() and not (path / "best.pt").exists():
        say(f"{path} has no best.pt; using last.pt")
        return path / "last.pt"
    return path / "best.pt" if path.is_dir() else path


def release_under(name: str | None, frozen: str | None) -> str | None:
    """The hub's model that has the frozen weights of a run with this --init, as OWNER/NAME@COMMIT."""
    if not name or not frozen:
        return None
    if not (path := _own_file(name)):
        return huggingface.pinned(name)
    saved = read(path, _NO_MODEL, verify=False)
    return saved.get("release") if saved.get("frozen") == frozen else None


def inherited_record(name: str | None) -> DataRecord:
    """What a model that starts from this one has heard already. A released model has not heard the user's audio."""
    path = _own_file(name) if name else None
    if not path:
        return DataRecord()
    saved = read(path, _NO_MODEL)
    with interpreting_spec(path):
        return DataRecord.of(saved)


def load_checkpoint(
    name: str | Path, shorten: huggingface.Shorten | None = None, merge_lora: bool = True
) -> Checkpoint:
    """Open a checkpoint file, a run folder's best, or a Hugging Face name or folder.

    `shorten` may cut layers off the encoder's description. Their weights are then not read.
    Any LoRA matrices are moved to `adapters` and, with `merge_lora`, added to their layers' weights.
    """
    path = _own_file(name)
    if not path:
        with interpreting_spec(name):
            return huggingface.read(str(name), shorten)
    saved = read(path, _NO_MODEL)
    whole = saved["spec"]["encoder"]
    wanted = shorten(whole) if shorten else whole
    if wanted != whole:  # its head no longer fits
        saved["spec"] = {"task": "ssl", "encoder": wanted}
    saved = _with_frozen_weights(saved, path.parent)
    with interpreting_spec(path):
        _set_adapters_apart(saved, merge_lora)
    return saved


class uninitialised(torch.overrides.TorchFunctionMode):
    """Build networks without drawing the random weights that a checkpoint is about to replace."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.__name__.endswith(("uniform_", "normal_")):
            return args[0] if args else kwargs["tensor"]
        with torch.random.fork_rng(devices=[], enabled=func.__name__.startswith("rand")):
            return func(*args, **kwargs)
