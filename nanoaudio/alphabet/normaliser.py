"""The one normaliser. Labels, language-model text and scores all pass here."""

import unicodedata
from typing import Any

import regex

Rules = dict[str, Any]  # keyword arguments of normalise(); they travel in blobs and checkpoints
RULES_VERSION = 2

_ONE_FORM = str.maketrans(dict.fromkeys("’‘‛´`′＇", "'") | dict.fromkeys("“”„", '"') | {"\u200b": " "})
_INVISIBLE = regex.compile(r"(?![\s\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Variation_Selector}\u0640]")
# Marks that spell a word when they stand inside it: apostrophe, Catalan dot, geresh, gershayim, Tibetan tsheg.
_WORD = regex.compile(r"[\p{L}\p{N}](?:[\p{L}\p{M}\p{N}\u200c\u200d]|['·׳״་](?=\p{L}))*")


def normalise(text: str, keep_case: bool = False, keep_punctuation: bool = False, version: int = 1) -> str:
    """Give each letter one form and each gap one space. Labels, language-model text and scores all pass here."""
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).translate(_ONE_FORM)
    text = regex.sub("[\ufb00-\ufb06]", lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
    text = regex.sub(r"(?<=[\p{L}\p{M}])(?<!ʼ)ʼ(?!ʼ)(?=\p{L})", "'", text)  # at a word's edge this one is a letter
    if not keep_case:
        text = text.replace("I", "ı") if regex.search("[ıİğĞ]", text) else text  # Turkish and its kin
        text = unicodedata.normalize("NFC", text.replace("İ", "i").lower())  # lower() would add a combining dot
    return " ".join(text.split() if keep_punctuation else _WORD.findall(text))
