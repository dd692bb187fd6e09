"""Convert wav2vec 2.0, HuBERT and WavLM models between Hugging Face's format and ours."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanoaudio.alphabet import normalise
from nanoaudio.console import InputError

_FAMILIES = {"wav2vec2": "Wav2Vec2", "hubert": "Hubert", "wavlm": "WavLM"}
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
_WAVLM = {"buckets": ("num_buckets", 320), "max_distance": ("max_bucket_distance", 800)}
_QUANTISER = {
    "groups": ("num_codevector_groups", 2),
    "codes": ("num_codevectors_per_group", 320),
    "code_dim": ("codevector_dim", 256),
    "final_dim": ("proj_codevector_dim", 256),
}
_SUPPORTED = {
    "hidden_act": "gelu", "feat_extract_activation": "gelu",
    "add_adapter": False, "adapter_attn_dim": None, "conv_pos_batch_norm": False,
}  # fmt: skip
_ENCODER_KEYS = {  # the start of our key, and of theirs; # is a layer's number
    "front.convs.#.": "feature_extractor.conv_layers.#.conv.",
    "front.norms.#.": "feature_extractor.conv_layers.#.layer_norm.",
    "feature_norm.": "feature_projection.layer_norm.",
    "project.": "feature_projection.projection.",
    "mask_vector": "masked_spec_embed",
    "positions.conv.": "encoder.pos_conv_embed.conv.",
    "bias.": "encoder.layers.0.attention.rel_attn_embed.",
    "blocks.#.attention.out.": "encoder.layers.#.attention.out_proj.",
    **{f"blocks.#.attention.{part}.": f"encoder.layers.#.attention.{part}_proj." for part in "qkv"},
    "blocks.#.gate.": "encoder.layers.#.attention.gru_rel_pos_linear.",
    "blocks.#.gate_scale": "encoder.layers.#.attention.gru_rel_pos_const",
    "blocks.#.attention_norm.": "encoder.layers.#.layer_norm.",
    "blocks.#.mlp.0.": "encoder.layers.#.feed_forward.intermediate_dense.",
    "blocks.#.mlp.2.": "encoder.layers.#.feed_forward.output_dense.",
    "blocks.#.mlp_norm.": "encoder.layers.#.final_layer_norm.",
}
_HEAD_KEYS = {
    "head.": "lm_head.",
    "codebook": "quantizer.codevectors",
    "choose.": "quantizer.weight_proj.",
    "project_codes.": "project_q.",
    "project_context.": "project_hid.",
}


def _names(encoder: dict[str, Any], prefix: str) -> dict[str, str]:
    keys = _ENCODER_KEYS | {"final_norm." if encoder.get("pre_norm") else "first_norm.": "encoder.layer_norm."}
    return {f"encoder.{ours}": prefix + theirs for ours, theirs in keys.items()} | _HEAD_KEYS


def _rename(weights: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    renamed = {}
    for old, new in names.items():
        pattern = re.compile(re.escape(old).replace(r"\#", r"(\d+)"))
        for key, tensor in weights.items():
            if match := pattern.match(key):
                renamed[new.replace("#", "".join(match.groups())) + key[match.end() :]] = tensor
    return renamed


def is_hub_name(name: str) -> bool:
    """Whether a name that is no path could be owner/model, and not a mistyped run folder."""
    owner = name.split("/")[0]
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.pt)", name)) and owner != "runs" and not Path(owner).is_dir()


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        for weights in "model*.safetensors", "pytorch_model*.bin":
            folder = Path(snapshot_download(name, allow_patterns=["*.json", weights]))
            if any(folder.glob(weights)):
                break
    except Exception as error:
        cause = f"no such file or folder, and Hugging Face did not supply it ({type(error).__name__})"
        raise InputError(f"{name}: {cause}; check the name, the network and your login") from error
    return folder


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: not a JSON object ({error}); download it again") from error


def _read_weights(folder: Path) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    for name in "model.safetensors", "pytorch_model.bin":
        shards = sorted(set(_read_json(folder / f"{name}.index.json").get("weight_map", {}).values()))
        weights: dict[str, Tensor] = {}
        for file in [folder / name] if (folder / name).exists() else [folder / Path(shard).name for shard in shards]:
            try:
                weights |= load_file(file) if name[0] == "m" else torch.load(file, "cpu", weights_only=True)
            except Exception as error:  # a damaged file can fail in any way
                raise InputError(f"{file}: missing, damaged, or not plain weights; download it again") from error
        if weights:
            return weights
    raise InputError(f"{folder}: no model.safetensors or pytorch_model.bin; download the weights too")


def _read_vocab(folder: Path, config: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    """Put the blank first, drop <s> and its like, and lower-case an alphabet that has only capitals."""
    tokens, blank = _read_json(folder / "vocab.json"), config.get("pad_token_id", 0)
    delimiter = _read_json(folder / "tokenizer_config.json").get("word_delimiter_token", "|")
    delimiter = delimiter["content"] if isinstance(delimiter, dict) else delimiter
    rows = {"": blank} | {
        " " if token == delimiter else token.replace("▁", " "): row
        for token, row in sorted(tokens.items(), key=lambda pair: pair[1])
        if row != blank and row < len(weights["head.bias"]) and not re.fullmatch(r"<.+>|\[.+\]", token)
    }
    for key in "head.weight", "head.bias":
        weights[key] = weights[key][list(rows.values())]
    letters = "".join(rows)
    mixed = letters != letters.lower() and not letters.isupper()
    symbols = [symbol if mixed else symbol.replace("İ", "i").lower() for symbol in rows]
    punctuated = any(not normalise(f"a{symbol}a")[1:-1].strip() for symbol in symbols if symbol.strip(" -"))
    return {"symbols": symbols, "rules": {"keep_case": mixed, "keep_punctuation": punctuated}, "sentencepiece": ""}


def read(name: str) -> dict[str, Any]:
    """A Hugging Face name or folder, in the form of one of our checkpoints."""
    folder = Path(name) if Path(name).is_dir() else _download(name)
    config = _read_json(folder / "config.json")
    if (family := config.get("model_type")) not in _FAMILIES:
        raise InputError(f"{name}: a {family} model; choose one of the kinds {', '.join(_FAMILIES)}")
    for key, supported in _SUPPORTED.items():
        if (config.get(key) or supported) != supported:
            raise InputError(f"{name}: {key}={config[key]} is not supported; choose a model without it")
    table = _CONFIG | (_WAVLM if family == "wavlm" else {})
    encoder = {"kind": "wav2vec2", "family": family} | {ours: config.get(*theirs) for ours, theirs in table.items()}
    processor = _read_json(folder / "processor_config.json").get("feature_extractor", {})
    processor = processor or _read_json(folder / "preprocessor_config.json")
    if processor.get("sampling_rate", 16_000) != 16_000:
        raise InputError(f"{name}: made for {processor['sampling_rate']} Hz audio; choose a 16 kHz model")
    encoder["standardise"] = processor.get("do_normalize", True)
    theirs = {}
    for key, tensor in _read_weights(folder).items():
        key = key.replace("weight_g", "parametrizations.weight.original0").removeprefix(f"{family}.")
        theirs[key.replace("weight_v", "parametrizations.weight.original1")] = tensor.float()
    weights = _rename(theirs, {new: old for old, new in _names(encoder, "").items()})
    for key in [key for key in weights if ".attention.q." in key]:
        weights[key.replace(".q.", ".qkv.")] = torch.cat([weights.pop(key.replace(".q.", f".{x}.")) for x in "qkv"])
    new = [] if "encoder.mask_vector" in weights else ["the mask vector"]
    weights.setdefault("encoder.mask_vector", torch.zeros(config.get(*_CONFIG["dim"])))
    spec: dict[str, Any] = {"task": "ssl", "encoder": encoder}
    if "head.weight" in weights and (folder / "vocab.json").exists():
        spec |= {"task": "ctc", "vocab": _read_vocab(folder, config, weights)}
    elif "codebook" in weights:
        spec |= {"objective": "wav2vec2", "quantiser": {ours: config.get(*key) for ours, key in _QUANTISER.items()}}
    return {"spec": spec, "weights": weights, "clip_seconds": 16.0, "new": new}


def write(saved: dict[str, Any], folder: Path) -> list[str]:
    """Write a wav2vec 2.0-family checkpoint as a folder that transformers loads. Returns the files' names."""
    from safetensors.torch import save_file

    spec, weights, encoder = saved["spec"], dict(saved["weights"]), saved["spec"]["encoder"]
    family = encoder.get("family", "wav2vec2")
    table = _CONFIG | (_WAVLM if family == "wavlm" else {})
    config = {"model_type": family} | {key: encoder.get(ours, default) for ours, (key, default) in table.items()}
    files: dict[str, Any] = {"config.json": config}
    files["preprocessor_config.json"] = {
        "feature_extractor_type": "Wav2Vec2FeatureExtractor", "feature_size": 1, "sampling_rate": 16_000,
        "padding_value": 0.0, "do_normalize": encoder.get("standardise", True),
        "return_attention_mask": config["feat_extract_norm"] == "layer",
    }  # fmt: skip
    if spec["task"] == "ctc":
        symbols, head = spec["vocab"]["symbols"], "ForCTC"
        delimiter = "▁" if "|" in symbols else "|"
        tokens = ["<pad>", *(delimiter if symbol == " " else symbol for symbol in symbols[1:])]
        config |= {"vocab_size": len(tokens), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
        files["vocab.json"] = {token: row for row, token in enumerate(tokens)}
        files["tokenizer_config.json"] = {
            "tokenizer_class": "Wav2Vec2CTCTokenizer", "word_delimiter_token": delimiter, "pad_token": "<pad>",
            "unk_token": "<unk>", "bos_token": None, "eos_token": None, "clean_up_tokenization_spaces": False,
        }  # fmt: skip
    elif "quantiser" in spec and family == "wav2vec2":
        head = "ForPreTraining"
        config |= {key: spec["quantiser"][ours] for ours, (key, _) in _QUANTISER.items()}
    else:
        head, weights = "Model", {key: tensor for key, tensor in weights.items() if key.startswith("encoder.")}
    config["architectures"] = [_FAMILIES[family] + head]
    for key in [key for key in weights if ".attention.qkv." in key]:
        weights |= {key.replace("qkv", x): part for x, part in zip("qkv", weights.pop(key).chunk(3), strict=True)}
    theirs = _rename(weights, _names(encoder, "" if head == "Model" else f"{family}."))
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.clone() for key, tensor in theirs.items()}, folder / "model.safetensors", {"format": "pt"})
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    return ["model.safetensors", *files]
