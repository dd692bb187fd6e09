"""Turn the texts that sources give into labels, and leave out the clips whose text cannot be right."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import regex
from rapidfuzz import fuzz

from nanoaudio.alphabet import cleaning, survey
from nanoaudio.alphabet.rules import TEXT_RULES
from nanoaudio.console import InputError, say
from nanoaudio.corpora import Author, Clip, Corpus, marks, unused

_ALIKE = 60  # the percentage on which two people's transcripts of the same speech agree, at the least
_FOLDING = ["turkish-i", "capitals", "punctuation"]  # the spelling is surveyed before these
_CLEANING = TEXT_RULES[: -len(_FOLDING)]


def merge_captions(clips: list[Clip]) -> list[Clip]:
    """Make one clip of the rows that describe the same audio."""
    merged: dict[tuple[Any, ...], Clip] = {}
    for clip in clips:
        key = clip.audio, clip.channel, clip.start, clip.end, clip.split, clip.model_labelled
        first = merged.setdefault(key, clip)
        if first is not clip:
            first.texts += clip.texts
            first.author = max(first.author, clip.author)
    return list(merged.values())


def spoken(clips: list[Clip], corpus: Corpus) -> list[Clip]:
    """Less those that are marked as a pause or as not understood. A mark does not count if --drop takes all of it."""
    labelled = [clip for clip in clips if clip.texts]
    pauses = marks.pauses_among(labelled)
    unclear = marks.unclear_marks([clip.texts[0] for clip in labelled])

    def is_marked(clip: Clip) -> bool:
        if clip.texts[0] in pauses:
            return corpus.leaves_out("pause-marks", clip, "the label marks a pause")
        for mark in unclear.findall(clip.texts[0]):
            if (mark.strip("<>[]{}()/* ") or mark) in cleaning.drop_patterns(clip.texts[0], corpus.rules):
                return corpus.leaves_out("unclear-marks", clip, f"{mark.lower()!r} marks speech that the text lacks")
        return False

    return [clip for clip in clips if not (clip.texts and is_marked(clip))]


def _with_rivals(clips: list[Clip]) -> set[tuple[str, int | None]]:
    """The files and channels whose transcripts all run to the end, and differ, so that they can only be of parts."""
    firsts: dict[tuple[str, int | None], Clip] = {}
    tracks = set()
    for clip in clips:
        if clip.texts and clip.end is None and not clip.model_labelled:
            first = firsts.setdefault((clip.audio, clip.channel), clip)
            if clip.start != first.start or fuzz.ratio(clip.texts[0].lower(), first.texts[0].lower()) < _ALIKE:
                tracks.add((clip.audio, clip.channel))
    return tracks


def _ask_and_warn(corpus: Corpus) -> None:
    """All the questions come at once, so that one more command can answer them."""
    texts = [text for clip in corpus.clips for text in clip.texts]
    for pair in survey.lookalikes(texts):
        corpus.warn("spelling", pair)
    questions = survey.questions(texts, corpus)
    advice, must_choose = survey.signs_in_words(texts, corpus)
    if must_choose:
        questions.append(advice)
    elif advice:
        corpus.warn("spelling", advice)
    if questions:
        raise InputError(".\n".join(questions))
    if bracketed := [text for text in texts if regex.search(r"\(\p{L}[^()]*+\)", text)]:
        corpus.warn(repr(bracketed[0][:60]), r"words in (brackets) stay; if nobody says them, give --drop '\(.*?\)'")


def make_labels(corpus: Corpus) -> None:
    """Put every text through the rules, in place."""
    for source in filter(Path.is_dir, sorted({Path(clip.given_as) for clip in corpus.clips})):
        unused.check_texts(source, corpus)
    if corpus.clips and not any(clip.texts for clip in corpus.clips):
        say("warning: found no text, so this blob is for pretraining only; docs/data.md lists the layouts with text")
    corpus.rules["turkish"] = survey.is_turkish([text for clip in corpus.clips for text in clip.texts])
    if not corpus.captions:
        corpus.clips = spoken(corpus.clips, corpus)
    for clip in corpus.clips:
        clip.texts = [corpus.normalise(text, clip.source, _CLEANING) for text in clip.texts]
    if not corpus.captions:
        _ask_and_warn(corpus)

    listed = corpus.clips
    corpus.clips = []
    with_rivals = set() if corpus.captions else _with_rivals(listed)
    for clip in listed:
        texts = [corpus.normalise(text, clip.source, _FOLDING) for text in clip.texts]
        clip.texts = [" ".join(text.split()) for text in texts if text.strip()]
        has_rival = clip.end is None and (clip.audio, clip.channel) in with_rivals
        if texts and not clip.texts:
            corpus.skip(clip.source, f"{clip.audio} has no words in its text, notes and signs apart; fill it in")
        elif clip.model_labelled and clip.split in ("val", "test"):
            corpus.skip(clip.source, "a model's label cannot judge a model; correct it and unmark it, or train on it")
        elif has_rival and corpus.applies("rival-texts", clip.source, "".join(clip.texts), ""):
            corpus.skip(clip.source, f"{clip.audio} has differing transcripts and no end times; add them, or keep one")
        else:
            corpus.clips.append(clip)


def without_drafts(corpus: Corpus) -> None:
    """What nobody has touched in a draft would only teach a model its own errors."""
    minutes: dict[Author, float] = defaultdict(float)
    for clip in corpus.clips:
        minutes[clip.author] += ((clip.end or clip.start) - clip.start) / 60
    if set(minutes) == {Author.DRAFT}:
        fix = "correct some, or make clips to train on with infer.py --format clips"
        raise InputError(f"nobody has touched these drafts; {fix}")
    if Author.DRAFT in minutes or Author.CORRECTED in minutes:
        own = f"of the drafts, {minutes[Author.CORRECTED]:.1f} minutes are your own work and are used"
        corpus.remarks.append(f"{own}; {minutes[Author.DRAFT]:.1f} minutes that nobody has touched were left out")
    corpus.clips = [clip for clip in corpus.clips if clip.author != Author.DRAFT]
