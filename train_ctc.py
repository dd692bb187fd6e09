"""Train a CTC speech recogniser, from scratch or from pretrained weights.

python train_ctc.py                                                  # the demo
python train_ctc.py --data data/mine --out runs/mine
python train_ctc.py --data data/mine --init facebook/w2v-bert-2.0    # any language, from an hour of audio
python train_ctc.py --data data/mine --init runs/mine --lora 16      # then the encoder learns too
WAN=1 python train_ctc.py --config configs/an4.yaml --data data/an4  # also logs to wandb
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from nanoaudio import models, preprocess

option = models.option
Lower = Callable[[preprocess.Batch], models.Frames]  # a batch through encoder.lower, perhaps from a cache
Splits = tuple[list[int], list[int]]  # the ids to train on, and those to validate on
Spaces = dict[int, list[float]]  # for each clip, when each space of its text falls

HEADS: dict[str, tuple[type[models.Head], int]] = {"conv": (models.ConvHead, 3), "conformer": (models.Probe, 2)}


@dataclass
class Config(models.RunConfig):
    best_by: str = option("cer", "the validation figure that chooses best.pt", "cer", "wer", "loss", on_resume="fixed")
    subwords: int = option(0, "how many sentencepiece units to emit; 0 emits characters")
    speed: float = option(None, "speed perturbation: the largest change of a clip's tempo", high=0.5)
    warp: float = option(None, "vocal tract length perturbation: the largest stretch of the mel axis", high=0.5)
    time_mask: float = option(None, "SpecAugment: the share of each clip's frames to mask", high=1)
    channel_mask: float = option(None, "SpecAugment: the share of each clip's channels to mask", high=1)
    join: float = option(None, "the share of batches whose short clips are joined in pairs", high=1)
    shuffle: float = option(None, "the share of batches whose words are shuffled", high=1, on_resume="kept")
    distort: float = option(None, "the strength of babble, echo and warps of log-mels", high=2, on_resume="kept")
    ramp: float = option(None, "the share of the steps over which masks, joins and distortion rise", high=1)
    average: str = option("labels", "average the loss over labels, or over clips", "labels", "clips")
    intermediate: float = option(None, "intermediate CTC: the weight of a second loss, on the middle block", high=0.9)
    consistency: float = option(0.0, "CR-CTC: the weight of the disagreement between two maskings of each clip")
    noise: str = option(None, "add noise: generated, or a folder of recordings")
    rooms: str = option(None, "add reverberation: generated, or a folder of impulse responses")
    disturb: float = option(0.5, "the share of clips that get --noise, and the share that get --rooms", high=1)
    layers: str = option(None, "train a head on the mean of these layers of --init, as in 6-9", on_resume="kept")
    head: str = option(None, "the kind of head to train on a frozen --init (conv)", *HEADS, on_resume="kept")
    head_blocks: int = option(None, "how many blocks a head has; 0 fine-tunes the encoder itself", on_resume="kept")
    lora: int = option(0, "fine-tune the encoder of --init by LoRA of this rank", high=512, on_resume="fixed")
    lora_lr: float = option(5e-4, "the peak learning rate of the adapters of --lora", low=1e-12)
    freeze_convs: bool = option(None, "freeze the encoder's first convolutions", on_resume="fixed")
    freeze_layers: int = option(None, "freeze the front end and this many blocks", on_resume="fixed kept")
    freeze_steps: int = option(None, "for how many steps only the output layer learns at first")
    passage_seconds: float = option(None, "join a recording's neighbouring clips up to this length", on_resume="kept")
    nonspeech_seconds: float = option(None, "train also on this much synthetic non-speech", on_resume="kept")
    language_model: bool = option(True, "end by building a language model, which infer.py uses", on_resume="free")
    lm_text: list[str] = option(None, "a book, word list or ARPA file for the language model", on_resume="free")


AUGMENTATION = dict(speed=0.15, warp=0.0, time_mask=0.08, channel_mask=0.1, join=0.5)
PLAIN_CLIPS = dict(passage_seconds=0.0, nonspeech_seconds=0.0)
# What the user leaves open. A row applies if all its words are true of the run, and later rows win.
# `lr` is AdamW's rate, and Muon's too unless there is a `muon_lr`.
DEFAULTS: dict[str, models.Defaults] = {
    "any": dict(optimizer="adamw", lr=1e-3, intermediate=0.0, freeze_convs=False, freeze_steps=0)
    | AUGMENTATION
    | PLAIN_CLIPS,
    "mels": dict(warp=0.1, channel_mask=0.15),
    "new": dict(ramp=1 / 3),  # alignment is found sooner on easy clips
    "new over-3M": dict(lr=3e-4),
    "new conformer": dict(lr=3e-3, muon_lr=6e-3, intermediate=0.3),
    "new conformer over-3M": dict(lr=1.5e-3, muon_lr=3e-3),
    "pretrained": dict(dropout=0.1, ramp=0.0),
    "pretrained over-50M": dict(lr=1e-4),
    "pretrained wav2vec2": dict(freeze_convs=True),
    "pretrained new-alphabet": dict(freeze_steps=50),  # a random output layer would send noise into the encoder
    "head": dict(optimizer="muon", lr=2e-3, muon_lr=5e-3, freeze_steps=0, dropout=0.2, time_mask=0.15)
    | dict(passage_seconds=12.0, nonspeech_seconds=240.0),
    "probe": dict(channel_mask=0.2),
    "conv-head": dict(muon_lr=1.5e-2, weight_decay=0.15, batch_seconds=30.0, speed=0.25, channel_mask=0.0, join=0.25),
    "lora": dict(lr=1e-3, muon_lr=3e-3, freeze_convs=False, batch_seconds=14.0, shuffle=0.0, distort=0.0)
    | dict(speed=0.12, time_mask=0.06, channel_mask=0.1, join=0.0, val_epochs=1.0)
    | dict(ramp=0.2),  # all of those at once would make an encoder that has not adapted yet deaf
    "lora head": dict(nonspeech_seconds=60.0),
    "lora mels": dict(warp=0.08),
    "lora bands": dict(distort=0.5),
    "overfit": dict.fromkeys([*AUGMENTATION, "dropout", "shuffle", "distort"], 0.0) | PLAIN_CLIPS,
}
# And what is still open once the run's length is known: a short run has no time to overfit.
REGULARISATION: dict[str, models.Defaults] = {
    "any": dict(dropout=0.0, shuffle=0.0, distort=0.0),
    "over-30-epochs": dict(dropout=0.1),
    "over-30-epochs under-20-hours bands": dict(shuffle=0.7, distort=1.0),
    "noise-or-rooms": dict(distort=0.0),  # babble and echo on top of those are too much
    "minutes": dict(dropout=0.1, shuffle=0.0, distort=0.0),  # its length is not known yet
}
# Epochs, and the fewest steps.
LENGTHS = {"any": (15, 1400), "frozen": (10, 500), "probe": (16, 1500), "conv-head": (24, 1000), "lora": (4, 1000)}
ALIGNING_SHARES = (0.2, 0.5)  # of the steps, after each of which the spaces that --shuffle cuts at are found anew
EARLY_SHARE = 0.3  # of the steps, after which the model is kept for audits
WORDLESS_LABELS = 30  # what a clip with no words counts for in the mean loss
CALIBRATION_CLIPS = 200
DENSITY_CLIPS = 10_000  # tell whether the text is dense


# ---- The loss


def ctc_loss(
    model: models.CTC, batch: preprocess.Batch, lower: Lower, cfg: Config, ramp: float, spaces: Spaces
) -> tuple[Tensor, int, dict[str, Any]]:
    """The summed loss, the number of labels or clips that it is to be divided by, and further sums for the log.

    `ramp`, from 0 to 1, scales the augmentation.
    """
    encoder = model.encoder
    x, lengths = lower(batch)  # (B, T, D)
    texts = batch.texts
    if spaces and torch.rand(()) < cfg.shuffle:
        x, lengths, texts = preprocess.shuffle_words(x, lengths, batch, model.vocab, spaces)
    elif torch.rand(()) < cfg.join * ramp:
        x, lengths, texts = preprocess.join_pairs(x, lengths, batch, model.vocab)
    labels = [model.vocab.encode(text) for text in texts]
    needed = torch.tensor([models.frames_needed(row) for row in labels])
    shortest = (needed * encoder.hop / encoder.lower_hop).ceil().long()
    x, lengths = preprocess.change_speed(x, lengths, cfg.speed, cfg.warp, shortest)
    if cfg.distort:
        x = preprocess.distort(x, lengths, cfg.distort * ramp)

    n_views = 1
    if cfg.consistency:  # each clip twice, under different masks
        n_views = 2
        x = x.repeat(n_views, 1, 1)
        lengths = lengths.repeat(n_views)
    x, masked = encoder.mask(x, lengths, cfg.time_mask * ramp, cfg.channel_mask * ramp)
    states, lengths = encoder.upper(x, lengths, masked)
    log_probs = model.emit(states[-1])  # (B, T, V)

    by_clips = cfg.average == "clips"
    loss = models.summed_ctc(log_probs, lengths, n_views * labels, per_label=by_clips)
    parts = {"ctc": loss}
    if cfg.intermediate:  # Lee and Watanabe 2021, section 3: https://arxiv.org/abs/2102.03216
        halfway = model.emit(states[len(states) // 2])
        parts["intermediate"] = models.summed_ctc(halfway, lengths, n_views * labels, per_label=by_clips)
        loss = loss.lerp(parts["intermediate"], cfg.intermediate)
    if cfg.consistency:
        parts["consistency"] = disagreement(log_probs, lengths)
        loss = loss + cfg.consistency * ramp * parts["consistency"]

    count = len(labels) if by_clips else sum(len(row) or WORDLESS_LABELS for row in labels)
    logged: dict[str, Any] = {f"loss_{name}": part / n_views for name, part in parts.items()}
    logged["n_too_short"] = int((lengths[: len(labels)] < needed).sum())
    return loss / n_views, count, logged


def disagreement(log_probs: Tensor, lengths: Tensor) -> Tensor:
    """Each half of the batch learns from the other. CR-CTC, section 3: https://arxiv.org/abs/2410.05101"""
    other_view = log_probs.detach().roll(len(log_probs) // 2, 0)
    divergence = F.kl_div(log_probs, other_view, reduction="none", log_target=True).sum(2)  # (B, T)
    return (divergence * models.valid_mask(log_probs, lengths)).sum()


# ---- Decoding and validation


def recognise(model: models.CTC, batch: preprocess.Batch, lower: Lower) -> list[Tensor]:
    """Each clip's log-probabilities, (T, V), on the CPU."""
    states, lengths = model.encoder.upper(*lower(batch))
    return [clip[:length] for clip, length in zip(model.emit(states[-1]).cpu(), lengths, strict=True)]


def greedy(path: Tensor, vocab: preprocess.Vocab) -> str:
    """The text of each frame's likeliest symbol: repeats merge, and blanks spell nothing."""
    return vocab.decode(path.unique_consecutive().tolist())


def score(sums: dict[str, Any]) -> dict[str, float]:
    scores = {"loss": sums["loss"] / max(1, sums["count"])}
    scores |= preprocess.error_rates(sums["references"], sums["outputs"])
    scores["blank"] = sums["blanks"] / sums["frames"]
    if sums["too_short"]:
        scores["too_short"] = sums["too_short"]
    return scores


def validate(run: models.Run, model: models.CTC, ids: list[int], lower: Lower, cfg: Config) -> dict[str, float]:
    def judge(log_probs: Tensor, text: str) -> dict[str, Any]:
        labels = model.vocab.encode(text)
        path = log_probs.argmax(1)  # (T,)
        by_clips = cfg.average == "clips"
        is_too_short = len(path) < models.frames_needed(labels)
        return {
            "references": [text],
            "outputs": [greedy(path, model.vocab)],
            "loss": float(models.summed_ctc(log_probs[None], torch.tensor([len(path)]), [labels], per_label=by_clips)),
            "count": 0 if is_too_short else 1 if by_clips else len(labels),
            "frames": len(path),
            "blanks": int((path == 0).sum()),
            "too_short": is_too_short,
        }

    scores = run.validate(ids, lambda batch: list(map(judge, recognise(model, batch, lower), batch.texts)), score)
    steps_to_find_letters = min(1000, max(300, cfg.steps // 2))
    if scores["blank"] > 0.99 and run.history.step + 1 >= steps_to_find_letters:
        run.say(
            "warning: the output is still blank. Check that text and audio match (overview.png in the data folder), "
            "that --overfit reaches a WER of 0, and then try a lower --lr or more --steps"
        )
    return scores


# ---- The model


def too_short(model: models.CTC, data: preprocess.Blob, ids: list[int], margin: float = 1) -> list[int]:
    """The clips that have fewer frames than their text needs, times `margin`."""
    vocab = model.vocab
    n_frames = (model.encoder.n_frames(torch.tensor(data.lengths[ids])).numpy() / margin).tolist()

    def is_short(text: str, have: float) -> bool:
        letters = np.frombuffer(vocab.spell(text).encode("utf-32-le"), np.uint32)
        at_most = 1 + len(letters) + int(np.count_nonzero(letters[1:] == letters[:-1]))  # far quicker than encoding it
        return have < at_most and have < models.frames_needed(vocab.encode(text))

    return [i for i, have in zip(ids, n_frames, strict=True) if is_short(data.text(i), have)]


def is_too_dense(run: models.Run, encoder: models.Encoder, vocab: preprocess.Vocab, ids: list[int]) -> bool:
    """Whether many transcripts would hardly fit this encoder's frames, and it could make more."""
    if not encoder.denser:
        return False
    sample = ids[:: math.ceil(len(ids) / DENSITY_CLIPS)]
    n_tight = len(too_short(models.CTC(encoder, vocab), run.data, sample, margin=1.1))
    if n_tight <= len(sample) / 20:
        return False
    run.say("this text is dense, so the model makes twice its usual frames a second")
    return True


def from_scratch(run: models.Run, cfg: Config, vocab: preprocess.Vocab, ids: list[int]) -> tuple[models.CTC, list[str]]:
    """The model, and the symbols that it has yet to learn."""
    hours = run.data.hours(ids)
    cfg.use_defaults({"model": models.usual_preset(hours)}, f"for {hours:.2f} hours")
    encoder = models.fresh_encoder(cfg)
    if is_too_dense(run, encoder, vocab, ids):
        encoder = models.fresh_encoder(cfg, **encoder.denser)
    return models.CTC(encoder, vocab), vocab.symbols


def from_pretrained(
    run: models.Run, cfg: Config, vocab: preprocess.Vocab, ids: list[int]
) -> tuple[models.CTC, list[str]]:
    layers = "last" if cfg.head_blocks == 0 else cfg.layers
    base, saved = models.pretrained_encoder(cfg.init, cfg.model, layers, merge_lora=not cfg.lora)
    if cfg.lora and saved["spec"].get("vocab", {}).get("sentencepiece"):  # other pieces would spoil what it has learnt
        letters = set("".join(vocab.symbols))
        vocab = preprocess.Vocab(**saved["spec"]["vocab"] | {"rules": vocab.rules})
        if new_letters := " ".join(sorted(letters - set("".join(vocab.symbols)))):
            raise preprocess.InputError(f"{cfg.init}: its subwords lack {new_letters}; first train a new head")
    needs_a_head = cfg.head_blocks != 0 and saved["taps"]
    cfg.only_with("a new head", needs_a_head, "layers", "head", "head_blocks")
    if needs_a_head:
        cfg.use_defaults({"head": "conv"})
        kind, n_blocks = HEADS[cfg.head]
        cfg.use_defaults({"head_blocks": n_blocks})
        head = kind.over(base, saved["taps"], cfg.head_blocks)
        if is_too_dense(run, head, vocab, ids):
            head = kind.over(base, saved["taps"], cfg.head_blocks, **head.denser)
        run.say(f"training a small recogniser on top of {cfg.init} (--layers {','.join(map(str, head.taps))})")
        model, new_symbols = models.CTC(head, vocab), vocab.symbols
    else:
        model = models.CTC(base, vocab)
        new_symbols = models.keep_head_rows(model.head, vocab, saved)
        message = f"{cfg.init}: loaded the encoder and {len(vocab) - len(new_symbols)} of {len(vocab)} output rows"
        new_parts = [repr(symbol) for symbol in new_symbols[:30]] + saved.get("new", [])
        run.say(f"{message}; new: {', '.join(new_parts)}" if new_parts else message)
    run.say_left_out(saved, taken=["head"] if len(new_symbols) < len(vocab) else [])
    if cfg.lora:
        add_lora(model.encoder, cfg, saved.get("adapters", {}))
    return model, new_symbols


def add_lora(encoder: models.Encoder, cfg: Config, earlier: dict[str, Tensor]) -> None:
    """If --init has adapters already, they go on learning."""
    rank = next((len(weight) for key, weight in earlier.items() if key.endswith("lora_a")), cfg.lora)
    if rank != cfg.lora:
        raise preprocess.InputError(f"{cfg.init} has adapters of rank {rank}; give --lora {rank}")
    encoder.add_lora(cfg.lora)
    in_blocks = {key.partition("blocks.")[2]: weight for key, weight in earlier.items()}
    encoder.heavy_part().blocks.load_state_dict(in_blocks, strict=False)


def hears_bands(encoder: models.Encoder, cfg: Config) -> bool:
    """Whether what is augmented is log-energies less their means, as --distort needs."""
    kinds = encoder.heavy_part().kinds
    return encoder.mel and not cfg.freeze_layers and not kinds.isdisjoint({"conformer", "wav2letter", "w2v-bert"})


def build(run: models.Run, cfg: Config, ids: list[int]) -> models.CTC:
    """The model. Fills in the settings that depend on it."""
    cfg.only_with("--init", cfg.init, "layers", "head", "head_blocks", "lora")
    cfg.only_with("--lora", cfg.lora, "lora_lr")
    cfg.only_with("--lora 0", not cfg.lora, "freeze_layers", "freeze_convs")
    cfg.only_with("--noise or --rooms", cfg.noise or cfg.rooms, "disturb")
    cfg.only_with("--average labels", cfg.average == "labels", "consistency")
    cfg.only_with("--language-model", cfg.language_model, "lm_text")
    for name in cfg.lm_text or []:  # it is read only after training
        if not Path(name).expanduser().is_file():
            raise preprocess.InputError(f"--lm-text {name}: no such file; check the path")

    vocab = preprocess.Vocab.build([run.data.text(i) for i in ids], run.data.rules, cfg.subwords)
    model, new_symbols = (from_pretrained if cfg.init else from_scratch)(run, cfg, vocab, ids)
    encoder = model.encoder
    if cfg.init and encoder.n_parameters > 50e6 and not (cfg.lora or isinstance(encoder, models.Head)):
        cfg.use_defaults({"freeze_layers": len(encoder.blocks) // 2}, "half of a large --init")
    cfg.use_defaults({"freeze_layers": 0})
    traits = {"mels": encoder.mel and not cfg.freeze_layers, "new-alphabet": len(new_symbols) > len(vocab) / 2}
    models.fill_defaults(cfg, DEFAULTS, encoder, traits | {"lora": cfg.lora, "bands": hears_bands(encoder, cfg)})
    if cfg.freeze_convs or cfg.freeze_layers:
        encoder.freeze(cfg.freeze_layers)
    cfg.only_with("an encoder that has blocks", encoder.blocks, "intermediate")
    is_cached = encoder.has_frozen_bottom and not (cfg.noise or cfg.rooms)
    cfg.only_with("a frozen encoder whose audio is not augmented", is_cached, "cache_gb")
    cfg.only_with("--lora, or a frozen encoder whose audio is not augmented", is_cached or cfg.lora, "cache_precision")
    return model


def usual_length(encoder: models.Encoder) -> tuple[int, int]:
    own = [LENGTHS[kind] for kind in LENGTHS if kind in encoder.kinds or (kind == "lora" and encoder.has_lora)]
    return own[-1] if own else LENGTHS["frozen" if encoder.has_frozen_bottom else "any"]


def long_enough(run: models.Run, model: models.CTC, ids: list[int]) -> list[int]:
    """The clips that CTC can learn from. The others are named."""
    short = too_short(model, run.data, ids)
    if short:
        places = ", ".join(map(run.data.place, run.data.unjoined(short)[:5]))
        notice = f"{len(short)} of {len(ids)} clips are too short for their text ({places})"
        if len(short) == len(ids):
            raise preprocess.InputError(f"{notice}; check the transcripts, or use --subwords")
        run.say(f"warning: {notice} and are left out")
    left_out = set(short)
    return sorted(i for i in ids if i not in left_out)


def choose_clips(run: models.Run, model: models.CTC, cfg: Config, train_ids: list[int], val_ids: list[int]) -> Splits:
    """Fix the run's clips, passages and non-speech too, and the settings that depend on its length."""
    if n_unlabelled := run.data.splits.count("train") - len(train_ids):
        run.say(f"{n_unlabelled} clips have no text, and are not used; docs/loop.md says how to learn from them")
    data, train_ids = run.data.with_passages(train_ids, cfg.passage_seconds, model.vocab.gap)
    data, val_ids = data.with_passages(val_ids, cfg.passage_seconds, model.vocab.gap)
    run.data, wordless_ids = data.with_nonspeech(cfg.nonspeech_seconds)
    run.notes["passage_seconds"] = cfg.passage_seconds
    train_ids = long_enough(run, model, train_ids)
    run.plan(train_ids + wordless_ids, *usual_length(model.encoder))

    encoder = model.encoder
    traits = {
        "over-30-epochs": run.epochs > 30,
        "under-20-hours": run.data.hours(train_ids) < 20,
        "bands": hears_bands(encoder, cfg),
        "noise-or-rooms": cfg.noise or cfg.rooms,
        "minutes": cfg.minutes,
    }
    models.fill_defaults(cfg, REGULARISATION, encoder, traits)
    if cfg.distort and not traits["bands"]:
        raise preprocess.InputError(
            "--distort is for a Conformer, Wav2Letter or w2v-BERT that learns from bands; try --noise and --rooms"
        )
    return train_ids + wordless_ids, val_ids


# ---- Training


def feature_reader(run: models.Run, model: models.CTC, cfg: Config, train_ids: list[int], val_ids: list[int]) -> Lower:
    """How batches get through encoder.lower: from a cache if that is frozen, unless the audio itself is augmented."""
    encoder = model.encoder
    acoustics = preprocess.Acoustics(cfg.noise, cfg.rooms)

    def compute(model: models.CTC, audio: Tensor, lengths: Tensor) -> models.Frames:
        return model.encoder.lower(audio, lengths)

    def afresh(batch: preprocess.Batch) -> models.Frames:
        if model.training:
            batch = acoustics(batch, cfg.disturb)
        return compute(model, batch.audio, batch.lengths)

    lower: Lower = afresh
    if encoder.has_frozen_bottom and not (cfg.noise or cfg.rooms):
        lower = models.frozen_features(run, model, compute, train_ids + val_ids)
    if run.first_step == 0:
        speech = [i for i in train_ids if run.data.unjoined([i])]
        sample = speech[:: math.ceil(len(speech) / CALIBRATION_CLIPS)]
        with run.autocast():
            encoder.calibrate(lower(run.data.batch([i], run.device)) for i in sample)
    return lower


def space_times(log_probs: Tensor, text: str, vocab: preprocess.Vocab) -> list[float]:
    """By forced alignment: when each space of the text falls, as a share of the clip. Empty, unless all are found."""
    labels = vocab.encode(text)
    if " " not in text or len(log_probs) < models.frames_needed(labels):
        return []
    path, scores = torchaudio.functional.forced_align(log_probs[None], torch.tensor([labels]))
    spans = torchaudio.functional.merge_tokens(path[0], scores[0])
    times = []
    for i in range(1, len(labels)):
        symbol = vocab.symbols[labels[i]]
        if symbol.startswith(" "):
            next_letter = i if symbol.strip() else min(i + 1, len(labels) - 1)
            times.append((spans[i - 1].end + spans[next_letter].start) / 2 / len(log_probs))
    return times if len(times) == text.count(" ") else []


def update_spaces(spaces: Spaces, step: int, run: models.Run, model: models.CTC, ids: list[int], lower: Lower) -> None:
    def measure(batch: preprocess.Batch) -> list[tuple[int, list[float]]]:
        clips = zip(batch.ids, recognise(model, batch, lower), batch.texts, strict=True)
        return [(i, space_times(log_probs, text, model.vocab)) for i, log_probs, text in clips]

    aligning_steps = [round(share * run.cfg.steps) for share in ALIGNING_SHARES]
    is_overdue = not spaces and step > aligning_steps[0]  # --shuffle may be new on resuming
    if step in aligning_steps or is_overdue:
        spaces.update(run.evaluate(ids, measure))


def is_early(run: models.Run, step: int) -> bool:
    """Whether to keep a small model for audits: it can spell by now, and does not yet know its labels by heart."""
    return step + 1 == math.ceil(EARLY_SHARE * run.cfg.steps) < run.cfg.steps and run.n_learning < 30e6


def finish(run: models.Run, model: models.CTC, cfg: Config, train_ids: list[int]) -> None:
    """Fit the language model, and say the errors. This is the only call into the code that uses a model."""
    from nanoaudio.inference import finishing

    epochs, min_steps = LENGTHS["lora"]
    lora_seconds = max(epochs * 3600 * run.data.hours(train_ids), min_steps * DEFAULTS["lora"]["batch_seconds"])
    scores = finishing.finish_run(cfg, run.device, lora_seconds if isinstance(model.encoder, models.Head) else 0)
    run.report_final(scores)


def train(run: models.Run, cfg: Config) -> None:
    train_ids = run.data.split("train", "speech")
    val_ids = run.validation_ids("speech", optional=True)
    model = build(run, cfg, train_ids)
    train_ids, val_ids = choose_clips(run, model, cfg, train_ids, val_ids)

    run.place(model)
    optimizer = models.build_optimizer(model, cfg, cfg.lora_lr)
    spaces: Spaces = {}
    run.resume(optimizer, **{"spaces": spaces} if cfg.shuffle else {})
    lower = feature_reader(run, model, cfg, train_ids, val_ids)
    schedule = models.Schedule(optimizer, cfg, run.history)
    objective = run.across_ranks(ctc_loss)
    if cfg.lora and run.is_validating and math.isinf(run.history.best[0]):
        scores = validate(run, model, val_ids, lower, cfg)
        run.report_start(scores, scores[cfg.best_by])

    for step in run.steps():
        if cfg.shuffle:
            update_spaces(spaces, step, run, model, train_ids, lower)
        ramp = min(1, step / (cfg.ramp * cfg.steps)) if cfg.ramp else 1
        optimizer.zero_grad()
        for batch in run.batches(step):
            with run.autocast():
                loss, count, logged = objective(batch, lower, cfg, ramp, spaces)
            run.backward(loss, count, **logged)
        if step < cfg.freeze_steps:
            model.encoder.zero_grad()
        run.average_gradients()
        grad_norm = clip_grad_norm_(model.parameters(), cfg.clip or math.inf)
        if run.may_step(grad_norm):
            optimizer.step()

        if run.is_validating and run.due(step, cfg.val_every):
            scores = validate(run, model, val_ids, lower, cfg)
            run.report(scores, scores[cfg.best_by])
        run.end_step(grad_norm)
        schedule.step()
        if is_early(run, step):
            run.save_model("early.pt")
        if run.save_due:
            run.save()

    if cfg.language_model and run.writes:
        finish(run, model, cfg, train_ids)


def main(argv: list[str] | None = None) -> None:
    models.launch(train, Config, __doc__, argv)


if __name__ == "__main__":
    main()
