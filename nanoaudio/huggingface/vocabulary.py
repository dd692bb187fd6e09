"""Turn a released CTC model's tokens into our symbols."""

import re
from typing import Any

import regex

from nanoaudio.alphabet import RULES_VERSION
from nanoaudio.console import InputError
from nanoaudio.huggingface.releases import Release, Weights

_SPECIAL = re.compile(r"<.+>|\[.+\]")
_ONE_ALPHABET = 100  # symbols; a model with more writes many languages
_BLANK = re.compile(r"[<\[](ctc[_-])?(blank|blk)[>\]]", re.IGNORECASE)


def _tokens(release: Release, tokenizer: dict[str, Any]) -> dict[str, int]:
    """Each token's row of the head. MMS's file has one such table for each language."""
    tokens = release.json("vocab.json")
    if any(isinstance(value, dict) for value in tokens.values()):
        language = release.language or tokenizer.get("target_lang")
        if not language and len(tokens) == 1:
            (language,) = tokens
        if language not in list(tokens):
            example = f"{release.name}:{next(iter(tokens))}"
            raise InputError(f"{release.name}: choose one of the languages in its vocab.json, as in {example}")
        tokens = tokens[language]
    if not isinstance(tokens, dict) or not all(isinstance(row, int) for row in tokens.values()):
        raise InputError(f"{release.folder / 'vocab.json'}: not a table of tokens and numbers; download it again")
    return tokens


def _named_token(tokenizer: dict[str, Any], role: str, usual: str) -> Any:
    token = tokenizer.get(role, usual)
    return token.get("content") if isinstance(token, dict) else token


def _padding_row(release: Release, tokenizer: dict[str, Any], tokens: dict[str, int], n_rows: int) -> int:
    """The tokenizer's comes first: the config has one row for all of a model's languages."""
    row = tokens.get(str(_named_token(tokenizer, "pad_token", "")), release.config.get("pad_token_id"))
    if row is None:
        row = tokens.get("<pad>", tokens.get("[PAD]", 0))
    if row not in range(n_rows):
        raise InputError(f"{release.name}: pad_token_id {row} is no row of its head; put the blank's in config.json")
    return int(row)


def _blank_row(tokens: dict[str, int], padding: int, head: Weights) -> int:
    """transformers trains with the padding token as the blank, and fairseq with <s>. Conversions do not say which."""
    for token, row in tokens.items():
        if _BLANK.fullmatch(token):
            return row
    start = tokens.get("<s>")
    if start != 0 or padding == 0:
        return padding
    # Whichever was never a target has been pushed the same way as </s>, which never is one either.
    unused = tokens.get("</s>", tokens.get("<unk>"))
    if unused is None:
        return padding
    rows = head["head.weight"]
    return max(start, padding, key=lambda row: float((rows[row] - rows[unused]).norm()))


def _spelling(token: str, tokenizer: dict[str, Any]) -> str:
    if token == _named_token(tokenizer, "word_delimiter_token", "|"):
        return " "
    if "Phoneme" in str(tokenizer.get("tokenizer_class")):  # each phone is a word, or t ʃ could not be told from tʃ
        return " " + token
    return token.replace("▁", " ")


def _writes_punctuation(letters: str) -> bool:
    """It takes a full stop and a comma, of any script. A lone sign is one that its author's cleaning missed."""
    ends = regex.findall(r"\p{Terminal_Punctuation}", letters)
    return {bool(regex.match(r"\p{Sentence_Terminal}", sign)) for sign in ends if sign != ":"} == {True, False}


def adopt(release: Release, weights: Weights) -> dict[str, Any]:
    """The Vocab's fields. The head's rows are put in its order: the blank first, and no <s> or the like.

    An alphabet that has only capitals is lower-cased.
    """
    tokenizer = release.json("tokenizer_config.json")
    tokens = _tokens(release, tokenizer)
    n_rows = len(weights["head.bias"])
    tokens = {token: row for token, row in tokens.items() if 0 <= row < n_rows}
    blank = _blank_row(tokens, _padding_row(release, tokenizer, tokens, n_rows), weights)
    rows = {"": blank}
    for token in sorted(tokens, key=tokens.__getitem__):
        if tokens[token] != blank and not _SPECIAL.fullmatch(token):
            rows[_spelling(token, tokenizer)] = tokens[token]
    for key in "head.weight", "head.bias":
        weights[key] = weights[key][list(rows.values())]

    symbols = list(rows)
    letters = "".join(symbols)
    is_cherokee = letters.casefold() == letters  # Unicode folds that script to its capitals
    has_both_cases = letters != letters.lower() and (is_cherokee or not letters.isupper())
    if not has_both_cases:
        symbols = [symbol.replace("İ", "i").lower() for symbol in symbols]
    rules = {
        "version": RULES_VERSION,
        "keep_case": has_both_cases,
        "keep_punctuation": _writes_punctuation(letters),
        "turkish": "ı" in letters and "ğ" in letters.lower() and len(symbols) < _ONE_ALPHABET,
    }
    return {"symbols": symbols, "rules": rules}
