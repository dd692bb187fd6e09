"""Every rule that alters a label, drops a clip or pairs two files, and the one piece of code that applies them."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from nanoaudio.alphabet import cleaning
from nanoaudio.alphabet.cleaning import Change, Rules

RULES_VERSION = 3
_N_EXAMPLES = 20


class Rule(NamedTuple):
    does: str
    change: Change | None = None  # every text goes through those that have one, in this order


RULES = {
    # Pairing files, and reading them
    "encodings": Rule("guesses the encoding of a file that is not Unicode"),
    "known-tables": Rule("reads a table with no header as LJSpeech's or FLEURS's, by its shape"),
    "split-names": Rule("takes the split from the name of a table or a folder"),
    "dev-as-a-name": Rule("takes Dev or Val for a person, where no training set lies beside it"),
    "word-tiers": Rule("passes over a tier that only gives the times of another's words"),
    "speaker-tiers": Rule("reads each of several tiers as one speaker's transcription"),
    "own-microphones": Rule("cuts each speaker of an ELAN file from the linked recording that has their name"),
    "texts-elsewhere": Rule("pairs a recording with the one transcript of its name in another folder"),
    "moved-paths": Rule("finds a missing recording by the end of its path"),
    "near-names": Rule("finds a missing recording in other letter case, with another extension, or in a subfolder"),
    "channels-from-one": Rule("counts channels from 1, where one is named that counting from 0 would lack"),
    "thousands": Rule("reads a mark in a time as one of thousands, where other times have another for decimals"),
    "time-units": Rule("reads whole-number times as milliseconds or samples, where only that fits the audio"),
    "grid-start": Rule("moves back to 0 a TextGrid that starts later and is as long as its recording"),
    "repeated-cues": Rule("keeps the words of rolling or highlighted subtitles only where they first appear"),
    "lingering-cues": Rule("ends each subtitle where the next starts, if most overlap"),
    "sound-descriptions": Rule("removes what subtitles have in brackets or parentheses"),
    "speaker-names": Rule("takes a name, or the dash of a turn, from the start of a line"),
    "speaker-spellings": Rule("takes names that differ only in case, spacing or leading zeros for one speaker"),
    "joined-words": Rule("joins the words or phones of a tier into clips between pauses"),
    # Leaving clips out
    "pause-marks": Rule("leaves out a clip whose label marks a pause"),
    "unclear-marks": Rule("leaves out a clip with a mark for speech that its text does not give"),
    "rival-texts": Rule("skips a recording that has differing transcripts and no end times"),
    "other-clock": Rule("skips a recording whose times overrun it, and would fit if they began sooner"),
    "too-much-text": Rule("leaves out a clip whose text nobody could say in its time"),
    "later-drafts": Rule("leaves out a clip of a draft if a later draft has most of its speech"),
    "overlaps": Rule("does not hold out for validation a clip that overlaps another"),
    # From a text to its label
    "double-encoding": Rule("mends text that was encoded twice", cleaning.mend_encoding),
    "drop": Rule("removes what --drop matches", cleaning.drop_patterns),
    "readings": Rule("removes ruby readings", cleaning.remove_readings),
    "markup": Rule("removes the tags of HTML and subtitles", cleaning.remove_markup),
    "infixes": Rule("removes the brackets around a few letters within a word", cleaning.open_infixes),
    "notes": Rule("removes notes and events in brackets", cleaning.remove_notes),
    "letter-shapes": Rule("makes presentation forms, ligatures and wide letters plain", cleaning.plain_shapes),
    "replace": Rule("respells as --replace says", cleaning.replace_letters),
    "invisible": Rule("removes control and formatting characters", cleaning.remove_invisible),
    "remove": Rule("turns the signs of --remove into spaces", cleaning.remove_signs),
    "apostrophes": Rule("straightens apostrophes and quotation marks", cleaning.straighten),
    "turkish-i": Rule("takes I for the capital of ı, in Turkish words", cleaning.undot),
    "capitals": Rule("puts text into small letters", cleaning.lower_case),
    "punctuation": Rule("turns punctuation and signs into spaces", cleaning.words),
    # Stopping to ask
    "case-check": Rule("stops where capitals are part of the spelling"),
    "notes-check": Rule("stops where the words in brackets seem to be spoken"),
    "names-check": Rule("stops where many texts start with what may be a name"),
    "files-check": Rule("stops where text files lie unused beside recordings with no text"),
    "fit-check": Rule("stops where a source's labels do not fit their audio"),
}
TEXT_RULES = [name for name, rule in RULES.items() if rule.change]
_SINCE_VERSION_2 = ("double-encoding", "readings", "markup", "infixes", "notes", "letter-shapes")


@dataclass
class Acts:
    """What one rule has done."""

    count: int = 0
    examples: list[dict[str, str]] = field(default_factory=list)  # the first few
    before: Counter[str] = field(default_factory=Counter)  # the characters of all the texts that it changed
    after: Counter[str] = field(default_factory=Counter)


class Rulebook:
    """The user's choices, and an account of what the rules have done under them."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.acts: dict[str, Acts] = defaultdict(Acts)
        self.may = cache(partial(self.applies, is_text=False))  # for a guess about a file, which then counts once

    def is_on(self, name: str) -> bool:
        assert name in RULES
        if name in ("capitals", "turkish-i") and self.rules.get("keep_case"):
            return False
        if name == "punctuation" and self.rules.get("keep_punctuation"):
            return False
        return name not in self.rules.get("without", ())

    def applies(self, name: str, place: object, before: str, after: str, is_text: bool = True) -> bool:
        """Whether a rule may make `after` of `before`. If so, that is counted. They may also be times or paths."""
        if before == after or not self.is_on(name):
            return False
        if place:
            acts = self.acts[name]
            acts.count += 1
            if acts.count <= _N_EXAMPLES:
                acts.examples.append({"place": str(place), "before": before, "after": after})
            if is_text:
                acts.before.update(before)
                acts.after.update(after)
        return True

    def normalise(self, text: str, place: str = "", names: Iterable[str] = TEXT_RULES) -> str:
        """Put a text through rules. Only one that has a `place` is counted."""
        text = unicodedata.normalize("NFC", text)
        for name in names:
            change = RULES[name].change
            changed = unicodedata.normalize("NFC", change(text, self.rules)) if change else text
            if changed != text and self.applies(name, place, text, changed):
                text = changed
        return text

    def account(self) -> dict[str, dict[str, Any]]:
        """For each rule that has acted: how often, where, and the characters that it removed and added."""
        account = {}
        for name in filter(self.acts.__contains__, RULES):
            acts = self.acts[name]
            account[name] = {
                "does": RULES[name].does,
                "count": acts.count,
                "examples": acts.examples,
                "removed": dict((acts.before - acts.after).most_common()),
                "added": dict((acts.after - acts.before).most_common()),
            }
        return account


def normalise_by(rules: Rules, text: str) -> str:
    """By the rules of a blob or a run. Labels, language-model text and scores all pass here."""
    book = Rulebook(rules if "version" in rules else rules | {"without": _SINCE_VERSION_2})
    return " ".join(book.normalise(text).split())


def normalise(text: str, **choices: Any) -> str:
    return normalise_by({"version": RULES_VERSION} | choices, text)
