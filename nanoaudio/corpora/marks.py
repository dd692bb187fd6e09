"""What transcribers write that is not speech: marks for a pause, for speech not understood, or a segment to skip."""

from collections import Counter
from collections.abc import Sequence

import regex

# As a whole label. Aligners, Praat, TIMIT, conversation analysis and scoring tools write these.
_PAUSE = regex.compile(
    r"[<\[{(](?:sil|sp|pau|pause|silence|silent|eps|no.speech|noise)[>\]})]|<p:?>|\((?:\.+|\d*\.\d+)\)|h?#+"
    r"|inter_segment_gap",
    regex.IGNORECASE,
)
_BARE_PAUSES = ("sil", "sp", "silent", "sounding")  # some languages have these as words
_PAUSES_SHARE = 0.1  # of a tier of words. A word is rarer
_UNCLEAR = r"unk|unknown|unintelligible|inaudible|unclear|indistinct|incomprehensible|foreign|crosstalk|overlap|spn|\?+"
# Anywhere in a label: someone speaks, and the text does not say what.
_UNTRANSCRIBED = regex.compile(
    rf"""
      (?<![\w'-]) (?:x{{3,}} | yyy | spn | ignore_time_segment_in_scoring) (?![\w'-])   # CHAT, aligners and NIST
    | ^\W* www \W*$
    | [<\[{{(/*]+ \s* (?:{_UNCLEAR}) (?:[\s_:][^<>\[\]{{}}()/]{{0,30}})? [>\]}})/*]+      # [inaudible 00:12]
    | \(\(\s*\)\) | \(\s*x+\s*\) | \(\s+\)                                             # LDC and conversation analysis
    | (?<!\S) (?:\?{{3,}} | \*{{3,}}) (?!\S)
    | /RD-[\w-]+/                                                                      # a redacted name
    """,
    regex.VERBOSE | regex.IGNORECASE,
)


def is_pause(label: str) -> bool:
    return label.strip().lower() in _BARE_PAUSES or bool(_PAUSE.fullmatch(label.strip()))


def pauses_among(labels: Sequence[str]) -> set[str]:
    """Of a tier's labels. In a tier of single words, a mark that could be a word must be common, or at an end."""
    counts = Counter(labels)
    is_of_words = 2 * sum(len(label.split()) == 1 for label in labels) > len(labels)

    def is_a_word(label: str) -> bool:
        is_rare = counts[label] < _PAUSES_SHARE * len(labels) and label not in (labels[0], labels[-1])
        return is_of_words and is_rare and label.strip().lower() in _BARE_PAUSES

    return {label for label in counts if is_pause(label) and not is_a_word(label)}


def untranscribed(label: str) -> str:
    """The first mark that stands for speech which the label does not give, or nothing."""
    found = _UNTRANSCRIBED.search(label)
    return found[0].strip() if found else ""
