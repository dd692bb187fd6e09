"""Convert models between Hugging Face's format and our checkpoints'.

Each foreign model has a file here, with `describe` for its config and `convert` for its weights.
"""

import re
from collections.abc import Callable
from typing import Any

from nanoaudio import SAMPLE_RATE
from nanoaudio.console import InputError
from nanoaudio.huggingface import vocabulary, w2v_bert, wav2vec2, whisper
from nanoaudio.huggingface.releases import Release, is_release
from nanoaudio.huggingface.wav2vec2 import write

Shorten = Callable[[dict[str, Any]], dict[str, Any]]  # from an encoder's description to that of the part wanted
_MODELS: dict[str, Any] = {
    "wav2vec2-bert": w2v_bert,
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "hubert": wav2vec2,
    "wavlm": wav2vec2,
}
_USUAL_CLIP_SECONDS = 16.0


def read(name: str, shorten: Shorten | None = None) -> dict[str, Any]:
    """A Hugging Face name or folder, in the form of one of our checkpoints. `new` lists the parts that it lacks."""
    release = Release(name)
    model_type = release.config.get("model_type")
    if model_type not in list(_MODELS):
        raise InputError(f"{name}: a {model_type} model; choose one of the kinds {', '.join(_MODELS)}")
    rate = release.processor.get("sampling_rate", SAMPLE_RATE)
    if rate != SAMPLE_RATE:
        raise InputError(f"{name}: made for {rate} Hz audio; choose a 16 kHz model")
    if release.language and not release.config.get("adapter_attn_dim"):
        raise InputError(f"{name}: this model has no adapters for languages; leave out :{release.language}")
    model = _MODELS[model_type]
    whole = model.describe(release)
    encoder = shorten(whole) if shorten else whole

    saved = model.convert(release, encoder) | {"clip_seconds": _USUAL_CLIP_SECONDS}
    if "head.weight" not in saved["weights"] or encoder != whole:
        return saved
    if release.path("vocab.json").exists():
        saved["spec"] |= {"task": "ctc", "vocab": vocabulary.adopt(release, saved["weights"])}
    else:
        saved["why_no_text"] = f"{name}: it has a CTC head but no vocab.json; copy the tokenizer's files here"
    return saved


def pinned(name: str) -> str | None:
    """A name that will always mean these weights. A folder has none."""
    release = Release(name)
    language = f":{release.language}" if release.language else ""
    return f"{release.name}@{release.folder.name}{language}" if release.on_hub else None


def read_pinned(name: str, encoder: dict[str, Any]) -> dict[str, Any]:
    """Of a release that a checkpoint names, the part that `encoder` describes."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+@[0-9a-f]{40}(:[\w-]+)?", name):
        raise InputError(f"{name:.100} is no model of the hub; copy the whole run folder")
    return read(name, lambda _: encoder)
