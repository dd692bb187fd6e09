"""--score and --audit, with a second model and a report."""

import argparse
from pathlib import Path
from typing import Any

from nanoaudio import analysis
from nanoaudio.alphabet import error_rates
from nanoaudio.corpora import Corpus
from nanoaudio.inference import report
from nanoaudio.inference.audit import audit
from nanoaudio.inference.formats import to_json
from nanoaudio.inference.model import Hearing, Model


def _entrants(model: Model, rival: Model | None, hearing: Hearing, args: argparse.Namespace) -> list[report.Entrant]:
    """Both models' texts follow the first one's rules, as the references do."""
    normalise = model.network.vocab.normalise
    entrants = [report.Entrant(args.model, list(map(normalise, hearing.texts)))]
    if rival:
        results = rival.apply(map(hearing.read, hearing.clips))
        entrants.append(report.Entrant(args.compare, [normalise(result["text"]) for result in results]))
    return entrants


def review(model: Any, rival: Model | None, corpus: Corpus, args: argparse.Namespace) -> bool:
    """Print the scores or the audit. Returns whether every clip could be read."""
    suspicions = None
    if args.audit:
        rows, hearing = audit(model, args.audit, args.split, corpus)
        suspicions = [row["score"] for row in rows]
    else:
        hearing = model.hear(args.score, args.split, corpus)
        rows = [model.scores(hearing, args.details or 0)]

    if args.report or rival:
        references = [model.network.vocab.normalise(clip.texts[0]) for clip in hearing.clips]
        entrants = _entrants(model, rival, hearing, args)
        if rival and args.score:
            ours, theirs = (entrant.texts for entrant in entrants)
            rates = error_rates(references, theirs)
            rows[0]["compared"] = {
                "model": args.compare,
                **rates,
                "less_first": analysis.difference(references, ours, theirs),
            }
        if args.report:  # before printing, which a `head` may cut short
            report.write(Path(args.report), args.audit or args.score, hearing, references, entrants, suspicions)

    for row in rows:
        print(to_json(row, indent=1 if args.details else None))
    return not hearing.n_skipped
