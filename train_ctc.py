"""Train a CTC speech recogniser, from scratch or from pretrained weights.

python train_ctc.py                                                  # the demo
python train_ctc.py --data data/mine --out runs/mine
python train_ctc.py --data data/mine --init facebook/w2v-bert-2.0    # any language, from an hour of audio
WAN=1 python train_ctc.py --config configs/an4.yaml --data data/an4  # also logs to wandb
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from nanoaudio import models, preprocess

option = models.option
Lower = Callable[[preprocess.Batch], models.Frames]  # a batch through encoder.lower, perhaps from a cache


@dataclass
class Config(models.RunConfig):
    subwords: int = option(0, "how many sentencepiece units to emit; 0 emits characters")
    speed: float = option(None, "the largest change of a clip's tempo", high=0.5)
    warp: float = option(None, "the largest stretch of the mel axis, which imitates other voices", high=0.5)
    time_mask: float = option(None, "the share of each clip's frames to hide", high=1)
    channel_mask: float = option(None, "the share of each clip's channels to hide", high=1)
    join: float = option(None, "the share of batches whose short clips are joined in pairs", high=1)
    intermediate: float = option(None, "the weight of a second CTC loss, on the middle block", high=0.9)
    consistency: float = option(0.0, "CR-CTC: mask each clip twice, and weigh the two outputs' disagreement by this")
    noise: str = option(None, "add noise: generated, or a folder of recordings")
    rooms: str = option(None, "add reverberation: generated, or a folder of impulse responses")
    disturb: float = option(0.5, "the share of clips that get the noise, and the share that get a room", high=1)
    layers: str = option(None, "train a head on the mean of these frozen layers of --init, such as 14 or 6-9")
    head_blocks: int = option(2, "the Conformer blocks of that head; 0 fine-tunes the encoder itself instead")
    thaw: int = option(None, "how many of the layers under that head learn too (a few, on a GPU with room)")
    freeze_convs: bool = option(None, "freeze the convolutions that read the waveform, or a Conformer's log-mels")
    freeze_layers: int = option(None, "freeze this many blocks and all below them (half of a large --init on a CPU)")
    freeze_steps: int = option(None, "steps in which only the head learns (a few, if it is new)")


AUGMENTATION = dict(speed=0.15, warp=0.0, time_mask=0.08, channel_mask=0.1, join=0.5)
# What the user leaves open. A row holds if all its words are among the run's `traits`, and later rows win.
# `lr` is AdamW's rate, and Muon's too unless there is a `muon_lr`.
DEFAULTS: dict[str, models.Defaults] = {
    "any": dict(optimizer="adamw", lr=1e-3, intermediate=0.0, freeze_convs=False, freeze_steps=0, **AUGMENTATION),
    "mels": dict(warp=0.1, channel_mask=0.15),
    "new over-3M": dict(lr=3e-4),
    "new conformer": dict(lr=3e-3, muon_lr=6e-3, intermediate=0.3),
    "new conformer over-3M": dict(lr=1.5e-3, muon_lr=3e-3),
    "pretrained": dict(dropout=0.1),
    "pretrained over-50M": dict(lr=1e-4),
    "pretrained wav2vec2": dict(freeze_convs=True),
    "pretrained new-alphabet": dict(freeze_steps=50),  # a random head would send noise into the encoder
    "probe": dict(
        optimizer="muon", lr=2e-3, muon_lr=5e-3, freeze_steps=0, dropout=0.2, time_mask=0.15, channel_mask=0.2
    ),
    "overfit": dict.fromkeys([*AUGMENTATION, "dropout"], 0.0),
}
LENGTHS = {"any": (15, 1400), "frozen": (10, 500), "probe": (16, 1500)}  # epochs, and the fewest steps
THAWED_ON_A_GPU = 4
CALIBRATION_CLIPS = 200


# ---- The loss


def ctc_loss(
    model: models.CTC, batch: preprocess.Batch, lower: Lower, cfg: Config, ramp: float
) -> tuple[Tensor, int, int]:
    """The summed loss, the number of labels, and how many clips were too short for theirs.

    `ramp`, from 0 to 1, scales the augmentation.
    """
    encoder = model.encoder
    x, lengths = lower(batch)  # (B, T, D)
    texts = batch.texts
    if torch.rand(()) < cfg.join * ramp:
        x, lengths, texts = preprocess.join_pairs(x, lengths, batch, model.vocab)
    labels = [model.vocab.encode(text) for text in texts]
    needed = torch.tensor([models.frames_needed(row) for row in labels])
    shortest = needed * (encoder.hop // encoder.lower_hop)
    x, lengths = preprocess.change_speed(x, lengths, cfg.speed, cfg.warp, shortest)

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

    n_labels = sum(len(row) for row in labels)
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
    cfg.use_defaults({"model": "conformer-tiny" if run.data.hours(ids) < 20 else "conformer-small"})
    encoder = models.fresh_encoder(cfg)
    if is_too_dense(run, encoder, vocab, ids):
        encoder = models.fresh_encoder(cfg, **encoder.denser)
    return models.CTC(encoder, vocab), {"new"}


def from_pretrained(
    run: models.Run, cfg: Config, vocab: preprocess.Vocab, ids: list[int]
) -> tuple[models.CTC, set[str]]:
    base, saved = models.pretrained_encoder(cfg.init, cfg.model, cfg.layers if cfg.head_blocks else "last")
    if cfg.head_blocks and saved["taps"]:
        probe = models.Probe.over(base, saved["taps"], cfg.head_blocks)
        if is_too_dense(run, probe, vocab, ids):
            probe = models.Probe.over(base, saved["taps"], cfg.head_blocks, **probe.denser)
        run.say(f"{cfg.init}: a new head listens to layer {', '.join(map(str, probe.taps))}")
        return models.CTC(probe, vocab), {"pretrained"}

    model = models.CTC(base, vocab)
    new_symbols = models.keep_head_rows(model.head, vocab, saved)
    message = f"{cfg.init}: loaded the encoder and {len(vocab) - len(new_symbols)} of {len(vocab)} output rows"
    new_parts = [repr(symbol) for symbol in new_symbols[:30]] + saved.get("new", [])
    run.say(f"{message}; new: {', '.join(new_parts)}" if new_parts else message)
    return model, {"pretrained", "new-alphabet"} if len(new_symbols) > len(vocab) / 2 else {"pretrained"}


def what_to_freeze(run: models.Run, traits: set[str], encoder: models.Encoder) -> models.Defaults:
    """It depends on the machine: what is frozen runs only once for each clip."""
    if "probe" in traits:
        base = encoder.heavy_part()
        has_room = run.gpu_bytes > 8 * 4 * base.n_parameters
        return {"freeze_layers": 0, "thaw": min(THAWED_ON_A_GPU, len(base.blocks)) if has_room else 0}
    is_too_slow = {"pretrained", "over-50M"} <= traits and run.device.type == "cpu"
    return {"freeze_layers": len(encoder.blocks) // 2 if is_too_slow else 0, "thaw": 0}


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

    if cfg.layers and "probe" not in traits:
        raise preprocess.InputError(
            "--layers is for a head on a frozen encoder; give --init, and --head-blocks above 0"
        )
    if cfg.freeze_convs or cfg.freeze_layers:
        encoder.freeze(cfg.freeze_layers)
    encoder.thaw(cfg.thaw)
    return model


def usual_length(encoder: models.Encoder) -> tuple[int, int]:
    if "probe" in encoder.kinds:
        return LENGTHS["probe"]
    return LENGTHS["frozen" if encoder.has_frozen_bottom else "any"]


def long_enough(run: models.Run, model: models.CTC, ids: list[int]) -> list[int]:
    """The clips that CTC can learn from. The others are named."""
    short = too_short(model, run.data, ids)
    if short:
        lines = ", ".join(str(i + 1) for i in short[:10])
        notice = f"{len(short)} of {len(ids)} clips are too short for their text (manifest.jsonl lines {lines})"
        if len(short) == len(ids):
            raise preprocess.InputError(f"{run.cfg.data}: {notice}; check the transcripts, or use --subwords")
        run.say(f"warning: {notice} and are left out")
    return sorted(set(ids) - set(short))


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
        sample = train_ids[:: math.ceil(len(train_ids) / CALIBRATION_CLIPS)]
        encoder.calibrate(lower(run.data.batch([i], run.device)) for i in sample)
    return lower


def train(run: models.Run, cfg: Config) -> None:
    train_ids = run.data.split("train", "speech")
    val_ids = run.validation_ids("speech")
    model = build(run, cfg, train_ids)
    train_ids = long_enough(run, model, train_ids)
    run.plan(train_ids, *usual_length(model.encoder))
    cfg.use_defaults({"dropout": 0.1 if run.epochs > 30 else 0.0})  # a short run has no time to overfit

    run.place(model)
    optimizer = models.build_optimizer(model, cfg, slow=model.encoder.thawed_weights())
    run.resume(optimizer)
    lower = feature_reader(run, model, cfg, train_ids, val_ids)
    schedule = models.build_schedule(optimizer, cfg, run.history)
    objective = run.across_ranks(ctc_loss)

    for step in range(run.first_step, cfg.steps):
        ramp = 1 if cfg.init else min(1, 3 * step / cfg.steps)  # alignment is found sooner on easy clips
        optimizer.zero_grad()
        for batch in run.batches(step):
            with run.autocast():
                loss, n_labels, n_too_short = objective(batch, lower, cfg, ramp)
            run.backward(loss, n_labels, n_too_short=n_too_short)
        if step < cfg.freeze_steps:
            model.encoder.zero_grad()
        run.average_gradients()
        grad_norm = clip_grad_norm_(model.parameters(), cfg.clip)
        if run.is_finite(grad_norm):
            optimizer.step()
        else:
            run.skip_step()

        if run.due(step, cfg.val_every):
            scores = validate(run, model, val_ids, lower)
            run.report(scores, scores["cer"])  # WER says nothing while it is near 100%
        run.end_step(grad_norm)
        schedule.step()
        if run.save_due:
            run.save()
        if run.stop_due:
            break


def main(argv: list[str] | None = None) -> None:
    models.launch(train, Config, __doc__, argv)


if __name__ == "__main__":
    main()
