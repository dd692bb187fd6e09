"""Text in any script: the rules that make labels of it, the symbols a model emits, and error rates."""

from nanoaudio.alphabet.cleaning import UNSPACED, Rules
from nanoaudio.alphabet.rates import compare_characters, compare_words, error_rates, in_words
from nanoaudio.alphabet.rules import RULES, RULES_VERSION, Rulebook, normalise, normalise_by
from nanoaudio.alphabet.vocab import Vocab, is_unspaced, space_out
