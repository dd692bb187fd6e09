"""The one normaliser. Labels, language-model text and scores all pass here."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import regex

from nanoaudio.alphabet import cleaning

Rules = dict[str, Any]  # keyword arguments of normalise(); they travel in blobs and checkpoints
RULES_VERSION = 2  # rules that name no version are version 1: no repairs, no tags, and Turkish told by each text

_ONE_FORM = dict.fromkeys("’‘‛´`′＇", "'") | dict.fromkeys("“”„", '"')
_INVISIBLE = regex.compile(r"(?![\s\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Variation_Selector}\u0640]")
_LATIN_LIGATURE = regex.compile("[\ufb00-\ufb06]")
_INNER_APOSTROPHE = regex.compile(r"(?<=[\p{L}\p{M}])(?<!ʼ)ʼ(?!ʼ)(?=\p{L})")  # at a word's edge this one is a letter
_INNER_SIGNS = "'·׳״་"  # they spell a word when inside it: apostrophe, Catalan dot, geresh, gershayim, Tibetan tsheg
_TURKISH_LETTER = regex.compile("[ıİğĞ]")
_LETTERS = regex.compile(r"\p{L}+")


@dataclass
class Changes:
    """What the normaliser did to one text, for those who report it."""

    mended: bool = False  # it had been encoded twice
    reshaped: bool = False
    tags: list[str] = field(default_factory=list)
    with_signs: str = ""  # the text just before its signs were removed


@lru_cache
def word_pattern(keep: str) -> regex.Pattern[str]:
    letter = r"\p{L}" + "".join(f"\\U{ord(sign):08x}" for sign in keep)
    inner_sign = f"[{_INNER_SIGNS}](?=[{letter}])"
    return regex.compile(rf"[{letter}\p{{N}}](?:[{letter}\p{{M}}\p{{N}}\u200c\u200d]|{inner_sign})*")


@lru_cache
def _one_form(keep: str) -> dict[int, str]:
    return {ord(sign): form for sign, form in _ONE_FORM.items() if sign not in keep}


def _clean(text: str, keep: str, drop: Sequence[str], changes: Changes) -> str:
    mended = cleaning.mend_encoding(text)
    changes.mended = mended != text
    text = cleaning.drop_patterns(unicodedata.normalize("NFC", mended), drop)
    text = cleaning.drop_tags(text, keep, changes.tags)
    plain = cleaning.plain_shapes(text)
    changes.reshaped = plain != text
    return plain


def _undot(text: str, turkish: bool) -> str:
    """In Turkish and its kin, I is the capital of ı. Elsewhere that holds only within a name such as Işık."""

    def undot_word(match: regex.Match[str]) -> str:
        word = match[0]
        is_turkish = word != "I" and (turkish or _TURKISH_LETTER.search(word))
        return word.replace("I", "ı") if is_turkish else word

    return _LETTERS.sub(undot_word, text) if turkish or _TURKISH_LETTER.search(text) else text


def normalise_by(rules: Rules, text: str) -> str:
    """By the rules of a blob or a checkpoint."""
    oldest: Rules = {"version": 1}
    return normalise(text, **oldest | rules)


def normalise(
    text: str,
    keep_case: bool = False,
    keep_punctuation: bool = False,
    version: int = RULES_VERSION,
    keep: str = "",
    drop: Sequence[str] = (),
    turkish: bool = False,
    changes: Changes | None = None,
) -> str:
    """Give each letter one form and each gap one space. Signs in `keep` are letters; what `drop` matches goes."""
    changes = changes or Changes()
    if version >= 2:
        text = _clean(text, keep, drop, changes)
    text = _INVISIBLE.sub(lambda sign: sign[0] if sign[0] in keep else "", text)
    text = unicodedata.normalize("NFC", text).translate(_one_form(keep))
    text = _LATIN_LIGATURE.sub(lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
    if "ʼ" not in keep:
        text = _INNER_APOSTROPHE.sub("'", text)

    if not keep_case:
        if version >= 2:
            text = _undot(text, turkish)
        elif _TURKISH_LETTER.search(text):
            text = text.replace("I", "ı")
        text = text.replace("İ", "i")  # lower() would add a combining dot
        text = unicodedata.normalize("NFC", text.lower())

    if keep_punctuation:
        return " ".join(text.split())
    changes.with_signs = text
    return " ".join(word_pattern(keep).findall(text))
