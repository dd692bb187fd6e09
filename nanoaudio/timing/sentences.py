"""Give times to the words of a person's transcript, and cut the recording into its sentences."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
import regex
from anyascii import anyascii

from nanoaudio import SAMPLE_RATE
from nanoaudio.alphabet import Vocab
from nanoaudio.console import InputError
from nanoaudio.search import forced
from nanoaudio.search.beam import Emissions
from nanoaudio.search.viterbi import Token
from nanoaudio.timing.edges import spread
from nanoaudio.timing.utterances import Utterance, utterances
from nanoaudio.timing.words import UNSPACED_BREAK, Word, append_word, timed_word

_REACH_SECONDS = 0.5  # the most that a clip takes of the pause on either side
_PAUSE_SECONDS = 0.4  # so long a pause cuts a long line that has no full stops
_MOST_UNSPELT = 0.9  # of a text's words
_LINES_PER_STOP = 10  # a text with fewer full stops than one in so many lines is cut at its line ends
_STOP = r"(?:[\p{Sentence_Terminal}…។៕།༎\u037e]|፡፡)"  # Unicode lacks Tibetan's, Greek's ?, and Ethiopic's as typed
_CLOSER = r"""["'\p{Pe}\p{Pf}]"""
_FULL_STOP = regex.compile(_STOP)
_SENTENCE_END = regex.compile(
    rf"""
      (?<={_STOP}(?:{_CLOSER}|\p{{Pi}})*) (?<!\b(?:\p{{Lu}}|Mrs?|Ms|Dr|St|Prof)\.) \s+  # but no initial or title
    | (?<=(?![.!?…．]){_STOP}{_CLOSER}*) (?!{_STOP}|{_CLOSER}|\s)  # other scripts' stops need no space after them
    | \n\s*\n
    """,
    regex.VERBOSE,
)
_DIGIT = regex.compile(r"\p{N}")
_WORD_START = regex.compile(rf"(?<=[\s፡])(?=[^\s፡]) | (?<=\S){UNSPACED_BREAK.pattern}", regex.VERBOSE)


class _Written(NamedTuple):
    text: str  # with its signs, and any space after it
    labels: list[int]
    starts_sentence: bool
    speaker: str


def _is_punctuated(transcript: str) -> bool:
    return len(_FULL_STOP.findall(transcript)) * _LINES_PER_STOP > transcript.count("\n") + 1


def split_sentences(transcript: str) -> list[str]:
    """A text's sentences, or its lines if it has no full stops."""
    units = _SENTENCE_END.split(transcript) if _is_punctuated(transcript) else transcript.split("\n")
    return [unit for unit in units if unit.strip()]


def _speller(vocab: Vocab) -> Callable[[str], list[int]]:
    """From a word as written to its labels. What the model lacks is romanised, or else stands for any sound."""
    letters = set("".join(vocab.symbols))
    symbol = re.compile("|".join(map(re.escape, sorted(vocab.ids, key=len, reverse=True))))

    def encode(text: str) -> list[int]:
        if vocab.sentencepiece:
            return vocab.encode(text)
        return [vocab.ids[found] for found in symbol.findall(text)]

    @cache
    def spell(word: str) -> list[int]:
        text = vocab.spell(vocab.normalise(word))
        labels = []
        for is_number, run in groupby(text, key=lambda letter: letter not in letters and bool(_DIGIT.match(letter))):
            romanised = "".join(letter if letter in letters else anyascii(letter).lower() for letter in run)
            labels += [forced.ANY] if is_number else encode(romanised)
        return labels or ([forced.ANY] if text else [])

    return spell


def _written(turns: Sequence[tuple[str, str]], vocab: Vocab) -> list[_Written]:
    """Signs that stand alone go with the word before them, or else with the first of their sentence."""
    spell = _speller(vocab)
    words: list[_Written] = []
    signs = ""
    for speaker, transcript in turns:
        for sentence in split_sentences(transcript):
            n_before = len(words)
            for text in _WORD_START.split(sentence.strip() + " "):
                if labels := spell(text):
                    space = [vocab.ids[" "]] if vocab.gap and not vocab.sentencepiece and text[-1] in " \t\n፡" else []
                    words.append(_Written(signs + text, labels + space, len(words) == n_before, speaker))
                    signs = ""
                elif len(words) > n_before:
                    words[-1] = words[-1]._replace(text=words[-1].text + text)
                else:
                    signs += text
    if words:
        words[-1] = words[-1]._replace(text=words[-1].text + signs)
    return words


def _timed(written: list[_Written], tokens: dict[int, Token], vocab: Vocab, frame_seconds: float) -> list[Word]:
    """A word that was not placed has no times."""
    words: list[Word] = []
    first = 0
    for before, each in zip([None, *written], written, strict=False):
        indices = [i for i, label in enumerate(each.labels, first) if label != vocab.ids.get(" ")] or [first]
        first += len(each.labels)
        word: Word = {"word": " ".join(each.text.split())}
        if indices[-1] in tokens:
            word = timed_word(word["word"], [tokens[i] for i in indices], frame_seconds)
        append_word(words, word, spaced=bool(before and before.text[-1].isspace()))
    return words


def words_within(emissions: Emissions, text: str, vocab: Vocab, frame_seconds: float) -> list[Word]:
    """The words of a segment's text, in its frames. None, if they do not fit."""
    written = _written([("", text)], vocab)
    tokens = forced.align_all(emissions, [label for word in written for label in word.labels])
    words = _timed(written, tokens, vocab, frame_seconds)
    return words if all("start" in word for word in words) else []


def _place_the_rest(words: list[Word], seconds: float) -> None:
    """Words that were not placed share the time between their neighbours, less a margin."""
    placed = [i for i, word in enumerate(words) if "start" in word]
    for before, after in pairwise([-1, *placed, len(words)]):
        if after > before + 1:
            start = words[before]["end"] if before >= 0 else 0
            end = words[after]["start"] if after < len(words) else seconds
            margin = min(_REACH_SECONDS, (end - start) / 3)
            edges = np.linspace(start + margin, end - margin, after - before).round(3).tolist()
            for word, (first, last) in zip(words[before + 1 : after], pairwise(edges), strict=True):
                word |= {"start": first, "end": last, "confidence": 0.0, "score": 0.0, "unplaced": True}


def _mark_cuts(words: list[Word], written: list[_Written], is_outside: np.ndarray, frame_seconds: float) -> None:
    """At each sentence, and wherever the text and the speech part or meet again."""
    for (before, after), each in zip(pairwise(words), written[1:], strict=True):
        if "start" in before and "start" in after:
            is_parted = any(is_outside[round(before["end"] / frame_seconds) : round(after["start"] / frame_seconds)])
        else:
            is_parted = ("start" in before) != ("start" in after)
        if each.starts_sentence or is_parted:
            before["ends_utterance"] = True


def find_sentences(
    emissions: Emissions,
    turns: Sequence[tuple[str, str]],
    vocab: Vocab,
    frame_seconds: float,
    audio: np.ndarray,
    max_seconds: float,
) -> list[Utterance]:
    """All of a text as utterances. One that is `unplaced` lies between its neighbours. A turn is a name and a text."""
    written = _written(turns, vocab)
    if not written:
        raise InputError("it has no words; write in it what is said")
    if fmean(word.labels[0] == forced.ANY for word in written) > _MOST_UNSPELT:
        raise InputError("the model has none of its letters, even romanised; use one that has, or one for English")
    tokens, is_outside = forced.align(emissions, [forced.Spelt(word.labels, word.starts_sentence) for word in written])
    words = _timed(written, tokens, vocab, frame_seconds)
    _mark_cuts(words, written, is_outside, frame_seconds)
    placed = [word for word in words if "start" in word]
    for word, stretched in zip(placed, spread(placed, audio), strict=True):
        word |= stretched
    seconds = len(audio) / SAMPLE_RATE
    _place_the_rest(words, seconds)
    if not _is_punctuated("\n".join(text for _, text in turns)):
        for line in utterances(words, seconds, np.inf):
            for before, after in pairwise(line["words"]) if line["end"] - line["start"] > max_seconds / 3 else ():
                if after["start"] - before["end"] >= _PAUSE_SECONDS:
                    before["ends_utterance"] = True

    rows = utterances(words, seconds, max_seconds, _REACH_SECONDS)
    n_words = 0
    for row in rows:
        if speaker := written[n_words].speaker:
            row["speaker"] = speaker
        if "unplaced" in words[n_words]:
            row["unplaced"] = True
        n_words += len(row["words"])
    return rows
