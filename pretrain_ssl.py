"""Pretrain an encoder on audio with no text, by wav2vec 2.0's objective or BEST-RQ's.

python pretrain_ssl.py                                                      # the demo
python pretrain_ssl.py --data data/untranscribed --objective bestrq --out runs/encoder
python train_ctc.py --data data/transcribed --init runs/encoder             # then fine-tune it
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from nanoaudio.models import option
from nanoaudio.preprocess import send
from torch import Tensor, nn

from nanoaudio import models, preprocess

Sums = dict[str, Any]  # over the masked frames of a batch: count, loss, accuracy, chance, usage (groups, codes), ...


@dataclass
class Config(models.RunConfig):
    objective: str = option(None, "bestrq for a Conformer, otherwise wav2vec2", "wav2vec2", "bestrq")
    crop_seconds: float = option(None, "longer clips are cropped at random (6 for a small model, else 15.6)", low=0.1)
    mask_prob: float = option(None, "spans times their length, over the frames; spans overlap", low=0.01, high=1)
    mask_length: int = option(None, "frames in a span", low=1)
    codes: int = option(None, "entries in each codebook", low=2)
    groups: int = option(None, "codebooks", low=1)
    negatives: int = option(100, "wav2vec2: distractors for each masked frame", low=1)
    diversity: float = option(None, "wav2vec2: the weight on keeping all codes in use (1 if small, else 0.1)")
    feature_penalty: float = option(None, "wav2vec2: the weight of the convolutions' mean square (10 for base, else 0)")
    feature_gradient: float = option(0.1, "wav2vec2: the scale of the gradient into the convolutions", high=1)
    temperature: float = option(2.0, "wav2vec2: the Gumbel temperature at the start", low=1e-3)
    min_temperature: float = option(0.5, "wav2vec2: its floor", low=1e-3)
    temperature_decay: float | None = option(None, "its factor a step (reaches the floor 70%% of the way)", high=1)
    layer_drop: float = option(0.05, "the chance that a step skips a block", high=0.99)


def span_mask(lengths: Tensor, size: int, prob: float, span: int) -> Tensor:
    """(B, size), True where masked: distinct starts, at least two, of spans that shrink to fit a short clip."""
    spans = (lengths // 4).clamp(1, span)[:, None]
    n_starts = (lengths[:, None] - spans + 1).clamp(min=1)
    counts = (prob * lengths[:, None] / spans + torch.rand(len(lengths), 1)).long().clamp(min=2).minimum(n_starts)
    positions = torch.arange(size)
    order = torch.rand(len(lengths), size).masked_fill(positions >= n_starts, 2).argsort(1).argsort(1)
    started = F.pad((order < counts).cumsum(1), (1, 0))  # spans begun before each position
    return started[:, 1:] > started.gather(1, (positions + 1 - spans).clamp(min=0))


def sample_negatives(counts: Tensor, n_negatives: int) -> Tensor:
    """(B, M, K): for each of a clip's `counts` masked frames, K of its other masked frames."""
    others = (counts - 1).clamp(min=1)[:, None, None]
    own = torch.arange(int(counts.max()))[:, None]
    drawn = (torch.rand(len(counts), len(own), n_negatives) * others).long()
    return (drawn + (drawn >= own)).minimum(counts[:, None, None] - 1)


def perplexity(usage: Tensor) -> Tensor:
    """How many codes are in effective use, summed over the groups of a (groups, codes) histogram."""
    share = usage / usage.sum(1, keepdim=True)
    return (-(share * (share + 1e-7).log()).sum(1)).exp().sum()


class Contrastive(nn.Module):
    """wav2vec 2.0: tell the quantised features of a masked frame from those of the clip's other masked frames."""

    def __init__(self, encoder: models.Wav2Vec2, groups: int, codes: int, code_dim: int, final_dim: int) -> None:
        super().__init__()
        self.encoder, self.groups, self.codes, self.dropout = encoder, groups, codes, models.Dropout()
        self.choose = nn.Linear(encoder.project.in_features, groups * codes)
        nn.init.normal_(self.choose.weight)
        nn.init.zeros_(self.choose.bias)
        self.codebook = nn.Parameter(torch.randn(1, groups * codes, code_dim // groups))  # U(0, 1) makes all alike
        self.project_codes, self.project_context = nn.Linear(code_dim, final_dim), nn.Linear(encoder.dim, final_dim)
        sizes = {"groups": groups, "codes": codes, "code_dim": code_dim, "final_dim": final_dim}
        self.spec = {"task": "ssl", "objective": "wav2vec2", "encoder": encoder.config, "quantiser": sizes}

    def forward(self, batch: preprocess.Batch, masked: Tensor, negatives: Tensor, cfg: Config, tau: float) -> Sums:
        z, lengths = self.encoder.features(batch.audio, batch.lengths)
        z = z.detach().lerp(z, cfg.feature_gradient)  # the same values, a smaller gradient
        counts = masked.sum(1)
        where = masked.byte().argsort(dim=1, descending=True, stable=True)[:, : int(counts.max())]  # (B, M)
        masked, where, negatives = (send(t, z.device) for t in (masked, where, negatives))
        rows, real = torch.arange(len(z), device=z.device)[:, None], models.valid_mask(where, counts)
        context = self.project_context(self.encoder.upper(z, lengths, masked)[0][-1][rows, where])

        logits = self.choose(self.dropout(self.encoder.feature_norm(z[rows, where]))).float()
        logits = logits.unflatten(2, (self.groups, self.codes))
        picks = F.gumbel_softmax(logits, tau, hard=True) if self.training else F.one_hot(logits.argmax(3), self.codes)
        codebook = self.codebook.view(self.groups, self.codes, -1)
        targets = self.project_codes(torch.einsum("bmgv,gvd->bmgd", picks.to(logits.dtype), codebook).flatten(2))

        with torch.autocast(z.device.type, enabled=False):  # one similarity matrix, not a copy of every negative
            cosines = F.normalize(context.float(), dim=2) @ F.normalize(targets.float(), dim=2).mT
        chosen = picks.argmax(3)
        twins = (chosen[:, :, None] == chosen[:, None]).all(3).gather(2, negatives)  # negatives equal to the target
        wrong = cosines.gather(2, negatives).masked_fill(twins, -math.inf)
        scores = torch.cat([cosines.diagonal(dim1=1, dim2=2)[..., None], wrong], 2) / 0.1

        count, n_codes = int(counts.sum()), self.groups * self.codes
        usage = (logits.softmax(3) * real[..., None, None]).sum((0, 1))
        squares = (z.float().square().mean(2) * models.valid_mask(z, lengths)).sum() / int(lengths.sum())
        sums = {
            "contrastive": -(scores.log_softmax(2)[..., 0] * real).sum(),
            "diversity": count * (1 - perplexity(usage) / n_codes),
            "penalty": count * squares,
            "accuracy": ((scores.argmax(2) == 0) & real).sum(),
            "chance": (real / (1 + (~twins).sum(2))).sum(),
        }
        loss = sums["contrastive"] + cfg.diversity * sums["diversity"] + cfg.feature_penalty * sums["penalty"]
        return sums | {"loss": loss, "count": count, "usage": usage.detach()}


class BestRq(nn.Module):
    """BEST-RQ: at masked frames, name the code that a frozen random quantiser gives the unmasked log-mels."""

    projection: Tensor
    random_codes: Tensor

    def __init__(self, encoder: models.Encoder, groups: int, codes: int) -> None:
        super().__init__()
        self.encoder, self.groups, self.codes = encoder, groups, codes
        self.stack = encoder.hop // encoder.feature_hop
        self.register_buffer("projection", nn.init.xavier_uniform_(torch.empty(self.stack * 80, groups * 16)))
        self.register_buffer("random_codes", F.normalize(torch.randn(groups, codes, 16), dim=2))
        self.predict = nn.Linear(encoder.dim, groups * codes)
        self.spec = {"task": "ssl", "objective": "bestrq", "encoder": encoder.config}
        self.spec |= {"sizes": {"groups": groups, "codes": codes}}

    def forward(self, batch: preprocess.Batch, masked: Tensor) -> Sums:
        x, lengths = self.encoder.features(batch.audio, batch.lengths)
        x = x * models.valid_mask(x, lengths)[..., None]
        where = send(masked.flatten().nonzero()[:, 0], x.device)
        stacked = F.pad(x, (0, 0, 0, -x.shape[1] % self.stack)).reshape(masked.numel(), -1).index_select(0, where)
        with torch.autocast(x.device.type, enabled=False):  # without the norm, loudness alone would pick the code
            projected = (F.layer_norm(stacked, stacked.shape[1:]) @ self.projection).unflatten(1, (self.groups, 16))
            labels = torch.einsum("ngd,gvd->ngv", projected, self.random_codes).argmax(2)
        hidden = send(masked.repeat_interleave(self.stack, 1)[:, : x.shape[1], None], x.device)
        states, _ = self.encoder.upper(torch.where(hidden, 0.1 * torch.randn(x.shape).to(x), x), lengths)
        logits = self.predict(states[-1].flatten(0, 1).index_select(0, where)).float().view(-1, self.codes)
        loss = F.cross_entropy(logits, labels.flatten(), reduction="sum") / self.groups
        usage = x.new_zeros(self.groups, self.codes).scatter_add(1, labels.T, x.new_ones(labels.T.shape))
        accuracy = (logits.argmax(1) == labels.flatten()).sum() / self.groups
        return {"loss": loss, "accuracy": accuracy, "count": len(where), "usage": usage}


def ssl_loss(model: Contrastive | BestRq, batch: preprocess.Batch, cfg: Config, tau: float) -> Sums:
    n_frames = model.encoder.n_frames(batch.lengths)
    masked = span_mask(n_frames, int(n_frames.max()), cfg.mask_prob, cfg.mask_length)
    if isinstance(model, BestRq):
        return model(batch, masked)
    return model(batch, masked, sample_negatives(masked.sum(1), cfg.negatives), cfg, tau)


def temperature(cfg: Config, step: int) -> float:
    decay = cfg.temperature_decay or (cfg.min_temperature / cfg.temperature) ** (1 / (0.7 * cfg.steps))
    return max(cfg.min_temperature, cfg.temperature * min(1, decay) ** step)


def validate(run: models.Run, model: Contrastive | BestRq, ids: list[int], cfg: Config) -> dict[str, Any]:
    def measure(batch: preprocess.Batch) -> list[Sums]:
        return [{name: torch.as_tensor(value).cpu() for name, value in ssl_loss(model, batch, cfg, 1).items()}]

    batches = run.evaluate(ids, measure)
    sums: Sums = {name: sum(batch[name] for batch in batches) for name in batches[0]}
    usage, count = sums.pop("usage"), sums.pop("count")
    sums.setdefault("chance", usage.amax(1).mean())  # for BEST-RQ: always guess the commonest code
    scores = {name: float(total / count) for name, total in sums.items()} | {"perplexity": float(perplexity(usage))}
    scores["collapsed"] = scores["perplexity"] < min(2, model.codes**0.5) * model.groups or scores["chance"] > 0.5
    if scores["collapsed"]:
        run.say(
            f"warning: collapsed. About {scores['perplexity']:.1f} of {usage.numel()} codes are in use, so the task is "
            "trivial and its loss means nothing; this model is not kept as best. Check that the audio is not mostly "
            "silence, then try a lower --lr, a longer --warmup, more --batch-seconds or more --diversity"
        )
    elif scores["accuracy"] < 1.5 * scores["chance"] and 2 * run.state.step >= cfg.steps:
        run.say("warning: accuracy is still near chance; try another --lr, more --steps, or --objective bestrq")
    return scores | ({"temperature": temperature(cfg, run.state.step)} if isinstance(model, Contrastive) else {})


def build(run: models.Run, cfg: Config) -> Contrastive | BestRq:
    saved: dict[str, Any] = {"spec": {}}
    if cfg.init:
        encoder, saved = models.pretrained_encoder(cfg.init, cfg.model)
    else:
        cfg.fill(model="conformer-tiny" if cfg.objective == "bestrq" else "wav2vec2-tiny")
        encoder = models.build_encoder(cfg.model)
    suited = {"conformer": "bestrq", "wav2vec2": "wav2vec2"}.get(encoder.config["kind"])
    cfg.fill(objective=suited)
    if not suited or cfg.objective != suited:
        raise preprocess.InputError(
            f"{cfg.init or cfg.model}: the wav2vec2 objective needs a wav2vec2 model, and bestrq a conformer; "
            "change --objective or the model"
        )
    small = encoder.dim < 512
    sizes = saved["spec"].get("quantiser") or saved["spec"].get("sizes") or {}
    cfg.fill(**{name: sizes[name] for name in ("groups", "codes") if name in sizes})
    cfg.fill(crop_seconds=6.0 if small else 15.6, dropout=0.0 if small or cfg.overfit else 0.1)
    encoder.layer_drop = 0 if cfg.overfit else cfg.layer_drop
    model: Contrastive | BestRq
    if isinstance(encoder, models.Wav2Vec2):
        if small:  # in small batches the paper's weight for diversity lets the codes collapse
            cfg.fill(mask_prob=0.5, mask_length=5, codes=64, diversity=1.0)
        cfg.fill(mask_prob=0.65, mask_length=10, groups=2, codes=320, diversity=0.1)
        cfg.fill(feature_penalty=10.0 * (encoder.conv_norm == "group"))
        cfg.fill(lr=cfg.rate(2e-3 if small else 5e-5 if cfg.init else 5e-4))
        width = 768 if encoder.dim >= 1024 else min(256, encoder.dim)
        code_dim = sizes.get("code_dim", width) // cfg.groups * cfg.groups
        model = Contrastive(encoder, cfg.groups, cfg.codes, code_dim, sizes.get("final_dim", width))
    else:
        cfg.fill(mask_prob=0.5, mask_length=4, groups=2 if small else 1, codes=512 if small else 8192)
        cfg.fill(lr=cfg.rate(2e-3))
        model = BestRq(encoder, cfg.groups, cfg.codes)
    if cfg.init:
        fresh = model.state_dict()
        fitting = {key: w for key, w in saved["weights"].items() if key in fresh and w.shape == fresh[key].shape}
        new = sorted({key.split(".")[0] for key in model.load_state_dict(fitting, strict=False).missing_keys})
        run.say(f"{cfg.init}: loaded the encoder; made new: {', '.join(saved.get('new', []) + new) or 'nothing'}")
    return model


def train(run: models.Run, cfg: Config) -> None:
    model = build(run, cfg)
    val_ids = run.validation_ids()
    run.plan(run.data.split("train"), epochs=10, min_steps=700, max_seconds=cfg.crop_seconds)
    objective, optimizer = run.prepare(model, ssl_loss, unused=cfg.layer_drop > 0)

    for step in run.steps():
        for batch in run.batches():
            with run.autocast():
                sums = objective(batch, cfg, temperature(cfg, step))
            run.scaled(sums["loss"], sums["count"], accuracy=sums["accuracy"]).backward()
        if run.may_step(nn.utils.clip_grad_norm_(run.averaged(), cfg.clip)):
            optimizer.step()
        if run.validation_due():
            scores = validate(run, model, val_ids, cfg)
            run.report(scores, math.inf if scores["collapsed"] else scores["loss"])


@models.command
def main(argv: list[str] | None = None) -> None:
    models.launch(train, Config, __doc__, argv)


if __name__ == "__main__":
    main()
