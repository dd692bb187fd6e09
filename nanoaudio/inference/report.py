"""One page on which to listen to a model's errors. It holds its audio, runs no script and fetches nothing."""

import base64
import html
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import regex
import soundfile
from rapidfuzz.distance import Levenshtein

from nanoaudio import SAMPLE_RATE
from nanoaudio.alphabet import error_rates, is_unspaced
from nanoaudio.console import counted, printable
from nanoaudio.corpora import Clip
from nanoaudio.inference import analysis
from nanoaudio.inference.scoring import Evaluation
from nanoaudio.inference.sources import by_recording
from nanoaudio.timing.words import UNSPACED_BREAK

# Together these keep a page under 10 MB.
MAX_CLIPS = 40
MAX_PLAYED_SECONDS = 30
MAX_CHARACTERS = 600  # of each text
MAX_SPEAKERS = 100
MAX_CONFUSIONS = 30

_ALIKE = 0.5  # in words at least this similar, the characters that differ are marked too
_WORD_START = regex.compile(rf"(?<=\s) | (?<=\S)(?=\s) | (?<=\S){UNSPACED_BREAK.pattern}", regex.VERBOSE)
_CHARACTER = regex.compile(r"\X")
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; media-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>nanoaudio report</title>
<style>
  body { font: 16px/1.5 system-ui, sans-serif; color: #222; max-width: 58rem; margin: 1.5rem auto; padding: 0 1rem }
  h1 { font-size: 1.3rem; overflow-wrap: anywhere }
  h2 { font-size: 1.05rem; margin: 1rem 0 .3rem }
  .tables { display: flex; flex-wrap: wrap; gap: 0 2rem }
  .tables div { max-height: 10rem; overflow-y: auto }
  table { border-collapse: collapse }
  th, td { padding: 0 1rem 0 0; text-align: start; vertical-align: baseline }
  td, small { overflow-wrap: anywhere }
  th, small { color: #666; font-size: .85rem; font-weight: normal }
  article { border-top: 1px solid #ddd; padding: .5rem 0 }
  article header { display: flex; flex-wrap: wrap; align-items: center; gap: 0 1rem }
  article header small { flex: 1 1 15rem }
  article table { width: 100% }
  article th { width: 4rem }
  article td { font-size: 1.15rem; font-variant-ligatures: no-common-ligatures }
  audio { height: 2rem }
  mark { background: #ffe9a8; color: inherit }
  mark mark { background: #ff9d8a; text-decoration: underline }
</style>
"""


@dataclass
class Candidate:
    """A model, and its normalised text for each clip."""

    name: str
    texts: list[str]


def _text(value: object) -> str:
    """Every piece of the user's text passes here or through _marked."""
    text = str(value)
    shortened = text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + "…"
    return f"<bdi>{html.escape(printable(shortened))}</bdi>"


def _table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["".join(f"<th>{_text(cell)}" for cell in header)]
    lines += ["".join(f"<td>{_text(cell)}" for cell in row) for row in rows]
    if len(lines) == 1:
        return ""
    return f"<section><h2>{title}</h2><div><table><tr>{'<tr>'.join(lines)}</table></div></section>"


def _mark(content: str) -> str:
    return f"<mark>{content}</mark>" if content else ""


def _marked_characters(text: str, other: str) -> str:
    ours = _CHARACTER.findall(text)
    parts = []
    for edit in Levenshtein.opcodes(ours, _CHARACTER.findall(other)):
        part = html.escape("".join(ours[edit.src_start : edit.src_end]))
        parts.append(part if edit.tag == "equal" else _mark(part))
    return "".join(parts)


def _marked(text: str, other: str) -> str:
    """`text` as HTML, with the words that differ from `other` marked. No mark parts a letter from its accents."""
    ours = _WORD_START.split(printable(text[:MAX_CHARACTERS]))
    theirs = _WORD_START.split(printable(other[:MAX_CHARACTERS]))
    parts = []
    for edit in Levenshtein.opcodes(ours, theirs):
        part = "".join(ours[edit.src_start : edit.src_end])
        opposite = "".join(theirs[edit.dest_start : edit.dest_end])
        if edit.tag == "equal":
            parts.append(html.escape(part))
        elif Levenshtein.normalized_similarity(part, opposite) >= _ALIKE:
            parts.append(_mark(_marked_characters(part, opposite)))
        else:
            parts.append(_mark(html.escape(part)))
    return "".join(parts) + ("…" if len(text) > MAX_CHARACTERS else "")


def _player(audio: np.ndarray) -> str:
    played = audio[: MAX_PLAYED_SECONDS * SAMPLE_RATE]
    mp3 = io.BytesIO()  # which every browser plays
    soundfile.write(mp3, played, SAMPLE_RATE, format="MP3", bitrate_mode="CONSTANT", compression_level=0.8)
    source = base64.b64encode(mp3.getvalue()).decode()
    note = f"<small>the first {MAX_PLAYED_SECONDS} s</small>" if len(played) < len(audio) else ""
    return f'<audio controls src="data:audio/mpeg;base64,{source}"></audio>{note}'


def _totals(references: list[str], candidates: list[Candidate]) -> str:
    rows = []
    for letter, candidate in zip("AB", candidates, strict=False):
        rates = error_rates(references, candidate.texts)
        rows.append([letter, candidate.name, f"{rates['wer']:.1%}", f"{rates['cer']:.1%}"])
    totals = _table("Totals", ["", "model", "wrong words", "wrong characters"], rows)
    if len(candidates) == 1:
        return totals
    differences = analysis.difference(references, candidates[0].texts, candidates[1].texts)
    return totals + "".join(f"<div>{verdict}.</div>" for verdict in verdicts("A", "B", references, differences))


def verdicts(first: str, second: str, references: list[str], differences: dict[str, Any]) -> Iterator[str]:
    """What analysis.difference found, in words."""
    units = {"cer": "characters"} | ({} if is_unspaced(references) else {"wer": "words"})
    for unit, noun in units.items():
        result = differences[unit]
        better, sign = (first, 1) if result["difference"] > 0 else (second, -1)
        low, high = sorted(100 * sign * bound for bound in result["interval"])
        size = f"{100 * abs(result['difference']):.1f} points (95% interval {low:.1f} to {high:.1f})"
        certainty = "more than chance" if result["more_than_noise"] else "too few clips to rule out chance"
        if result["difference"]:
            yield f"{better} gets fewer {noun} wrong, by {size}: {certainty}"
        else:
            yield f"both models get the same number of {noun} wrong"


def _speakers(clips: list[Clip], references: list[str], candidates: list[Candidate]) -> str:
    clips_of = defaultdict(list)
    for i, clip in enumerate(clips):
        if clip.speaker:
            clips_of[clip.speaker].append(i)

    def rates(speaker: str) -> list[float]:
        own = clips_of[speaker]
        said = [references[i] for i in own]
        return [error_rates(said, [candidate.texts[i] for i in own])["cer"] for candidate in candidates]

    rows = []
    for speaker in sorted(clips_of, key=rates, reverse=True)[:MAX_SPEAKERS]:
        rows.append([speaker, len(clips_of[speaker]), *(f"{rate:.1%}" for rate in rates(speaker))])
    header = ["speaker", "clips", *(f"CER of {letter}" for letter in "AB"[: len(candidates)])]
    return _table(f"Speakers, worst first ({len(rows)} of {len(clips_of)})", header, rows)


def _confusions(letter: str, references: list[str], candidate: Candidate) -> str:
    def visible(character: str) -> str:
        if character == analysis.NOTHING:
            return "(none)"
        if character == " ":
            return "(space)"
        return "◌" + character if regex.match(r"\p{M}", character) else character

    found = analysis.character_confusions(references, candidate.texts, MAX_CONFUSIONS)
    rows = [[visible(row["reference"]), visible(row["hypothesis"]), row["count"]] for row in found]
    return _table(f"Characters that {letter} confuses", ["transcript", "model", "times"], rows)


def _clip(evaluation: Evaluation, i: int, reference: str, candidates: list[Candidate], measure: str) -> str:
    clip = evaluation.clips[i]
    span = f" at {clip.start:.1f} s" if clip.start else ""
    trained_on = "trained on" if evaluation.is_trained_on[i] else ""
    facts = [measure, trained_on, Path(clip.audio).name + span, clip.speaker, Path(clip.source).name]
    about = " · ".join(_text(fact) for fact in facts if fact)
    rows = [f'<tr><th>label<td dir="auto">{_marked(reference, candidates[0].texts[i])}']
    for letter, candidate in zip("AB", candidates, strict=False):
        rows.append(f'<tr><th>{letter} heard<td dir="auto">{_marked(candidate.texts[i], reference)}')
    header = f"<header>{_player(evaluation.labelled.read(clip)[0])}<small>{about}</small></header>"
    return f"<article>{header}<table>{''.join(rows)}</table></article>"


def _statistics(
    evaluation: Evaluation, references: list[str], candidates: list[Candidate], ids: list[int]
) -> list[str]:
    clips = [evaluation.clips[i] for i in ids]
    references = [references[i] for i in ids]
    candidates = [Candidate(candidate.name, [candidate.texts[i] for i in ids]) for candidate in candidates]
    confusions = [
        _confusions(letter, references, candidate) for letter, candidate in zip("AB", candidates, strict=False)
    ]
    speakers = _speakers(clips, references, candidates)
    return [_totals(references, candidates), '<div class="tables">', speakers, *confusions, "</div>"]


def page(
    evaluation: Evaluation, references: list[str], candidates: list[Candidate], suspicions: list[float] | None
) -> str:
    """The clips shown are those with the highest `suspicions`, or else with the first model's most wrong characters."""
    counted_ids = list(range(len(references)))
    notes = list(evaluation.caveats)
    if suspicions:
        heading, name, badness = "The most suspect transcripts", "score", suspicions
        notes.append("A usual clip has a score of 0, and one in ten has about 1. Listen to the highest first")
        counted_ids = [i for i in counted_ids if not evaluation.is_trained_on[i]]
        n_trained = len(references) - len(counted_ids)
        if n_trained:
            notes.append(f"{n_trained} of them were trained on. They are marked, and the error rates leave them out")
    else:
        heading, name = "The worst clips", "wrong characters"
        badness = list(map(Levenshtein.distance, references, candidates[0].texts))
    if evaluation.n_skipped:
        notes.append(f"{evaluation.n_skipped} more could not be read")
    worst_first = sorted(range(len(badness)), key=badness.__getitem__, reverse=True)
    shown = [i for i in worst_first[:MAX_CLIPS] if badness[i]]

    parts = [_HEAD, f"<h1>{_text(evaluation.labelled.source)}: {counted(len(references), 'clip')}</h1>"]
    parts += [f"<p>{_text(note)}.</p>" for note in notes]
    if counted_ids:
        parts += _statistics(evaluation, references, candidates, counted_ids)
    parts.append(f"<h2>{heading} ({len(shown)})</h2>")
    reading_order = [shown[k] for k in by_recording([evaluation.clips[i] for i in shown])]
    articles = {i: _clip(evaluation, i, references[i], candidates, f"{name}: {badness[i]}") for i in reading_order}
    return "\n".join(parts + [articles[i] for i in shown])
