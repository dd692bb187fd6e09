"""Bring texts, ARPA files and hotwords to a recogniser's spelling."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice, tee
from pathlib import Path

from nanoaudio.alphabet import Vocab, is_unspaced, space_out
from nanoaudio.console import InputError, counted, say, some
from nanoaudio.language import lexicons
from nanoaudio.search import arpa
from nanoaudio.search.language_model import TextLm
from nanoaudio.search.ngram import QUOTATION, NGram

Sentence = list[str]

ORDER = 3
_MOST_FOREIGN = 0.5  # a text with a larger share of words that the model cannot write is refused
_MOST_FOREIGN_UNSPACED = 0.95  # there, a small model knows few of the characters
_TAG = re.compile(r"[][<>{}]")  # a tag may have spaces in it
_BROKEN_WORD = re.compile(r"( [^\s-]++)-[ \t]*\n\s*|\xad\s*")  # by a printer, at the end of a line of prose
_LONGEST_HOTWORD = 80  # characters
_SAMPLED_LINES = 1000
_LIST_WORDS_A_LINE = 1.2  # a text with fewer is a list of words
_USUAL_SENTENCE = 10  # words


def words_of(text: str, vocab: Vocab) -> Sentence:
    """A text's words as the search meets them. In a script with no spaces, each character is one."""
    return space_out(vocab.spell(vocab.normalise(text))).split()


def sentences_of(lines: Iterable[str], vocab: Vocab) -> Iterator[Sentence]:
    """Normalising is slow, so in a plain line each word goes through it only the first time that it is met."""
    known = cache(lambda word: words_of(word, vocab))
    for line in lines:
        parts = line.split()
        is_plain = not (vocab.rules.get("drop") or _TAG.search(line)) and len(line) < 30 * len(parts)
        words = list(chain.from_iterable(map(known, parts))) if is_plain else words_of(line, vocab)
        if words:
            yield words


def is_held(text: str, known: Iterable[TextLm], vocab: Vocab) -> bool:
    """The one check for leaks: whether any of a language model's texts had this sentence."""
    words = words_of(text, vocab)
    return any(model.words.holds(words) for model in known)


def _without(held_out: Sequence[Sentence], lines: Iterable[Sentence], span: int, path: Path) -> Iterator[Sentence]:
    """The lines, less each held-out sentence of several words and any `span` words of one, across line breaks too."""

    def unhyphenated(words: Iterable[str]) -> Iterator[str]:
        return (word.replace("-", "") for word in words)

    held_out = [list(unhyphenated(words)) for words in held_out]
    banned = {tuple(words[i : i + span]) for words in held_out for i in range(max(1, len(words) - span + 1))}
    openings = {phrase[:2] for phrase in banned}
    lines, ahead = tee(lines)
    copies = tee(chain(unhyphenated(chain.from_iterable(ahead)), [""] * span), span)
    windows = zip(*(islice(words, i, None) for i, words in enumerate(copies)), strict=False)  # each word, and the next
    n_to_hide = n_hidden = 0
    for line in lines:
        parts: list[Sentence] = [[]]
        for word, window in zip(line, windows, strict=False):
            if window[:2] in openings:
                n_to_hide = max([n_to_hide, *(n for n in range(2, span + 1) if window[:n] in banned)])
            if n_to_hide:
                n_to_hide -= 1
                n_hidden += 1
                parts.append([])
            else:
                parts[-1].append(word)
        yield from filter(None, parts)
    if n_hidden:
        say(f"{path}: left out {counted(n_hidden, 'word')} of validation and test sentences")


def _check_alphabet(model: NGram, vocab: Vocab, path: Path) -> None:
    letters = set("".join(vocab.symbols))
    foreign = [word for word in model.words if not letters.issuperset(word)]
    if not foreign:
        return
    fault = f"{path}: the model cannot write {len(foreign)} of its {len(model.words)} words, such as {foreign[-1]}"
    limit = _MOST_FOREIGN_UNSPACED if is_unspaced(foreign) else _MOST_FOREIGN
    if len(foreign) > limit * len(model.words):
        raise InputError(f"{fault}; give text in the model's alphabet and case")
    say(f"warning: {fault}")


def from_lines(lines: list[str], vocab: Vocab, order: int, path: Path, held_out: Sequence[Sentence] = ()) -> TextLm:
    """A list of words says nothing of what follows what, and so gets unigrams."""
    kept_hyphen = "-" if "-" in vocab.ids else ""
    lines = _BROKEN_WORD.sub(rf"\1{kept_hyphen}", "\n".join(lines)).split("\n")
    sentences = sentences_of(lines, vocab)
    sample = list(islice(sentences, _SAMPLED_LINES))
    if not sample:
        raise InputError(f"{path}: it has no words; give an ARPA file, or text with a sentence on each line")
    sentences = chain(sample, sentences)
    if len(sample) > _USUAL_SENTENCE and sum(map(len, sample)) < _LIST_WORDS_A_LINE * len(sample):
        words = chain.from_iterable(sentences)
        sentences = iter(lambda: list(islice(words, _USUAL_SENTENCE)), [])
        order = 1
    elif held_out:
        sentences = _without(held_out, sentences, max(QUOTATION, 2 * order), path)
    model = NGram.build(chain([next(sentences, [])], sentences), order)  # nothing may be left
    _check_alphabet(model, vocab, path)
    return TextLm(model)


def _from_arpa(path: Path, vocab: Vocab) -> TextLm:
    changed = []
    parted = []

    def respell(word: str) -> str:
        form = vocab.normalise(word) or word
        if " " in form:
            parted.append(word)
            return ""
        if form != word:
            changed.append(f"{word} to {form}")
        return vocab.spell(form)

    model = arpa.read(path, respell)
    if changed:
        say(f"{path}: changed the case or form of {counted(len(changed), 'word')} to the model's, such as {changed[0]}")
    if parted:
        say(f"{path}: left out {counted(len(parted), 'word')} that the model writes as several, such as {parted[0]}")
    _check_alphabet(model, vocab, path)
    return TextLm(model)


def from_file(
    path: Path, vocab: Vocab, order: int, held_out: Sequence[Sentence] = (), encoding: str | None = None
) -> TextLm:
    """Prose, a list of words, a dictionary or an ARPA file, in the model's spelling."""
    if path.is_file() and arpa.is_arpa(path):
        return _from_arpa(path, vocab)
    return from_lines(lexicons.read_lines(path, encoding), vocab, order, path, held_out)


def spell_hotwords(hotwords: Iterable[str], vocab: Vocab, encoding: str | None = None) -> list[str]:
    """Each of `hotwords` is phrases with commas between, or a file of such lines."""
    phrases = []
    letters = set(" ".join(vocab.symbols))
    for given in [hotwords] if isinstance(hotwords, (str, Path)) else hotwords:
        is_file = os.path.isfile(given) or bool(re.search(r"[/\\]|\.(txt|csv|lst)$", str(given)))
        lines = lexicons.read_lines(Path(given), encoding) if is_file else [given]
        spelt: Sequence[str] = [" ".join(words) for words in sentences_of(",".join(lines).split(","), vocab)]
        if long := [phrase for phrase in spelt if len(phrase) > _LONGEST_HOTWORD]:
            raise InputError(f"--hotwords: {long[0][:30]}... is too long for one phrase; put commas between the words")
        foreign = [phrase for phrase in spelt if not letters.issuperset(phrase)]
        if foreign and (not is_file or len(foreign) == len(spelt)):
            signs = " ".join(sorted(set("".join(foreign)) - letters))
            raise InputError(f"--hotwords: the model cannot write {signs}; respell the words")
        if foreign:
            say(f"warning: {given}: left out what the model cannot write: {some(foreign)}")
        phrases += [phrase for phrase in spelt if letters.issuperset(phrase)]
    return phrases
