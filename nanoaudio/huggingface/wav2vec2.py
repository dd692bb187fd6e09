"""wav2vec 2.0 with XLS-R and MMS, HuBERT, and WavLM. These can be written back, too."""

import json
from pathlib import Path
from typing import Any

import torch

from nanoaudio import SAMPLE_RATE
from nanoaudio.huggingface import keys
from nanoaudio.huggingface.releases import Release

_CLASS_NAMES = {"wav2vec2": "Wav2Vec2", "hubert": "Hubert", "wavlm": "WavLM"}
_CONFIG = {  # our name: their name, and their default
    "dim": ("hidden_size", 768),
    "layers": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "hidden": ("intermediate_size", 3072),
    "conv_dims": ("conv_dim", [512] * 7),
    "conv_kernels": ("conv_kernel", [10, 3, 3, 3, 3, 2, 2]),
    "conv_strides": ("conv_stride", [5, 2, 2, 2, 2, 2, 2]),
    "conv_bias": ("conv_bias", False),
    "conv_norm": ("feat_extract_norm", "group"),
    "pre_norm": ("do_stable_layer_norm", False),
    "feature_norm": ("feat_proj_layer_norm", True),
    "position_kernel": ("num_conv_pos_embeddings", 128),
    "position_groups": ("num_conv_pos_embedding_groups", 16),
    "eps": ("layer_norm_eps", 1e-5),
}
_WAVLM_CONFIG = {"buckets": ("num_buckets", 320), "max_distance": ("max_bucket_distance", 800)}
_QUANTISER_CONFIG = {
    "groups": ("num_codevector_groups", 2),
    "codes": ("num_codevectors_per_group", 320),
    "code_dim": ("codevector_dim", 256),
    "final_dim": ("proj_codevector_dim", 256),
}
_SUPPORTED = {
    "hidden_act": "gelu",
    "feat_extract_activation": "gelu",
    "add_adapter": False,
    "conv_pos_batch_norm": False,
}
_BLOCK_KEYS = {
    "attention.q.": "attention.q_proj.",
    "attention.k.": "attention.k_proj.",
    "attention.v.": "attention.v_proj.",
    "attention.out.": "attention.out_proj.",
    "gate.": "attention.gru_rel_pos_linear.",
    "gate_scale": "attention.gru_rel_pos_const",
    "attention_norm.": "layer_norm.",
    "mlp.0.": "feed_forward.intermediate_dense.",
    "mlp.2.": "feed_forward.output_dense.",
    "mlp_norm.": "final_layer_norm.",
    "adapter_norm.": "adapter_layer.norm.",
    "adapter.0.": "adapter_layer.linear_1.",
    "adapter.2.": "adapter_layer.linear_2.",
}
_ENCODER_KEYS = {
    "front.convs.#.": "feature_extractor.conv_layers.#.conv.",
    "front.norms.#.": "feature_extractor.conv_layers.#.layer_norm.",
    "feature_norm.": "feature_projection.layer_norm.",
    "project.": "feature_projection.projection.",
    "mask_vector": "masked_spec_embed",
    "positions.conv.": "encoder.pos_conv_embed.conv.",
    "bias.": "encoder.layers.0.attention.rel_attn_embed.",
    **keys.nested("blocks.#.", "encoder.layers.#.", _BLOCK_KEYS),
}
_HEAD_KEYS = {
    "head.": "lm_head.",
    "codebook": "quantizer.codevectors",
    "choose.": "quantizer.weight_proj.",
    "project_codes.": "project_q.",
    "project_context.": "project_hid.",
}
_OLD_WEIGHT_NORM = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}


def _config_table(family: str) -> dict[str, tuple[str, Any]]:
    return _CONFIG | _WAVLM_CONFIG if family == "wavlm" else _CONFIG


def _key_table(encoder: dict[str, Any], prefix: str) -> dict[str, str]:
    outer_norm = "final_norm." if encoder.get("pre_norm") else "first_norm."
    table = _ENCODER_KEYS | {outer_norm: "encoder.layer_norm."}
    return keys.nested("encoder.", prefix, table) | _HEAD_KEYS


# ---- Reading


def describe(release: Release) -> dict[str, Any]:
    release.require(_SUPPORTED)
    family = release.config["model_type"]
    encoder = {"kind": "wav2vec2", "family": family, **release.settings(_config_table(family))}
    encoder["standardise"] = release.processor.get("do_normalize", True)
    if release.config.get("adapter_attn_dim") and encoder["pre_norm"]:
        encoder["adapter_dim"] = release.config["adapter_attn_dim"]
    return encoder


def convert(release: Release, encoder: dict[str, Any]) -> dict[str, Any]:
    of_language = release.language_weights() if release.language and "adapter_dim" in encoder else {}
    theirs = {}
    for key, tensor in (release.weights() | of_language).items():
        for old, new in _OLD_WEIGHT_NORM.items():
            key = key.replace(old, new)
        theirs[key.removeprefix(f"{encoder['family']}.")] = tensor
    weights = keys.to_ours(theirs, _key_table(encoder, ""), encoder["layers"])
    new_parts = []
    if "encoder.mask_vector" not in weights:
        weights["encoder.mask_vector"] = torch.zeros(encoder["dim"])
        new_parts.append("the mask vector")
    spec = {"task": "ssl", "encoder": encoder}
    if "codebook" in weights:
        spec |= {"objective": "wav2vec2", "quantiser": release.settings(_QUANTISER_CONFIG)}
    return {"spec": spec, "weights": weights, "new": new_parts}


# ---- Writing


def _feature_extractor(encoder: dict[str, Any]) -> dict[str, Any]:
    return {
        "feature_extractor_type": "Wav2Vec2FeatureExtractor",
        "feature_size": 1,
        "sampling_rate": SAMPLE_RATE,
        "padding_value": 0.0,
        "do_normalize": encoder.get("standardise", True),
        "return_attention_mask": encoder.get("conv_norm") == "layer",
    }


def _tokenizer_files(symbols: list[str]) -> dict[str, Any]:
    delimiter = "▁" if "|" in symbols else "|"
    tokens = ["<pad>", *(delimiter if symbol == " " else symbol for symbol in symbols[1:])]
    settings = {
        "tokenizer_class": "Wav2Vec2CTCTokenizer",
        "word_delimiter_token": delimiter,
        "pad_token": "<pad>",
        "unk_token": "<unk>",
        "bos_token": None,
        "eos_token": None,
        "clean_up_tokenization_spaces": False,
    }
    return {"vocab.json": {token: row for row, token in enumerate(tokens)}, "tokenizer_config.json": settings}


def write(saved: dict[str, Any], folder: Path) -> list[str]:
    """Write a checkpoint of this family into a scratch folder, for transformers. Returns the files' names."""
    from safetensors.torch import save_file

    spec, weights = saved["spec"], saved["weights"]
    encoder = spec["encoder"]
    family = encoder.get("family", "wav2vec2")
    config = {"model_type": family, "adapter_attn_dim": encoder.get("adapter_dim")}
    for ours, (theirs, default) in _config_table(family).items():
        config[theirs] = encoder.get(ours, default)
    files = {"config.json": config, "preprocessor_config.json": _feature_extractor(encoder)}

    prefix = f"{family}."
    if spec["task"] == "ctc":
        head = "ForCTC"
        files |= _tokenizer_files(spec["vocab"]["symbols"])
        config.update(vocab_size=len(spec["vocab"]["symbols"]), pad_token_id=0, bos_token_id=None, eos_token_id=None)
    elif "quantiser" in spec and family == "wav2vec2":
        head = "ForPreTraining"
        config.update({theirs: spec["quantiser"][ours] for ours, (theirs, _) in _QUANTISER_CONFIG.items()})
    else:
        head = "Model"
        prefix = ""
        weights = {key: tensor for key, tensor in weights.items() if key.startswith("encoder.")}
    config["architectures"] = [_CLASS_NAMES[family] + head]

    tensors = {key: tensor.clone() for key, tensor in keys.to_theirs(weights, _key_table(encoder, prefix)).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    return ["model.safetensors", *files]
