"""Which of a recording's tiers hold its transcription. Tiers that hold different things are never mixed."""

import fnmatch
import re
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from statistics import median

from nanoaudio.console import InputError
from nanoaudio.corpora import marks
from nanoaudio.corpora.clips import Clip, Undecided
from nanoaudio.corpora.context import Context
from nanoaudio.corpora.paths import fold
from nanoaudio.textfiles.rows import column_name

MAX_TIERS = 200
_WORD_TIER = re.compile(r"(^|_)words?(_|$)")
_NOT_SPEECH = re.compile(
    r"(^|_)(translat\w*|tradu\w*|\w*bersetzung|ft[a-z]?|gloss\w*|notes?|comment\w*|kommentar\w*|remarks?|noises?"
    r"|events?|gestures?|phones?|phonemes?|syllables?|tones?|pos|ref)(_|$|\d)"
)
_SPEAKER_AND_KIND = re.compile(r"@| - ")  # tx@Ann in ELAN, Ann - words from aligners
_LISTENERS_SHARE = 1 / 3
_WORD_SECONDS = 0.5  # annotations that are usually shorter are words or less
_PAUSE_SECONDS = 0.3
_JOINED_SECONDS = 15


@dataclass(eq=False)
class Tier:
    name: str
    clips: list[Clip]
    speaker: str = ""  # ELAN's participant
    kind: str = ""  # ELAN's linguistic type
    parent: str = ""
    number: int = 0  # in its file, from 1


def _end(clip: Clip) -> float:
    return clip.end or clip.start


def _hosts(tier: Tier, other: Tier) -> list[Clip | None]:
    """For each annotation of a tier, the annotation of another in which its middle lies."""
    starts = [clip.start for clip in other.clips]
    hosts = []
    for clip in tier.clips:
        middle = (clip.start + _end(clip)) / 2
        host = other.clips[bisect_right(starts, middle) - 1]
        hosts.append(host if host.start <= middle <= _end(host) else None)
    return hosts


def _lies_mostly_within(tier: Tier, other: Tier) -> bool:
    return 2 * sum(map(bool, _hosts(tier, other))) > len(tier.clips)


def _run_side_by_side(a: Tier, b: Tier) -> bool:
    """People mostly take turns, so their tiers do not."""
    return _lies_mostly_within(a, b) or _lies_mostly_within(b, a)


def _letters(clips: Iterable[Clip]) -> str:
    return "".join(letter for clip in clips for letter in fold(clip.texts[0]) if letter.isalnum())


def is_of_words(tier: Tier) -> bool:
    return bool(_WORD_TIER.search(column_name(tier.name)))


def is_not_speech(tier: Tier) -> bool:
    return bool(_NOT_SPEECH.search(column_name(tier.name)))


def _times_words_of(words: Tier, tier: Tier) -> bool:
    """Whether a tier only gives the times of another's words."""
    if words is tier or is_of_words(tier) or is_not_speech(tier):
        return False
    if is_of_words(words):  # a correction may have left some of them behind
        pairs = zip(words.clips, _hosts(words, tier), strict=True)
        n_found = sum(fold(word.texts[0]) in fold(host.texts[0]) for word, host in pairs if host)
        return 2 * n_found > len(words.clips)
    return len(words.clips) > len(tier.clips) and _letters(words.clips) == _letters(tier.clips)


def annotate_the_same_speech(a: Tier, b: Tier) -> bool:
    """As a translation or a gloss does. A listener, whose words also lie within the talker's, says far less."""
    fewer, more = sorted([a, b], key=lambda tier: len(_letters(tier.clips)))
    said_meanwhile = _letters(filter(None, _hosts(fewer, more)))
    says_as_much = len(_letters(fewer.clips)) > _LISTENERS_SHARE * len(said_meanwhile)
    return a.name == b.parent or b.name == a.parent or (says_as_much and _run_side_by_side(a, b))


def _are_two_speakers(a: Tier, b: Tier) -> bool:
    if a.kind != b.kind or bool(a.parent) != bool(b.parent) or annotate_the_same_speech(a, b):
        return False
    return a.speaker != b.speaker if a.speaker and b.speaker else not _run_side_by_side(a, b)


def listing(tiers: list[Tier]) -> str:
    lines = [f"{tier.number}. {tier.name!r} ({len(tier.clips)}): {tier.clips[0].texts[0][:60]!r}" for tier in tiers]
    return "".join(f"\n  {line}" for line in lines)


def must_choose(path: Path, tiers: list[Tier]) -> Undecided:
    fix = "choose the transcription with --tier NAME, and repeat that if each speaker has a tier"
    return Undecided(f"{path}: its tiers may hold different things; {fix}:{listing(tiers)}")


def _without_flag(path: Path, tiers: list[Tier], context: Context) -> list[Tier]:
    def is_passed_over(words: Tier) -> bool:
        others = [tier for tier in tiers if _times_words_of(words, tier)]
        return bool(others) and context.may("word-tiers", path, words.name, f"only {others[0].name}")

    chosen = [tier for tier in tiers if not is_passed_over(tier)]
    names = ", ".join(tier.name for tier in chosen)
    if any(map(is_not_speech, chosen)) or not all(_are_two_speakers(a, b) for a, b in combinations(chosen, 2)):
        raise must_choose(path, tiers)
    if len(chosen) > 1 and not context.may("speaker-tiers", path, names, f"{len(chosen)} speakers"):
        raise must_choose(path, tiers)
    if len(chosen) > 1 and not all(tier.speaker for tier in chosen):
        context.warn(f"{path} ({names})", "each tier was read as one speaker; if some are not, choose with --tier")
    return chosen


def _aliases(tier: Tier) -> list[str]:
    return list(map(fold, [tier.name, tier.kind, *_SPEAKER_AND_KIND.split(tier.name)]))


def named(names: list[str], tiers: list[Tier]) -> list[Tier]:
    """By its name or number, or else by a pattern for its name, half of its name, or its type."""
    found: list[Tier] = []
    for name in map(fold, names):
        exact = [tier for tier in tiers if fold(tier.name) == name]
        numbered = [tier for tier in tiers if str(tier.number) == name]
        found += exact or numbered or [tier for tier in tiers if fnmatch.filter(_aliases(tier), name)]
    return [tier for tier in tiers if tier in found]


def _chosen(path: Path, tiers: list[Tier], context: Context, any_tier: bool) -> list[Tier]:
    """By --tier, or by the --tier that a run remembers, in a file that has it."""
    chosen = named(context.tiers or context.rules.get("tier", []), tiers)
    if not chosen and context.tiers and not any_tier:
        raise InputError(f"it has no text in a tier {' or '.join(context.tiers)}; give --tier one of:{listing(tiers)}")
    for a, b in combinations(chosen, 2):
        if not (a.speaker and b.speaker and a.speaker != b.speaker) and annotate_the_same_speech(a, b):
            fix = f"give --tier one name or number:{listing([a, b])}"
            raise Undecided(f"{path}: two of the tiers annotate the same speech; {fix}")
    return chosen or _without_flag(path, tiers, context)


def _joined(clips: list[Clip], context: Context) -> list[Clip]:
    """Words and phones are too short to train on one by one, so those between two pauses become one clip."""
    if median(_end(clip) - clip.start for clip in clips) >= _WORD_SECONDS:
        return clips
    joined = clips[:1]
    for clip in clips[1:]:
        last = joined[-1]
        text = f"{last.texts[0]} {clip.texts[0]}"
        is_near = clip.start - _end(last) < _PAUSE_SECONDS and _end(clip) - last.start <= _JOINED_SECONDS
        is_alike = clip.author == last.author and not marks.UNTRANSCRIBED.search(text)  # so only the mark is lost
        if is_near and is_alike and context.applies("joined-words", clip.source, clip.texts[0], text, is_text=False):
            joined[-1] = replace(last, texts=[text], end=clip.end)
        else:
            joined.append(clip)
    return joined


def _speaker(tier: Tier, n_chosen: int) -> str:
    """A lone tier's name says what it holds more often than who speaks."""
    if "@" in tier.name:
        return tier.name.rpartition("@")[2]
    return tier.name.split(" - ")[0] if n_chosen > 1 else ""


def transcription(path: Path, tiers: list[Tier], context: Context, any_tier: bool = False) -> list[Clip]:
    """The clips of the tiers that --tier names, or of those that can only be the transcription."""
    context.has_tiers = True
    pauses = {}
    for number, tier in enumerate(tiers, 1):
        tier.number = number
        filled = sorted((clip for clip in tier.clips if clip.texts[0].strip()), key=lambda clip: clip.start)
        for clip in filled:
            clip.tier = tier.name
        labels = marks.pauses_among(filled) if context.is_on("pause-marks") else set()
        pauses[number] = [clip for clip in filled if clip.texts[0] in labels]
        tier.clips = [clip for clip in filled if clip.texts[0] not in labels]
    tiers = [tier for tier in tiers if tier.clips]
    if not tiers:
        fix = "transcribe it, or let a model fill its segments: infer.py MODEL --fill FILE --out FOLDER"
        raise InputError(f"none of its tiers has any text; {fix}")
    if len(tiers) > MAX_TIERS:
        raise InputError(f"it has more than {MAX_TIERS} tiers; delete those that are not needed")

    clips = []
    chosen = _chosen(path, tiers, context, any_tier)
    for tier in chosen:
        for pause in pauses[tier.number]:
            context.applies("pause-marks", pause.source, pause.texts[0], "")
        for clip in _joined(tier.clips, context):
            clip.speaker = clip.speaker or tier.speaker or _speaker(tier, len(chosen))
            clips.append(clip)
    return sorted(clips, key=lambda clip: clip.start)
