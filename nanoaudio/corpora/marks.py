"""What transcribers write that is not speech: marks for a pause, for speech not understood, or a segment to skip."""

import regex

# As a whole label. Aligners, Praat, TIMIT, conversation analysis and scoring tools write these.
_PAUSE = regex.compile(
    r"[<\[{(]?(?:sil|sp|pau|pause|silence|silent|sounding|h#|epi|eps|no.speech|noise|inter_segment_gap)[>\]})]?"
    r"|<p:?>|\((?:\.+|\d*\.\d+)\)|#+",
    regex.IGNORECASE,
)
_PLAIN_WORDS = ("pause", "silence", "noise")  # with no brackets, these may well be spoken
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
    label = label.strip()
    return bool(_PAUSE.fullmatch(label)) and label.lower() not in _PLAIN_WORDS


def untranscribed(label: str) -> str:
    """The first mark that stands for speech which the label does not give, or nothing."""
    found = _UNTRANSCRIBED.search(label)
    return found[0].strip() if found else ""
