"""Pretrain an encoder on audio with no text, by wav2vec 2.0's objective or BEST-RQ's.

python pretrain_ssl.py                                            # the demo
python pretrain_ssl.py --data data/untranscribed --out runs/encoder
python train_ctc.py --data data/transcribed --init runs/encoder   # then fine-tune it

Shapes: B clips, T frames, M masked frames of a clip, K negatives, G codebooks, V codes in each.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

from nanoaudio import models, preprocess

option = models.option
send = preprocess.send
Sums = dict[str, Any]  # over a batch's masked frames: count, loss, accuracy, each code's usage (G, V), ...


@dataclass
class Config(models.RunConfig):
    objective: str = option(None, "the self-supervised objective (wav2vec2)", "wav2vec2", "bestrq", on_resume="kept")
    crop_seconds: float = option(None, "crop longer clips at random to this length (6 if small, else 15.6)", low=0.1)
    mask_prob: float = option(None, "the share of frames to mask, if no spans overlapped", low=0.01, high=1)
    mask_length: int = option(None, "how many frames a masked span has", low=1)
    codes: int = option(None, "how many entries each codebook has", low=2)
    groups: int = option(None, "how many codebooks the quantiser has", low=1)
    negatives: int = option(100, "wav2vec2: how many distractors each masked frame gets", low=1)
    diversity: float = option(None, "wav2vec2: the weight of the diversity loss (1 if small, else 0.1)")
    feature_penalty: float = option(None, "wav2vec2: the weight of the convolutions' mean square (10 for base, else 0)")
    feature_gradient: float = option(0.1, "wav2vec2: the scale of the gradient into the convolutions", high=1)
    temperature: float = option(2.0, "wav2vec2: the Gumbel temperature at the start", low=1e-3)
    min_temperature: float = option(0.5, "wav2vec2: the lowest Gumbel temperature", low=1e-3)
    temperature_decay: float | None = option(None, "wav2vec2: the Gumbel temperature's factor in each step", high=1)
    layer_drop: float = option(0.05, "LayerDrop: the chance that a step skips a block", high=0.99)


# What the user leaves open. A row holds if all its words are among the run's traits, and later rows win.
DEFAULTS: dict[str, models.Defaults] = {
    "any": dict(optimizer="adamw", crop_seconds=15.6, dropout=0.1),
    "conformer": dict(lr=2e-3, mask_prob=0.5, mask_length=4, groups=1, codes=8192),
    "conformer narrow": dict(groups=2, codes=512),
    "conformer contrastive": dict(groups=4, codes=64, diversity=1.0, feature_penalty=0.0),
    "wav2vec2": dict(lr=5e-4, mask_prob=0.65, mask_length=10, groups=2, codes=320, diversity=0.1, feature_penalty=0.0),
    "wav2vec2 group-norm": dict(feature_penalty=10.0),
    "wav2vec2 pretrained": dict(lr=5e-5),
    # In small batches, the paper's diversity lets the codes collapse.
    "wav2vec2 narrow": dict(lr=2e-3, mask_prob=0.5, mask_length=5, codes=64, diversity=1.0),
    "narrow": dict(crop_seconds=6.0, dropout=0.0),
    "overfit": dict(dropout=0.0),
}
OBJECTIVES = {"conformer": ["wav2vec2", "bestrq"], "wav2vec2": ["wav2vec2"]}  # that suit each kind, the default first
CONTRASTIVE_SETTINGS = ["negatives", "diversity", "feature_penalty", "feature_gradient"]
CONTRASTIVE_SETTINGS += ["temperature", "min_temperature", "temperature_decay"]
FEWEST_CODES_SHARE = 0.04  # with fewer in use after the warm-up, a quantiser that learns has collapsed
FEWEST_HOURS_FOR_WAVEFORMS = 50  # a guess: five are too few, and the paper has 960


# ---- Masks and negatives


def span_mask(lengths: Tensor, size: int, prob: float, span: int) -> Tensor:
    """(B, size), True where masked: distinct starts, at least two, of spans that shrink to fit a short clip."""
    n_clips = len(lengths)
    lengths = lengths[:, None]
    spans = (lengths // 4).clamp(1, span)
    n_places = (lengths - spans + 1).clamp(min=1)  # where a span can start
    n_spans = (prob * lengths / spans + torch.rand(n_clips, 1)).long()  # rounded at random
    n_spans = n_spans.clamp(min=2).minimum(n_places)

    positions = torch.arange(size)
    lots = torch.rand(n_clips, size).masked_fill(positions >= n_places, math.inf)
    starts = lots.argsort(1).argsort(1) < n_spans  # the lowest lots win
    n_begun_before = F.pad(starts.cumsum(1), (1, 0))
    n_begun = n_begun_before[:, 1:]
    n_ended = n_begun_before.gather(1, (positions + 1 - spans).clamp(min=0))
    return n_begun > n_ended


def sample_negatives(counts: Tensor, n_negatives: int) -> Tensor:
    """(B, M, K): for each of a clip's `counts` masked frames, K of its other masked frames."""
    n_others = (counts - 1).clamp(min=1)[:, None, None]
    own = torch.arange(int(counts.max()))[:, None]
    drawn = (torch.rand(len(counts), len(own), n_negatives) * n_others).long()
    drawn = torch.where(drawn >= own, drawn + 1, drawn)  # step over the frame itself
    return drawn.minimum(counts[:, None, None] - 1)


def perplexity(usage: Tensor) -> Tensor:
    """How many codes are in effective use, summed over the codebooks of a (G, V) histogram."""
    share = usage / usage.sum(1, keepdim=True)
    entropy = -(share * (share + 1e-7).log()).sum(1)
    return entropy.exp().sum()


# ---- What either objective does with a Conformer's log-mels, x: (B, stack * T, mels)

NOISE = 0.1  # the deviation of what replaces masked frames


def stack_of(encoder: models.Encoder) -> int:
    """Frames of features under one frame of output."""
    return encoder.hop // encoder.feature_hop


def stacked_mels(encoder: models.Encoder, x: Tensor, lengths: Tensor) -> Tensor:
    """(B, T, stack * mels): what is quantised at each frame of output."""
    stack = stack_of(encoder)
    x = x.detach() * models.valid_mask(x, lengths)[..., None]  # bands that learn must not make their own task easy
    x = F.pad(x, (0, 0, 0, -x.shape[1] % stack))
    stacked = x.reshape(len(x), -1, stack * x.shape[2])
    return F.layer_norm(stacked, stacked.shape[2:])  # or loudness alone would pick the code


def encode_masked(encoder: models.Encoder, x: Tensor, lengths: Tensor, masked: Tensor) -> Tensor:
    """The encoder's output (B, T, D), with noise in place of the `masked` frames."""
    hidden = masked.repeat_interleave(stack_of(encoder), 1)[:, : x.shape[1], None]
    noise = NOISE * send(torch.randn(x.shape), x.device)
    states, _ = encoder.upper(torch.where(send(hidden, x.device), noise, x), lengths)
    return states[-1]


# ---- The two objectives


class Contrastive(models.Network):
    """wav2vec 2.0: tell the quantised features of a masked frame from those of the clip's other masked frames.

    Baevski et al. 2020, section 3.2: https://arxiv.org/abs/2006.11477
    There the features come from convolutions that learn. A Conformer's are its log-mels, or its learned bands.
    """

    task = "ssl"
    KAPPA = 0.1  # the temperature of the similarities

    def __init__(self, encoder: Any, groups: int, codes: int, code_dim: int, final_dim: int) -> None:
        sizes = {"groups": groups, "codes": codes, "code_dim": code_dim, "final_dim": final_dim}
        super().__init__(encoder, objective="wav2vec2", quantiser=sizes)
        self.groups = groups
        self.codes = codes
        self.dropout = models.Dropout()
        n_features = stack_of(encoder) * encoder.bands if encoder.mel else encoder.project.in_features
        self.choose = nn.Linear(n_features, groups * codes)
        nn.init.normal_(self.choose.weight)
        nn.init.zeros_(self.choose.bias)
        self.codebook = nn.Parameter(torch.randn(1, groups * codes, code_dim // groups))  # U(0, 1) makes all alike
        self.project_codes = nn.Linear(code_dim, final_dim)
        self.project_context = nn.Linear(encoder.dim, final_dim)

    @classmethod
    def from_spec(cls, encoder: Any, spec: models.Spec) -> Self:
        return cls(encoder, **spec["quantiser"])

    def quantise(self, z: Tensor, tau: float) -> tuple[Tensor, Tensor, Tensor]:
        """The targets (B, M, D), the codes chosen (B, M, G), and their logits (B, M, G, V)."""
        z = self.dropout(z if self.encoder.mel else self.encoder.feature_norm(z))
        logits = self.choose(z).float().unflatten(2, (self.groups, self.codes))
        if self.training:
            picks = F.gumbel_softmax(logits, tau, hard=True)
        else:
            picks = F.one_hot(logits.argmax(3), self.codes).to(logits.dtype)
        codebook = self.codebook.view(self.groups, self.codes, -1)
        vectors = torch.einsum("bmgv,gvd->bmgd", picks, codebook)
        return self.project_codes(vectors.flatten(2)), picks.argmax(3), logits

    def compare(self, context: Tensor, targets: Tensor, negatives: Tensor, twins: Tensor) -> Tensor:
        """Logits (B, M, 1 + K) of each frame's own target, then of its negatives."""
        with torch.autocast(context.device.type, enabled=False):  # one matrix, not a copy of every negative
            cosines = F.normalize(context.float(), dim=2) @ F.normalize(targets.float(), dim=2).mT  # (B, M, M)
        wrong = cosines.gather(2, negatives).masked_fill(twins, -math.inf)
        right = cosines.diagonal(dim1=1, dim2=2)
        return torch.cat([right[..., None], wrong], 2) / self.KAPPA

    def encode(self, x: Tensor, lengths: Tensor, masked: Tensor, cfg: Config) -> tuple[Tensor, Tensor]:
        """What is quantised, and the encoder's output without the masked frames: each (B, T, D)."""
        if self.encoder.mel:
            return stacked_mels(self.encoder, x, lengths), encode_masked(self.encoder, x, lengths, masked)
        z = x.detach().lerp(x, cfg.feature_gradient)  # the same values, a smaller gradient
        states, _ = self.encoder.upper(z, lengths, send(masked, z.device))
        return z, states[-1]

    def forward(self, x: Tensor, lengths: Tensor, masked: Tensor, negatives: Tensor, cfg: Config, tau: float) -> Sums:
        z, encoded = self.encode(x, lengths, masked, cfg)
        counts = masked.sum(1)
        masked_first = masked.byte().argsort(dim=1, descending=True, stable=True)
        frames = send(masked_first[:, : int(counts.max())], z.device)  # (B, M)
        clips = torch.arange(len(z), device=z.device)[:, None]
        real = models.valid_mask(frames, counts)
        negatives = send(negatives, z.device)

        context = self.project_context(encoded[clips, frames])  # (B, M, D)
        targets, chosen, code_logits = self.quantise(z[clips, frames], tau)
        same_codes = (chosen[:, :, None] == chosen[:, None]).all(3)  # (B, M, M)
        twins = same_codes.gather(2, negatives)  # negatives that equal the target do not count
        logits = self.compare(context, targets, negatives, twins)

        count = int(counts.sum())
        usage = (code_logits.softmax(3) * real[..., None, None]).sum((0, 1))  # (G, V)
        likeliest = code_logits.argmax(3).flatten(0, 1).T  # (G, B * M)
        features = x if self.encoder.mel else z  # z has the scaled gradient
        squares = features.float().square().mean(2) * models.valid_mask(features, lengths)
        mean_square = squares.sum() / int(lengths.sum())
        contrastive = -(logits.log_softmax(2)[..., 0] * real).sum()
        diversity = count * (1 - perplexity(usage) / usage.numel())
        penalty = count * mean_square
        n_candidates = 1 + (~twins).sum(2)
        return {
            "loss_contrastive": contrastive,
            "loss_diversity": diversity,
            "loss_penalty": penalty,
            "accuracy": ((logits.argmax(2) == 0) & real).sum(),
            "chance": (real / n_candidates).sum(),
            "loss": contrastive + cfg.diversity * diversity + cfg.feature_penalty * penalty,
            "count": count,
            "usage": torch.zeros_like(usage).scatter_add(1, likeliest, real.flatten().float().expand_as(likeliest)),
        }


class BestRq(models.Network):
    """BEST-RQ: at masked frames, name the code that a frozen random quantiser gives the unmasked log-mels.

    Chiu et al. 2022, section 3: https://arxiv.org/abs/2202.01855
    """

    task = "ssl"
    CODE_DIM = 16
    projection: Tensor
    random_codes: Tensor

    def __init__(self, encoder: models.Conformer, groups: int, codes: int) -> None:
        super().__init__(encoder, objective="bestrq", sizes={"groups": groups, "codes": codes})
        self.groups = groups
        self.codes = codes
        projection = torch.empty(stack_of(encoder) * encoder.bands, groups * self.CODE_DIM)
        self.register_buffer("projection", nn.init.xavier_uniform_(projection))
        self.register_buffer("random_codes", F.normalize(torch.randn(groups, codes, self.CODE_DIM), dim=2))
        self.predict = nn.Linear(encoder.dim, groups * codes)

    @classmethod
    def from_spec(cls, encoder: Any, spec: models.Spec) -> Self:
        return cls(encoder, **spec["sizes"])

    def quantise(self, stacked: Tensor) -> Tensor:
        """(frames, stack * mels) to each frame's nearest codes, (frames, G)."""
        with torch.autocast(stacked.device.type, enabled=False):
            projected = (stacked @ self.projection).unflatten(1, (self.groups, self.CODE_DIM))
            return torch.einsum("ngd,gvd->ngv", projected, self.random_codes).argmax(2)

    def forward(self, x: Tensor, lengths: Tensor, masked: Tensor) -> Sums:
        frames = send(masked.flatten().nonzero()[:, 0], x.device)  # among all B * T
        targets = stacked_mels(self.encoder, x, lengths)
        labels = self.quantise(targets.flatten(0, 1).index_select(0, frames))

        encoded = encode_masked(self.encoder, x, lengths, masked)  # (B, T, D)
        context = encoded.flatten(0, 1).index_select(0, frames)
        logits = self.predict(context).float().view(-1, self.codes)  # (frames * G, V)

        usage = x.new_zeros(self.groups, self.codes).scatter_add(1, labels.T, x.new_ones(labels.T.shape))
        return {
            "loss": F.cross_entropy(logits, labels.flatten(), reduction="sum") / self.groups,
            "accuracy": (logits.argmax(1) == labels.flatten()).sum() / self.groups,
            "count": len(frames),
            "usage": usage,
        }


def ssl_loss(model: Contrastive | BestRq, batch: preprocess.Batch, cfg: Config, tau: float) -> Sums:
    x, lengths = model.encoder.features(batch.audio, batch.lengths)
    n_frames = model.encoder.n_frames(batch.lengths)
    masked = span_mask(n_frames, int(n_frames.max()), cfg.mask_prob, cfg.mask_length)
    if cfg.objective == "bestrq":
        return model(x, lengths, masked)
    negatives = sample_negatives(masked.sum(1), cfg.negatives)
    return model(x, lengths, masked, negatives, cfg, tau) | {"temperature": tau * int(masked.sum())}


def temperature(cfg: Config, step: int) -> float:
    """Of the Gumbel softmax."""
    steps_to_floor = 0.7 * cfg.steps
    decay = cfg.temperature_decay or (cfg.min_temperature / cfg.temperature) ** (1 / steps_to_floor)
    return max(cfg.min_temperature, cfg.temperature * min(1, decay) ** step)


# ---- Validation


def fewest_useful_codes(cfg: Config, step: int) -> float:
    """A new quantiser uses few codes, and spreads out while the rate rises."""
    should_have_spread = cfg.objective == "wav2vec2" and step >= cfg.warmup * cfg.steps
    return cfg.groups * max(min(2, cfg.codes**0.5), FEWEST_CODES_SHARE * cfg.codes if should_have_spread else 0)


def score(sums: Sums, fewest_codes: float) -> dict[str, Any]:
    usage, count = sums["usage"], sums["count"]
    scores = {name: float(total / count) for name, total in sums.items() if name not in ("usage", "count")}
    scores.setdefault("chance", float(usage.amax(1).mean() / count))  # for BEST-RQ: always guess the commonest code
    scores["perplexity"] = float(perplexity(usage))
    scores["collapsed"] = scores["perplexity"] < fewest_codes or scores["chance"] > 0.5
    return scores


def validate(run: models.Run, model: Contrastive | BestRq, ids: list[int], cfg: Config, step: int) -> dict[str, Any]:
    def measure(batch: preprocess.Batch) -> list[Sums]:
        sums = ssl_loss(model, batch, cfg, temperature(cfg, step))
        return [{name: torch.as_tensor(value).cpu() for name, value in sums.items()}]

    scores = run.validate(ids, measure, lambda sums: score(sums, fewest_useful_codes(cfg, step)))
    if not scores["collapsed"] and scores["accuracy"] < 1.5 * scores["chance"] and step >= cfg.steps / 2:
        other = ", or --objective bestrq" if cfg.objective != "bestrq" else ""
        run.say(f"warning: accuracy is still near chance; try another --lr or more --steps{other}")
    return scores


def warn_of_collapse(run: models.Run, cfg: Config, step: int) -> None:
    """From each row of the log, so that it does not wait for a validation."""
    in_use = run.row.get("val_perplexity") or run.row.get("perplexity", math.inf)
    if run.row.get("val_collapsed") or in_use < fewest_useful_codes(cfg, step):
        run.say(
            f"warning: collapsed at step {run.row['step']}. About {in_use:.1f} of {cfg.groups * cfg.codes} codes are "
            "in use, so the task is trivial and its loss means nothing. Check that the audio is not mostly silence, "
            "then try a lower --lr, a longer --warmup, more --batch-seconds or more --diversity"
        )


# ---- The model


def add_objective(encoder: Any, cfg: Config, saved_sizes: dict[str, int]) -> Contrastive | BestRq:
    if cfg.objective == "bestrq":
        return BestRq(encoder, cfg.groups, cfg.codes)
    width = 768 if encoder.dim >= 1024 else min(256, encoder.dim)  # the paper's, for large and for base
    code_dim = saved_sizes.get("code_dim", width) // cfg.groups * cfg.groups
    final_dim = saved_sizes.get("final_dim", width)
    return Contrastive(encoder, cfg.groups, cfg.codes, code_dim, final_dim)


def load_what_fits(model: nn.Module, weights: dict[str, Tensor]) -> list[str]:
    """Returns the names of the parts that stay new."""
    shapes = {key: weight.shape for key, weight in model.state_dict().items()}
    fitting = {key: weight for key, weight in weights.items() if shapes.get(key) == weight.shape}
    missing = model.load_state_dict(fitting, strict=False).missing_keys
    return sorted({key.partition(".")[0] for key in missing})


def fresh_encoder(run: models.Run, cfg: Config) -> models.Encoder:
    hours = run.data.hours(run.data.split("train"))
    cfg.use_defaults({"model": models.usual_preset(hours)}, f"for {hours:.2f} hours")
    encoder = models.fresh_encoder(cfg)
    if not encoder.mel and hours < FEWEST_HOURS_FOR_WAVEFORMS:
        run.say(
            f"warning: on {hours:.1f} hours, {cfg.model} is unlikely to learn what a recogniser can use; "
            "leave out --model, or for the waveform give --model conformer-lean-waveform"
        )
    return encoder


def build(run: models.Run, cfg: Config) -> Contrastive | BestRq:
    """The model. Fills in the settings that depend on it."""
    saved_sizes: dict[str, int] = {}
    if cfg.init:
        encoder, saved = models.pretrained_encoder(cfg.init, cfg.model)
        saved_sizes = saved["spec"].get("quantiser") or saved["spec"].get("sizes") or {}
        as_it_was = {name: saved_sizes.get(name) for name in ("groups", "codes")}
        cfg.use_defaults(as_it_was | {"objective": saved["spec"].get("objective")}, "as in --init")
    else:
        encoder = fresh_encoder(run, cfg)
    suited = next((OBJECTIVES[kind] for kind in OBJECTIVES if kind in encoder.kinds), [])
    cfg.use_defaults({"objective": next(iter(suited), None)})
    if cfg.objective not in suited:
        raise preprocess.InputError(
            f"{cfg.init or cfg.model}: the wav2vec2 objective needs a wav2vec2 model or a conformer, and bestrq a "
            "conformer; change --objective or the model"
        )
    is_contrastive = cfg.objective == "wav2vec2"
    has_group_norm = encoder.config.get("conv_norm", "group") == "group"
    models.fill_defaults(cfg, DEFAULTS, encoder, {"contrastive": is_contrastive, "group-norm": has_group_norm})
    cfg.only_with("--objective wav2vec2", is_contrastive, *CONTRASTIVE_SETTINGS)
    cfg.only_with("a frozen encoder, which pretraining never has", False, "cache_gb", "cache_precision")
    cfg.only_with("--overfit false", not cfg.overfit, "layer_drop")
    encoder.layer_drop = 0 if cfg.overfit else cfg.layer_drop
    model = add_objective(encoder, cfg, saved_sizes)
    if cfg.init:
        new_parts = saved.get("new", []) + load_what_fits(model, saved["weights"])
        run.say(f"{cfg.init}: loaded the encoder; made new: {', '.join(new_parts) or 'nothing'}")
        run.say_left_out(saved, taken={key.partition(".")[0] for key in model.state_dict()} - set(new_parts))
    return model


# ---- Training


def train(run: models.Run, cfg: Config) -> None:
    model = build(run, cfg)
    val_ids = run.validation_ids(optional=True)
    run.plan(run.data.split("train"), epochs=10, min_steps=700, max_seconds=cfg.crop_seconds, with_text=False)

    run.place(model)
    optimizer = models.build_optimizer(model, cfg)
    run.resume(optimizer)
    schedule = models.Schedule(optimizer, cfg, run.history)
    objective = run.across_ranks(ssl_loss, unused=cfg.layer_drop > 0)

    for step in run.steps():
        tau = temperature(cfg, step)
        optimizer.zero_grad()
        for batch in run.batches(step):
            with run.autocast():
                sums = objective(batch, cfg, tau)
            sums["perplexity"] = sums["count"] * perplexity(sums.pop("usage"))
            run.backward(**sums)
        run.average_gradients()
        grad_norm = clip_grad_norm_(model.parameters(), cfg.clip or math.inf)
        if run.may_step(grad_norm):
            optimizer.step()

        if run.is_validating and run.due(step, cfg.val_every):
            scores = validate(run, model, val_ids, cfg, step)
            run.report(scores, math.inf if scores["collapsed"] else scores["loss"])
        run.end_step(grad_norm)
        warn_of_collapse(run, cfg, step)
        schedule.step()
        if run.save_due:
            run.save()


def main(argv: list[str] | None = None) -> None:
    models.launch(train, Config, __doc__, argv)


if __name__ == "__main__":
    main()
