"""Error rates. In a script with no spaces each character counts as a word, and a space beside one as nothing."""

from collections.abc import Sequence
from typing import Any

import regex

from nanoaudio.alphabet.cleaning import UNSPACED
from nanoaudio.alphabet.vocab import space_out

_IDLE_SPACE = regex.compile(f"(?<={UNSPACED.pattern}) | (?={UNSPACED.pattern})")


def compare_words(references: Sequence[str], hypotheses: Sequence[str]) -> Any:
    import jiwer

    return jiwer.process_words(list(map(space_out, references)), list(map(space_out, hypotheses)))


def compare_characters(references: Sequence[str], hypotheses: Sequence[str]) -> Any:
    import jiwer

    said = [_IDLE_SPACE.sub("", text) for text in references]
    return jiwer.process_characters(said, [_IDLE_SPACE.sub("", text) for text in hypotheses])


def error_rates(references: Sequence[str], hypotheses: Sequence[str]) -> dict[str, float]:
    """WER and CER as corpus totals: all edits over all reference words or characters."""
    pair = references, hypotheses
    return {"wer": float(compare_words(*pair).wer), "cer": float(compare_characters(*pair).cer)}


def in_words(rates: dict[str, float]) -> str:
    return f"{rates['cer']:.1%} of characters and {rates['wer']:.1%} of words"
