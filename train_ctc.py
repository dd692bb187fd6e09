"""Train a CTC speech recogniser, from scratch or from pretrained weights.

python train_ctc.py                                                  # the demo
python train_ctc.py --data data/mine --out runs/mine
python train_ctc.py --data data/mine --init facebook/w2v-bert-2.0    # any language, from an hour of audio
WAN=1 python train_ctc.py --config configs/an4.yaml --data data/an4  # also logs to wandb
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from nanoaudio import models, preprocess
from nanoaudio.language import fitting
from nanoaudio.timing import pauses

option = models.option
Lower = Callable[[preprocess.Batch], models.Frames]  # a batch through encoder.lower, perhaps from a cache
Spaces = dict[int, list[float]]  # for each clip, when each space of its text falls

HEADS: dict[str, tuple[type[models.Head], int]] = {"conv": (models.ConvHead, 3), "conformer": (models.Probe, 2)}


@dataclass
class Config(models.RunConfig):
    subwords: int = option(0, "how many sentencepiece units to emit; 0 emits characters")
    speed: float = option(None, "the largest change of a clip's tempo", high=0.5)
    warp: float = option(None, "the largest stretch of the mel axis, which imitates other voices", high=0.5)
    time_mask: float = option(None, "the share of each clip's frames to hide", high=1)
    channel_mask: float = option(None, "the share of each clip's channels to hide", high=1)
    join: float = option(None, "the share of batches whose short clips are joined in pairs", high=1)
    shuffle: float = option(None, "the share of batches whose words are cut apart and shuffled", high=1)
    distort: float = option(None, "the strength of babble, echo and bends in time and frequency, on log-mels", high=2)
    intermediate: float = option(None, "the weight of a second CTC loss, on the middle block", high=0.9)
    consistency: float = option(0.0, "CR-CTC: mask each clip twice, and weigh the two outputs' disagreement by this")
    noise: str = option(None, "add noise: generated, or a folder of recordings")
    rooms: str = option(None, "add reverberation: generated, or a folder of impulse responses")
    disturb: float = option(0.5, "the share of clips that get the noise, and the share that get a room", high=1)
    layers: str = option(None, "train a head on the mean of these frozen layers of --init, such as 14 or 6-9")
    head: str = option(None, "the blocks of that head (conv)", *HEADS)
    head_blocks: int = option(None, "how many it has (3, or 2 Conformer blocks); 0 fine-tunes the encoder itself")
    thaw: int = option(None, "how many of the layers under that head learn too (a few, on a GPU with room)")
    freeze_convs: bool = option(None, "freeze the convolutions that read the waveform, or a Conformer's log-mels")
    freeze_layers: int = option(None, "freeze this many blocks and all below them (half of a large --init on a CPU)")
    freeze_steps: int = option(None, "steps in which only the head learns (a few, if it is new)")
    passage_seconds: float = option(None, "join neighbouring clips of a recording up to this length (12 for a head)")
    self_train: bool = option(None, "label the clips that have no text, and train on those too (for a head)")
    learn_validation: float = option(
        None, "the last share of the steps trains on validation too (a head's 0.2)", high=0.9
    )
    nonspeech_seconds: float = option(None, "of synthetic music and noises, to learn to write nothing (a head's 240)")
    language_model: bool = option(True, "end by building one, which infer.py then uses")
    lm_text: list[str] = option(None, "more text for the run's language model: a book, a word list or an ARPA file")


AUGMENTATION = dict(speed=0.15, warp=0.0, time_mask=0.08, channel_mask=0.1, join=0.5)
LABELLED_CLIPS = dict(passage_seconds=0.0, self_train=False, learn_validation=0.0, nonspeech_seconds=0.0)
PLAIN = AUGMENTATION | LABELLED_CLIPS
ALL_THE_DATA = dict(passage_seconds=12.0, self_train=True, learn_validation=0.2, nonspeech_seconds=240.0)
REGULARISATION = dict(dropout=0.1, shuffle=0.7, distort=1.0)  # the most that `regularisation` gives
MANY_EPOCHS = 30
# What the user leaves open. A row holds if all its words are among the run's `traits`, and later rows win.
# `lr` is AdamW's rate, and Muon's too unless there is a `muon_lr`.
DEFAULTS: dict[str, models.Defaults] = {
    "any": dict(optimizer="adamw", lr=1e-3, intermediate=0.0, freeze_convs=False, freeze_steps=0, **PLAIN),
    "mels": dict(warp=0.1, channel_mask=0.15),
    "new over-3M": dict(lr=3e-4),
    "new conformer": dict(lr=3e-3, muon_lr=6e-3, intermediate=0.3),
    "new conformer over-3M": dict(lr=1.5e-3, muon_lr=3e-3),
    "pretrained": dict(dropout=0.1),
    "pretrained over-50M": dict(lr=1e-4),
    "pretrained wav2vec2": dict(freeze_convs=True),
    "pretrained new-alphabet": dict(freeze_steps=50),  # a random head would send noise into the encoder
    "head": dict(optimizer="muon", lr=2e-3, muon_lr=5e-3, freeze_steps=0, dropout=0.2, time_mask=0.15, **ALL_THE_DATA),
    "probe": dict(channel_mask=0.2),
    "conv-head": dict(muon_lr=1.5e-2, weight_decay=0.15, batch_seconds=30.0, speed=0.25, channel_mask=0.0, join=0.25),
    "overfit": dict.fromkeys([*AUGMENTATION, *REGULARISATION], 0.0) | LABELLED_CLIPS,
}
# Epochs, and the fewest steps.
LENGTHS = {"any": (15, 1400), "frozen": (10, 500), "probe": (16, 1500), "conv-head": (24, 1000)}
LABELLING_SHARES = (0.3, 0.55)  # of the steps, after each of which the clips with no text are labelled anew
ALIGNING_SHARES = (0.2, 0.5)  # and after each of these, the spaces that --shuffle cuts at are found anew
VALIDATION_REPEATS = 2  # those clips come late, and so count more
WORDLESS_LABELS = 30  # what a clip with no words counts for in the mean loss
THAWED_ON_A_GPU = 4
CALIBRATION_CLIPS = 200


# ---- The loss


def ctc_loss(
    model: models.CTC, batch: preprocess.Batch, lower: Lower, cfg: Config, ramp: float, spaces: Spaces
) -> tuple[Tensor, int, int]:
    """The summed loss, the number of labels, and how many clips were too short for theirs.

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

    loss = models.summed_ctc(log_probs, lengths, n_views * labels)
    if cfg.intermediate:  # Lee and Watanabe 2021, section 3: https://arxiv.org/abs/2102.03216
        halfway = model.emit(states[len(states) // 2])
        loss = loss.lerp(models.summed_ctc(halfway, lengths, n_views * labels), cfg.intermediate)
    if cfg.consistency:
        loss = loss + cfg.consistency * ramp * disagreement(log_probs, lengths)

    n_labels = sum(len(row) or WORDLESS_LABELS for row in labels)
    n_too_short = int((lengths[: len(labels)] < needed).sum())
    return loss / n_views, n_labels, n_too_short


def disagreement(log_probs: Tensor, lengths: Tensor) -> Tensor:
    """Each half of the batch learns from the other. CR-CTC, section 3: https://arxiv.org/abs/2410.05101"""
    other_view = log_probs.detach().roll(len(log_probs) // 2, 0)
    divergence = F.kl_div(log_probs, other_view, reduction="none", log_target=True).sum(2)  # (B, T)
    return (divergence * models.valid_mask(log_probs, lengths)).sum()


# ---- Decoding and validation


def greedy(path: Tensor, vocab: preprocess.Vocab) -> str:
    """The text of each frame's likeliest symbol: repeats merge, and blanks spell nothing."""
    return vocab.decode(path.unique_consecutive().tolist())


@dataclass
class Outcome:
    """Of one validation clip."""

    reference: str
    hypothesis: str
    loss: float
    n_labels: int
    n_frames: int
    n_blanks: int
    too_short: bool


def validate(run: models.Run, model: models.CTC, ids: list[int], lower: Lower) -> dict[str, float]:
    def judge(log_probs: Tensor, text: str) -> Outcome:
        labels = model.vocab.encode(text)
        path = log_probs.argmax(1)  # (T,)
        loss = models.summed_ctc(log_probs[None], torch.tensor([len(path)]), [labels])
        return Outcome(
            reference=text,
            hypothesis=greedy(path, model.vocab),
            loss=float(loss),
            n_labels=len(labels),
            n_frames=len(path),
            n_blanks=int((path == 0).sum()),
            too_short=len(path) < models.frames_needed(labels),
        )

    def measure(batch: preprocess.Batch) -> list[Outcome]:
        states, lengths = model.encoder.upper(*lower(batch))
        log_probs = model.emit(states[-1]).cpu()
        return [judge(log_probs[i, : lengths[i]], text) for i, text in enumerate(batch.texts)]

    clips: list[Outcome] = run.evaluate(ids, measure)
    references = [clip.reference for clip in clips]
    hypotheses = [clip.hypothesis for clip in clips]
    run.show(references, hypotheses)

    n_labels = sum(clip.n_labels for clip in clips if not clip.too_short)
    n_too_short = sum(clip.too_short for clip in clips)
    scores = {"loss": sum(clip.loss for clip in clips) / max(1, n_labels)}
    scores |= preprocess.error_rates(references, hypotheses)
    scores["blank"] = sum(clip.n_blanks for clip in clips) / sum(clip.n_frames for clip in clips)
    if n_too_short:
        scores["too_short"] = n_too_short

    steps_to_find_letters = min(1000, max(200, run.cfg.steps // 2))
    if scores["blank"] > 0.99 and run.history.step + 1 >= steps_to_find_letters:
        run.say(
            "warning: the output is still blank. Check that text and audio match (overview.png in the data folder), "
            "that --overfit reaches a WER of 0, and then try a lower --lr or more --steps"
        )
    return scores


# ---- The model


def too_short(model: models.CTC, data: preprocess.Blob, ids: list[int], margin: float = 1) -> list[int]:
    """The clips that have fewer frames than their text needs, times `margin`."""
    n_frames = model.encoder.n_frames(torch.tensor(data.lengths[ids])).tolist()
    needed = [models.frames_needed(model.vocab.encode(data.text(i))) for i in ids]
    return [i for i, have, need in zip(ids, n_frames, needed, strict=True) if have < margin * need]


def is_too_dense(run: models.Run, encoder: models.Encoder, vocab: preprocess.Vocab, ids: list[int]) -> bool:
    """Whether many transcripts would hardly fit this encoder's frames, and it could make more."""
    if not encoder.denser:
        return False
    n_tight = len(too_short(models.CTC(encoder, vocab), run.data, ids, margin=1.1))
    if n_tight <= len(ids) / 20:
        return False
    run.say("this text is dense, so the model makes twice its usual frames a second")
    return True


def from_scratch(run: models.Run, cfg: Config, vocab: preprocess.Vocab, ids: list[int]) -> tuple[models.CTC, set[str]]:
    cfg.use_defaults({"model": models.usual_preset(run.data.hours(ids))})
    encoder = models.fresh_encoder(cfg)
    if is_too_dense(run, encoder, vocab, ids):
        encoder = models.fresh_encoder(cfg, **encoder.denser)
    return models.CTC(encoder, vocab), {"new"}


def from_pretrained(
    run: models.Run, cfg: Config, vocab: preprocess.Vocab, ids: list[int]
) -> tuple[models.CTC, set[str]]:
    base, saved = models.pretrained_encoder(cfg.init, cfg.model, "last" if cfg.head_blocks == 0 else cfg.layers)
    if cfg.head_blocks != 0 and saved["taps"]:
        cfg.use_defaults({"head": "conv"})
        kind, n_blocks = HEADS[cfg.head]
        cfg.use_defaults({"head_blocks": n_blocks})
        head = kind.over(base, saved["taps"], cfg.head_blocks)
        if is_too_dense(run, head, vocab, ids):
            head = kind.over(base, saved["taps"], cfg.head_blocks, **head.denser)
        run.say(f"{cfg.init}: a new head listens to layer {', '.join(map(str, head.taps))}")
        return models.CTC(head, vocab), {"pretrained"}

    model = models.CTC(base, vocab)
    new_symbols = models.keep_head_rows(model.head, vocab, saved)
    message = f"{cfg.init}: loaded the encoder and {len(vocab) - len(new_symbols)} of {len(vocab)} output rows"
    new_parts = [repr(symbol) for symbol in new_symbols[:30]] + saved.get("new", [])
    run.say(f"{message}; new: {', '.join(new_parts)}" if new_parts else message)
    return model, {"pretrained", "new-alphabet"} if len(new_symbols) > len(vocab) / 2 else {"pretrained"}


def what_to_freeze(run: models.Run, traits: set[str], encoder: models.Encoder) -> models.Defaults:
    """It depends on the machine: what is frozen runs only once for each clip."""
    if "head" in traits:
        base = encoder.heavy_part()
        has_room = run.gpu_bytes > 8 * 4 * base.n_parameters
        return {"freeze_layers": 0, "thaw": min(THAWED_ON_A_GPU, len(base.blocks)) if has_room else 0}
    is_too_slow = {"pretrained", "over-50M"} <= traits and run.device.type == "cpu"
    return {"freeze_layers": len(encoder.blocks) // 2 if is_too_slow else 0, "thaw": 0}


def learns_from_log_mels(encoder: models.Encoder, cfg: Config) -> bool:
    return encoder.mel and not cfg.freeze_layers and bool({"conformer", "wav2letter"} & encoder.kinds)


def regularisation(run: models.Run, cfg: Config, encoder: models.Encoder, ids: list[int]) -> models.Defaults:
    """It depends on the run's length: a short run has no time to overfit."""
    is_long = run.epochs > MANY_EPOCHS  # also until --minutes has become steps
    is_small = run.data.hours(ids) < models.SMALL_CORPUS_HOURS
    defaults = dict.fromkeys(REGULARISATION, 0.0)
    if is_long:
        defaults["dropout"] = REGULARISATION["dropout"]
    if is_long and is_small and learns_from_log_mels(encoder, cfg) and not cfg.minutes:
        defaults |= REGULARISATION
    if cfg.noise or cfg.rooms:  # babble and echo on top of those are too much
        defaults["distort"] = 0.0
    return defaults


def build(run: models.Run, cfg: Config, ids: list[int]) -> models.CTC:
    """The model. Fills in the settings that depend on it."""
    vocab = preprocess.Vocab.build([run.data.text(i) for i in ids], run.data.rules, cfg.subwords)
    start = from_pretrained if cfg.init else from_scratch
    model, traits = start(run, cfg, vocab, ids)
    encoder = model.encoder
    traits |= models.traits_of(encoder, cfg)
    cfg.use_defaults(what_to_freeze(run, traits, encoder))
    if encoder.mel and not cfg.freeze_layers:
        traits.add("mels")
    models.fill_defaults(cfg, DEFAULTS, traits)

    if (cfg.layers or cfg.head) and "head" not in traits:
        raise preprocess.InputError(
            "--layers and --head are for a head on a frozen encoder; give --init, and --head-blocks above 0"
        )
    if cfg.distort and not learns_from_log_mels(encoder, cfg):
        raise preprocess.InputError("--distort is for a Conformer or Wav2Letter on bands; try --noise and --rooms")
    if cfg.lm_text and not cfg.language_model:
        raise preprocess.InputError("--lm-text is for the language model; leave out --language-model false")
    if cfg.freeze_convs or cfg.freeze_layers:
        encoder.freeze(cfg.freeze_layers)
    encoder.thaw(cfg.thaw)
    return model


def usual_length(encoder: models.Encoder) -> tuple[int, int]:
    own = [LENGTHS[kind] for kind in LENGTHS if kind in encoder.kinds]
    return own[-1] if own else LENGTHS["frozen" if encoder.has_frozen_bottom else "any"]


def long_enough(run: models.Run, model: models.CTC, ids: list[int]) -> list[int]:
    """The clips that CTC can learn from. The others are named."""
    short = too_short(model, run.data, ids)
    if short:
        lines = ", ".join(str(i + 1) for i in run.data.unjoined(short)[:10])
        notice = f"{len(short)} of {len(ids)} clips are too short for their text (manifest.jsonl lines {lines})"
        if len(short) == len(ids):
            raise preprocess.InputError(f"{run.cfg.data}: {notice}; check the transcripts, or use --subwords")
        run.say(f"warning: {notice} and are left out")
    return sorted(set(ids) - set(short))


# ---- Training


def feature_reader(
    run: models.Run, model: models.CTC, cfg: Config, train_ids: list[int], other_ids: list[int]
) -> Lower:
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
        lower = models.frozen_features(run, model, compute, train_ids + other_ids)
    if run.first_step == 0:
        sample = train_ids[:: math.ceil(len(train_ids) / CALIBRATION_CLIPS)]
        encoder.calibrate(lower(run.data.batch([i], run.device)) for i in sample)
    return lower


def heard_in(batch: preprocess.Batch, model: models.CTC, lower: Lower) -> list[fitting.Emissions]:
    """Each frame's likeliest symbols, for a search."""
    states, lengths = model.encoder.upper(*lower(batch))
    return fitting.emissions_of(model.emit(states[-1]), lengths)


def emissions(run: models.Run, model: models.CTC, ids: list[int], lower: Lower) -> dict[int, fitting.Emissions]:
    def measure(batch: preprocess.Batch) -> list[tuple[int, fitting.Emissions]]:
        return list(zip(batch.ids, heard_in(batch, model, lower), strict=True))

    return dict(run.evaluate(ids, measure))


def find_spaces(run: models.Run, model: models.CTC, ids: list[int], lower: Lower) -> Spaces:
    def measure(batch: preprocess.Batch) -> list[tuple[int, list[float]]]:
        clips = zip(batch.ids, heard_in(batch, model, lower), batch.texts, strict=True)
        return [(i, pauses.at_spaces(heard, text, model.vocab)) for i, heard, text in clips]

    return dict(run.evaluate(ids, measure))


def steps_at(shares: tuple[float, ...], cfg: Config) -> list[int]:
    """Ask in each step: --minutes settles the run's length on the way."""
    return [round(share * cfg.steps) for share in shares]


def with_labels(data: preprocess.Blob, train_ids: list[int], labels: dict[int, str]) -> list[int]:
    """The training clips, and those that the model has labelled. People's labels stay a third of the audio."""
    for i, text in labels.items():
        data.texts[i] = [text]
    n_repeats = max(1, round(data.hours(list(labels)) / data.hours(train_ids) / 2))
    return n_repeats * train_ids + sorted(labels)


def add_language_model(run: models.Run, model: models.CTC, fitter: fitting.Fitter, lower: Lower) -> None:
    """Tune it with the model that has not learnt the validation clips, so that the errors are honest."""
    identity = Path(run.cfg.out), run.id, run.history.step
    if run.first_step == run.cfg.steps and fitter.is_stored(*identity):
        return
    heard = emissions(run, model, fitter.val_ids, lower) if run.go_back_to_validated() else {}
    passages = emissions(run, model, fitter.cut_ids, lower) if fitter.cut_ids else {}
    if run.writes:
        language = fitter.fit(heard, passages, model.encoder.hop / preprocess.SAMPLE_RATE, run.has_learnt_validation)
        fitter.store(language, *identity)
        run.last_words = fitter.summary(language, heard, run.cfg.out)


def train(run: models.Run, cfg: Config) -> None:
    data = run.data
    train_ids = data.split("train", "speech")
    val_ids = run.validation_ids("speech", optional=True)
    model = build(run, cfg, train_ids)
    train_ids = long_enough(run, model, data.join(train_ids, cfg.passage_seconds, model.vocab.gap))
    val_ids = data.join(val_ids, cfg.passage_seconds, model.vocab.gap)
    bare_ids = data.bare() if cfg.self_train else []
    wordless_ids = data.add_nonspeech(cfg.nonspeech_seconds)
    fitter = fitting.Fitter(data, model.vocab, train_ids, val_ids, cfg.lm_text or [])
    epochs, min_steps = usual_length(model.encoder)
    run.plan(train_ids, epochs * data.hours(train_ids + bare_ids + wordless_ids) / data.hours(train_ids), min_steps)
    cfg.use_defaults(regularisation(run, cfg, model.encoder, train_ids))

    run.place(model)
    optimizer = models.build_optimizer(model, cfg, slow=model.encoder.thawed_weights())
    labels: dict[int, str] = {}  # the model's own, of the clips with no text
    spaces: Spaces = {}
    own_state = ({"labels": labels} if bare_ids else {}) | ({"spaces": spaces} if cfg.shuffle else {})
    run.resume(optimizer, **own_state)
    lower = feature_reader(run, model, cfg, train_ids, val_ids + bare_ids + wordless_ids)
    schedule = models.build_schedule(optimizer, cfg, run.history)
    objective = run.across_ranks(ctc_loss)

    for step in range(run.first_step, cfg.steps):
        is_labelling = bool(bare_ids) and step in steps_at(LABELLING_SHARES, cfg)
        if is_labelling:
            labels |= fitter.label(emissions(run, model, bare_ids, lower))
        aligning_steps = steps_at(ALIGNING_SHARES, cfg)
        is_overdue = not spaces and step > aligning_steps[0]  # --shuffle may be new on resuming
        if cfg.shuffle and (step in aligning_steps or is_overdue):
            spaces |= find_spaces(run, model, train_ids, lower)
        held_out_steps = cfg.steps - int(cfg.learn_validation * cfg.steps)
        if is_labelling or step in (run.first_step, held_out_steps):
            has_ended = step >= held_out_steps or run.has_learnt_validation
            late_ids = VALIDATION_REPEATS * val_ids if has_ended else []
            run.train_on(with_labels(data, train_ids, labels) + wordless_ids + late_ids)

        ramp = 1 if cfg.init else min(1, 3 * step / cfg.steps)  # alignment is found sooner on easy clips
        optimizer.zero_grad()
        for batch in run.batches(step):
            with run.autocast():
                loss, n_labels, n_too_short = objective(batch, lower, cfg, ramp, spaces)
            run.backward(loss, n_labels, n_too_short=n_too_short)
        if step < cfg.freeze_steps:
            model.encoder.zero_grad()
        run.average_gradients()
        grad_norm = clip_grad_norm_(model.parameters(), cfg.clip)
        if run.is_finite(grad_norm):
            optimizer.step()
        else:
            run.skip_step()

        if run.is_validating and (run.due(step, cfg.val_every) or step + 1 == held_out_steps):
            scores = validate(run, model, val_ids, lower)
            run.report(scores, scores["cer"])  # WER says nothing while it is near 100%
        run.end_step(grad_norm)
        schedule.step()
        if run.save_due:
            run.save()
        if run.stop_due:
            break

    if run.is_finished() and cfg.language_model:
        add_language_model(run, model, fitter, lower)


def main(argv: list[str] | None = None) -> None:
    models.launch(train, Config, __doc__, argv)


if __name__ == "__main__":
    main()
