"""Apply a trained model to audio files, or score it.

    python infer.py MODEL AUDIO... [--format text|jsonl|srt|vtt|eaf|textgrid|clips] [--out FOLDER]
    python infer.py MODEL --fill SOURCE --out FOLDER
    python infer.py MODEL --score SOURCE [--details] [--report PAGE.html]
    python infer.py MODEL --audit SOURCE [--report PAGE.html]
    python infer.py MODEL AUDIO... --lm TEXT_OR_ARPA [--tune SOURCE] [--hotwords a,b]
    python infer.py MODEL [AUDIO] --align TEXT_OR_FOLDER [--format eaf] --out clips.jsonl|FOLDER
    arecord -q -f S16_LE -r 16000 | python infer.py MODEL -

MODEL is a run folder, a checkpoint, or a Hugging Face name or folder. AUDIO is a file, a folder or a list of files.
"""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import Any, cast

from nanoaudio import corpora, models
from nanoaudio.console import InputError, as_a_command
from nanoaudio.inference import filling, flags, loading, outputs, review, sources
from nanoaudio.inference.caption import CaptionModel
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.inference.diffusion import DiffusionModel
from nanoaudio.inference.model import Model
from nanoaudio.inference.text import TextModel
from nanoaudio.nn import hardware
from nanoaudio.timing.subtitles import subtitles

__all__ = ["Model", "load", "main", "subtitles"]

Loaded = CtcModel | DiffusionModel | CaptionModel | TextModel
_KINDS: dict[str, type[Loaded]] = {"ctc": CtcModel, "diffusion": DiffusionModel, "caption": CaptionModel}


def _of_its_kind(name: str, network: models.Network, *others: Any, ctc: bool) -> Loaded:
    by_itself = hasattr(network, "transcribe") and not (ctc and isinstance(network, models.CTC))
    kind = TextModel if by_itself else _KINDS.get(network.task)
    if not kind:
        raise InputError(f"{type(network).__name__} writes no text; give it a method transcribe(audio, lengths)")
    return kind(name, network, *others)


def load(
    model: str | Path,
    device: str = "auto",
    batch_seconds: float | None = None,
    precision: str = "auto",
    ctc: bool = False,
) -> Loaded:
    """Open a run folder, a checkpoint, or a Hugging Face name or folder. `ctc` prefers CTC to a model's own decoder."""
    return loading.load_as(partial(_of_its_kind, ctc=ctc), model, device, batch_seconds, precision)


def _answer(model: Loaded, clips: list[corpora.Clip], corpus: corpora.Corpus, args: argparse.Namespace) -> bool:
    """Do the command's job. Returns whether all its input could be read."""
    if args.score or args.audit:
        rivals: list[Model] = []
        if args.compare:
            rivals.append(load(args.compare, args.device, args.batch_seconds, args.precision, flags.asks_for_ctc(args)))
            rivals[0].keep_features()
            if type(rivals[0]) is type(model):
                flags.configure(rivals[0], args)
        return review.review(model, rivals, corpus, args)
    if args.fill:
        return filling.fill(cast(CtcModel, model), corpus, args)
    if args.audio == ["-"]:
        outputs.print_live(model, args)
        return True
    answer = outputs.write_files if args.out else outputs.print_results
    complete = answer(model, clips, args) and not corpus.skipped
    if args.attention and complete:
        cast(CaptionModel, model).draw_attention(clips[0].audio, args.attention)
    return complete


@as_a_command()
def main(argv: list[str] | None = None) -> None:
    args = flags.build_parser(__doc__).parse_intermixed_args(argv)
    flags.complete(args)
    flags.check_together(args)
    corpus = corpora.open_corpus(args)
    clips = sources.recordings(args.audio, corpus)
    outputs.check(clips, args)

    hardware.tune_process()
    model = load(args.model, args.device, args.batch_seconds, args.precision, flags.asks_for_ctc(args))
    corpus.rules = model.rules
    flags.check_for_model(args, model)
    if args.audio != ["-"]:  # a stream is never heard again
        model.keep_features()
    flags.configure(model, args)
    if args.save_lm:
        outputs.save_language_model(cast(CtcModel, model), args)

    with outputs.printing_into(args):
        complete = _answer(model, clips, corpus, args)
    if not complete:
        sys.exit("error: some of the input could not be read; it is named above")


if __name__ == "__main__":
    main()
