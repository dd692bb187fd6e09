"""BLEU, ROUGE-L and CIDEr-D over a whole set, as the COCO caption tools define them. Texts are split at spaces."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from rapidfuzz.distance import LCSseq

Words = list[str]
Gram = tuple[str, ...]

_ORDERS = (1, 2, 3, 4)
# The COCO tools' constants.
_TINY = 1e-15  # added to BLEU's matches,
_SMALL = 1e-9  # and to its totals
_ROUGE_BETA = 1.2  # how much more recall counts than precision
_CIDER_SIGMA = 6  # in words: the width of the penalty on a difference in length
_CIDER_SCALE = 10


class _Clip(NamedTuple):
    caption: Words
    references: list[Words]


def _ngrams(words: Words, n: int) -> Counter[Gram]:
    return Counter(tuple(words[i : i + n]) for i in range(len(words) - n + 1))


def _most_in_any(references: list[Words], n: int) -> Counter[Gram]:
    """Each n-gram's highest count in one reference."""
    counts: Counter[Gram] = Counter()
    for reference in references:
        counts |= _ngrams(reference, n)
    return counts


def _closest_length(clip: _Clip) -> int:
    lengths = sorted(map(len, clip.references))  # of two as close, the shorter
    return min(lengths, key=lambda length: abs(length - len(clip.caption)))


def _bleu(clips: list[_Clip]) -> dict[str, float]:
    length = sum(len(clip.caption) for clip in clips)
    wanted_length = sum(map(_closest_length, clips))
    brevity_penalty = math.exp(min(0, 1 - wanted_length / max(length, _SMALL)))
    precisions = []
    scores = {}
    for n in _ORDERS:
        matches = 0
        total = 0
        for caption, references in clips:
            grams = _ngrams(caption, n)
            matches += (grams & _most_in_any(references, n)).total()
            total += grams.total()
        precisions.append((matches + _TINY) / (total + _SMALL))
        scores[f"bleu{n}"] = brevity_penalty * math.prod(precisions) ** (1 / n)
    return scores


def _rouge_l(clip: _Clip) -> float:
    precision = 0.0
    recall = 0.0
    for reference in clip.references:
        common = LCSseq.similarity(clip.caption, reference)
        if common:
            precision = max(precision, common / len(clip.caption))
            recall = max(recall, common / len(reference))
    if not precision:
        return 0.0
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def _cider(clips: list[_Clip], n: int) -> float:
    n_clips_with: Counter[Gram] = Counter()
    for clip in clips:
        n_clips_with.update(_most_in_any(clip.references, n).keys())

    def tf_idf(words: Words) -> dict[Gram, float]:
        weights = {}
        for gram, count in _ngrams(words, n).items():
            rarity = math.log(len(clips) / max(1, n_clips_with[gram]))
            weights[gram] = count * rarity
        return weights

    def similarity(caption: Words, reference: Words) -> float:
        ours = tf_idf(caption)
        theirs = tf_idf(reference)
        norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
        if not norms:
            return 0.0
        overlap = sum(min(ours.get(gram, 0), weight) * weight for gram, weight in theirs.items())
        difference = len(caption) - len(reference)
        return overlap / norms * math.exp(-(difference**2) / (2 * _CIDER_SIGMA**2))

    def clip_score(clip: _Clip) -> float:
        return fmean(similarity(clip.caption, reference) for reference in clip.references)

    return _CIDER_SCALE * fmean(map(clip_score, clips))


def score(captions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float | None]:
    """CIDEr weighs words by how rare they are across clips, so for a single clip it is None: undefined."""
    clips = []
    for caption, texts in zip(captions, references, strict=True):
        clips.append(_Clip(caption.split(), [text.split() for text in texts]))
    cider = fmean(_cider(clips, n) for n in _ORDERS) if len(clips) > 1 else None
    return {**_bleu(clips), "rouge_l": fmean(map(_rouge_l, clips)), "cider": cider}
