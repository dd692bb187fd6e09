"""Build any network from a checkpoint's spec."""

from typing import Any

from torch import nn

from nanoaudio import models, pretrain_ssl, train_caption, train_diffusion
from nanoaudio.alphabet import Vocab
from nanoaudio.checkpoints import load_weights, uninitialised
from nanoaudio.console import InputError


def build_model(spec: dict[str, Any]) -> nn.Module:
    """The network that `spec` describes, with fresh weights."""
    encoder: Any = models.build_encoder(spec["encoder"])
    match spec["task"], spec.get("objective"):
        case "ctc", _:
            return models.CTC(encoder, Vocab(**spec["vocab"]))
        case "diffusion", _:
            return train_diffusion.Diffusion(encoder, Vocab(**spec["vocab"]), spec["options"])
        case "caption", _:
            return train_caption.Captioner(encoder, spec["words"], spec["options"])
        case "ssl", "wav2vec2":
            return pretrain_ssl.Contrastive(encoder, **spec["quantiser"])
        case "ssl", "bestrq":
            return pretrain_ssl.BestRq(encoder, **spec["sizes"])
    raise InputError(f"a model for the task {spec['task']!r} is unknown; upgrade nanoaudio, or add it to {__name__}")


def restore_model(saved: dict[str, Any]) -> Any:
    """The network of a checkpoint, with its weights, on the CPU and ready to be applied."""
    with uninitialised():
        network: Any = build_model(saved["spec"])
    load_weights(network, saved["weights"], network.encoder.stays_mapped)
    return network.eval().requires_grad_(False)
