"""Text in any script: the one normaliser, the symbols a model emits, and error rates."""

from nanoaudio.alphabet.normaliser import RULES_VERSION, Changes, Rules, normalise, normalise_by
from nanoaudio.alphabet.rates import error_rates
from nanoaudio.alphabet.survey import choose_rules, describe_changes, list_counts
from nanoaudio.alphabet.vocab import UNSPACED, Vocab, is_unspaced, space_out

__all__ = [
    "RULES_VERSION",
    "UNSPACED",
    "Changes",
    "Rules",
    "Vocab",
    "choose_rules",
    "describe_changes",
    "error_rates",
    "is_unspaced",
    "list_counts",
    "normalise",
    "normalise_by",
    "space_out",
]
