"""The symbols that a model emits: characters, the letters within syllable blocks, or subword pieces."""

import base64
import io
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import regex

from nanoaudio.alphabet.cleaning import UNSPACED, Rules
from nanoaudio.alphabet.rules import normalise_by
from nanoaudio.console import InputError

_NOT_LATIN = regex.compile(r"\P{Latin}+")
_HANGUL_SYLLABLE = regex.compile("[가-힣]")
_HUGE_ALPHABET = 100  # symbols; in an hour of speech, many of these are then rare or unseen
_SAMPLED_TEXTS = 1000


def is_unspaced(texts: Sequence[str]) -> bool:
    """Whether the script puts no spaces between words, which makes a word error rate meaningless."""
    sample = "".join(texts[:: len(texts) // _SAMPLED_TEXTS + 1])
    return 2 * len(UNSPACED.findall(sample)) > len(sample)


def space_out(text: str) -> str:
    """Put spaces around each character of a script that has none, so that it counts as a word."""
    return UNSPACED.sub(r" \g<0> ", text)


def _decompose(text: str) -> str:
    """Unicode's canonical parts of each character. An accented Latin letter stays whole: it is a sound of its own."""
    return _NOT_LATIN.sub(lambda run: unicodedata.normalize("NFD", run[0]), text)


def _gains_from_parts(whole: str) -> bool:
    """True of Hangul, whose 67 letters spell even unseen syllables, and of any huge alphabet that loses a third."""
    if len(_HANGUL_SYLLABLE.findall(whole)) > len(whole) / 3:
        return True
    parts = set(_decompose(whole))
    return len(whole) > _HUGE_ALPHABET and len(parts) <= len(whole) * 2 / 3


def _train_subwords(texts: Sequence[str], n_pieces: int) -> str:
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=n_pieces,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        max_sentence_length=1 << 20,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return base64.b64encode(model.getvalue()).decode()


@dataclass
class Vocab:
    """Characters or subword pieces. Symbol 0 is the empty string: CTC's blank, and diffusion's padding."""

    symbols: list[str]
    rules: Rules = field(default_factory=dict)
    sentencepiece: str = ""  # the subword model in base64, if there is one
    decomposed: bool = False  # whether the symbols are parts of characters, as 한 is ᄒ, ᅡ and ᆫ

    @classmethod
    def build(cls, texts: Sequence[str], rules: Rules, subwords: int = 0) -> "Vocab":
        may_decompose = rules.get("version", 1) >= 2  # a run on an older blob must find its symbols again
        letters = "".join(set().union(*texts))
        vocab = cls([""], rules, decomposed=may_decompose and _gains_from_parts(letters))
        space = "" if is_unspaced(texts) else " "
        characters = sorted({*vocab.spell(letters), *space})
        if not subwords:
            vocab.symbols += characters
            return vocab
        fewest = len(characters) + 2  # the blank, and the mark of a word's start
        if subwords < fewest:
            raise InputError(f"--subwords {subwords} is too few for this alphabet; use at least {fewest}")
        vocab.sentencepiece = _train_subwords(list(map(vocab.spell, texts)), subwords)
        for i in range(1, len(vocab._pieces)):
            vocab.symbols.append(vocab._pieces.id_to_piece(i).replace("▁", " "))
        return vocab

    @cached_property
    def _pieces(self) -> Any:
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_proto=base64.b64decode(self.sentencepiece))

    @cached_property
    def ids(self) -> dict[str, int]:
        return {symbol: i for i, symbol in enumerate(self.symbols) if symbol}

    @property
    def gap(self) -> str:
        """What stands between two utterances: a space, if the script has one."""
        return " " if " " in self.ids else ""

    def __len__(self) -> int:
        return len(self.symbols)

    def normalise(self, text: str) -> str:
        return normalise_by(self.rules, text)

    def spell(self, text: str) -> str:
        """Normalised text in the characters that the model's symbols are made of."""
        return _decompose(text) if self.decomposed else text

    def join(self, text: str) -> str:
        """The reverse of spell: symbols end to end, as people write them."""
        return unicodedata.normalize("NFC", text) if self.decomposed else text

    def encode(self, text: str) -> list[int]:
        """The ids of normalised text. Characters outside the alphabet are left out."""
        text = self.spell(text)
        if self.sentencepiece:
            return [i for i in self._pieces.encode(text) if i]
        return [self.ids[character] for character in text if character in self.ids]

    def decode(self, ids: Iterable[int]) -> str:
        text = self.join("".join(map(self.symbols.__getitem__, ids)))
        return " ".join(text.split())
