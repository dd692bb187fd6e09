"""Praat's TextGrid, in its long and its short form: https://www.fon.hum.uva.nl/praat/manual/TextGrid_file_formats.html"""

import re
from collections.abc import Iterator
from pathlib import Path

from nanoaudio.console import InputError
from nanoaudio.corpora import drafts
from nanoaudio.corpora.clips import Clip, Found, Skipped
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.tiers import Tier, draft_transcription, transcription
from nanoaudio.corpora.times import span

# Both forms are the same strings and numbers in the same order. The long one has labels between them.
_TOKEN = re.compile(r'"(?P<string>(?:[^"]++|"")*+)"|(?<![^\s=])(?P<number>-?\d[\d.e+-]*+)(?!\S)|!.*', re.IGNORECASE)
_FIX = "open it in Praat and choose Save as text file"


class _Values:
    """A TextGrid's strings and numbers, one after the other."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = (token for token in _TOKEN.finditer(text) if token.lastgroup)
        self.line = 1
        self.position = 0

    def take(self, kind: str) -> str:
        token = next(self.tokens, None)
        if not token:
            raise InputError(f"the TextGrid is cut short; {_FIX}")
        self.line += self.text.count("\n", self.position, token.start())
        self.position = token.start()
        if token.lastgroup != kind:
            raise InputError(f"line {self.line} should have a {kind}; double any quotes within a text, or {_FIX}")
        return token[kind].replace('""', '"')

    def count(self) -> int:
        number = self.take("number")
        if not number.isdecimal() or len(number) > 9:
            raise InputError(f"line {self.line} should have a count; {_FIX}")
        return int(number)

    def times(self) -> tuple[str, str]:
        return self.take("number"), self.take("number")


def textgrid_clips(path: Path, audio: str, context: Context) -> Iterator[Found]:
    values = _Values("\n".join(context.read_lines(path)))
    if "ooTextFile" not in values.text[:100]:
        raise InputError(f"not a TextGrid in text form; {_FIX}")
    values.take("string")
    if values.take("string") != "TextGrid":
        raise InputError(f"not a TextGrid in the long or the short form; {_FIX}")
    _, end = values.times()

    tiers = []
    for _ in range(values.count()):
        has_intervals = values.take("string") == "IntervalTier"
        tier = Tier(values.take("string"), [])
        tiers.append(tier)
        values.times()
        for _ in range(values.count()):
            times = values.times() if has_intervals else (values.take("number"),)  # a point is no clip
            text = values.take("string")
            if has_intervals and text.strip():
                source = f"{path}:{values.line}"
                try:
                    tier.clips.append(Clip(source, audio, [text], *span(*times)))
                except InputError as error:
                    yield Skipped(source, error)
    if next(values.tokens, None):
        raise InputError(f"it holds more intervals or tiers than it declares; {_FIX}")
    mark = drafts.mark_in_time(end)
    has_our_tiers = [tier.name for tier in tiers] == [drafts.UTTERANCES, drafts.WORDS]
    is_of_version_02 = has_our_tiers and len(end.partition(".")[2]) <= 3  # it ended on a whole millisecond
    if mark or is_of_version_02:
        yield from draft_transcription(path, tiers, mark, context)
    else:
        yield from transcription(path, tiers, context)
