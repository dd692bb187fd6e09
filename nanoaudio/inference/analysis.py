"""Score transcripts against references, and say where the errors are."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nanoaudio.alphabet import compare_characters, compare_words, error_rates

NOTHING = "*"  # stands opposite an insertion or a deletion
_RESAMPLES = 1000
_FEWEST_DIFFERENCES = 6  # fewer clips than this all favour one model by chance more than 5% of the time


class Pair(NamedTuple):
    """A word or a character of the reference, and what became of it."""

    said: str
    heard: str


def _pairs(reference: list[str], hypothesis: list[str], chunks: Sequence[Any]) -> list[Pair]:
    pairs: list[Pair] = []
    for chunk in chunks:
        said = reference[chunk.ref_start_idx : chunk.ref_end_idx]
        heard = hypothesis[chunk.hyp_start_idx : chunk.hyp_end_idx]
        pairs += map(Pair, said or [NOTHING] * len(heard), heard or [NOTHING] * len(said))
    return pairs


def _wrong(pairs: list[Pair]) -> list[Pair]:
    return [pair for pair in pairs if pair.said != pair.heard]


def _rate(errors: np.ndarray, sizes: np.ndarray) -> float:
    return float(errors.sum() / max(1, sizes.sum()))


def interval(errors: np.ndarray, sizes: np.ndarray) -> list[float]:
    """A 95% bootstrap interval, over clips, for the total of `errors` over that of `sizes`."""
    rng = np.random.default_rng(0)
    rates = []
    for _ in range(_RESAMPLES):
        chosen = rng.integers(len(errors), size=len(errors))
        rates.append(_rate(errors[chosen], sizes[chosen]))
    return np.percentile(rates, [2.5, 97.5]).round(4).tolist()


def _confusions(aligned: list[list[Pair]], n: int) -> list[dict[str, Any]]:
    counts = Counter(pair for pairs in aligned for pair in _wrong(pairs))
    return [{"reference": said, "hypothesis": heard, "count": count} for (said, heard), count in counts.most_common(n)]


def _align(processed: Any) -> list[list[Pair]]:
    """Each clip's pairs, from what jiwer made of its words or characters."""
    return list(map(_pairs, processed.references, processed.hypotheses, processed.alignments))


def _errors(processed: Any) -> np.ndarray:
    return np.array([len(_wrong(pairs)) for pairs in _align(processed)])


def character_confusions(references: list[str], hypotheses: list[str], n: int) -> list[dict[str, Any]]:
    return _confusions(_align(compare_characters(references, hypotheses)), n)


def difference(references: list[str], first: list[str], second: list[str]) -> dict[str, dict[str, Any]]:
    """The second's WER and CER less the first's. The bootstrap is paired: both are scored on the same draws."""
    results = {}
    for unit, process in {"wer": compare_words, "cer": compare_characters}.items():
        processed: Any = process(references, first)
        extra_errors = _errors(process(references, second)) - _errors(processed)
        sizes = np.array([len(reference) for reference in processed.references])
        low, high = interval(extra_errors, sizes)
        is_clear = (low > 0 or high < 0) and np.count_nonzero(extra_errors) >= _FEWEST_DIFFERENCES
        results[unit] = {
            "difference": round(_rate(extra_errors, sizes), 4),
            "interval": [low, high],
            "more_than_noise": bool(is_clear),
        }
    return results


def _side_by_side(pairs: list[Pair]) -> dict[str, str]:
    return {
        "ref": " ".join(said.ljust(len(heard)) for said, heard in pairs),
        "hyp": " ".join(heard.ljust(len(said)) for said, heard in pairs),
    }


def report(
    references: list[str], hypotheses: list[str], names: list[str], speakers: list[str], details: int = 0
) -> dict[str, Any]:
    """Rates, edits and a 95% bootstrap interval over clips. `details` adds speakers, and that many of the worst."""
    words = compare_words(references, hypotheses)
    aligned = _align(words)
    errors = np.array([len(_wrong(pairs)) for pairs in aligned])
    sizes = np.array([len(reference) for reference in words.references])
    result: dict[str, Any] = {
        **error_rates(references, hypotheses),
        "wer_interval": interval(errors, sizes),
        "words": int(sizes.sum()),
        "errors": int(errors.sum()),
        "substitutions": words.substitutions,
        "deletions": words.deletions,
        "insertions": words.insertions,
    }
    if not details:
        return result

    result["speakers"] = {}
    for speaker in sorted(set(speakers) - {""}):
        own = np.array(speakers) == speaker
        result["speakers"][speaker] = _rate(errors[own], sizes[own])
    result["confusions"] = _confusions(aligned, details)
    result["character_confusions"] = character_confusions(references, hypotheses, details)
    result["worst"] = []
    for i in np.argsort(-errors, kind="stable")[:details]:
        if errors[i]:
            result["worst"].append({"audio": names[i], "errors": int(errors[i]), **_side_by_side(aligned[i])})
    return result
