"""Who speaks: names at the starts of lines, and one name for each person."""

import unicodedata
from collections import Counter
from functools import lru_cache

import regex

from nanoaudio.corpora.clips import Clip
from nanoaudio.corpora.context import Context

_TURN = regex.compile(r"^(?:[-–—](?:\s++|(?=\p{Lu}))|>>++\s*+)")
_OPENING = regex.compile(
    r"""(?: [\[(<{【（] (?P<name>\p{L}[\w\ .'-]{0,39}) [\])>}】）] \s*+ (?P<sure>[:：])? (?=\s*+\S)    # [Ann]
          | \* (?P<name>\w{1,10}) (?P<sure>:)                                                     # *ANN: in CHAT
          | (?P<name>\p{L}[\w.'-]{0,19}(?:\ [\w.'-]{1,20}){0,3}) (?P<plain>:(?!\S)|：) ) \s*+""",
    regex.VERBOSE,
)
_CODE = regex.compile(r"(speaker|spkr?)[ _-]?\w{1,3}", regex.IGNORECASE)
_THROUGHOUT = 0.8  # a meeting's transcript, in which every cue starts with a name
_FEWEST_TURNS = 3
_NOBODY = {"?", "??", "???", "n/a", "nan", "none", "null", "unknown", "unspecified", "unnamed", "not specified"}


def _names(cues: list[list[str]], is_dialogue: bool, keep: str) -> set[str]:
    """Of what stands before a colon or in brackets, the names. In doubt it is a word, such as `said:`."""
    openings = [found for lines in cues for found in map(_OPENING.match, lines) if found]
    names = {found["name"] for found in openings if found["sure"] or _CODE.fullmatch(found["name"])}
    counts = Counter(found["name"] for found in openings if not found["name"].islower())
    n_opened = sum(bool(_OPENING.match(lines[0])) for lines in cues)
    if n_opened >= _THROUGHOUT * len(cues) and 3 * len(counts) <= 2 * counts.total():
        return names | set(counts)
    if not is_dialogue:
        return names

    words = set(regex.findall(r"\w+", " ".join(line for lines in cues for line in lines)))
    plain = {found["name"] for found in openings if found["plain"] and found["name"].lower() not in words}
    if any(word.islower() for word in words):
        names |= {name for name in plain if name.isupper() and (len(name) > 1 or counts[name] > 1)}
    names |= {name for name in plain if name.istitle() and " " in name and counts[name] > 1}
    taking_turns = {name for name in plain if name.istitle() and counts[name] >= _FEWEST_TURNS}
    return names | taking_turns if len(names | taking_turns) > 1 and ":" not in keep else names


def take_names(clips: list[Clip], context: Context, is_dialogue: bool = True) -> list[Clip]:
    """Move the names at the starts of lines to the clips' speakers. Subtitles and scripts are dialogue."""
    cues = [[line.strip() for line in clip.texts[0].strip().split("\n")] for clip in clips]
    if is_dialogue:
        cues = [[_TURN.sub("", line) for line in lines] for lines in cues]
    names = _names(cues, is_dialogue, context.rules.get("keep", ""))
    for clip, lines in zip(clips, cues, strict=True):
        speakers = set()
        for number, line in enumerate(lines):
            found = _OPENING.match(line)
            if found and found["name"] in names:
                speakers.add(found["name"])
                lines[number] = line[found.end() :]
        spoken = " ".join(" ".join(lines).split())
        is_changed = spoken.split() != clip.texts[0].split()
        if is_changed and context.applies("speaker-names", clip.source, clip.texts[0], spoken):
            clip.texts = [spoken]
            clip.speaker = speakers.pop() if len(speakers) == 1 else clip.speaker
    return clips


@lru_cache(maxsize=4096)
def _plain_name(name: str) -> str:
    """The same for Ann Lee, ann_lee and ANN LEE., and for 7, 007 and 7.0. Empty for a word that names nobody."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    if number := regex.fullmatch(r"0*(\d+?)(\.0+)?", folded):
        return number[1]
    plain = " ".join(regex.split(r"[\s._\-\u200b-\u200f\ufeff]+", folded)).strip()
    return "" if plain in _NOBODY else plain


def merge_speakers(context: Context) -> None:
    """Give each speaker one name, or one voice could be on both sides of a split."""
    spellings = {"": ""}
    for clip in sorted(context.clips, key=lambda clip: clip.author):  # no draft renames anyone
        clip.speaker = " ".join(unicodedata.normalize("NFC", clip.speaker).split())
        usual = spellings.setdefault(_plain_name(clip.speaker), clip.speaker)
        if context.applies("speaker-spellings", clip.source, clip.speaker, usual, is_text=False):
            clip.speaker = usual
