"""w2v-BERT 2.0, bare or fine-tuned for CTC."""

from typing import Any

from nanoaudio.console import InputError
from nanoaudio.huggingface import keys
from nanoaudio.huggingface.releases import Release

_CONFIG = {  # our name: their name, and their default
    "dim": ("hidden_size", 1024),
    "layers": ("num_hidden_layers", 24),
    "heads": ("num_attention_heads", 16),
    "hidden": ("intermediate_size", 4096),
    "kernel": ("conv_depthwise_kernel_size", 31),
    "left": ("left_max_position_embeddings", 64),
    "right": ("right_max_position_embeddings", 8),
}
_SUPPORTED = {
    "position_embeddings_type": "relative_key",
    "hidden_act": "swish",
    "feature_projection_input_dim": 160,
    "layer_norm_eps": 1e-5,
    "use_intermediate_ffn_before_adapter": False,
    "adapter_act": "relu",
    "adapter_kernel_size": 3,
    "adapter_stride": 2,
}
_ATTENTION_KEYS = {
    "attention.q.": "self_attn.linear_q.",
    "attention.k.": "self_attn.linear_k.",
    "attention.v.": "self_attn.linear_v.",
    "attention.out.": "self_attn.linear_out.",
    "attention_norm.": "self_attn_layer_norm.",
}
_BLOCK_KEYS = _ATTENTION_KEYS | {
    "attention.distances.": "self_attn.distance_embedding.",
    "before_norm.": "ffn1_layer_norm.",
    "before.0.": "ffn1.intermediate_dense.",
    "before.2.": "ffn1.output_dense.",
    "convolution_norm.": "conv_module.layer_norm.",
    "expand.": "conv_module.pointwise_conv1.",
    "depthwise.": "conv_module.depthwise_conv.",
    "depthwise_norm.": "conv_module.depthwise_layer_norm.",
    "project.": "conv_module.pointwise_conv2.",
    "after_norm.": "ffn2_layer_norm.",
    "after.0.": "ffn2.intermediate_dense.",
    "after.2.": "ffn2.output_dense.",
    "final_norm.": "final_layer_norm.",
}
_ADAPTER_KEYS = _ATTENTION_KEYS | {
    "shortcut_norm.": "residual_layer_norm.",
    "shortcut_conv.": "residual_conv.",
    "attention_conv.": "self_attn_conv.",
    "mlp_norm.": "ffn_layer_norm.",
    "mlp.0.": "ffn.intermediate_dense.",
    "mlp.2.": "ffn.output_dense.",
}
_KEYS = {
    "encoder.feature_norm.": "feature_projection.layer_norm.",
    "encoder.project.": "feature_projection.projection.",
    **keys.nested("encoder.blocks.#.", "encoder.layers.#.", _BLOCK_KEYS),
    **keys.nested("encoder.adapters.#.", "adapter.layers.#.", _ADAPTER_KEYS),
    "head.": "lm_head.",
}


def describe(release: Release) -> dict[str, Any]:
    release.require(_SUPPORTED)
    encoder = {"kind": "w2v-bert", **release.settings(_CONFIG)}
    if release.config.get("add_adapter"):
        if (release.config.get("output_hidden_size") or encoder["dim"]) != encoder["dim"]:
            raise InputError(f"{release.name}: its adapter changes the width, which is not supported; choose another")
        encoder["adapters"] = release.config.get("num_adapter_layers", 1)
    return encoder


def convert(release: Release, encoder: dict[str, Any]) -> dict[str, Any]:
    theirs = {}
    for key, tensor in release.weights().items():
        is_pointwise = ".pointwise_conv" in key  # here a linear layer
        theirs[key.removeprefix("wav2vec2_bert.")] = tensor[..., 0] if is_pointwise else tensor
    return {"spec": {"task": "ssl", "encoder": encoder}, "weights": keys.to_ours(theirs, _KEYS, encoder["layers"])}
