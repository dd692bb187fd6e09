"""Run an encoder's large linear layers in 8-bit integers, on a CPU, as far as that gives what floats give.

Each layer's input is measured on some seconds of synthetic speech, which calibration.npz holds. On other seconds, each
layer and then the whole encoder are checked against floats, and whatever fails stays in floats. The result is cached.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanoaudio import cache_folder, checkpoints, storage
from nanoaudio.console import InputError
from nanoaudio.nn import hardware, int8_product
from nanoaudio.nn.int8_product import Channels, Product, ProductWithGradient, Quantised, is_available
from nanoaudio.nn.layers import ToleratesBf16

LAYER_TOLERANCE = 0.05  # errors are shares of the spread of what they spoil
ENCODER_TOLERANCE = 0.15
CACHED_FROM_WEIGHTS = 2e7  # fewer are quicker to quantise again
_NARROWEST = 256  # smaller matrices gain little, and the first of an encoder is the most easily harmed

Layers = dict[str, nn.Linear]


def _encode(encoder: nn.Module, part: str) -> Tensor:
    """The encoder's frames for the "measured" or the "checked" speech."""
    with np.load(Path(__file__).with_name("calibration.npz")) as speech:
        audio = torch.from_numpy(speech[part])
    frames, _ = encoder(audio[None], torch.tensor([len(audio)]))
    return frames[0]


@contextmanager
def _watching(layers: Layers, watch: Callable[[str, Tensor, Tensor], None]) -> Iterator[None]:
    """`watch` is shown the name, the input and the output of each layer that runs."""
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(lambda _, x, y, name=name: watch(name, x[0], y)))
        yield


def _error(rough: Tensor, exact: Tensor) -> float:
    rough, exact = rough.flatten(0, -2), exact.flatten(0, -2)
    spread = (exact - exact.mean(0)).norm()
    return float((rough - exact).norm() / (spread + 1e-9))


def _prepare(encoder: nn.Module, layers: Layers) -> dict[str, Quantised]:
    """The layers that pass the checks. The encoder is left as it was."""
    quantised: dict[str, Quantised] = {}
    products: dict[str, Product] = {}
    errors: dict[str, float] = {}

    def measure(name: str, x: Tensor, _: Tensor) -> None:
        layer, channels = layers[name], Channels.of(x.flatten(0, -2))
        quantised[name] = Quantised.of(layer.weight, layer.bias, channels, int8_product.top_level())

    def check(name: str, x: Tensor, y: Tensor) -> None:
        products[name] = Product(quantised[name])
        errors[name] = _error(products[name](x), y)

    with _watching(layers, measure):
        _encode(encoder, "measured")
    with _watching(layers, check):
        exact = _encode(encoder, "checked")

    sound = sorted((name for name in errors if errors[name] < LAYER_TOLERANCE), key=errors.__getitem__)
    while sound:
        for name in sound:
            encoder.set_submodule(name, products[name])
        error = _error(_encode(encoder, "checked"), exact)
        for name in sound:
            encoder.set_submodule(name, layers[name])
        if error < ENCODER_TOLERANCE:
            break
        sound = sound[: len(sound) * 3 // 4]
    return {name: quantised[name] for name in sound}


def _prepare_once(encoder: nn.Module, layers: Layers) -> dict[str, Quantised]:
    if sum(layer.weight.numel() for layer in layers.values()) < CACHED_FROM_WEIGHTS:
        return _prepare(encoder, layers)
    code = Path(__file__).read_bytes() + Path(int8_product.__file__).read_bytes()
    weights = checkpoints.digest({key: w for key, w in encoder.state_dict().items() if not checkpoints.is_adapter(key)})
    name = hashlib.sha1(f"{weights} {int8_product.top_level()}".encode() + code).hexdigest()[:16]
    path = cache_folder.root() / "int8" / f"{name}.pt"
    with suppress(InputError, OSError):  # it is missing or damaged
        saved = storage.load_tensors(path, "int8 encoder", 1, "", permanent=True)["layers"]
        cache_folder.note_use(path)
        return {name: Quantised(*parts) for name, parts in saved.items()}
    quantised = _prepare(encoder, layers)
    with suppress(InputError, OSError):  # that only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        plain = {name: list(parts) for name, parts in quantised.items()}
        storage.save_tensors(path, "int8 encoder", 1, {"layers": plain})
    cache_folder.trim(in_use=[path])
    hardware.give_memory_back()  # what the checks took
    return quantised


@torch.no_grad()
def quantise(encoder: Any) -> tuple[int, int]:
    """Change an encoder in place, so that those layers can neither learn nor be saved.

    Returns how many of its large layers changed, and how many there are.
    """
    if not is_available():
        raise InputError("--precision int8 needs kernels that this build of torch lacks; leave it out")
    linear = {name: layer for name, layer in encoder.named_modules() if isinstance(layer, nn.Linear)}
    layers = {name: layer for name, layer in linear.items() if min(layer.weight.shape) >= _NARROWEST}
    if encoder.has_lora:
        layers = {name: layer for name, layer in layers.items() if name.endswith(".frozen")}
    quantised = _prepare_once(encoder, layers) if layers else {}
    pack = ProductWithGradient if encoder.has_lora else Product
    products = list(hardware.side_by_side(pack, quantised.values(), torch.device("cpu")))
    for name, product in zip(quantised, products, strict=True):
        encoder.set_submodule(name, product)
    for floats in encoder.state_dict(keep_vars=True).values():
        floats.data = floats.data.clone()  # or these few would keep the whole of their file mapped
    for part in encoder.modules():
        if isinstance(part, ToleratesBf16):
            part.in_bf16 = bool(layers) and hardware.cpu_has_bf16()
    return len(quantised), len(layers)
