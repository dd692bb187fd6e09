"""Train a CTC speech recogniser, from scratch or from pretrained weights.

python train_ctc.py                                                  # the demo
python train_ctc.py --data data/mine --out runs/mine
python train_ctc.py --data data/mine --init facebook/wav2vec2-base-960h
WAN=1 python train_ctc.py --config configs/an4.yaml --data data/an4  # also logs to wandb
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from nanoaudio.models import CTC, option
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from nanoaudio import models, preprocess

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
    freeze_convs: bool = option(None, "freeze the convolutions that read the waveform, or a Conformer's log-mels")
    freeze_layers: int = option(None, "freeze this many blocks and all below them (half of a large --init on a CPU)")
    freeze_steps: int = option(None, "steps in which only the head learns (a few, if it is new)")
    cache_gb: float = option(4.0, "each rank's memory for the output of what is frozen")


def build(run: models.Run, cfg: Config, ids: list[int]) -> tuple[CTC, bool]:
    """The model, and whether its head is mostly new. Fills in the settings that depend on it."""
    data = run.data
    vocab = preprocess.Vocab.build([data.text(i) for i in ids], data.rules, cfg.subwords)
    if cfg.overfit:
        cfg.fill(speed=0.0, warp=0.0, time_mask=0.0, channel_mask=0.0, join=0.0, dropout=0.0)
    if not cfg.init:
        cfg.fill(model="conformer-tiny" if data.hours(ids) < 20 else "conformer-small")
        encoder = models.build_encoder(cfg.model)
        conformer = encoder.config["kind"] == "conformer"
        if conformer and len(too_short(CTC(encoder, vocab), data, ids, margin=1.1)) > 0.05 * len(ids):
            run.say("this text is dense, so the model makes 50 frames a second and not 25")
            encoder = models.build_encoder(cfg.model, stride=2)
        small = sum(p.numel() for p in encoder.parameters()) < 3e6
        rate = (3e-3 if small else 1.5e-3) if conformer else 1e-3 if small else 3e-4
        cfg.fill(lr=2 * rate if conformer and cfg.optimizer == "muon" else cfg.rate(rate))
        cfg.fill(freeze_convs=False, freeze_layers=0, intermediate=0.3 * conformer)
        model, new_head = CTC(encoder, vocab), False
    else:
        encoder, saved = models.pretrained_encoder(cfg.init, cfg.model)
        model, large = CTC(encoder, vocab), sum(p.numel() for p in encoder.parameters()) > 5e7
        new = models.keep_head_rows(model.head, vocab, saved)
        named = f"; new: {', '.join([*map(repr, new[:30]), *saved.get('new', [])])}" if new or saved.get("new") else ""
        run.say(f"{cfg.init}: loaded the encoder and {len(vocab) - len(new)} of {len(vocab)} output rows{named}")
        new_head = 2 * len(new) > len(vocab)
        cfg.fill(lr=cfg.rate(1e-4 if large else 1e-3), freeze_convs=isinstance(encoder, models.Wav2Vec2))
        cfg.fill(freeze_layers=len(encoder.blocks) // 2 if large and run.device.type == "cpu" else 0, intermediate=0.0)
    if cfg.freeze_convs or cfg.freeze_layers:
        encoder.freeze(cfg.freeze_layers)
    mel = encoder.mel and not cfg.freeze_layers
    cfg.fill(speed=0.15, warp=0.1 * mel, time_mask=0.08, channel_mask=0.15 if mel else 0.1, join=0.5)
    return model, new_head


def too_short(model: CTC, data: preprocess.Blob, ids: list[int], margin: float = 1) -> list[int]:
    n_frames = model.encoder.n_frames(torch.tensor(data.lengths[ids])).tolist()
    needed = (models.frames_needed(model.vocab.encode(data.text(i))) for i in ids)
    return [i for i, have, need in zip(ids, n_frames, needed, strict=True) if have < margin * need]


def ctc_loss(model: CTC, batch: preprocess.Batch, lower: Lower, cfg: Config, ramp: float) -> tuple[Tensor, int, int]:
    """The summed loss, the number of labels, and how many clips were too short for theirs. `ramp` scales the masks."""
    encoder, texts = model.encoder, batch.texts
    x, lengths = lower(batch)
    if torch.rand(()) < cfg.join * ramp:
        x, lengths, texts = preprocess.join_pairs(x, lengths, batch, model.vocab)
    labels = [model.vocab.encode(text) for text in texts]
    needed = torch.tensor([models.frames_needed(row) for row in labels])
    per_frame = 1 if encoder.frozen_layers else encoder.hop // encoder.feature_hop
    x, lengths = preprocess.change_speed(x, lengths, cfg.speed, cfg.warp, shortest=needed * per_frame)
    views = 2 if cfg.consistency else 1
    if cfg.consistency:
        x, lengths, needed = x.repeat(views, 1, 1), lengths.repeat(views), needed.repeat(views)
    x, masked = models.augment(encoder, x, lengths, cfg.time_mask * ramp, cfg.channel_mask * ramp)
    states, lengths = encoder.upper(x, lengths, masked)
    log_probs = model.emit(states[-1])
    loss = models.summed_ctc(log_probs, lengths, views * labels)
    if cfg.intermediate:
        middle = models.summed_ctc(model.emit(states[len(states) // 2]), lengths, views * labels)
        loss = loss.lerp(middle, cfg.intermediate)
    if cfg.consistency:  # each view learns from the other
        divergence = F.kl_div(log_probs, log_probs.detach().roll(len(labels), 0), reduction="none", log_target=True)
        loss = loss + cfg.consistency * ramp * (divergence.sum(2) * models.valid_mask(log_probs, lengths)).sum()
    return loss / views, sum(map(len, labels)), int((lengths < needed).sum()) // views


def greedy(log_probs: Tensor, lengths: Tensor, vocab: preprocess.Vocab) -> list[str]:
    paths = log_probs.argmax(2).cpu()
    return [vocab.decode(path[:n].unique_consecutive().tolist()) for path, n in zip(paths, lengths, strict=True)]


def validate(run: models.Run, model: CTC, ids: list[int], lower: Lower) -> dict[str, float]:
    def measure(batch: preprocess.Batch) -> list[Any]:
        states, lengths = model.encoder.upper(*lower(batch))
        log_probs, rows = model.emit(states[-1]), []
        for i, hypothesis in enumerate(greedy(log_probs, lengths, model.vocab)):
            clip, labels = log_probs[i : i + 1, : lengths[i]], model.vocab.encode(batch.texts[i])
            fits = bool(lengths[i] >= models.frames_needed(labels))
            loss = float(models.summed_ctc(clip, lengths[i : i + 1], [labels]))
            blanks = int((clip.argmax(2) == 0).sum())
            rows.append((batch.texts[i], hypothesis, loss, fits * len(labels), blanks, int(lengths[i]), not fits))
        return rows

    references, hypotheses, *columns = zip(*run.evaluate(ids, measure), strict=True)
    loss, n_labels, n_blank, n_frames, n_short = map(sum, columns)
    run.show(references, hypotheses)
    if n_blank > 0.99 * n_frames and run.state.step + 1 >= min(1000, max(200, run.cfg.steps // 2)):
        run.say(
            "warning: the output is still blank. Check that text and audio match (overview.png in the data folder), "
            "that --overfit reaches a WER of 0, and then try a lower --lr or more --steps"
        )
    scores = {"loss": loss / max(1, n_labels), **preprocess.error_rates(references, hypotheses)}
    return scores | {"blank": n_blank / n_frames} | ({"too_short": n_short} if n_short else {})


def train(run: models.Run, cfg: Config) -> None:
    data = run.data
    train_ids, val_ids = data.split("train", "speech"), run.validation_ids("speech")
    model, new_head = build(run, cfg, train_ids)
    if short := too_short(model, data, train_ids):
        examples = ", ".join(str(i + 1) for i in short[:10])
        notice = f"{len(short)} of {len(train_ids)} clips are too short for their text"
        notice += f" (manifest.jsonl lines {examples})"
        if len(short) == len(train_ids):
            raise preprocess.InputError(f"{cfg.data}: {notice}; check the transcripts, or use --subwords")
        run.say(f"warning: {notice} and are left out")
        train_ids = sorted(set(train_ids) - set(short))
    frozen = cfg.freeze_convs or cfg.freeze_layers
    run.plan(train_ids, epochs=10 if frozen else 15, min_steps=500 if frozen else 1400)
    cfg.fill(dropout=0.1 if cfg.init or run.epochs > 30 else 0.0)  # a short run has no time to overfit
    cfg.fill(freeze_steps=50 * new_head)
    cache = models.FrozenCache(model, model.encoder.lower, cfg.cache_gb)
    lower: Lower = cache if frozen else lambda batch: model.encoder.lower(batch.audio, batch.lengths)
    criterion = "cer" if preprocess.is_unspaced([data.text(i) for i in train_ids]) else "wer"
    objective, optimizer = run.prepare(model, ctc_loss)

    for step in run.steps():
        ramp = 1 if cfg.init else min(1, 3 * step / cfg.steps)  # alignment is found sooner on easy clips
        for batch in run.batches():
            with run.autocast():
                loss, n_labels, n_short = objective(batch, lower, cfg, ramp)
            run.scaled(loss, n_labels, n_too_short=n_short).backward()
        if step < cfg.freeze_steps:
            model.encoder.zero_grad()
        grad_norm = clip_grad_norm_(run.averaged(), cfg.clip)
        if run.may_step(grad_norm):
            optimizer.step()
        if run.validation_due():
            scores = validate(run, model, val_ids, lower)
            run.report(scores, scores[criterion])


@models.command
def main(argv: list[str] | None = None) -> None:
    models.launch(train, Config, __doc__, argv)


if __name__ == "__main__":
    main()
