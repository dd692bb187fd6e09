"""Whisper's encoder. Its decoder is not read."""

from typing import Any

from nanoaudio.huggingface import keys
from nanoaudio.huggingface.releases import Release

_CONFIG = {  # our name: their name, and their default
    "dim": ("d_model", 384),
    "layers": ("encoder_layers", 4),
    "heads": ("encoder_attention_heads", 6),
    "hidden": ("encoder_ffn_dim", 1536),
    "n_mels": ("num_mel_bins", 80),
    "n_positions": ("max_source_positions", 1500),
}
_BLOCK_KEYS = {
    "attention.q.": "self_attn.q_proj.",
    "attention.k.": "self_attn.k_proj.",
    "attention.v.": "self_attn.v_proj.",
    "attention.out.": "self_attn.out_proj.",
    "attention_norm.": "self_attn_layer_norm.",
    "mlp.0.": "fc1.",
    "mlp.2.": "fc2.",
    "mlp_norm.": "final_layer_norm.",
}
_KEYS = {
    "convs.0.": "conv1.",
    "convs.1.": "conv2.",
    "positions.": "embed_positions.",
    "final_norm.": "layer_norm.",
    **keys.nested("blocks.#.", "layers.#.", _BLOCK_KEYS),
}


def describe(release: Release) -> dict[str, Any]:
    release.require({"activation_function": "gelu"})
    return {"kind": "whisper", **release.settings(_CONFIG)}


def convert(release: Release, encoder: dict[str, Any]) -> dict[str, Any]:
    theirs = {key.removeprefix("model."): tensor for key, tensor in release.weights().items()}
    weights = keys.to_ours(theirs, keys.nested("encoder.", "encoder.", _KEYS), encoder["layers"])
    return {"spec": {"task": "ssl", "encoder": encoder}, "weights": weights}
