"""Error rates."""

from collections.abc import Sequence


def error_rates(references: Sequence[str], hypotheses: Sequence[str]) -> dict[str, float]:
    """WER and CER as corpus totals: all edits over all reference words or characters."""
    import jiwer

    rates = {}
    for name, align in {"wer": jiwer.process_words, "cer": jiwer.process_characters}.items():
        counts = align(list(references), list(hypotheses))
        n_edits = counts.substitutions + counts.deletions + counts.insertions
        n_reference = counts.hits + counts.substitutions + counts.deletions
        rates[name] = n_edits / max(1, n_reference)
    return rates
