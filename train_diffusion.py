"""Train a recogniser that writes by discrete diffusion over characters: TransFusion, and faster kin.

    python train_diffusion.py                                               # the demo; its encoder trains along
    python train_diffusion.py --data data/mine --init runs/mine-ctc         # over a frozen encoder
    python train_diffusion.py --data data/mine --noise uniform              # the published, multinomial noise

Text lies on a canvas of N slots, filled up with symbol 0. K is the size of the alphabet, and symbol K is the mask.
TransFusion is Baas et al. 2022: https://arxiv.org/abs/2210.07677
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from rapidfuzz.distance import Levenshtein
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_

from nanoaudio import models, preprocess

option = models.option
send = preprocess.send
Encode = Callable[[preprocess.Batch], models.Frames]  # a batch through the encoder, perhaps from a cache
Predict = Callable[[Tensor, int], Tensor]  # a noisy canvas and its level, to logits of the clean text
Parts = dict[str, Tensor]  # of a loss, by their names in the log
Watch = Callable[[str], None] | None  # is shown the text after each step

LEVELS = 200  # of uniform noise
CLEAN = -1  # the level with no noise
SPARE = 6  # slots beyond the expected length of the text
DOUBT = 0.01  # a draft's slot is open to revision if the CTC head gives other symbols this much
DENSITY_CLIPS = 10_000  # tell how many slots a frame needs
DENOISERS: dict[str, dict[str, int]] = {
    "tiny": dict(dim=128, layers=3, heads=4, hidden=384, audio_every=1, kernel=8, groups=8),
    "small": dict(dim=256, layers=8, heads=4, hidden=1024, audio_every=2, kernel=32, groups=16),
    "paper": dict(dim=768, layers=24, heads=8, hidden=3072, audio_every=4, kernel=256, groups=32),
}
# What the user leaves open. A row holds if all its words are among the run's traits, and later rows win.
DEFAULTS: dict[str, models.Defaults] = {
    "any": dict(optimizer="adamw", lr=2.5e-3, dropout=0.1, drop_audio=0.0, variants=1, augment=1.0, join=0.3),
    "narrow": dict(variants=8),  # a large encoder is too slow to run eight times
    "small-denoiser": dict(lr=8e-4),
    "paper-denoiser": dict(lr=1e-4),
    "uniform": dict(drop_audio=0.1),
    "overfit": dict(dropout=0.0, augment=0.0, join=0.0),
}


@dataclass
class Config(models.RunConfig):
    best_by: str = option("cer", "the validation figure that chooses best.pt", "cer", "wer", "loss", on_resume="fixed")
    denoiser: str = option("tiny", "the denoiser's size", *DENOISERS)
    noise: str = option("absorbing", "the kind of noise: masks, or random symbols", "absorbing", "uniform")
    layers: str = option(None, "the encoder layers to average, such as 16-24 or 3,6 (the last, or a release's best)")
    align: bool = option(True, "place audio frames on the text by the running label count of an auxiliary CTC head")
    draft: bool = option(None, "start from the text of a CTC --init, and not from noise", on_resume="kept")
    cross_entropy: float = option(0.1, "uniform noise: the weight of the clean text's cross-entropy beside the KL")
    average: str = option("labels", "divide the summed loss by the characters, or by the clips", "labels", "clips")
    drop_audio: float = option(None, "the share of clips trained without audio, for guidance (uniform: 0.1)", high=1)
    augment: float = option(None, "the strength of tempo, warp and mask augmentation (1)", high=3)
    join: float = option(None, "the share of batches whose short clips are joined in pairs (0.3)", high=1)
    variants: int = option(None, "with --init: how many augmented versions of each clip to cache, or 0")
    sample_steps: int = option(8, "how many sampling steps each validation transcript takes", low=1)
    val_clips: int = option(200, "validate on at most this many clips of each blob", low=1, on_resume="fixed")


# ---- Multinomial diffusion, in fp32 log space. Level t keeps a symbol with probability A_t.
# Hoogeboom et al. 2021, section 4: https://arxiv.org/abs/2102.05379


def log_keep(t: Tensor | int) -> Tensor:
    """log A_t of the cosine schedule."""
    progress = torch.arange(LEVELS + 1, dtype=torch.float64) / LEVELS
    f = torch.cos(math.pi / 2 * (progress + 0.008) / 1.008) ** 2
    log_a = (f[1:] / f[:-1]).clamp(min=0.001).log() / 2  # of each single step
    from_clean = F.pad(log_a.cumsum(0), (1, 0)).float()
    return from_clean[t - CLEAN]


def log_one_hot(x: Tensor, n_symbols: int) -> Tensor:
    return (F.one_hot(x, n_symbols) - 1) * 70.0  # exp(-70) is nothing, and still has a gradient


def mix(log_a: Tensor, log_x: Tensor) -> Tensor:
    """log(a x + (1 - a) / K)"""
    log_a = send(log_a, log_x.device)
    uniform = -log_a.expm1() / log_x.shape[-1]
    return torch.logaddexp(log_a + log_x, uniform.clamp(min=1e-30).log())


def posterior(log_x0: Tensor, x_t: Tensor, t: Tensor | int, s: Tensor | int) -> Tensor:
    """log q(x_s | x_t, x_0) for any s < t, with x_0 one-hot or a prediction."""
    from_noisy = mix(log_keep(t) - log_keep(s), log_one_hot(x_t, log_x0.shape[-1]))
    from_clean = mix(log_keep(s), log_x0)
    return (from_noisy + from_clean).log_softmax(-1)


def draw(log_p: Tensor, uniform: Tensor) -> Tensor:
    """Sample the last axis by inverting its distribution at the given uniform numbers."""
    cumulative = log_p.softmax(-1).cumsum(-1)
    below = cumulative < send(uniform, log_p.device)[..., None]
    return below.sum(-1).clamp(max=log_p.shape[-1] - 1)


# ---- A draft: the CTC head's text, with its doubts. After Mask CTC, Higuchi et al. 2020: https://arxiv.org/abs/2005.08700


@dataclass
class Draft:
    """A slot for each symbol of the best path, and for each blank between them that may hide a symbol."""

    log_p: Tensor  # (B, N, K): the head's opinion of each slot. Symbol 0 means that it stays empty
    places: Tensor  # (B, T): each frame's slot
    counts: Tensor  # (B,): the slots in use


def read_draft(probs: Tensor) -> tuple[Tensor, Tensor]:
    """From one clip's CTC output, (T, K): its slots' probabilities, (N, K), and its frames' places."""
    path = probs.argmax(1)
    before, after = F.pad(path, (1, -1)), F.pad(path, (-1, 1))
    # A frame that leans to its neighbour's symbol doubts when that is said, and would add nothing to the text.
    is_neighbours = torch.zeros_like(probs).scatter(1, torch.stack([before, after], 1), 1)
    leaning = probs * is_neighbours.scatter(1, path[:, None], 0)
    probs = probs - leaning
    probs[:, 0] += leaning.sum(1)

    _, run_of_frame = path.unique_consecutive(return_inverse=True)
    in_run = F.one_hot(run_of_frame)  # (T, runs)
    strength, strongest = ((2 - probs[:, :1]) * in_run).max(0)  # each run's least blank frame
    has_slot = strength - 1 > DOUBT
    slot_of_run = has_slot.cumsum(0) - 1
    places = torch.where(has_slot, slot_of_run, slot_of_run + 0.5)[run_of_frame]
    return probs[strongest[has_slot]], places


def draft_of(head: nn.Linear, frames: Tensor, lengths: Tensor) -> Draft:
    """On the CPU, with one empty slot after the longest clip's last."""
    with torch.no_grad():
        probs = head(frames).float().softmax(2).cpu()
    clips = [read_draft(clip[:length]) for clip, length in zip(probs, lengths, strict=True)]
    slot_probs, counts = preprocess.pad([slots for slots, _ in clips])
    places, _ = preprocess.pad([places for _, places in clips])
    slot_probs = F.pad(slot_probs, (0, 0, 0, 1))
    slot_probs[..., 0] += ~models.valid_mask(slot_probs, counts)
    return Draft(slot_probs.clamp(min=1e-12).log(), places, counts)


def is_doubtful(draft: Draft) -> Tensor:
    return draft.log_p.amax(2) < math.log(1 - DOUBT)


def corrected(guesses: Tensor, counts: Tensor, labels: list[list[int]]) -> Tensor:
    """(B, N): the true text, in slots that the CTC head filled with `guesses`. A label with no slot is left out."""
    x0 = guesses * models.valid_mask(guesses, counts)
    for row, count, wanted in zip(x0, counts, labels, strict=True):
        for edit in Levenshtein.editops(row[:count].tolist(), wanted):
            if edit.tag != "insert":
                row[edit.src_pos] = wanted[edit.dest_pos] if edit.tag == "replace" else 0
    return x0


# ---- The denoiser: TransFusion's section 3


@dataclass
class Condition:
    """All that the denoiser takes from the audio, computed once for any number of calls."""

    pooled: Tensor  # (B, 1, D)
    keys_values: list[Tensor | None]  # for each layer that listens: (2, B, H, T, D / H)
    valid: Tensor  # (B, T)
    places: Tensor | None  # (B, T): the slot that each frame is thought to speak
    counts: Tensor  # (B,): the expected length of the text
    draft: Draft | None = None


class Layer(models.Block):
    """Post-norm attention over the text, and in some layers over the audio too, in the same softmax."""

    def __init__(self, dim: int, heads: int, hidden: int, listens: bool) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(dim, 3 * dim)
        self.out = nn.Linear(dim, dim)
        self.time = models.feed_forward(dim, dim, nn.SiLU())
        self.pooled = models.feed_forward(dim, dim, nn.SiLU())
        self.audio = nn.Linear(dim, 2 * dim) if listens else None
        self.mlp = models.feed_forward(dim, hidden, nn.SELU())
        self.dropout = models.Dropout()
        self.attention_norm = models.LayerNorm(dim)
        self.mlp_norm = models.LayerNorm(dim)

    def keys_values(self, audio: Tensor) -> Tensor | None:
        return models.split_heads(self.audio(audio), 2, self.heads) if self.audio else None

    def forward(self, x: Tensor, time: Tensor, pooled: Tensor, bias: Tensor, audio: Tensor | None) -> Tensor:
        x = x + self.time(time) + self.pooled(pooled)  # (B, N, D)
        q, k, v = models.split_heads(self.qkv(x), 3, self.heads)
        if audio is not None:
            audio_keys, audio_values = audio
            k = torch.cat([k, audio_keys], 2)  # (B, H, N + T, D / H)
            v = torch.cat([v, audio_values], 2)
        heard = models.attend(q, k, v, bias[..., : k.shape[2]])
        x = self.attention_norm(x + self.dropout(self.out(heard)))
        return self.mlp_norm(x + self.dropout(self.mlp(x)))


def sinusoids(t: Tensor, dim: int) -> Tensor:
    """(B,) to (B, 1, D)"""
    half = dim // 2
    frequencies = 10_000 ** (-torch.arange(half, device=t.device) / half)
    angles = t[:, None, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], 2)


class Diffusion(models.Network):
    task = "diffusion"

    def __init__(self, encoder: models.Encoder, vocab: preprocess.Vocab, options: dict[str, Any]) -> None:
        super().__init__(encoder, vocab=asdict(vocab), options=options)
        self.vocab = vocab
        self.options = options
        self.absorbing = options["noise"] == "absorbing"
        self.aligned = options["align"]
        self.drafts = options.get("draft", False)
        dim, heads = options["dim"], options["heads"]

        self.embed = nn.Embedding(len(vocab) + 1, dim)  # the mask too
        self.text_positions = models.PositionalConv(dim, options["kernel"], options["groups"])
        self.audio_in = nn.Sequential(nn.LayerNorm(encoder.dim), models.Dropout(), nn.Linear(encoder.dim, dim))
        self.audio_positions = models.PositionalConv(dim, options["kernel"], options["groups"])
        self.audio_norm = nn.LayerNorm(dim)
        self.audio_mlp = models.feed_forward(dim, dim, nn.SiLU())
        self.relative = models.RelativeBias(buckets=140, max_distance=280, heads=heads)
        self.layers: Any = nn.ModuleList()
        for i in range(options["layers"]):
            self.layers.append(Layer(dim, heads, options["hidden"], listens=i % options["audio_every"] == 0))
        self.out = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, len(vocab)))
        if self.aligned:
            self.head = nn.Linear(encoder.dim, len(vocab))  # CTC. With no draft it only says when a label starts
            self.beyond = nn.Embedding(2 * SPARE + 1, dim)  # where a slot lies from the expected end
            self.log_slopes = nn.Parameter(torch.linspace(2, -1, heads)[:, None, None])

    @classmethod
    def from_spec(cls, encoder: Any, spec: models.Spec) -> Self:
        return cls(encoder, preprocess.Vocab(**spec["vocab"]), spec["options"])

    def encode(self, audio: Tensor, lengths: Tensor, augment: float = 0) -> models.Frames:
        """The mean of the chosen encoder layers."""
        x, lengths = self.encoder.lower(audio, lengths)
        return self.upper(x, lengths, augment)

    def upper(self, x: Tensor, lengths: Tensor, augment: float) -> models.Frames:
        """The same, from the output of encoder.lower."""
        encoder = self.encoder
        masked = None
        if augment:
            warp = 0.1 * augment if encoder.mel else 0
            x, lengths = preprocess.change_speed(x, lengths, 0.15 * augment, warp, shortest=lengths // 2)
            x, masked = encoder.mask(x, lengths, time_share=0.05 * augment, channel_share=0.1 * augment)
        states, lengths = encoder.upper(x, lengths, masked)
        chosen = [states[min(i, len(states) - 1)] for i in self.options["average"]]
        return torch.stack(chosen).mean(0), lengths

    def align(self, frames: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
        """Each frame's slot and each text's length, by counting the labels that the CTC head has started."""
        path = self.head(frames).argmax(2) * valid  # (B, T)
        previous = F.pad(path, (1, -1))
        is_blank = path == 0
        n_started = (~is_blank & (path != previous)).cumsum(1)
        slot = n_started - 1
        places = torch.where(is_blank, slot + 0.5, slot)  # a blank lies between two slots
        return places, n_started[:, -1].cpu()

    def condition(self, frames: Tensor, lengths: Tensor) -> Condition:
        valid = models.valid_mask(frames, lengths)
        audio = self.audio_in(frames)  # (B, T, D)
        pooled = F.layer_norm(models.masked_mean(audio, valid), audio.shape[2:])
        audio = self.audio_norm(self.audio_positions(audio, valid))
        audio = audio + self.audio_mlp(audio)
        keys_values = [layer.keys_values(audio) for layer in self.layers]
        if self.drafts:
            draft = draft_of(self.head, frames, lengths)
            places = F.pad(draft.places, (0, frames.shape[1] - draft.places.shape[1]))
            return Condition(pooled, keys_values, valid, send(places, frames.device), draft.counts, draft)
        if self.aligned:
            places, counts = self.align(frames, valid)
            return Condition(pooled, keys_values, valid, places, counts)
        counts = (lengths * self.options["slots_per_frame"]).ceil().long()
        return Condition(pooled, keys_values, valid, None, counts)

    def forward(self, x: Tensor, slots: Tensor, t: Tensor, audio: Condition, heard: Tensor) -> Tensor:
        """Logits (B, N, K) of the clean text, from noisy `x` at level `t`. Clips not `heard` get no audio."""
        inside = models.valid_mask(x, slots)
        positions = torch.arange(x.shape[1], device=x.device)
        heard = send(heard, x.device)[:, None]
        h = self.text_positions(self.embed(x), inside)  # (B, N, D)
        time = sinusoids(send(t, x.device), h.shape[2])

        to_text = self.relative.between(x.shape[1])
        to_text = to_text.masked_fill(~inside[:, None, None], -math.inf)  # (B, H, N, N)
        if audio.places is None:
            to_audio = to_text.new_zeros(*to_text.shape[:3], audio.valid.shape[1])  # (B, H, N, T)
        else:  # each head prefers, more or less sharply, the frames placed near its slot
            from_end = positions - send(audio.counts, x.device)[:, None]
            h = h + self.beyond(from_end.clamp(-SPARE, SPARE) + SPARE)
            distance = (positions[:, None] - audio.places[:, None, None]).abs()
            to_audio = 2 - self.log_slopes.exp() * distance
        audible = audio.valid & heard
        to_audio = to_audio.masked_fill(~audible[:, None, None], -math.inf)
        bias = torch.cat([to_text, to_audio], 3)

        for layer, keys_values in zip(self.layers, audio.keys_values, strict=True):
            h = layer.apply_to(h, time, audio.pooled * heard[..., None], bias, keys_values)
        return self.out(h).float()


# ---- The loss


def masked_losses(denoiser: Callable[..., Tensor], x0: Tensor, mask_symbol: int, rate: Tensor) -> Tensor:
    """(B, N): cross-entropy at masked slots. Austin et al. 2021, section 3.1: https://arxiv.org/abs/2107.03006"""
    masked = send(torch.rand(x0.shape) < rate, x0.device)
    logits = denoiser(x0.masked_fill(masked, mask_symbol), torch.zeros(len(x0)))
    return F.cross_entropy(logits.mT, x0, reduction="none") * masked


def uniform_losses(denoiser: Callable[..., Tensor], x0: Tensor, n_symbols: int, cross_entropy: float) -> Tensor:
    """(B, N): the divergence from the true posterior one level down, plus some cross-entropy of the clean text."""
    t = torch.randint(LEVELS, (len(x0), 1, 1))
    clean = log_one_hot(x0, n_symbols)
    x_t = draw(mix(log_keep(t), clean), torch.rand(x0.shape))
    predicted = denoiser(x_t, t.flatten()).log_softmax(2)
    true = posterior(clean, x_t, t, t - 1)
    estimate = posterior(predicted, x_t, t, t - 1)
    divergence = (true.exp() * (true - estimate)).sum(2)
    log_p_clean = predicted.gather(2, x0[..., None])[..., 0]
    return divergence - cross_entropy * log_p_clean


def clean_canvas(
    model: Diffusion, encoded: models.Frames, audio: Condition, labels: list[list[int]]
) -> tuple[Tensor, Tensor]:
    """The true text, (B, N), and each clip's number of slots."""
    frames, lengths = encoded
    if audio.draft:
        guesses = audio.draft.log_p[..., 1:].argmax(2) + 1  # what each slot holds, if anything
        return corrected(guesses, audio.counts, labels), audio.counts + 1
    if model.aligned and not model.head.weight.requires_grad:
        # Where the head miscounts, the true text as it stands would put every later label beside the wrong frames.
        paths = model.head(frames).argmax(2).cpu()
        merged = [path[:length].unique_consecutive() for path, length in zip(paths, lengths, strict=True)]
        guesses, counts = preprocess.pad([row[row != 0] for row in merged])
        return corrected(F.pad(guesses, (0, SPARE)), counts, labels), counts + SPARE
    x0, sizes = preprocess.pad([torch.tensor(row, dtype=torch.long) for row in labels])
    slots = (audio.counts + SPARE).maximum(sizes + 1)  # the canvas grows to hold any transcript
    return F.pad(x0, (0, int(slots.max()) - x0.shape[1])), slots


def diffusion_loss(model: Diffusion, batch: preprocess.Batch, encode: Encode, cfg: Config) -> tuple[Parts, int]:
    """The parts of the loss, each summed over the batch, and its number of characters or clips."""
    frames, lengths = encode(batch)
    texts = batch.texts
    if model.training and torch.rand(()) < cfg.join:
        frames, lengths, texts = preprocess.join_pairs(frames, lengths, batch, model.vocab)
    audio = model.condition(frames, lengths)

    labels = [model.vocab.encode(text) for text in texts]
    x0, slots = clean_canvas(model, (frames, lengths), audio, labels)
    x0 = send(x0, frames.device)
    heard = torch.rand(len(x0)) >= (cfg.drop_audio if model.training else 0)

    def denoiser(x: Tensor, t: Tensor) -> Tensor:
        return model(x, slots, t, audio, heard)

    if audio.draft:  # the masks of a revision are few, and mostly on the doubtful slots
        rate = 0.05 + 0.35 * torch.rand(len(x0), 1) + 0.5 * is_doubtful(audio.draft)
        losses = masked_losses(denoiser, x0, len(model.vocab), rate) / rate.mean()
    elif model.absorbing:  # a quarter of the clips are wholly masked, as when sampling starts
        rate = (0.05 + torch.rand(len(x0), 1) * 1.27).clamp(max=1)
        losses = masked_losses(denoiser, x0, len(model.vocab), rate) / send(rate, x0.device)
    else:
        losses = uniform_losses(denoiser, x0, len(model.vocab), cfg.cross_entropy)
    parts = {"loss_denoising": (losses * models.valid_mask(x0, slots)).sum()}
    if model.aligned and model.head.weight.requires_grad:
        log_probs = model.head(frames).float().log_softmax(2)
        parts["loss_ctc"] = models.summed_ctc(log_probs, lengths, labels)
    return parts, len(labels) if cfg.average == "clips" else sum(map(len, labels))


# ---- Sampling


class Move(NamedTuple):
    """From one level of uniform noise to another."""

    start: int
    end: int
    spared: float = 0  # on the way up: how far the spared prefix has grown, from 0 to 1


@dataclass(frozen=True)
class Sampler:
    steps: int = 8  # for uniform noise, 200 is the ancestral sampler and fewer take strides
    guidance: float = 1.0  # the weight of the audio; any but 1 doubles the calls
    jump: int = 10  # uniform noise: every `jump` steps go back up that far, ...
    resample: int = 1  # ... this many times less one (RePaint)
    progressive: bool = False  # on the way up, spare a prefix that grows
    seed: int = 0
    trust: float = 0.5  # with a draft: the weight of the CTC head's opinion beside the denoiser's

    def path(self) -> Iterator[Move]:
        n_steps = min(self.steps, LEVELS)
        levels = np.linspace(LEVELS - 1, CLEAN, n_steps + 1).round().astype(int).tolist()
        for step in range(1, n_steps + 1):
            yield Move(levels[step - 1], levels[step])
            goes_back = self.jump < step < n_steps and (step + 1) % self.jump == 0
            if not goes_back:
                continue
            stretch = levels[step - self.jump : step + 1]
            for repeat in range(1, self.resample):
                yield from (Move(low, high, repeat / self.resample) for low, high in pairwise(reversed(stretch)))
                yield from (Move(high, low) for high, low in pairwise(stretch))


def unmask(predict: Predict, x: Tensor, mask_symbol: int, n_steps: int) -> Iterator[Tensor]:
    """Absorbing noise: fill every masked slot, then mask again those least sure. Yields each canvas, (B, N)."""
    n_masked = (x == mask_symbol).sum(1, keepdim=True)
    for step in range(1, n_steps + 1):
        confidence, best = predict(x, 0).log_softmax(2).max(2)
        masked = x == mask_symbol
        confidence = confidence.masked_fill(~masked, math.inf)
        rank = confidence.argsort(dim=1, stable=True).argsort(1)  # 0 is the least sure
        n_left = n_masked * (n_steps - step) // n_steps
        x = torch.where(masked, best, x)
        x = x.masked_fill(rank < n_left, mask_symbol)
        yield x


def renoised(x: Tensor, slots: Tensor, n_symbols: int, move: Move, progressive: bool) -> Tensor:
    """Log-probabilities (B, N, K) after a move up. `progressive` noise spares the start of the text."""
    a = (log_keep(move.end) - log_keep(move.start)).exp()
    g: Tensor | int = 1
    if progressive:  # the paper's soft edge: 20 slots early, and 8 wide
        beyond_prefix = torch.arange(x.shape[1]) - slots[:, None] * move.spared
        g = torch.sigmoid((beyond_prefix + 20) / 8)[..., None]
    kept = (a / g).clamp(max=1) * F.one_hot(x, n_symbols)
    return (kept + g * (1 - a) / n_symbols).log()


def denoise(predict: Predict, slots: Tensor, n_symbols: int, sampler: Sampler) -> Iterator[Tensor]:
    """Uniform noise: start from random symbols, and yield the canvas, (B, N), after each move down."""
    generators = [torch.Generator().manual_seed(sampler.seed) for _ in slots]  # one a clip: the batch has no effect

    def uniform() -> Tensor:
        rows = [torch.rand(int(n), generator=generator) for n, generator in zip(slots, generators, strict=True)]
        return preprocess.pad(rows)[0]

    x = (uniform() * n_symbols).long()
    for move in sampler.path():
        if move.end > move.start:
            x = draw(renoised(x, slots, n_symbols, move, sampler.progressive), uniform())
            continue
        log_x0 = predict(x, move.start).log_softmax(2)
        if sampler.steps < LEVELS:  # an unlikely symbol, once drawn, would be trusted by the few steps that are left
            log_x0 = log_one_hot(log_x0.argmax(2), n_symbols)
        x = draw(posterior(log_x0, x, move.start, move.end), uniform())
        yield x


def sample(model: Diffusion, audio: Condition, slots: Tensor, sampler: Sampler, watch: Watch) -> list[list[int]]:
    """Each clip's final canvas. `watch` is shown every canvas on the way."""
    everyone = torch.ones(len(slots), dtype=torch.bool)
    mask_symbol = len(model.vocab)
    signs = ["·", *model.vocab.symbols[1:], "_"]  # the filling and the mask, made visible

    def predict(x: Tensor, level: int) -> Tensor:
        x = x.to(audio.valid.device)
        t = torch.full([len(x)], level)
        logits = model(x, slots, t, audio, everyone)
        if sampler.guidance != 1:
            deaf = model(x, slots, t, audio, ~everyone)
            logits = deaf.lerp(logits, sampler.guidance)
        if audio.draft:
            return logits.cpu().lerp(audio.draft.log_p, sampler.trust)
        return logits.cpu()

    if audio.draft:
        start = audio.draft.log_p.argmax(2).masked_fill(is_doubtful(audio.draft), mask_symbol)
        canvases = unmask(predict, start, mask_symbol, sampler.steps)
    elif model.absorbing:
        inside = torch.arange(int(slots.max())) < slots[:, None]
        canvases = unmask(predict, torch.where(inside, mask_symbol, 0), mask_symbol, sampler.steps)
    else:
        canvases = denoise(predict, slots, len(model.vocab), sampler)
    for x in canvases:
        rows = [row[:n].tolist() for row, n in zip(x, slots, strict=True)]
        if watch:
            for row in rows:
                watch("".join(signs[i] for i in row))
    return rows


@torch.no_grad()
def transcribe(
    model: Diffusion, encoded: models.Frames, sampler: Sampler, watch: Watch, spare: int = SPARE
) -> list[str]:
    frames, lengths = encoded
    audio = model.condition(frames, lengths)
    if audio.draft:  # its last slot stays empty
        return [model.vocab.decode(row[:-1]) for row in sample(model, audio, audio.counts + 1, sampler, watch)]
    rows = sample(model, audio, audio.counts + spare, sampler, watch)
    texts = [model.vocab.decode(row) for row in rows]
    for i, row in enumerate(rows):
        filled_its_canvas = row[-1] != 0
        if filled_its_canvas and spare < lengths[i]:  # try a larger one, up to a slot a frame
            clip = frames[i : i + 1], lengths[i : i + 1]
            (texts[i],) = transcribe(model, clip, sampler, watch, 4 * spare)
    return texts


# ---- Validation


def score(sums: dict[str, Any]) -> dict[str, float]:
    scores = {"loss": sums["loss"] / max(1, sums["count"])}
    scores |= preprocess.error_rates(sums["references"], sums["outputs"])
    pairs = zip(sums["references"], sums["outputs"], strict=True)
    by_clip = [preprocess.error_rates([reference], [output]) for reference, output in pairs]
    for name in "wer", "cer":
        scores[f"{name}_std"] = float(np.std([rates[name] for rates in by_clip]))
    return scores


def validate(run: models.Run, model: Diffusion, ids: list[int], encode: Encode, cfg: Config) -> dict[str, float]:
    def measure(batch: preprocess.Batch) -> list[dict[str, Any]]:
        encoded = encode(batch)
        parts, count = diffusion_loss(model, batch, lambda _: encoded, cfg)
        outputs = transcribe(model, encoded, Sampler(cfg.sample_steps), watch=None)
        return [{"references": batch.texts, "outputs": outputs, "loss": float(sum(parts.values())), "count": count}]

    return run.validate(ids, measure, score)


# ---- The model


def build(run: models.Run, cfg: Config, ids: list[int]) -> Diffusion:
    """The model. Fills in the settings that depend on it."""
    texts = [run.data.text(i) for i in ids]
    vocab = preprocess.Vocab.build(texts, run.data.rules)
    if cfg.init:
        encoder, saved = models.pretrained_encoder(cfg.init, cfg.model, cfg.layers, [models.W2vBert, models.Whisper])
        encoder.requires_grad_(False)
    else:
        cfg.use_defaults({"model": "conformer-tiny"})
        encoder = models.fresh_encoder(cfg)
    cfg.use_defaults({"layers": "last"})

    stride = math.ceil(len(ids) / DENSITY_CLIPS)
    n_frames = encoder.n_frames(torch.tensor(run.data.lengths[ids[::stride]])).numpy()
    density = np.array([len(vocab.encode(text)) for text in texts[::stride]]) / n_frames
    if cfg.align and density.max() > 1:
        run.say(f"warning: too few frames to align the text in {(density > 1).mean():.1%} of clips; try --align false")
    options: dict[str, Any] = {
        **DENOISERS[cfg.denoiser],
        "noise": cfg.noise,
        "align": cfg.align,
        "average": models.chosen_layers(cfg.layers, len(encoder.blocks)),
        "slots_per_frame": float(np.percentile(density, 99)),
    }
    old_symbols = saved["spec"]["vocab"]["symbols"] if cfg.init and saved["spec"]["task"] == "ctc" else []
    head_fits = list(old_symbols) == list(vocab.symbols) and options["average"] == [len(encoder.blocks)]
    can_draft = cfg.align and cfg.noise == "absorbing"
    cfg.use_defaults({"draft": can_draft and head_fits})
    if cfg.draft and not can_draft:
        raise preprocess.InputError("--draft masks the CTC head's text; leave out --noise uniform and --align false")
    if cfg.draft:
        options["draft"] = True
    model = Diffusion(encoder, vocab, options)
    keeps_head = old_symbols and cfg.align and max(options["average"]) == len(encoder.blocks)
    if keeps_head:
        models.keep_head_rows(model.head, vocab, saved)
    if cfg.init:
        run.say_left_out(saved, taken=["head"] if keeps_head else [])
    if cfg.align and head_fits:  # the draft and the slots stay the CTC model's own
        model.head.requires_grad_(False)

    traits = {f"{size}-denoiser": size == cfg.denoiser for size in DENOISERS}
    traits |= {noise: noise == cfg.noise for noise in ("absorbing", "uniform")}
    models.fill_defaults(cfg, DEFAULTS, encoder, traits)
    cfg.only_with("--noise uniform", cfg.noise == "uniform", "cross_entropy")
    cfg.only_with("an --init that has no head", cfg.init and not encoder.has_frozen_bottom, "variants")
    is_cached = encoder.has_frozen_bottom or (cfg.init and cfg.variants)
    cfg.only_with("--init, and --variants above 0", is_cached, "cache_gb", "cache_precision")
    return model


def encoding(run: models.Run, model: Diffusion, cfg: Config, ids: list[int]) -> Encode:
    """How batches reach the denoiser: from a cache if the encoder is frozen, and augmented only in training."""

    def afresh(batch: preprocess.Batch) -> models.Frames:
        return model.encode(batch.audio, batch.lengths, cfg.augment if model.training else 0)

    def variant_of(model: Diffusion, audio: Tensor, lengths: Tensor, variant: int = 0) -> models.Frames:
        return model.encode(audio, lengths, cfg.augment if variant else 0)

    def cached(batch: preprocess.Batch) -> models.Frames:
        variant = int(torch.randint(cfg.variants, ()))
        return cache(batch, variant if model.training else 0)

    def above_base(batch: preprocess.Batch) -> models.Frames:
        return model.upper(*cache(batch), cfg.augment if model.training else 0)

    def lower(model: Diffusion, audio: Tensor, lengths: Tensor) -> models.Frames:
        return model.encoder.lower(audio, lengths)

    if model.encoder.has_frozen_bottom:  # only a head's base is cached, so the features of its CTC run are found again
        cache = models.frozen_features(run, model, lower, ids, only_heavy_part=True)
        return above_base
    if not cfg.init or not cfg.variants:
        return afresh
    cache = models.frozen_features(run, model, variant_of, ids, n_variants=cfg.variants)
    return cached


# ---- Training


def train(run: models.Run, cfg: Config) -> None:
    train_ids = run.data.split("train", "speech")
    of_each_blob = run.data.by_folder(run.validation_ids("speech")).values()
    val_ids = [i for ids in of_each_blob for i in ids[:: math.ceil(len(ids) / cfg.val_clips)]]
    model = build(run, cfg, train_ids)
    run.plan(train_ids, epochs=15, min_steps=1500)

    run.place(model)
    optimizer = models.build_optimizer(model, cfg)
    run.resume(optimizer)
    encode = encoding(run, model, cfg, train_ids + val_ids)
    schedule = models.Schedule(optimizer, cfg, run.history)
    objective = run.across_ranks(diffusion_loss, unused=not cfg.init and cfg.layers != "last")

    for step in run.steps():
        optimizer.zero_grad()
        for batch in run.batches(step):
            with run.autocast():
                parts, count = objective(batch, encode, cfg)
            run.backward(sum(parts.values()), count, **parts)
        run.average_gradients()
        grad_norm = clip_grad_norm_(model.parameters(), cfg.clip or math.inf)
        if run.may_step(grad_norm):
            optimizer.step()

        if run.due(step, cfg.val_every):
            scores = validate(run, model, val_ids, encode, cfg)
            run.report(scores, scores[cfg.best_by])
        run.end_step(grad_norm)
        schedule.step()
        if run.save_due:
            run.save()


def main(argv: list[str] | None = None) -> None:
    models.launch(train, Config, __doc__, argv)


if __name__ == "__main__":
    main()
