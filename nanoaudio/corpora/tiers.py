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
from nanoaudio.corpora import drafts, marks
from nanoaudio.corpora.clips import Author, Clip, Found, Skipped, Undecided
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
_NEAR_SECONDS = 0.02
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


def _share_inside(tier: Tier, other: Tier) -> float:
    return sum(map(bool, _hosts(tier, other))) / len(tier.clips)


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
        return 2 * sum(fold(word.texts[0]) in fold(host.texts[0]) for word, host in pairs if host) > len(words.clips)
    return len(words.clips) > len(tier.clips) and _letters(words.clips) == _letters(tier.clips)


def annotate_the_same_speech(a: Tier, b: Tier, least_share: float = _LISTENERS_SHARE) -> bool:
    """As a translation or a gloss does. A listener whose words start on the talker's boundaries says far less."""
    if a.name == b.parent or b.name == a.parent:
        return True
    n_together = 0
    for tier, other in (a, b), (b, a):
        pairs = zip(tier.clips, _hosts(tier, other), strict=True)
        n_together = max(n_together, sum(abs(clip.start - host.start) < _NEAR_SECONDS for clip, host in pairs if host))
    fewer, more = sorted([a, b], key=lambda tier: len(_letters(tier.clips)))
    says_as_much = len(_letters(fewer.clips)) >= least_share * len(_letters(filter(None, _hosts(fewer, more))))
    return says_as_much and 2 * n_together > min(len(a.clips), len(b.clips))


def _are_two_speakers(a: Tier, b: Tier) -> bool:
    if a.kind != b.kind or bool(a.parent) != bool(b.parent) or annotate_the_same_speech(a, b, least_share=0):
        return False
    if a.speaker and b.speaker:
        return a.speaker != b.speaker
    return max(_share_inside(a, b), _share_inside(b, a)) <= 0.5  # people mostly take turns


def listing(tiers: list[Tier]) -> str:
    lines = [f"{tier.number}. {tier.name!r} ({len(tier.clips)}): {tier.clips[0].texts[0][:60]!r}" for tier in tiers]
    return "".join(f"\n  {line}" for line in lines)


def must_choose(path: Path, tiers: list[Tier]) -> Undecided:
    fix = "choose the transcription with --tier NAME, once for each speaker"
    return Undecided(f"{path}: its tiers may hold different things; {fix}:{listing(tiers)}")


def _without_flag(path: Path, tiers: list[Tier], context: Context) -> list[Tier]:
    chosen = [words for words in tiers if not any(_times_words_of(words, tier) for tier in tiers)]
    is_doubtful = any(is_not_speech(tier) for tier in chosen)
    if is_doubtful or not all(_are_two_speakers(a, b) for a, b in combinations(chosen, 2)):
        raise must_choose(path, tiers)
    if len(chosen) > 1 and not all(tier.speaker for tier in chosen):
        names = ", ".join(tier.name for tier in chosen)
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


def tiers_to_fill(path: Path, tiers: list[Tier], usual_name: str, context: Context) -> list[Tier]:
    """Those that --tier names, or that are named as in training, or that can only be the speakers' own."""
    for names in context.tiers, [usual_name] if usual_name else []:
        if chosen := named(names, tiers):
            return chosen
        if context.tiers:
            raise InputError(f"it has no tier {' or '.join(context.tiers)}; give --tier one of:{listing(tiers)}")
    spoken = [tier for tier in tiers if not is_not_speech(tier)]
    spoken = [tier for tier in spoken if not is_of_words(tier)] or spoken
    for a, b in combinations(spoken, 2):
        are_other_people = a.speaker != b.speaker if a.speaker and b.speaker else not _share_their_segments(a, b)
        if not are_other_people or a.kind != b.kind:
            raise must_choose(path, tiers)
    return spoken


def _share_their_segments(a: Tier, b: Tier) -> bool:
    own, other = ({(clip.start, clip.end) for clip in tier.clips} for tier in (a, b))
    return 2 * len(own & other) > min(len(own), len(other))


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


def transcription(
    path: Path, tiers: list[Tier], context: Context, may_join: bool = True, any_tier: bool = False
) -> list[Clip]:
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
        for clip in _joined(tier.clips, context) if may_join else tier.clips:
            clip.speaker = clip.speaker or tier.speaker or _speaker(tier, len(chosen))
            clips.append(clip)
    return sorted(clips, key=lambda clip: clip.start)


def _texts(tiers: list[Tier]) -> list[str]:
    return [clip.texts[0] for tier in tiers for clip in tier.clips]


def draft_transcription(path: Path, tiers: list[Tier], mark: str, context: Context) -> list[Found]:
    """The clips of a draft of ours. Its tier of words is the model's, and is read only if it alone was corrected.

    Drafts of version 0.2 have no `mark`, and count as corrected if the two tiers differ.
    """
    words = [tier for tier in tiers if tier.name == drafts.WORDS and tier.clips]
    others = [tier for tier in tiers if tier.name not in (drafts.WORDS, drafts.DOUBTS) and tier.clips]
    timed, written = ("".join("".join(_texts(own)).split()) for own in (words, others))
    agree = sorted(timed) == sorted(written) if len(others) > 1 else timed == written  # speakers' turns interleave
    if mark:
        author = drafts.author_by(mark, _texts(others))
    else:
        author = Author.DRAFT if agree else Author.CORRECTED
    if author == Author.DRAFT and words and not agree:
        context.warn(path, "only its words were corrected, so those were read in place of its utterances")
        others, author = words, Author.CORRECTED
    if not others:
        return [
            Skipped(str(path), "no utterance of this draft has any text; fill some in, or move it away", "", author)
        ]

    clips = transcription(path, others, context, any_tier=True)
    for clip in clips:
        clip.author = author
    return list(clips)
