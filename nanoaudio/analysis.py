"""Score transcripts against references, and say where the errors are."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import jiwer
import numpy as np

from nanoaudio.alphabet import error_rates


def _pairs(reference: list[str], hypothesis: list[str], chunks: Sequence[Any]) -> list[tuple[str, str]]:
    """Each reference word beside what became of it; * stands for nothing."""
    pairs: list[tuple[str, str]] = []
    for chunk in chunks:
        said = reference[chunk.ref_start_idx : chunk.ref_end_idx]
        heard = hypothesis[chunk.hyp_start_idx : chunk.hyp_end_idx]
        pairs += zip(said or ["*"] * len(heard), heard or ["*"] * len(said), strict=True)
    return pairs


def report(
    references: list[str], hypotheses: list[str], names: list[str], speakers: list[str], details: int = 0
) -> dict[str, Any]:
    """Rates, edits and a 95% bootstrap interval over clips. `details` adds speakers, and that many of the worst."""
    out = jiwer.process_words(references, hypotheses)
    aligned = list(map(_pairs, out.references, out.hypotheses, out.alignments))
    errors = np.array([sum(a != b for a, b in pairs) for pairs in aligned])
    sizes = np.array(list(map(len, out.references)))

    def rate(chosen: np.ndarray) -> float:
        return float(errors[chosen].sum() / max(1, sizes[chosen].sum()))

    rng = np.random.default_rng(0)
    resampled = [rate(rng.integers(len(errors), size=len(errors))) for _ in range(1000)]
    result: dict[str, Any] = {**error_rates(references, hypotheses)}
    result["wer_interval"] = np.percentile(resampled, [2.5, 97.5]).round(4).tolist()
    result |= {"words": int(sizes.sum()), "errors": int(errors.sum())}
    result |= {"substitutions": out.substitutions, "deletions": out.deletions, "insertions": out.insertions}
    if details:
        who = np.array(speakers)
        result["speakers"] = {name: rate(who == name) for name in sorted(set(speakers) - {""})}
        confusions = Counter(pair for pairs in aligned for pair in pairs if pair[0] != pair[1]).most_common(details)
        result["confusions"] = [{"reference": a, "hypothesis": b, "count": count} for (a, b), count in confusions]
        result["worst"] = [
            {
                "audio": names[i],
                "errors": int(errors[i]),
                "ref": " ".join(a.ljust(len(b)) for a, b in aligned[i]),
                "hyp": " ".join(b.ljust(len(a)) for a, b in aligned[i]),
            }
            for i in np.argsort(-errors, kind="stable")[:details]
            if errors[i]
        ]
    return result
