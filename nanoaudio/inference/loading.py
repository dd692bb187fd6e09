"""Build any network again from its checkpoint. The training scripts are imported for the networks that they define."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from nanoaudio import checkpoints, models, pretrain_ssl, train_caption, train_ctc, train_diffusion  # noqa: F401
from nanoaudio.checkpoints import load_weights, uninitialised
from nanoaudio.console import InputError
from nanoaudio.nn import hardware, precisions

_BASES: WeakValueDictionary[str, models.Encoder] = WeakValueDictionary()  # frozen encoders that are on a GPU


def restore_model(saved: dict[str, Any]) -> Any:
    """The network of a checkpoint, with its weights, on the CPU and ready to be applied."""
    spec = saved["spec"]
    name = spec.get("network", "CTC")  # as in any release that writes text
    if name not in models.NETWORKS:
        raise InputError(f"the model's class, {name}, is unknown; in infer.py, import the script that defines it")
    with uninitialised():
        network = models.NETWORKS[name].from_spec(models.build_encoder(spec["encoder"]), spec)
    load_weights(network, saved["weights"], network.encoder.stays_mapped)
    return network.eval().requires_grad_(False)


def _share_the_base(encoder: models.Encoder, saved: dict[str, Any], place: torch.device) -> None:
    """Heads on the same frozen weights need only one copy of them on a GPU."""
    if isinstance(encoder, models.Head) and "frozen" in saved and not saved["adapters"]:
        encoder.base = _BASES.setdefault(f"{saved['frozen']} {encoder.base.config} {place}", encoder.base)


def load_as(
    kind: Callable[..., Any],
    model: str | Path,
    device: str,
    batch_seconds: float | None = None,
    precision: str = "auto",
) -> Any:
    """Open a model that writes text, ready on its device. `kind` takes the arguments of Model, and makes one."""
    place = precisions.choose_device(device, precision)
    saved = checkpoints.load_checkpoint(model)
    if "why_no_text" in saved:
        raise InputError(saved["why_no_text"])
    if saved["spec"]["task"] == "ssl":
        command = f"python train_ctc.py --init {shlex.quote(str(model))}"
        to_align = "To --align with no model of your own, give facebook/wav2vec2-base-960h"
        raise InputError(f"{model} is an encoder, and writes no text. {to_align}; otherwise fine-tune it: {command}")
    with checkpoints.interpreting_spec(model):
        network = restore_model(saved)
    del saved["weights"]  # so that converting the network frees them
    if device == "auto":
        place = hardware.roomy(place, network)
    if place.type != "cpu":
        _share_the_base(network.encoder, saved, place)
    precision = precisions.prepare(network, place, precision)
    with checkpoints.interpreting_spec(model):
        return kind(str(model), network, saved, place, precision, batch_seconds)
