"""What transcribers write that is not speech: marks for a pause, for speech not understood, or a segment to skip."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import regex

from nanoaudio.corpora.clips import Clip

# As a whole label. Aligners, Praat, TIMIT, conversation analysis and scoring tools write these.
_PAUSE = regex.compile(
    r"[<\[{(](?:sil|sp|pau|pause|silence|silent|eps|no.speech|noise)[>\]})]|<p:?>|\((?:\.+|\d*\.\d+)\)|h?#+"
    r"|inter_segment_gap",
    regex.IGNORECASE,
)
_BARE_PAUSES = {"sil", "sp", "silent", "sounding", "0"}  # some languages have these as words
_PAUSES_SHARE = 0.1  # of an aligner's words. A word is rarer
_UNCLEAR = r"unk|unknown|unintelligible|inaudible|unclear|indistinct|incomprehensible|foreign|crosstalk|overlap|spn|\?+"
# Anywhere in a label: someone speaks, and the text does not say what.
UNTRANSCRIBED = regex.compile(
    rf"""
      (?<![\w'-]) (?:x{{3,}} | spn | ignore_time_segment_in_scoring) (?![\w'-])         # CHAT, aligners and NIST
    | [<\[{{(/*]+ \s* (?:{_UNCLEAR}) (?:[\s_:][^<>\[\]{{}}()/]{{0,30}})? [>\]}})/*]+      # [inaudible 00:12]
    | \(\(\s*\)\) | \(\s*x+\s*\) | \(\s+\)                                             # LDC and conversation analysis
    | (?<!\S) (?:\?{{3,}} | \*{{3,}}) (?!\S)
    | /RD-[\w-]+/                                                                      # a redacted name
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_OF_CHAT = r"(?<!\S)yyy(?!\S) | ^\W*www\W*$ |"
_ROMAN_NUMERAL = regex.compile(r"\bX{1,3}(?:IX|IV|V?I{1,3}|V)\b")


def unclear_marks(labels: Sequence[str]) -> regex.Pattern[str]:
    """Polish spells a hesitation yyy, so that is a mark only beside CHAT's xxx. Beside XIX or XXI, XXX is a number."""
    of_chat = _OF_CHAT if any("xxx" in label for label in labels) else ""
    but_thirty = r"(?!(?-i:XXX)\b)" if any(map(_ROMAN_NUMERAL.search, labels)) else ""
    return regex.compile(f"{but_thirty} (?: {of_chat} {UNTRANSCRIBED.pattern} )", UNTRANSCRIBED.flags)


def pauses_among(clips: Sequence[Clip]) -> set[str]:
    """The labels that mark a pause. One that may be a word must fill a tier's gaps, or stand apart from phrases."""
    labels = [clip.texts[0].strip(" .").lower() for clip in clips]
    counts = Counter(labels)
    bare = _BARE_PAUSES.intersection(counts)
    phrases = [label for label in labels if " " in label]
    n_abutting = sum(bool(clip.tier) and clip.start == before.end for before, clip in pairwise(clips))
    is_of_words = 2 * len(phrases) < len(labels) - sum(counts[label] for label in bare)
    if bare and 2 * n_abutting < len(clips):
        bare = set() if is_of_words else bare.difference(regex.findall(r"\w+", " ".join(phrases)))
    elif is_of_words:
        bare = {
            label for label in bare if counts[label] >= _PAUSES_SHARE * len(labels) or label in (labels[0], labels[-1])
        }
    if any(label.isdecimal() for label in counts.keys() - bare):
        bare.discard("0")  # in CHAT, a turn with no words
    pairs = zip(clips, labels, strict=True)
    return {clip.texts[0] for clip, label in pairs if label in bare or _PAUSE.fullmatch(clip.texts[0].strip())}
