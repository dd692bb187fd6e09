"""Cut a recording into the sentences of its transcript."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import regex

from nanoaudio.alphabet import Vocab
from nanoaudio.search.beam import Emissions
from nanoaudio.search.viterbi import Token, align
from nanoaudio.timing.words import UNSPACED_BREAK

Row = dict[str, Any]

REACH_SECONDS = 0.5  # the most that a clip takes of the pause on either side
_LINES_PER_STOP = 10  # a text with fewer full stops than one in so many lines is cut at its line ends
_SHORTEST_PAUSE = 0.001  # so that, with no pause anywhere, the middle is still the best place to cut
_STOP = r"[\p{Sentence_Terminal}…។៕།༎\u037e]"  # Unicode's list lacks the Tibetan stops and the Greek question mark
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
_WORD_START = regex.compile(rf"(?<=\s)(?=\S) | (?<=\S){UNSPACED_BREAK.pattern}", regex.VERBOSE)


class _Word(NamedTuple):
    text: str  # as written, with the spaces after it
    labels: range  # where its labels are among all of them


def split_sentences(transcript: str) -> list[str]:
    """A text's sentences, or its lines if it has no full stops."""
    lines = transcript.split("\n")
    punctuated = len(_FULL_STOP.findall(transcript)) * _LINES_PER_STOP > len(lines)
    units = _SENTENCE_END.split(transcript) if punctuated else lines
    return [unit for unit in units if unit.strip()]


def _spell(sentence: str, vocab: Vocab, labels: list[int]) -> list[_Word]:
    """Append a sentence's labels to `labels`, and return its words."""
    words = []
    after_space = True
    for text in _WORD_START.split(sentence):
        ids = vocab.encode(vocab.normalise(text))
        if ids and labels and after_space and not vocab.sentencepiece:
            labels += vocab.encode(" ")
        words.append(_Word(text, range(len(labels), len(labels) + len(ids))))
        labels += ids
        after_space = text[-1:].isspace()
    return words


def cut_merit(pause: float, n_before: int, n_words: int) -> float:
    """How good a place a pause is for a cut: long ones are better, and so are those near the middle."""
    shorter_side = min(n_before, n_words - n_before)
    return max(pause, _SHORTEST_PAUSE) * shorter_side**0.5


def _best_cut(words: list[_Word], tokens: dict[int, Token]) -> int | None:
    """The word before which to cut. None if there is only one."""
    spoken = [i for i, word in enumerate(words) if word.labels]
    merits = []
    for before, after in pairwise(spoken):
        pause = tokens[words[after].labels[0]].start - tokens[words[before].labels[-1]].end
        merits.append((cut_merit(pause, after, len(words)), after))
    return max(merits)[1] if merits else None


def _timed(words: list[_Word], tokens: dict[int, Token], frame_seconds: float) -> list[Row]:
    """The words as they were written. Signs that stand alone go with the word before them, or else with the first."""
    rows: list[Row] = []
    leading = ""
    for word in words:
        if not word.labels:
            if rows:
                rows[-1]["word"] += word.text
            else:
                leading += word.text
            continue
        p = [tokens[i].p for i in word.labels]
        start = round(tokens[word.labels[0]].start * frame_seconds, 3)
        end = round(tokens[word.labels[-1]].end * frame_seconds, 3)
        row: Row = {"word": leading + word.text, "start": start, "end": end}
        rows.append(row | {"confidence": round(min(p), 3), "score": round(fmean(p), 3)})
        leading = ""
    for row in rows:
        row["word"] = " ".join(row["word"].split())
    return rows


def _clips(words: list[_Word], tokens: dict[int, Token], frame_seconds: float, max_seconds: float) -> list[Row]:
    """One sentence as a clip, or as several if it is long."""
    text = " ".join("".join(word.text for word in words).split())
    wanted = [i for word in words for i in word.labels]
    if not wanted or any(i not in tokens for i in wanted):
        return [{"text": text}]
    start = tokens[wanted[0]].start * frame_seconds
    end = tokens[wanted[-1]].end * frame_seconds
    if end - start > max_seconds - 2 * REACH_SECONDS:
        cut = _best_cut(words, tokens)
        if cut is not None:
            halves = words[:cut], words[cut:]
            return [clip for half in halves for clip in _clips(half, tokens, frame_seconds, max_seconds)]
    score = fmean(tokens[i].p for i in wanted)
    return [
        {
            "start": start,
            "end": end,
            "text": text,
            "score": round(score, 3),
            "words": _timed(words, tokens, frame_seconds),
        }
    ]


def reach_into_pauses(rows: Sequence[Row], seconds: float, reach: float = REACH_SECONDS) -> None:
    """Move each row's start and end outwards, to the middle of the pause or by `reach`, whichever is less."""
    previous_ends = [-2 * reach] + [row["end"] for row in rows]
    next_starts = [row["start"] for row in rows[1:]] + [seconds + 2 * reach]
    for row, previous_end, next_start in zip(rows, previous_ends, next_starts, strict=False):
        start = max(0, row["start"] - reach, (previous_end + row["start"]) / 2)
        end = min(row["end"] + reach, (row["end"] + next_start) / 2)
        row["start"] = round(start, 3)
        row["end"] = min(seconds, round(end, 3))


def words_within(emissions: Emissions, text: str, vocab: Vocab, frame_seconds: float, first_frame: int) -> Row:
    """A segment's `text` and, if it fits these frames of its recording, its `score` and `words`."""
    labels: list[int] = []
    words = _spell(text, vocab, labels)
    found = align(emissions, labels) if labels and len(emissions.ids) else {}
    tokens = {
        i: token._replace(start=token.start + first_frame, end=token.end + first_frame) for i, token in found.items()
    }
    (row,) = _clips(words, tokens, frame_seconds, math.inf)
    return row


def find_sentences(
    emissions: Emissions,
    turns: Sequence[tuple[str, str]],
    vocab: Vocab,
    frame_seconds: float,
    seconds: float,
    max_seconds: float,
) -> list[Row]:
    """Each sentence's `text` and, if it was found, its `start`, `end`, `score` and `words`. Long ones are cut again.

    A turn is a speaker's name, which may be empty, and a text.
    """
    labels: list[int] = []
    breaks = []
    sentences = []
    for speaker, text in turns:
        for sentence in split_sentences(text):
            breaks.append(len(labels))
            sentences.append((speaker, _spell(sentence, vocab, labels)))
    tokens = align(emissions, labels, [*breaks, len(labels)])
    rows = []
    for speaker, words in sentences:
        named = {"speaker": speaker} if speaker else {}
        rows += [row | named for row in _clips(words, tokens, frame_seconds, max_seconds)]
    reach_into_pauses([row for row in rows if "start" in row], seconds)
    return rows
