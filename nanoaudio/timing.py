"""When things were said: word times, forced alignment of any length, and subtitles."""

import html
import textwrap
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import regex

from nanoaudio.alphabet import UNSPACED, Vocab
from nanoaudio.beam import Emissions

_BAND = 2048  # states kept at each frame: about 500 characters either side of the best
_UNWRITTEN, _UNSPOKEN = 2.5, 15.0  # costs of a frame of speech between sentences, and of skipping a sentence
_LINE, _CUE_SECONDS, _CUE_PAUSE = 42, 6.0, 0.8
_SENTENCE_END = regex.compile(
    r"""(?<=[.!?…؟।]["'”’»)]*)(?<!\b(?:\p{Lu}|Mrs?|Ms|Dr|St|Prof)\.)\s+|(?<=[。！？])|\n\s*\n"""
)


class Token(NamedTuple):
    label: int
    start: int  # frames
    end: int
    p: float


def _runs(path: np.ndarray) -> Iterator[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(path, prepend=-1, append=-1)).tolist()
    return zip(edges, edges[1:], strict=False)


def greedy(emissions: Emissions) -> list[Token]:
    path, p = emissions.ids[:, 0], np.exp(emissions.log_p[:, 0])
    return [Token(int(path[a]), a, b, float(p[a:b].max())) for a, b in _runs(path) if path[a]]


def align(emissions: Emissions, labels: Sequence[int], breaks: Sequence[int] = ()) -> dict[int, Token]:
    """The Viterbi path of `labels`, by their index. It searches a moving band, so memory is 512 bytes a frame.

    `breaks` index the labels that start a sentence, and the end. There, speech that is not in the text may be
    passed over, and so may a sentence that is not in the speech: its labels are then missing from the result.
    """
    states = np.zeros(2 * len(labels) + 1, int)  # a blank before each label and after the last
    states[1::2] = labels
    gaps, width = 2 * np.unique(np.array(breaks, int)), min(_BAND, len(states))
    row = np.empty(max(int(emissions.ids.max(initial=0)), states.max()) + 2, np.float32)
    columns, n_frames = states.copy(), len(emissions.ids)
    columns[gaps] = -1
    hurdle = np.where((states != 0) & (states != np.roll(states, 2)), 0, -np.inf)  # may the blank before be left out?
    scores = np.full(len(states) + 2, -np.inf)  # of state s at s + 2
    scores[2], low = 0, 0
    lows, moves = np.empty(n_frames, int), np.empty((n_frames, 2, (width + 7) // 8), np.uint8)
    for t in range(n_frames):
        row[:] = emissions.log_p[t, -1]
        row[emissions.ids[t]] = emissions.log_p[t]
        row[-1] = max(row[0], emissions.log_p[t, 0] - _UNWRITTEN)
        high = low + width
        stay, step, hop = scores[low + 2 : high + 2], scores[low + 1 : high + 1], scores[low:high] + hurdle[low:high]
        best = np.maximum(stay, step)
        move = np.where(hop > best, 2, step > stay)
        best = np.maximum(best, hop)
        if len(near := gaps[gaps.searchsorted(low) : gaps.searchsorted(high)] - low) > 1:
            leap = stay[near[:-1]] - _UNSPOKEN
            better = leap > best[near[1:]]
            best[near[1:][better]], move[near[1:][better]] = leap[better], 3
        scores[low : low + 2] = -np.inf
        scores[low + 2 : high + 2] = best + row[columns[low:high]]
        lows[t], moves[t] = low, np.packbits([move & 1, move >> 1], axis=1)
        if t + 1 < n_frames:
            low = max(low, min(low + int(best.argmax()) - width // 2, len(states) - width))
    state = int(scores[-2:].argmax()) + len(states) - 2
    if len(gaps) or scores[state + 2] == -np.inf:  # the recording may stop before the text does
        ends = scores[2:] - _UNSPOKEN * (len(gaps) - gaps.searchsorted(np.arange(len(states)) + 1, "right"))
        state = int(ends.argmax())
    path = np.empty(n_frames, int)
    for t in reversed(range(n_frames)):
        path[t], (byte, bit) = state, divmod(state - int(lows[t]), 8)
        back = (int(moves[t, 0, byte]) >> 7 - bit & 1) + 2 * (int(moves[t, 1, byte]) >> 7 - bit & 1)
        state = int(gaps[gaps.searchsorted(state) - 1]) if back == 3 else state - back
    p = (np.exp(emissions.log_p) * (emissions.ids == states[path, None])).max(1)
    return {
        int(path[a]) // 2: Token(int(states[path[a]]), a, b, float(p[a:b].max())) for a, b in _runs(path) if path[a] % 2
    }


def words(
    tokens: Sequence[Token], symbols: Sequence[str], frame_seconds: float, seconds: float
) -> list[dict[str, Any]]:
    """Group tokens into words. Confidence is that of a word's least certain symbol. Unspaced text goes by symbol."""
    groups: list[list[Token]] = [[]]
    for token in tokens:
        if symbols[token.label].startswith(" ") or regex.match(rf"(?!\p{{M}}){UNSPACED.pattern}", symbols[token.label]):
            groups.append([])
        if symbols[token.label].strip():
            groups[-1].append(token)
    return [
        {
            "word": "".join(symbols[token.label] for token in group).strip(),
            "start": min(round(group[0].start * frame_seconds, 3), seconds),
            "end": min(round(group[-1].end * frame_seconds, 3), seconds),
            "confidence": round(min(token.p for token in group), 3),
        }
        for group in groups
        if group
    ]


def join(words: Sequence[str]) -> str:
    return regex.sub(f"(?<={UNSPACED.pattern}\\p{{P}}*) (?={UNSPACED.pattern})", "", " ".join(words))


def sentences(
    emissions: Emissions, transcript: str, vocab: Vocab, frame_seconds: float, seconds: float, max_seconds: float
) -> list[dict[str, Any]]:
    """Cut a recording into its transcript's sentences, or its lines if it has no full stops. Long ones are cut again.

    A sentence that was not found has no start and end.
    """
    punctuated = len(regex.findall("[.!?…؟।。！？]", transcript)) * 10 > transcript.count("\n") + 1
    units = _SENTENCE_END.split(transcript) if punctuated else transcript.split("\n")
    labels: list[int] = []
    breaks, spelt = [], []  # for each sentence: its first label, and each word with the range of its labels
    for unit in filter(str.strip, units):
        breaks.append(len(labels))
        spelt.append(sentence := list[tuple[str, range]]())
        for word in regex.split(rf"(?<=\s)(?=\S)|(?<=\S)(?!\p{{M}})(?={UNSPACED.pattern})", unit):  # spaces stay on
            ids = vocab.encode(vocab.normalise(word))
            spaced = len(sentence) == 0 or sentence[-1][0][-1:].isspace()
            if ids and labels and spaced and not vocab.sentencepiece:
                labels += vocab.encode(" ")
            sentence.append((word, range(len(labels), len(labels) + len(ids))))
            labels += ids
    tokens = align(emissions, labels, [*breaks, len(labels)])

    def clips(sentence: list[tuple[str, range]]) -> list[dict[str, Any]]:
        text = " ".join("".join(word for word, _ in sentence).split())
        wanted = [i for _, span in sentence for i in span]
        if not wanted or any(i not in tokens for i in wanted):
            return [{"text": text}]
        start, end = tokens[wanted[0]].start * frame_seconds, tokens[wanted[-1]].end * frame_seconds
        pauses = [(i, tokens[span[0]].start, tokens[span[-1]].end) for i, (_, span) in enumerate(sentence) if span]
        if end - start > max_seconds - 1 and len(pauses) > 1:  # cut at the longest pause, leaning to the middle
            pairs = zip(pauses, pauses[1:], strict=False)
            _, at = max(((b[1] - a[2]) * min(b[0], len(sentence) - b[0]) ** 0.5, b[0]) for a, b in pairs)
            return clips(sentence[:at]) + clips(sentence[at:])
        return [{"start": start, "end": end, "text": text, "score": round(fmean(tokens[i].p for i in wanted), 3)}]

    rows = [clip for sentence in spelt for clip in clips(sentence)]
    found = [row for row in rows if "start" in row]
    ends, starts = [-1, *(row["end"] for row in found)], [*(row["start"] for row in found), seconds + 1]
    for i, row in enumerate(found):  # reach to the middle of each pause, but half a second at most
        row["start"] = round(max(0, starts[i] - 0.5, (ends[i] + starts[i]) / 2), 3)
        row["end"] = min(seconds, round(min(ends[i + 1] + 0.5, (ends[i + 1] + starts[i + 1]) / 2), 3))
    return rows


def subtitles(words: Sequence[dict[str, Any]], seconds: float, vtt: bool = False) -> str:
    """SRT or WebVTT. A cue has at most two lines, and ends at a pause or after a few seconds."""

    def lines(cue: Sequence[dict[str, Any]]) -> list[str]:
        text = join([word["word"] for word in cue])
        return textwrap.wrap(text, _LINE // 2 if UNSPACED.match(text) else _LINE, break_on_hyphens=False)

    def clock(time: float) -> str:
        ms = int(time * 1000 + 1e-6)
        return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{'.' if vtt else ','}{ms % 1000:03}"

    cues: list[list[dict[str, Any]]] = []
    for word in words:
        cue = cues[-1] if cues else []
        near = cue and word["start"] - cue[-1]["end"] < _CUE_PAUSE and word["end"] - cue[0]["start"] <= _CUE_SECONDS
        if near and len(lines([*cue, word])) <= 2:
            cue.append(word)
        else:
            cues.append([word])
    blocks = ["WEBVTT\n"] if vtt else []
    for i, cue in enumerate(cues, 1):
        start, limit = cue[0]["start"], cues[i][0]["start"] if i < len(cues) else seconds
        end, text = min(limit, max(cue[-1]["end"] + 0.3, start + 1)), "\n".join(lines(cue))  # time to read it
        blocks.append(f"{i}\n{clock(start)} --> {clock(end)}\n{html.escape(text, False) if vtt else text}\n")
    return "".join(block + "\n" for block in blocks)
