"""Text in any script: the one normaliser, the symbols a model emits, and error rates."""

from nanoaudio.alphabet.normaliser import RULES_VERSION, Changes, Rules, normalise, normalise_by
from nanoaudio.alphabet.rates import error_rates
from nanoaudio.alphabet.survey import choose_rules, describe_changes, list_counts
from nanoaudio.alphabet.vocab import UNSPACED, Vocab, is_unspaced, space_out
