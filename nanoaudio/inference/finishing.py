"""After a CTC run: give its best.pt a language model and the transcriber's cuts, and say what errors it makes.

The model is opened as a user would open it, so these are the figures that --score gives on the same clips.
"""

import math
import shlex
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from nanoaudio import SAMPLE_RATE, blobs, checkpoints, storage
from nanoaudio.alphabet import error_rates
from nanoaudio.console import InputError, counted, say
from nanoaudio.corpora import Corpus
from nanoaudio.inference import loading
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.language import building, stored, tuning
from nanoaudio.search import viterbi
from nanoaudio.search.beam import BeamSearch
from nanoaudio.timing import cuts
from nanoaudio.timing.edges import spread
from nanoaudio.timing.words import timed_words

_PRIOR_CHARACTERS = 2000  # about three minutes of speech
_MOST_TRANSCRIPTS = 300_000  # about a thousand hours, whose language model is built in under 1 GB
_LORA_COST = 2.4  # of a second of audio in a run of --lora, beside that of transcribing it
_EVERY_FOURTH = 4  # training passage shows where the transcriber cuts, ...
_MOST_CUT_PASSAGES = 100  # ... up to so many


def _cut_weights(model: CtcModel, blob: blobs.Blob, train_ids: list[int], val_ids: list[int]) -> list[float]:
    """Within a passage, the times of the transcriber's cuts are known. The language model must not know them."""
    vocab, lm = model.network.vocab, model.language.model
    blob, trained = blob.with_passages(train_ids, model.passage_seconds, vocab.gap)
    blob, validated = blob.with_passages(val_ids, model.passage_seconds, vocab.gap)
    passages = [i for i in trained if i in blob.parts][::_EVERY_FOURTH][:_MOST_CUT_PASSAGES]
    passages += [i for i in validated if i in blob.parts][:_MOST_CUT_PASSAGES]
    if lm and passages:
        rest = sorted(set(train_ids) - set(blob.unjoined(passages)))
        lm = building.with_transcripts(lm, list(map(blob.text, rest)), vocab)
    recordings = [blob.audio(i).numpy() for i in passages]
    model.keep_features()
    heard = model.emissions(recordings)
    gaps = []
    for i, audio, emissions in zip(passages, recordings, heard, strict=True):
        words = timed_words(viterbi.greedy(emissions), vocab, model.frame_seconds, len(audio) / SAMPLE_RATE)
        times = blob.lengths[blob.parts[i][:-1]].cumsum() / SAMPLE_RATE
        gaps += cuts.examples(spread(words, audio), times.tolist(), lm, vocab)
    return cuts.fit(gaps)


def _in_words(rates: dict[str, float]) -> str:
    return f"{rates['cer']:.1%} of characters and {rates['wer']:.1%} of words"


def _report(model: CtcModel, search: BeamSearch, examples: list[tuning.Example]) -> dict[str, float]:
    """Say the errors, and return them."""
    if not examples:
        say("there was no validation, so the errors are unknown")
        return {}
    without = tuning.rates_with(tuning.OFF, search, model.network.vocab, examples)
    with_lm = tuning.rates_with(model.language.weights, search, model.network.vocab, examples)
    how = f"with the language model, and {_in_words(without)} without"
    how = how if model.language.model else "and no language model helps"
    caveat = "those clips chose the checkpoint and tuned the language model, so these figures are optimistic"
    n_known = len(examples) - len(tuning.new_to(search, model.network.vocab, examples))
    if n_known > len(examples) / 10:
        caveat += f"; {n_known} of their sentences are in the training text too"
    say(f"on {counted(len(examples), 'validation clip')}, {_in_words(with_lm)} are wrong, {how}")
    say(caveat)
    say("to train on them too, give preprocess.py --val-fraction 0, and train again in another --out")
    return with_lm | {f"{name}_without_lm": rate for name, rate in without.items()}


def _examples(model: CtcModel, folders: list[Path]) -> list[tuning.Example]:
    return [example for folder in folders for example in model.examples(folder, Corpus())[0]]


def _say_what_changed(model: CtcModel, examples: list[tuning.Example], folders: list[Path], cfg: Any) -> None:
    """Training compared them with no language model, which may order them otherwise."""

    def rates_of(each: CtcModel, heard: list[tuning.Example]) -> dict[str, float]:
        texts = [each.network.vocab.normalise(each.text_of(example.emissions)) for example in heard]
        return error_rates([example.reference for example in heard], texts)

    with suppress(InputError):  # it may be an encoder that writes no text
        start = loading.load_as(CtcModel, cfg.init, str(model.device))
        before = rates_of(start, _examples(start, folders))
        verdict = "" if rates_of(model, examples)["cer"] < before["cer"] else ", so keep using that one"
        say(f"before, with {cfg.init}, {_in_words(before)} were wrong{verdict}")


def _advise_lora(model: CtcModel, blob: blobs.Blob, cfg: Any, audio_seconds: float) -> None:
    """The time follows from that of transcribing a few clips."""
    clips = [blob.audio(i).numpy()[: model.window_samples] for i in blob.split("train")[: torch.get_num_threads()]]
    started = time.monotonic()
    model.emissions(clips)
    pace = (time.monotonic() - started) * SAMPLE_RATE / sum(map(len, clips))
    words = [word for folder in cfg.folders for word in ("--data", str(folder))]
    words += ["--init", cfg.out, "--lora", "16", "--out", f"{Path(cfg.out)}-lora"]
    words += [word for name in cfg.lm_text or [] for word in ("--lm-text", name)]
    minutes = max(1, _LORA_COST * pace * audio_seconds / 60)
    say(f"for fewer errors, in about {minutes:.0f} minutes here: python train_ctc.py {shlex.join(words)}")


def finish_run(cfg: Any, device: torch.device, lora_seconds: float) -> dict[str, float]:
    """Returns the closing error rates. An up-to-date folder is left as it is.

    `lora_seconds` is the audio that a further run of --lora would hear.
    """
    folder = Path(cfg.out)
    files = list(map(Path, cfg.lm_text or []))
    if not (folder / "last.pt").exists():  # --resume has named a finished run in another folder
        return {}
    last = checkpoints.read(folder / "last.pt", "repeat the training command", verify=False)
    made_from = [last["state"]["step"], *(storage.content_id(path.expanduser()) for path in files)]
    earlier: dict[str, Any] = {"made_from": [], "weights": [], "is_tuned": False}
    with suppress(InputError):  # a damaged one is made again
        if (found := stored.read_content(folder)) and found["run"] == last.get("run"):
            earlier = found
    if made_from == earlier["made_from"][: None if files else 1]:
        return {}
    if len(earlier["made_from"]) > 1 and not files:
        say(f"warning: {stored.FILE} loses its further text; to keep that, run this again with --lm-text")

    model = loading.load_as(CtcModel, folder, str(device))
    vocab, blob = model.network.vocab, blobs.open_blob(*cfg.folders)
    train_ids = blob.split("train", "speech")
    held_out = [i for i, split in enumerate(blob.splits) if split != "train" and blob.text(i)]
    val_ids = [i for i in held_out if blob.splits[i] == "val" and blob.sound(i) not in model.experience.trained]
    if len(train_ids) > _MOST_TRANSCRIPTS:
        train_ids = train_ids[:: math.ceil(len(train_ids) / _MOST_TRANSCRIPTS)]
        say(f"the language model learns from an even sample of {len(train_ids)} transcripts")
    lm = building.build(list(map(blob.text, train_ids)), files, list(map(blob.text, held_out)), vocab)

    search = BeamSearch(vocab.symbols, lm)
    validating = list(blob.by_folder(val_ids))
    examples = _examples(model, validating)
    weights = (
        tuning.tune(search, vocab, examples, _PRIOR_CHARACTERS) if examples else tuning.Weights(*earlier["weights"])
    )
    is_tuned = bool(examples) or earlier["is_tuned"]
    model.language = stored.Language(None if weights == tuning.OFF else search.lm, weights, is_tuned, blob.tier)
    model.language.cut_weights = _cut_weights(model, blob, train_ids, val_ids)
    stored.write(folder, model.language, run=last.get("run"), made_from=made_from)

    if files and model.language.model:
        shares = zip(["the transcripts", *files], model.language.model.shares, strict=True)
        say("the language model mixes " + ", ".join(f"{name} ({share:.0%})" for name, share in shares))
    if cfg.lora and examples:
        _say_what_changed(model, examples, validating, cfg)
    rates = _report(model, search, examples)
    say(f"next: python infer.py {shlex.quote(str(folder))} RECORDING --format eaf --out drafts")
    if lora_seconds and examples and not cfg.lora:
        _advise_lora(model, blob, cfg, lora_seconds)
    return rates
