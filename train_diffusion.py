"""Train a recogniser that writes by discrete diffusion over characters: TransFusion, and faster kin.

    python train_diffusion.py                                               # the demo; its encoder trains along
    python train_diffusion.py --data data/mine --init runs/mine-ctc         # over a frozen encoder
    python train_diffusion.py --data data/mine --noise uniform              # the published, multinomial noise

Text lies on a canvas of N slots, filled up with symbol 0. K is the size of the alphabet, and symbol K is the mask.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from nanoaudio.models import option
from nanoaudio.preprocess import send
from torch import Tensor, nn

from nanoaudio import models, preprocess

LEVELS = 200  # of uniform noise
SPARE = 6  # slots beyond the expected length of the text
DENOISERS: dict[str, dict[str, int]] = {
    "tiny": dict(dim=128, layers=3, heads=4, hidden=384, audio_every=1, kernel=8, groups=8),
    "small": dict(dim=256, layers=8, heads=4, hidden=1024, audio_every=2, kernel=32, groups=16),
    "paper": dict(dim=768, layers=24, heads=8, hidden=3072, audio_every=4, kernel=256, groups=32),
}


@dataclass
class Config(models.RunConfig):
    denoiser: str = option("tiny", "its size", *DENOISERS)
    noise: str = option("absorbing", "mask symbols, or TransFusion's multinomial noise", "absorbing", "uniform")
    layers: str = option("last", "the encoder layers to average, such as 16-24 or 3,6; 0 is the first's input")
    align: bool = option(True, "place audio frames on the text by the running label count of an auxiliary CTC head")
    cross_entropy: float = option(0.1, "uniform noise: the weight of the clean text's cross-entropy beside the KL")
    drop_audio: float = option(None, "the share of clips trained without audio, for guidance (uniform: 0.1)", high=1)
    augment: float = option(1.0, "the strength of tempo, warp and mask augmentation", high=3)
    join: float = option(0.3, "the share of batches whose short clips are joined in pairs", high=1)
    variants: int = option(None, "with --init: versions of each clip to cache; all but one are augmented", low=1)
    cache_gb: float = option(4.0, "each rank's memory for the frozen encoder's output")
    sample_steps: int = option(8, "network calls for each validation transcript", low=1)
    val_clips: int = option(200, "validate on at most this many clips", low=1)


# ---- Multinomial diffusion, in fp32 log space. Level t keeps a symbol with probability A_t; level -1 is clean.


def log_keep(t: Tensor | int) -> Tensor:
    """log A_t of the cosine schedule."""
    f = torch.cos(math.pi / 2 * (torch.arange(LEVELS + 1, dtype=torch.float64) / LEVELS + 0.008) / 1.008) ** 2
    return F.pad(((f[1:] / f[:-1]).clamp(min=0.001).log() / 2).cumsum(0), (1, 0)).float()[t + 1]


def log_one_hot(x: Tensor, n_symbols: int) -> Tensor:
    return (F.one_hot(x, n_symbols) - 1) * 70.0  # exp(-70) is nothing, and still has a gradient


def mix(log_a: Tensor, log_x: Tensor) -> Tensor:
    """log(a x + (1 - a) / K)"""
    log_a = send(log_a, log_x.device)
    return torch.logaddexp(log_a + log_x, (-log_a.expm1() / log_x.shape[-1]).clamp(min=1e-30).log())


def posterior(log_x0: Tensor, x_t: Tensor, t: Tensor | int, s: Tensor | int) -> Tensor:
    """log q(x_s | x_t, x_0) for any s < t, with x_0 one-hot or a prediction."""
    noisy = mix(log_keep(t) - log_keep(s), log_one_hot(x_t, log_x0.shape[-1]))
    return (noisy + mix(log_keep(s), log_x0)).log_softmax(-1)


def draw(log_p: Tensor, uniform: Tensor) -> Tensor:
    """Sample the last axis by inverting its distribution at the given uniform numbers."""
    below = log_p.softmax(-1).cumsum(-1) < send(uniform, log_p.device)[..., None]
    return below.sum(-1).clamp(max=log_p.shape[-1] - 1)


# ---- The denoiser


@dataclass
class Condition:
    """All that the denoiser takes from the audio, computed once for any number of calls."""

    pooled: Tensor  # (B, 1, D)
    keys_values: list[Tensor | None]  # for each layer that listens: (2, B, heads, T, D / heads)
    valid: Tensor  # (B, T)
    places: Tensor  # (B, T): the slot that each frame is thought to speak
    counts: Tensor  # (B,): the expected length of the text


class Layer(models.Block):
    """Post-norm attention over the text, and in some layers over the audio too, in the same softmax."""

    def __init__(self, dim: int, heads: int, hidden: int, listens: bool) -> None:
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.time, self.pooled = (models.feed_forward(dim, dim, nn.SiLU()) for _ in range(2))
        self.audio = nn.Linear(dim, 2 * dim) if listens else None
        self.mlp, self.dropout = models.feed_forward(dim, hidden, nn.SELU()), models.Dropout()
        self.norms = nn.ModuleList([nn.LayerNorm(dim), nn.LayerNorm(dim)])

    def split(self, x: Tensor, n: int) -> Tensor:
        return x.unflatten(2, (n, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def forward(self, x: Tensor, time: Tensor, pooled: Tensor, bias: Tensor, audio: Tensor | None) -> Tensor:
        x = x + self.time(time) + self.pooled(pooled)
        q, k, v = self.split(self.qkv(x), 3)
        if audio is not None:
            k, v = torch.cat([k, audio[0]], 2), torch.cat([v, audio[1]], 2)
        heard = F.scaled_dot_product_attention(q, k, v, bias[..., : k.shape[2]].to(q.dtype))
        x = self.norms[0](x + self.dropout(self.out(heard.transpose(1, 2).flatten(2))))
        return self.norms[1](x + self.dropout(self.mlp(x)))


class Diffusion(nn.Module):
    def __init__(self, encoder: models.Encoder, vocab: preprocess.Vocab, options: dict[str, Any]) -> None:
        super().__init__()
        self.encoder, self.vocab, self.options = encoder, vocab, options
        self.spec = {"task": "diffusion", "encoder": encoder.config, "vocab": asdict(vocab), "options": options}
        dim, heads, kernel, groups = (options[name] for name in ("dim", "heads", "kernel", "groups"))
        self.absorbing, self.aligned = options["noise"] == "absorbing", options["align"]
        self.embed, self.text_positions = nn.Embedding(len(vocab) + 1, dim), models.PositionalConv(dim, kernel, groups)
        self.audio_in = nn.Sequential(nn.LayerNorm(encoder.dim), models.Dropout(), nn.Linear(encoder.dim, dim))
        self.audio_positions, self.audio_norm = models.PositionalConv(dim, kernel, groups), nn.LayerNorm(dim)
        self.audio_mlp = models.feed_forward(dim, dim, nn.SiLU())
        self.relative = models.RelativeBias(140, 280, heads)
        listening = (i % options["audio_every"] == 0 for i in range(options["layers"]))
        self.layers: Any = nn.ModuleList(Layer(dim, heads, options["hidden"], listens) for listens in listening)
        self.out = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, len(vocab)))
        if self.aligned:
            self.head = nn.Linear(encoder.dim, len(vocab))  # CTC: it says when a label starts, never which
            self.beyond = nn.Embedding(2 * SPARE + 1, dim)  # where a slot lies from the expected end
            self.log_slopes = nn.Parameter(torch.linspace(2, -1, heads)[:, None, None])

    def encode(self, audio: Tensor, lengths: Tensor, augment: float = 0) -> models.Frames:
        """The mean of the chosen encoder layers."""
        encoder, masked = self.encoder, None
        x, lengths = encoder.lower(audio, lengths)
        if augment:
            x, lengths = preprocess.change_speed(x, lengths, 0.15 * augment, 0.1 * augment * encoder.mel, lengths // 2)
            x, masked = models.augment(encoder, x, lengths, 0.05 * augment, 0.1 * augment)
        states, lengths = encoder.upper(x, lengths, masked)
        return torch.stack([states[i] for i in self.options["average"]]).mean(0), lengths

    def condition(self, frames: Tensor, lengths: Tensor) -> Condition:
        valid = models.valid_mask(frames, lengths)
        audio = self.audio_in(frames)
        pooled = F.layer_norm(models.masked_mean(audio, valid), audio.shape[2:])
        audio = self.audio_norm(self.audio_positions(audio, valid))
        audio = audio + self.audio_mlp(audio)
        keys_values = [layer.split(layer.audio(audio), 2) if layer.audio else None for layer in self.layers]
        if not self.aligned:
            counts = (lengths * self.options["slots_per_frame"]).ceil().long()
            return Condition(pooled, keys_values, valid, valid, counts)
        path = self.head(frames).argmax(2) * valid
        count = ((path != 0) & (path != F.pad(path, (1, -1)))).cumsum(1)
        return Condition(pooled, keys_values, valid, count - 1 + (path == 0) / 2, count[:, -1].cpu())

    def forward(self, x: Tensor, slots: Tensor, t: Tensor, audio: Condition, heard: Tensor) -> Tensor:
        """Logits (B, N, K) of the clean text, from noisy `x` at level `t`. Clips not `heard` get no audio."""
        inside, positions = models.valid_mask(x, slots), torch.arange(x.shape[1], device=x.device)
        t, heard = send(t, x.device), send(heard, x.device)[:, None]
        h = self.text_positions(self.embed(x), inside)
        half = h.shape[2] // 2
        angles = t[:, None, None] * 10_000 ** (-torch.arange(half, device=x.device) / half)
        time = torch.cat([angles.sin(), angles.cos()], 2)
        to_text = self.relative.between(x.shape[1]).masked_fill(~inside[:, None, None], -math.inf)
        to_audio = to_text.new_zeros(*to_text.shape[:3], audio.valid.shape[1])
        if self.aligned:  # each head prefers, more or less sharply, the frames placed near its slot
            h = h + self.beyond((positions - audio.counts.to(x.device)[:, None]).clamp(-SPARE, SPARE) + SPARE)
            to_audio = 2 - self.log_slopes.exp() * (positions[:, None] - audio.places[:, None, None]).abs()
        bias = torch.cat([to_text, to_audio.masked_fill(~(audio.valid & heard)[:, None, None], -math.inf)], 3)
        for layer, keys_values in zip(self.layers, audio.keys_values, strict=True):
            h = layer.apply_to(h, time, audio.pooled * heard[..., None], bias, keys_values)
        return self.out(h).float()


def diffusion_loss(
    model: Diffusion, batch: preprocess.Batch, encode: Callable[[preprocess.Batch], models.Frames], cfg: Config
) -> tuple[Tensor, int]:
    """The loss summed over the batch, and its number of characters."""
    (frames, lengths), texts, n_symbols = encode(batch), batch.texts, len(model.vocab)
    if model.training and torch.rand(()) < cfg.join:
        frames, lengths, texts = preprocess.join_pairs(frames, lengths, batch, model.vocab)
    labels, audio = [model.vocab.encode(text) for text in texts], model.condition(frames, lengths)
    x0, sizes = preprocess.pad([torch.tensor(row, dtype=torch.long) for row in labels], frames.device)
    slots = (audio.counts + SPARE).maximum(sizes + 1)  # the canvas grows to hold any transcript
    x0 = F.pad(x0, (0, int(slots.max()) - x0.shape[1]))
    inside, heard = models.valid_mask(x0, slots), torch.rand(len(x0)) >= cfg.drop_audio * model.training
    if model.absorbing:  # a quarter of the clips are wholly masked, as at the start of sampling
        rate = (0.05 + torch.rand(len(x0), 1) * 1.27).clamp(max=1)
        masked = send(torch.rand(x0.shape) < rate, x0.device)
        logits = model(x0.masked_fill(masked, n_symbols), slots, torch.zeros(len(x0)), audio, heard)
        losses = F.cross_entropy(logits.mT, x0, reduction="none") * masked / send(rate, x0.device)
    else:
        t, clean = torch.randint(LEVELS, (len(x0), 1, 1)), log_one_hot(x0, n_symbols)
        x_t = draw(mix(log_keep(t), clean), torch.rand(x0.shape))
        predicted = model(x_t, slots, t.flatten(), audio, heard).log_softmax(2)
        true, estimate = posterior(clean, x_t, t, t - 1), posterior(predicted, x_t, t, t - 1)
        kl = (true.exp() * (true - estimate)).sum(2)
        losses = kl - cfg.cross_entropy * predicted.gather(2, x0[..., None])[..., 0]
    loss = (losses * inside).sum()
    if model.aligned:
        loss = loss + models.summed_ctc(model.head(frames).float().log_softmax(2), lengths, labels)
    return loss, int(sizes.sum())


# ---- Sampling


@dataclass(frozen=True)
class Sampler:
    steps: int = 8  # for uniform noise, 200 is the ancestral sampler and fewer take strides
    guidance: float = 1.0  # the weight of the audio; any but 1 doubles the calls
    jump: int = 10  # uniform noise: every `jump` steps go back up that far, ...
    resample: int = 1  # ... this many times less one (RePaint)
    progressive: bool = False  # on the way up, spare a prefix that grows
    seed: int = 0

    def path(self) -> Iterator[tuple[int, int, float]]:
        """Each move of uniform noise: from a level, to a level, and how far the spared prefix has grown (0 to 1)."""
        levels = np.linspace(LEVELS - 1, -1, min(self.steps, LEVELS) + 1).round().astype(int).tolist()
        for i in range(1, len(levels)):
            yield levels[i - 1], levels[i], 0
            if i > self.jump and (i + 1) % self.jump == 0 and i + 1 < len(levels):
                for repeat in range(1, self.resample):
                    yield from ((levels[j], levels[j - 1], repeat / self.resample) for j in range(i, i - self.jump, -1))
                    yield from ((levels[j - 1], levels[j], 0) for j in range(i - self.jump + 1, i + 1))


def denoise(
    predict: Callable[[Tensor, int], Tensor], slots: Tensor, n_symbols: int, absorbing: bool, sampler: Sampler
) -> Iterator[Tensor]:
    """From pure noise, yield the canvas (B, N) after each step. `predict(x, t)` gives logits of the clean text."""
    positions = torch.arange(int(slots.max()))
    if absorbing:  # fill every masked slot, then mask again those least sure
        x = torch.full((len(slots), len(positions)), n_symbols) * (positions < slots[:, None])
        for step in range(1, sampler.steps + 1):
            confidence, best = predict(x, 0).log_softmax(2).max(2)
            rank = confidence.masked_fill(x != n_symbols, math.inf).argsort(dim=1, stable=True).argsort(1)
            unsure = rank < (slots * (sampler.steps - step) // sampler.steps)[:, None]
            x = torch.where(x == n_symbols, best, x).masked_fill(unsure, n_symbols)
            yield x
        return
    generators = [torch.Generator().manual_seed(sampler.seed) for _ in slots]  # one a clip: the batch has no effect

    def uniform() -> Tensor:
        return preprocess.pad([torch.rand(int(n), generator=g) for n, g in zip(slots, generators, strict=True)])[0]

    x = (uniform() * n_symbols).long()
    for t, s, grown in sampler.path():
        if s < t:
            log_p = posterior(predict(x, t).log_softmax(2), x, t, s)
            x = log_p.argmax(2) if s < 0 and sampler.steps < LEVELS else draw(log_p, uniform())  # a stride ends clean
            yield x
        else:
            a = (log_keep(s) - log_keep(t)).exp()
            g = torch.sigmoid((positions - slots[:, None] * grown + 20) / 8)[..., None] if sampler.progressive else 1
            x = draw(((a / g).clamp(max=1) * F.one_hot(x, n_symbols) + g * (1 - a) / n_symbols).log(), uniform())


@torch.no_grad()
def transcribe(
    model: Diffusion, encoded: models.Frames, sampler: Sampler, watch: Callable[[str], None] | None, spare: int = SPARE
) -> list[str]:
    frames, lengths = encoded
    audio, n_symbols, everyone = model.condition(frames, lengths), len(model.vocab), torch.ones(len(frames)).bool()
    slots = audio.counts + spare

    def predict(x: Tensor, t: int) -> Tensor:
        call = partial(model, x.to(frames.device), slots, torch.full([len(x)], t), audio)
        logits = call(everyone)
        return (logits if sampler.guidance == 1 else call(~everyone).lerp(logits, sampler.guidance)).cpu()

    for x in denoise(predict, slots, n_symbols, model.absorbing, sampler):
        rows = [row[:n].tolist() for row, n in zip(x, slots, strict=True)]
        for row in rows if watch else []:
            watch("".join([*model.vocab.symbols, "_"][i] or "·" for i in row))  # type: ignore[misc]
    texts = [model.vocab.decode(row) for row in rows]
    for i, row in enumerate(rows):
        if row[-1] and spare < lengths[i]:  # the text filled its canvas: try a larger one, up to a slot a frame
            texts[i : i + 1] = transcribe(model, (frames[i : i + 1], lengths[i : i + 1]), sampler, watch, 4 * spare)
    return texts


def validate(run: models.Run, model: Diffusion, ids: list[int], encode: Any, cfg: Config) -> dict[str, float]:
    def measure(batch: preprocess.Batch) -> list[Any]:
        frames = encode(batch)
        loss, count = diffusion_loss(model, batch, lambda _: frames, cfg)
        return [(batch.texts, transcribe(model, frames, Sampler(cfg.sample_steps), None), float(loss), count)]

    texts, outputs, losses, counts = zip(*run.evaluate(ids, measure), strict=True)
    references, hypotheses = list(chain(*texts)), list(chain(*outputs))
    run.show(references, hypotheses)
    each = [preprocess.error_rates([r], [h]) for r, h in zip(references, hypotheses, strict=True)]
    spread = {f"{name}_std": float(np.std([rates[name] for rates in each])) for name in ("wer", "cer")}  # over clips
    return {"loss": sum(losses) / max(1, sum(counts)), **preprocess.error_rates(references, hypotheses), **spread}


def chosen_layers(text: str, n_layers: int) -> list[int]:
    try:
        ranges = [part.partition("-") for part in text.replace("last", str(n_layers)).split(",")]
        layers = [i for first, _, last in ranges for i in range(int(first), min(int(last or first), n_layers + 1) + 1)]
        if layers and max(layers) <= n_layers:
            return layers
    except ValueError:
        pass
    raise preprocess.InputError(f"--layers {text}: give numbers or ranges from 0 to {n_layers}, such as 1-{n_layers}")


def build(run: models.Run, cfg: Config, ids: list[int]) -> Diffusion:
    data = run.data
    vocab = preprocess.Vocab.build([data.text(i) for i in ids], data.rules)
    if cfg.init:
        encoder, saved = models.pretrained_encoder(cfg.init, cfg.model)
    else:
        cfg.fill(model="conformer-tiny")
        encoder = models.build_encoder(cfg.model)
    density = np.array([len(data.text(i)) for i in ids]) / encoder.n_frames(torch.tensor(data.lengths[ids])).numpy()
    average = chosen_layers(cfg.layers, len(encoder.blocks))
    options = DENOISERS[cfg.denoiser] | {"noise": cfg.noise, "align": cfg.align, "average": average}
    model = Diffusion(encoder, vocab, options | {"slots_per_frame": float(np.percentile(density, 99))})
    if cfg.align and (n_dense := int((density > 1).sum())):
        run.say(f"warning: {n_dense} clips have more characters than frames and cannot be aligned; try --align false")
    if cfg.init:
        encoder.requires_grad_(False)
        if cfg.align and max(average) == len(encoder.blocks):
            models.keep_head_rows(model.head, vocab, saved)
    return model


def train(run: models.Run, cfg: Config) -> None:
    train_ids, val_ids = run.data.split("train", "speech"), run.validation_ids("speech")
    val_ids = val_ids[:: math.ceil(len(val_ids) / cfg.val_clips) or 1]
    if cfg.overfit:
        cfg.augment = cfg.join = cfg.dropout = 0.0
    model = build(run, cfg, train_ids)
    cfg.fill(lr=cfg.rate({"tiny": 2.5e-3, "small": 8e-4, "paper": 1e-4}[cfg.denoiser]), dropout=0.1)
    cfg.fill(drop_audio=0.1 * (cfg.noise == "uniform"), variants=8 if model.encoder.dim < 512 else 1)
    run.plan(train_ids, epochs=15, min_steps=1500)
    cache = models.FrozenCache(
        model, lambda x, n, variant: model.encode(x, n, cfg.augment * (variant > 0)), cfg.cache_gb
    )

    def encode(batch: preprocess.Batch) -> models.Frames:
        if cfg.init:
            return cache(batch, int(torch.randint(cfg.variants, ())) * model.training)
        return model.encode(batch.audio, batch.lengths, cfg.augment * model.training)

    criterion = "cer" if preprocess.is_unspaced([run.data.text(i) for i in train_ids]) else "wer"
    objective, optimizer = run.prepare(model, diffusion_loss, unused=not cfg.init and cfg.layers != "last")

    for _ in run.steps():
        for batch in run.batches():
            with run.autocast():
                loss, n_characters = objective(batch, encode, cfg)
            run.scaled(loss, n_characters).backward()
        grad_norm = nn.utils.clip_grad_norm_(run.averaged(), cfg.clip)
        if run.may_step(grad_norm):
            optimizer.step()
        if run.validation_due():
            run.report(scores := validate(run, model, val_ids, encode, cfg), scores[criterion])


@models.command
def main(argv: list[str] | None = None) -> None:
    models.launch(train, Config, __doc__, argv)


if __name__ == "__main__":
    main()
