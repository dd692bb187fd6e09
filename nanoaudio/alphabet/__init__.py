"""Text in any script: the one normaliser, the symbols a model emits, and error rates."""

from nanoaudio.alphabet.normaliser import RULES_VERSION, Rules, normalise
from nanoaudio.alphabet.rates import error_rates
from nanoaudio.alphabet.vocab import UNSPACED, Vocab, is_unspaced

__all__ = ["RULES_VERSION", "UNSPACED", "Rules", "Vocab", "error_rates", "is_unspaced", "normalise"]
