"""Bring a checkpoint that an earlier release wrote to today's form."""

import re
from dataclasses import asdict
from typing import Any

from nanoaudio.alphabet import Vocab

# Version 0.2 and before named only the task, and the objective.
_NETWORKS = dict(ctc="CTC", diffusion="Diffusion", caption="Captioner", wav2vec2="Contrastive", bestrq="BestRq")
_BEST_BY = dict(ctc="cer", diffusion="cer", caption="rouge_l")  # before there was a choice
# Format 1 numbered a block's norms.
_CONFORMER_NORMS = ["before", "convolution", "depthwise", "attention", "after", "final"]
_DENOISER_NORMS = ["attention", "mlp"]


def _name_norms(key: str) -> str:
    numbered = re.fullmatch(r"(encoder\.blocks|layers)(\.\d+\.)norms\.(\d)(\..+)", key)
    if not numbered:
        return key
    stack, layer, number, rest = numbered.groups()
    names = _DENOISER_NORMS if stack == "layers" else _CONFORMER_NORMS
    return f"{stack}{layer}{names[int(number)]}_norm{rest}"


def _from_format_1(saved: dict[str, Any]) -> None:
    saved["weights"] = {_name_norms(key): weight for key, weight in saved["weights"].items()}
    if "state" not in saved:
        return
    for name in "skipped", "streak":  # they were tensors
        saved["state"][name] = int(saved["state"][name])
    settings = saved["settings"]
    settings["device_type"] = "cpu" if settings["precision"] == "fp32" else "cuda"
    settings["cache_precision"] = "fp32"
    if saved["spec"]["task"] == "diffusion":
        settings["draft"] = False


def upgrade(saved: dict[str, Any]) -> None:
    """In place."""
    spec = saved["spec"]
    if "network" not in spec:
        spec["network"] = _NETWORKS[spec.get("objective", spec["task"])]
    if "vocab" in spec:  # fields that it lacks get their defaults
        spec["vocab"] = asdict(Vocab(**spec["vocab"]))
    if "settings" in saved and spec["task"] == "ctc" and "passage_seconds" not in saved["settings"]:
        saved["settings"] |= dict(passage_seconds=0.0, nonspeech_seconds=0.0, shuffle=0.0, distort=0.0)
        if spec["encoder"]["kind"] == "probe":
            saved["settings"] |= {"head": "conformer", "layers": ",".join(map(str, spec["encoder"]["taps"]))}
    if "settings" in saved:
        saved["settings"].setdefault("best_by", _BEST_BY.get(spec["task"]))
    if saved["version"] == 1:
        _from_format_1(saved)
