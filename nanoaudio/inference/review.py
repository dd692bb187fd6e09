"""--score and --audit, with a second model and a report."""

import argparse
from pathlib import Path
from typing import Any

from nanoaudio import storage
from nanoaudio.alphabet import error_rates, in_words
from nanoaudio.console import say
from nanoaudio.corpora import Corpus
from nanoaudio.inference import analysis, outputs, report
from nanoaudio.inference.audit import audit
from nanoaudio.inference.formats import to_json
from nanoaudio.inference.model import Model


def review(model: Any, rivals: list[Model], corpus: Corpus, args: argparse.Namespace) -> bool:
    """Print the scores or the audit. Returns whether every clip could be read."""
    suspicions = None
    if args.audit:
        rows, evaluation = audit(model, args.audit, args.split, corpus, rivals)
        suspicions = [row["score"] for row in rows]
    else:
        evaluation = model.evaluate(args.score, args.split, corpus, rivals)
        rows = [model.scores(evaluation, args.details or 0)]

    if args.report or rivals:
        normalise = model.network.vocab.normalise  # the first model's rules hold for both
        references = [normalise(clip.texts[0]) for clip in evaluation.clips]
        candidates = [
            report.Candidate(each.name, list(map(normalise, evaluation.of_model(number))))
            for number, each in enumerate([model, *rivals])
        ]
        if rivals and args.score:
            ours, theirs = (candidate.texts for candidate in candidates)
            differences = analysis.difference(references, ours, theirs)
            rows[0]["compared"] = {
                "model": args.compare,
                **error_rates(references, theirs),
                "decoder": rivals[0].decoder,
                "less_first": differences,
            }
            say(f"{args.compare} gets {in_words(rows[0]['compared'])} wrong")
            for verdict in report.verdicts(model.name, args.compare, references, differences):
                say(verdict)
        if args.report:  # before printing, which a `head` may cut short
            page = report.page(evaluation, references, candidates, suspicions)
            with storage.replacing_named(Path(args.report), outputs.FIRST_BYTES["report"], args.overwrite) as file:
                file.write(page.encode())
            say(f"wrote {args.report}")

    for row in rows:
        print(to_json(row, indent=1 if args.details else None))
    return not evaluation.n_skipped
