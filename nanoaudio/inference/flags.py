"""The flags of infer.py: what they are, which go together, and how each kind of model takes its own."""

import argparse
import os
from pathlib import Path
from typing import Any

from nanoaudio import corpora
from nanoaudio.audiofiles import MAX_RATE, MIN_RATE
from nanoaudio.console import InputError, between, new_parser, say
from nanoaudio.inference import formats
from nanoaudio.inference.caption import CaptionModel
from nanoaudio.inference.ctc import LM_FLAGS, NO_LM, CtcModel
from nanoaudio.inference.diffusion import SAMPLER_FLAGS, DiffusionModel
from nanoaudio.inference.model import Model
from nanoaudio.inference.text import TextModel
from nanoaudio.nn import precisions
from nanoaudio.search.ngram import MAX_ORDER


def build_parser(description: str | None) -> argparse.ArgumentParser:
    count = between(int, 1, 1_000_000)
    duration = between(float, 0.001, 1_000_000)
    weight = between(float, -1000, 1000)
    share = between(float, 0, 1)
    rate = between(int, MIN_RATE, MAX_RATE)
    parser = new_parser(description)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run folder, a checkpoint, or a Hugging Face name or folder")
    add("audio", nargs="*", metavar="AUDIO", help="recordings, or folders or lists of them; - is standard input")
    add("--format", action="append", choices=list(formats.SUFFIXES), help="the output's format; may be repeated (text)")
    add("--out", metavar="FOLDER", help="write a file for each recording here, or all lines to a FILE.jsonl")
    add("--fill", metavar="SOURCE", help="copy ELAN and Praat files to --out, and draft what is empty or untouched")
    add("--overwrite", action="store_true", help="replace output files that exist, corrected ones too")
    add("--sample-rate", type=rate, metavar="HZ", help="read standard input as raw 16-bit mono samples at this rate")

    add = parser.add_argument_group("scores").add_argument
    add("--score", metavar="SOURCE", help="print the error rates on transcribed audio, as JSON")
    add("--audit", metavar="SOURCE", help="list transcribed clips, with the likeliest wrong transcripts first")
    add("--compare", metavar="MODEL", help="score a second model too, and say which is better")
    add("--split", choices=["train", "val", "test", "all"], help="the split to score (test, else val) or audit (all)")
    add("--report", metavar="PAGE.html", help="write a page on which to listen to the worst clips")
    add("--details", type=count, nargs="?", const=10, metavar="N", help="add speakers, confusions and the worst clips")

    add = parser.add_argument_group("speed").add_argument
    add("--device", default="auto", choices=["auto", "cuda", "mps", "cpu"], help="the device to compute on")
    add("--precision", default="auto", choices=precisions.PRECISIONS, help="the number type; int8 is for a CPU")
    add("--batch-seconds", type=duration, help="the batch size, in seconds (1200 on a large GPU; 20 on a CPU)")

    add = parser.add_argument_group("beam search").add_argument
    add("--beam", type=count, help="the beam's width (32 for CTC with a language model or --hotwords; 3 for captions)")
    add("--lm", action="append", help="add a text, dictionary or ARPA file to the language model; none turns it off")
    add("--lm-order", type=between(int, 1, MAX_ORDER), help="the n-gram order for a text of --lm (3)")
    add("--lm-weight", type=weight, help="how much the language model counts (as tuned, or 0.5)")
    add("--word-bonus", type=weight, help="the word insertion bonus (as tuned, or 1)")
    add("--tune", metavar="SOURCE", help="choose --lm-weight and --word-bonus on validation data")
    add("--save-lm", metavar="FILE", help="write the language model in ARPA format")
    add("--hotwords", action="append", help="words to favour, with commas between, or a file of them")
    add("--hotword-bonus", type=weight, help="how much each of --hotwords is favoured (5)")

    add = parser.add_argument_group("forced alignment and pseudo-labels").add_argument
    add("--align", metavar="TEXT", help="give times to a transcript, or to a folder of them")
    add("--min-score", type=share, help=f"leave out clips that score lower ({formats.MIN_CLIP_SCORE}; 0 with --align)")
    add("--max-seconds", type=duration, help="cut longer utterances at their pauses (15; 30 with --align)")

    add = parser.add_argument_group("diffusion models").add_argument
    add("--steps", type=count, help="how many sampling steps to take (8)")
    add("--guidance", type=weight, help="the weight of classifier-free guidance; the paper has 1.5 (1: none)")
    add("--resample", type=count, help="uniform noise: how often RePaint repeats; the paper has 10 (1: never)")
    add("--jump", type=count, help="uniform noise: how many steps RePaint goes back (10)")
    add("--progressive", action="store_const", const=True, help="uniform noise: resample from left to right")
    add("--seed", type=between(int, 0, 2**32), help="the random seed of sampling (0)")
    add("--show-steps", action="store_const", const=True, help="show the text after each step, on standard error")

    add = parser.add_argument_group("captioners").add_argument
    add("--length-penalty", type=weight, help="how much the search favours long captions (1)")
    add("--attention", metavar="FILE.png", help="draw where in the audio each word of the caption attends")

    corpora.add_source_flags(parser)
    return parser


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _needs_times(args: argparse.Namespace) -> str:
    """The first of its formats that does."""
    return next((form for form in args.format if form in formats.WITH_TIMES), "")


def complete(args: argparse.Namespace) -> None:
    """Fill in what follows from other flags."""
    is_file = bool(args.out) and args.out.lower().endswith((".jsonl", ".json")) and not os.path.isdir(args.out)
    args.out, args.out_file = (None, args.out) if is_file else (args.out, None)
    usual = "clips" if args.align else "eaf" if args.fill else "jsonl" if is_file else "text"
    if args.align and not args.audio and os.path.isdir(args.align):
        args.audio = [args.align]
    if args.format and not args.audio:
        raise InputError("--format has no effect without audio files; leave it out")
    args.format = list(dict.fromkeys(args.format or [usual]))


def check_together(args: argparse.Namespace) -> None:
    """Refuse flags that contradict each other, before anything is read."""
    jobs = [job for job in (args.audio, args.score, args.audit, args.fill) if job]
    if len(jobs) > 1 or not (jobs or args.save_lm or args.tune):
        raise InputError("give either audio files, --fill SOURCE, --score SOURCE or --audit SOURCE")
    needs = {
        "--score or --audit": (args.score or args.audit, "report compare split details"),
        "--format clips or --align": ("clips" in args.format or args.align, "min_score"),
        "--format clips, eaf or textgrid": (
            args.align or (args.audio and {"clips", "eaf", "textgrid"} & {*args.format}),
            "max_seconds",
        ),
        "--hotwords": (args.hotwords, "hotword_bonus"),
        "--lm": (args.lm, "lm_order"),
        "audio files": (args.audio, "align attention"),
        "raw samples on standard input (-)": ("-" in args.audio, "sample_rate"),
        "a search, which --align and --audit lack": (
            not (args.align or args.audit),
            "beam hotwords lm lm_weight word_bonus tune",
        ),
    }
    for need, (is_met, names) in needs.items():
        for name in names.split():
            if getattr(args, name) is not None and not is_met:
                raise InputError(f"--{name.replace('_', '-')} has no effect without {need}; leave it out")
    if args.audit and (args.details or (args.compare and not args.report)):
        raise InputError("--audit prints only its clips; for details or a second model, use --report PAGE.html")
    if args.fill and not args.out:
        raise InputError("--fill writes copies of your files; add --out FOLDER")
    if args.out and not (args.audio or args.fill):
        raise InputError("this output is JSON lines; give --out a name that ends in .jsonl")
    if len(args.format) > 1 and not args.out:
        raise InputError("several formats make several files; add --out FOLDER")
    if args.out_file and args.audio and args.format[0] not in ("jsonl", "clips"):
        raise InputError(f"{args.out_file} would hold JSON lines; give --format jsonl or clips, or --out a folder")
    needs_a_file = (
        len(args.audio) > 1 or args.out or args.out_file or args.align or args.attention or _needs_times(args)
    )
    if "-" in args.audio and needs_a_file:
        raise InputError("- (standard input) is printed as text or jsonl, by itself; for more, record to a file")


def asks_for_ctc(args: argparse.Namespace) -> bool:
    """A CTC model that has gained a second decoder uses that one, unless a flag needs its CTC head."""
    return bool(_needs_times(args) or _given(**vars(args)).keys() & {*CtcModel.own_flags} - {*TextModel.own_flags})


def check_for_model(args: argparse.Namespace, model: Model) -> None:
    """Refuse the flags that are for another kind of model."""
    task = model.network.task if type(model) is not TextModel else type(model.network).__name__
    given = _given(**vars(args))
    for kind in CtcModel, DiffusionModel, CaptionModel:
        for flag in kind.own_flags:
            if flag in given and flag not in model.own_flags:
                name = flag.replace("_", "-")
                raise InputError(f"{args.model}: --{name} does not apply to a {task} model; see --help")
    if _needs_times(args) and not isinstance(model, CtcModel):
        raise InputError(f"{args.model}: --format {_needs_times(args)} does not apply to a {task} model; see --help")


def _configure_search(model: CtcModel, args: argparse.Namespace) -> None:
    has_settings = any(getattr(args, flag) is not None for flag in LM_FLAGS)
    if has_settings and (args.lm == [NO_LM] or not (args.lm or model.language.model)):
        raise InputError(f"{model.name}: the language model's flags need one; add --lm")
    if args.lm or args.hotwords or args.beam or has_settings:
        options = _given(
            order=args.lm_order,
            width=args.beam,
            weight=args.lm_weight,
            word_bonus=args.word_bonus,
            hotword_bonus=args.hotword_bonus,
        )
        model.use_search(args.lm, args.hotwords or (), corpus=corpora.open_corpus(args), **options)
    if not args.lm and (theirs := Path(model.name, "language_model")).is_dir():
        say(f"{model.name} has a language model, which is not used; to use it, give --lm {theirs}")
    if args.tune:
        model.tune(args.tune, corpora.open_corpus(args))


def configure(model: Model, args: argparse.Namespace) -> None:
    """Hand a model its flags."""
    if isinstance(model, CtcModel):
        _configure_search(model, args)
    elif isinstance(model, DiffusionModel):
        settings = {flag: getattr(args, flag) for flag in SAMPLER_FLAGS}
        model.use_sampler(**_given(**settings))
        model.watch = say if args.show_steps else None
    elif isinstance(model, CaptionModel):
        if args.beam is not None:
            model.width = args.beam
        if args.length_penalty is not None:
            model.length_penalty = args.length_penalty
