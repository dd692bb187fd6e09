"""Error rates."""

from collections.abc import Sequence
from typing import Any


def _rate(counts: Any) -> float:
    n_edits = counts.substitutions + counts.deletions + counts.insertions
    n_reference = counts.hits + counts.substitutions + counts.deletions
    return n_edits / max(1, n_reference)


def error_rates(references: Sequence[str], hypotheses: Sequence[str]) -> dict[str, float]:
    """WER and CER as corpus totals: all edits over all reference words or characters."""
    import jiwer

    pair = list(references), list(hypotheses)
    return {"wer": _rate(jiwer.process_words(*pair)), "cer": _rate(jiwer.process_characters(*pair))}
