"""Rename weights. A table maps the start of a key to another, and in both # stands for a layer's number."""

import re

import torch

from nanoaudio.huggingface.releases import Weights

_QKV = "qkv"


def rename(weights: Weights, table: dict[str, str]) -> Weights:
    """Weights that the table does not name are left out."""
    renamed = {}
    for old, new in table.items():
        pattern = re.compile(re.escape(old).replace(r"\#", r"(\d+)"))
        for key, tensor in weights.items():
            match = pattern.match(key)
            if match:
                start = new.replace("#", "".join(match.groups()))
                renamed[start + key[match.end() :]] = tensor
    return renamed


def to_ours(theirs: Weights, ours_to_theirs: dict[str, str], n_layers: int) -> Weights:
    """In fp32, without the blocks from `n_layers` on, and with one matrix for queries, keys and values."""
    weights = {}
    for key, tensor in rename(theirs, {new: old for old, new in ours_to_theirs.items()}).items():
        block = re.match(r"encoder\.blocks\.(\d+)", key)
        if not block or int(block[1]) < n_layers:
            weights[key] = tensor.float()
    for key in [key for key in weights if ".attention.q." in key]:
        query = weights[key]
        no_bias = torch.zeros_like(query) if key.endswith(".bias") else None  # Whisper's keys have none
        parts = [weights.pop(key.replace(".q.", f".{part}."), no_bias) for part in _QKV]
        if all(part is not None for part in parts):
            weights[key.replace(".q.", ".qkv.")] = torch.cat(parts)  # type: ignore[arg-type]
    return weights


def to_theirs(ours: Weights, ours_to_theirs: dict[str, str]) -> Weights:
    weights = dict(ours)
    for key in [key for key in weights if ".attention.qkv." in key]:
        for part, tensor in zip(_QKV, weights.pop(key).chunk(3), strict=True):
            weights[key.replace(".qkv.", f".{part}.")] = tensor
    return rename(weights, ours_to_theirs)


def nested(ours: str, theirs: str, table: dict[str, str]) -> dict[str, str]:
    """A table for keys that lie under these two prefixes."""
    return {ours + our_key: theirs + their_key for our_key, their_key in table.items()}
