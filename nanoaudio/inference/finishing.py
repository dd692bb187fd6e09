"""After a CTC run: fit its language model, its cuts and its doubts, and say what errors it makes.

The model is opened as a user would open it, so these are the figures that --score gives on the same clips.
"""

import math
import shlex
import timeit
from contextlib import suppress
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanoaudio import SAMPLE_RATE, blobs, checkpoints, storage
from nanoaudio.alphabet import error_rates, in_words
from nanoaudio.blobs.identity import UNKNOWN_RECORDING
from nanoaudio.console import InputError, counted, say
from nanoaudio.corpora import Corpus
from nanoaudio.inference import analysis, loading
from nanoaudio.inference.ctc import CtcModel
from nanoaudio.language import building, stored, texts, tuning
from nanoaudio.nn import hardware
from nanoaudio.search import viterbi
from nanoaudio.search.beam import BeamSearch
from nanoaudio.timing import cuts, doubts
from nanoaudio.timing.edges import spread
from nanoaudio.timing.words import Word, shifted, text_of, timed_words

_USELESS_CER = 0.9
_PRIOR_CHARACTERS = 2000  # about three minutes of speech
_MOST_TRANSCRIPTS = 300_000  # about a thousand hours, whose language model is built in under 1 GB
_LORA_COST = 2.4  # of a second of audio in a run of --lora, beside that of transcribing it
_TIMED_SECONDS = 8  # a usual length for a clip
_MOST_CUT_CLIPS = 150  # of training, and as many of validation, show where the transcriber cuts


def _words_in_recordings(model: CtcModel, blob: blobs.Blob, ids: list[int]) -> dict[int, list[Word]]:
    """What the model hears in each clip, at its times in the recording."""
    clips = [blob.audio(i).numpy() for i in ids]
    heard = model.emissions_in_context(clips, list(map(blob.sound, ids)))
    words_of = {}
    for i, audio, emissions in zip(ids, clips, heard, strict=True):
        words = timed_words(
            viterbi.greedy(emissions), model.network.vocab, model.frame_seconds, len(audio) / SAMPLE_RATE
        )
        words_of[i] = [shifted(word, blob.sound(i).start / SAMPLE_RATE, 0, math.inf) for word in spread(words, audio)]
    return words_of


def _learn_cuts(model: CtcModel, blob: blobs.Blob, train_ids: list[int], val_ids: list[int]) -> None:
    """From clips that follow one another in a recording. Each half is judged by a language model that lacks it."""
    vocab, lm = model.network.vocab, model.language.model
    splits = [ids[:_MOST_CUT_CLIPS] for ids in (train_ids, val_ids)]
    recordings = {blob.sound(i).recording for i in splits[0]}
    if 2 * len(recordings) > len(splits[0]) or UNKNOWN_RECORDING in recordings:
        return
    words_of = _words_in_recordings(model, blob, splits[0]) | _words_in_recordings(model, blob, splits[1])
    ids = sorted(words_of, key=lambda i: (blob.sound(i).recording, blob.sound(i).start))
    gap_cues = []
    is_cut = []
    for half in ids[: len(ids) // 2], ids[len(ids) // 2 :]:
        judge = lm and building.with_transcripts(lm, [blob.text(i) for i in sorted({*train_ids} - {*half})], vocab)
        for _, clips in groupby(half, key=lambda i: blob.sound(i).recording):
            spoken = [(i, word) for i in clips for word in words_of[i]]
            gap_cues.append(cuts.cues([word for _, word in spoken], judge, vocab))
            is_cut += [before != after for (before, _), (after, _) in pairwise(spoken)]
    seconds = blob.lengths[ids] / SAMPLE_RATE
    model.language.cut_weights, model.language.cut_lengths = cuts.fit(
        np.vstack(gap_cues), np.array(is_cut, bool), seconds
    )


def _learn_doubts(model: CtcModel, examples: list[tuning.Example]) -> list[str]:
    """Decode the validation clips, learn which of their words are wrong, and return their texts."""
    vocab, lm = model.network.vocab, model.language.model
    hypotheses = []
    word_cues = []
    is_wrong = []
    for emissions, reference in examples:
        words = timed_words(model.tokens(emissions), vocab, model.frame_seconds, math.inf)
        hypotheses.append(vocab.normalise(text_of(words)))
        if lm:
            word_cues.append(doubts.cues(words, emissions, model.frame_seconds, lm, vocab))
            is_wrong.append(doubts.wrong_words(words, texts.words_of(reference, vocab), vocab))
    if lm:
        model.language.doubt_weights = doubts.fit(np.vstack(word_cues), np.concatenate(is_wrong))
    return hypotheses


def _report(model: CtcModel, search: BeamSearch, examples: list[tuning.Example], heard: list[str]) -> dict[str, float]:
    """Say the errors, and return them."""
    with_lm = error_rates([example.reference for example in examples], heard)
    without = tuning.rates_with(tuning.OFF, search, model.network.vocab, examples)
    how = f"with the language model, and {in_words(without)} without"
    how = how if model.language.model else "and no language model helps"
    caveat = "those clips helped to choose this model, so these figures are optimistic"
    n_known = len(examples) - len(tuning.new_to(search, model.network.vocab, examples))
    if n_known > len(examples) / 10:
        caveat += f"; {n_known} of their sentences are in the training text too"
    say(f"on {counted(len(examples), 'validation clip')}, {in_words(with_lm)} are wrong, {how}")
    say(caveat)
    say("to train on those clips too, give preprocess.py --val-fraction 0, and train again in another --out")
    return with_lm | {f"{name}_without_lm": rate for name, rate in without.items()}


def _examples(model: CtcModel, folders: list[Path]) -> list[tuning.Example]:
    return [example for folder in folders for example in model.examples(folder, Corpus())[0]]


def _verdict(references: list[str], before: list[str], after: list[str]) -> str:
    """Training preferred the new model with no language model, so only a clear loss with one overrules it."""
    change = analysis.difference(references, before, after)["cer"]
    if before == after or (change["more_than_noise"] and change["difference"] > 0):
        return ", so keep using that one"
    return "" if change["more_than_noise"] else "; there are too few validation clips to measure the change"


def _say_what_changed(heard: list[str], folders: list[Path], init: str, device: torch.device) -> None:
    with suppress(InputError):  # it may be an encoder that writes no text
        start = loading.load_as(CtcModel, init, str(device))
        start.keep_features()
        examples = _examples(start, folders)
        references = [example.reference for example in examples]
        before = [start.network.vocab.normalise(start.text_of(example.emissions)) for example in examples]
        errors = in_words(error_rates(references, before))
        say(f"before, with {init}, {errors} were wrong{_verdict(references, before, heard)}")


def _advise_lora(model: CtcModel, blob: blobs.Blob, cfg: Any, audio_seconds: float) -> None:
    """The time follows from that of transcribing a clip on each thread. The first try also makes the kernels."""
    sample = np.concatenate([blob.audio(i).numpy() for i in blob.split("train")[:10]])
    clips = [np.resize(sample, _TIMED_SECONDS * SAMPLE_RATE)] * hardware.n_workers(model.device)
    model.is_caching = False  # frames that were kept would take no time
    fastest = min(timeit.repeat(lambda: model.emissions(clips), number=1, repeat=3))
    pace = fastest / (_TIMED_SECONDS * len(clips))
    words = [word for folder in cfg.folders for word in ("--data", str(folder))]
    words += ["--init", cfg.out, "--lora", "16", "--out", f"{Path(cfg.out)}-lora"]
    words += [word for name in cfg.lm_text or [] for word in ("--lm-text", name)]
    minutes = max(1, _LORA_COST * pace * audio_seconds / 60)
    say(f"for fewer errors, in about {minutes:.0f} minutes here: python train_ctc.py {shlex.join(words)}")


def _train_ids(blob: blobs.Blob) -> list[int]:
    ids = blob.split("train", "speech")
    if len(ids) > _MOST_TRANSCRIPTS:
        ids = ids[:: math.ceil(len(ids) / _MOST_TRANSCRIPTS)]
        say(f"the language model learns from an even sample of {len(ids)} transcripts")
    return ids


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

    hardware.give_memory_back()  # what training took
    model = loading.load_as(CtcModel, folder, str(device))
    model.keep_features()
    blob = blobs.open_blob(*cfg.folders)
    train_ids = _train_ids(blob)
    held_out = [i for i, split in enumerate(blob.splits) if split != "train" and blob.text(i)]
    val_ids = [i for i in held_out if blob.splits[i] == "val" and blob.sound(i) not in model.data_record.trained]
    validating = list(blob.by_folder(val_ids))
    examples = _examples(model, validating)

    vocab = model.network.vocab
    lm = building.build(list(map(blob.text, train_ids)), files, list(map(blob.text, held_out)), vocab)
    search = BeamSearch(vocab.symbols, lm)
    weights = (
        tuning.tune(search, vocab, examples, _PRIOR_CHARACTERS) if examples else tuning.Weights(*earlier["weights"])
    )
    is_tuned = bool(examples) or earlier["is_tuned"]
    model.language = stored.Language(None if weights == tuning.OFF else search.lm, weights, is_tuned, blob.tier)
    model.search = search  # with weights that are OFF, it decodes greedily
    heard = _learn_doubts(model, examples) if examples else []
    _learn_cuts(model, blob, train_ids, val_ids)
    stored.write(folder, model.language, run=last.get("run"), made_from=made_from)

    if files and model.language.model:
        shares = zip(["the transcripts", *files], model.language.model.shares, strict=True)
        say("the language model mixes " + ", ".join(f"{name} ({share:.0%})" for name, share in shares))
    rates = {}
    if examples:
        if cfg.lora:
            _say_what_changed(heard, validating, cfg.init, device)
        rates = _report(model, search, examples, heard)
    else:
        say("there was no validation, so the errors are unknown")
    if rates.get("cer", 0) > _USELESS_CER:
        say("warning: this model has learnt almost nothing; train again in another --out, with more --steps or data")
        return rates
    say(f"next: python infer.py {shlex.quote(str(folder))} RECORDING --format eaf --out drafts")
    if lora_seconds and examples and not cfg.lora:
        _advise_lora(model, blob, cfg, lora_seconds)
    return rates
