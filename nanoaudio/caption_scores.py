"""BLEU, ROUGE-L and CIDEr-D over a whole set, as the COCO caption tools define them. Texts are split at spaces."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from rapidfuzz.distance import LCSseq

Words = list[str]
Clips = Sequence[tuple[Words, list[Words]]]  # each clip's caption, and its references
_ORDERS = (1, 2, 3, 4)


def _ngrams(words: Words, n: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[i : i + n]) for i in range(len(words) - n + 1))


def _bleu(clips: Clips) -> dict[str, float]:
    length = sum(len(caption) for caption, _ in clips)
    closest = sum(min((abs(len(r) - len(caption)), len(r)) for r in references)[1] for caption, references in clips)
    brevity, product, scores = math.exp(min(0, 1 - closest / max(length, 1e-9))), 1.0, {}
    for n in _ORDERS:
        matches = total = 0
        for caption, references in clips:
            allowed: Counter[tuple[str, ...]] = Counter()
            for reference in references:
                allowed |= _ngrams(reference, n)
            grams = _ngrams(caption, n)
            matches, total = matches + (grams & allowed).total(), total + grams.total()
        product *= (matches + 1e-15) / (total + 1e-9)
        scores[f"bleu{n}"] = brevity * product ** (1 / n)
    return scores


def _rouge_l(caption: Words, references: list[Words]) -> float:
    common = [LCSseq.similarity(caption, reference) for reference in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(caption)
    recall = max(n / max(1, len(reference)) for n, reference in zip(common, references, strict=True))
    return (1 + 1.2**2) * precision * recall / (recall + 1.2**2 * precision)


def _cider(clips: Clips, n: int) -> float:
    seen_in = Counter(gram for _, references in clips for gram in set().union(*(_ngrams(r, n) for r in references)))

    def weigh(words: Words) -> dict[tuple[str, ...], float]:
        return {gram: k * math.log(len(clips) / max(1, seen_in[gram])) for gram, k in _ngrams(words, n).items()}

    def similarity(caption: Words, reference: Words) -> float:
        ours, theirs = weigh(caption), weigh(reference)
        overlap = sum(min(ours[gram], weight) * weight for gram, weight in theirs.items() if gram in ours)
        norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
        return overlap / norms * math.exp(-((len(caption) - len(reference)) ** 2) / 72) if norms else 0.0

    return 10 * fmean(fmean(similarity(caption, r) for r in references) for caption, references in clips)


def score(captions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float | None]:
    """CIDEr weighs words by how rare they are across clips, so for a single clip it is None: undefined."""
    clips = [(c.split(), [r.split() for r in rs]) for c, rs in zip(captions, references, strict=True)]
    cider = fmean(_cider(clips, n) for n in _ORDERS) if len(clips) > 1 else None
    return {**_bleu(clips), "rouge_l": fmean(_rouge_l(*clip) for clip in clips), "cider": cider}
