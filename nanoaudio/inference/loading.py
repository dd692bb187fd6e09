"""Build any network again from its checkpoint."""

from typing import Any

from nanoaudio import models, pretrain_ssl, train_caption, train_diffusion  # noqa: F401  (they define networks)
from nanoaudio.checkpoints import load_weights, uninitialised
from nanoaudio.console import InputError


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
