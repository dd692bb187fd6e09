"""Text in any script: the one normaliser, the symbols a model emits, and error rates."""

import base64
import io
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import regex

from nanoaudio.console import InputError

_ONE_FORM = str.maketrans(dict.fromkeys("’‘‛´`′＇", "'") | dict.fromkeys("“”„", '"') | {"\u200b": " "})
_INVISIBLE = regex.compile(r"(?![\s\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Variation_Selector}\u0640]")
# Marks that spell a word when they stand inside it: apostrophe, Catalan dot, geresh, gershayim, Tibetan tsheg.
_WORD = regex.compile(r"[\p{L}\p{N}](?:[\p{L}\p{M}\p{N}\u200c\u200d]|['·׳״་](?=\p{L}))*")
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー]")


def normalise(text: str, keep_case: bool = False, keep_punctuation: bool = False) -> str:
    """Give each letter one form and each gap one space. Labels, language-model text and scores all pass here."""
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).translate(_ONE_FORM)
    text = regex.sub("[\ufb00-\ufb06]", lambda ligature: unicodedata.normalize("NFKC", ligature[0]), text)
    text = regex.sub(r"(?<=[\p{L}\p{M}])(?<!ʼ)ʼ(?!ʼ)(?=\p{L})", "'", text)  # at a word's edge this one is a letter
    if not keep_case:
        text = text.replace("I", "ı") if regex.search("[ıİğĞ]", text) else text  # Turkish and its kin
        text = unicodedata.normalize("NFC", text.replace("İ", "i").lower())  # lower() would add a combining dot
    return " ".join(text.split() if keep_punctuation else _WORD.findall(text))


def is_unspaced(texts: Sequence[str]) -> bool:
    """Whether the script puts no spaces between words, which makes a word error rate meaningless."""
    sample = "".join(texts[:: len(texts) // 1000 + 1])
    return 2 * len(UNSPACED.findall(sample)) > len(sample)


@dataclass
class Vocab:
    """Characters or subword pieces. Symbol 0 is the empty string: CTC's blank, and diffusion's padding."""

    symbols: list[str]
    rules: dict[str, bool] = field(default_factory=dict)  # keyword arguments of normalise()
    sentencepiece: str = ""  # the subword model in base64, if there is one

    @classmethod
    def build(cls, texts: Sequence[str], rules: dict[str, bool], subwords: int = 0) -> "Vocab":
        characters = sorted(set().union(*texts, "" if is_unspaced(texts) else " "))
        if not subwords:
            return cls(["", *characters], rules)
        import sentencepiece

        if subwords < len(characters) + 2:
            raise InputError(f"--subwords {subwords} is too few for this alphabet; use at least {len(characters) + 2}")
        proto = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=proto, model_type="bpe", vocab_size=subwords,
            hard_vocab_limit=False, character_coverage=1.0, normalization_rule_name="identity",
            max_sentence_length=1 << 20, bos_id=-1, eos_id=-1, num_threads=1, minloglevel=2,
        )  # fmt: skip
        vocab = cls([""], rules, base64.b64encode(proto.getvalue()).decode())
        vocab.symbols += [vocab._pieces.id_to_piece(i).replace("▁", " ") for i in range(1, len(vocab._pieces))]
        return vocab

    @cached_property
    def _pieces(self) -> Any:
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_proto=base64.b64decode(self.sentencepiece))

    @cached_property
    def ids(self) -> dict[str, int]:
        return {symbol: i for i, symbol in enumerate(self.symbols) if symbol}

    def __len__(self) -> int:
        return len(self.symbols)

    def normalise(self, text: str) -> str:
        return normalise(text, **self.rules)

    def encode(self, text: str) -> list[int]:
        """The ids of normalised text. Characters outside the alphabet are left out."""
        if self.sentencepiece:
            return [i for i in self._pieces.encode(text) if i]
        return [self.ids[character] for character in text if character in self.ids]

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join("".join(self.symbols[i] for i in ids).split())


def error_rates(references: Sequence[str], hypotheses: Sequence[str]) -> dict[str, float]:
    """WER and CER as corpus totals: all edits over all reference words or characters."""
    import jiwer

    rates = {}
    for name, process in ("wer", jiwer.process_words), ("cer", jiwer.process_characters):
        out = process(list(references), list(hypotheses))
        edits = out.substitutions + out.deletions + out.insertions
        rates[name] = edits / max(1, out.hits + out.substitutions + out.deletions)
    return rates
