"""lm.pt, which lies beside a run's checkpoints. The transcripts can be read back from it, so it is not in best.pt."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from nanoaudio import checkpoints, storage
from nanoaudio.language.tuning import Weights
from nanoaudio.search.language_model import LanguageModel, TextLm
from nanoaudio.search.ngram import Level, NGram
from nanoaudio.timing import cuts, doubts

FILE = checkpoints.LANGUAGE_MODEL
VERSION = 2  # version 1 had no lengths of utterances, and no weights of doubts
_KIND = "language model"
_FIX = "copy it again, or repeat the training command to restore it, or give --lm none"


@dataclass
class Language:
    model: LanguageModel | None = None  # its first text is the run's transcripts
    weights: Weights = Weights()
    is_tuned: bool = False
    tier: str = ""  # what the corpus calls its tier of transcription
    cut_weights: list[float] = field(default_factory=lambda: list(cuts.USUAL_WEIGHTS))
    cut_lengths: list[float] = field(default_factory=list)
    doubt_weights: list[float] = field(default_factory=lambda: list(doubts.USUAL_WEIGHTS))


def _pack(text: TextLm) -> list[Any]:
    return [
        ["\n".join(model.words), [list(map(torch.from_numpy, level)) for level in model.levels]]
        for model in (text.words, text.letters)
    ]


def _unpack(packed: list[Any]) -> TextLm:
    words, letters = (
        NGram(words.split("\n") if words else [], [Level(*(column.numpy() for column in level)) for level in levels])
        for words, levels in packed
    )
    return TextLm(words, letters)


def write(folder: Path, language: Language, **about: Any) -> None:
    """`about` says which model it belongs to, and what it was made from."""
    model = language.model
    content = {
        "texts": list(map(_pack, model.texts)) if model else [],
        "shares": model.shares if model else [],
        "weights": list(language.weights),
        "is_tuned": language.is_tuned,
        "cut_weights": language.cut_weights,
        "cut_lengths": language.cut_lengths,
        "doubt_weights": language.doubt_weights,
        "tier": language.tier,
    }
    storage.save_tensors(folder / FILE, _KIND, VERSION, content | about)


def read_content(folder: Path) -> dict[str, Any]:
    """Empty if the folder has no such file."""
    return storage.load_tensors(folder / FILE, _KIND, VERSION, _FIX) if (folder / FILE).exists() else {}


def language_of(content: dict[str, Any], checkpoint: dict[str, Any]) -> Language:
    texts = list(map(_unpack, content["texts"]))
    if content.get("held_out") and not checkpoint.get("has_learnt_validation"):  # release 0.3 had two sets of texts
        texts[0] = _unpack(content["held_out"])
    return Language(
        model=LanguageModel(texts, content["shares"]) if texts else None,
        weights=Weights(*content["weights"]),
        is_tuned=content["is_tuned"],
        cut_weights=content["cut_weights"],
        cut_lengths=content.get("cut_lengths", []),
        doubt_weights=content.get("doubt_weights", list(doubts.USUAL_WEIGHTS)),
        tier=content["tier"],
    )
