"""Train a captioner for music or other sound: MusCaps' two LSTMs, or a Transformer.

python train_caption.py                                     # the demo
python train_caption.py --data data/songs --out runs/songs
python train_caption.py --data data/songs --init runs/encoder --decoder attention --glove glove.6B.300d.txt

Shapes: B clips or captions, T frames, L words, D channels, H heads, V words in the vocabulary.
MusCaps is Manco et al. 2021, section III: https://arxiv.org/abs/2104.11984
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.nn.utils.parametrizations import weight_norm

from nanoaudio import models, preprocess
from nanoaudio.captions import caption_scores, glove

option = models.option
send = preprocess.send
Encode = Callable[[preprocess.Batch], models.Frames]  # a batch through the encoder, perhaps from a cache
State = list[Tensor]  # what a decoder carries from word to word; batch first, so that beams can be reordered

SPECIALS = ["<pad>", "<unk>", "<sos>", "<eos>"]
PAD, UNKNOWN, START, END = range(len(SPECIALS))
DECODERS = ["transformer", "attention", "early", "late"]
CALIBRATION_CLIPS = 500
# What the user leaves open. A row holds if all its words are among the run's traits, and later rows win.
DEFAULTS: dict[str, models.Defaults] = {
    "any": dict(optimizer="adamw", lr=3e-3, dropout=0.1),
    "learning over-20M": dict(lr=1e-4),
    "overfit": dict(dropout=0.0),
}


@dataclass
class Config(models.RunConfig):
    data: list[str] = option(("data/demo-music",), "a preprocessed folder; may be repeated", on_resume="free")
    best_by: str = option("rouge_l", "the validation figure that chooses best.pt", "rouge_l", "loss", on_resume="fixed")
    decoder: str = option("transformer", "the kind of decoder; all but the first are MusCaps' LSTMs", *DECODERS)
    width: int = option(128, "the decoder's width; MusCaps has 256", low=4)
    tagging: float = option(1.0, "the weight of a second loss, on naming a caption's words in any order")
    min_count: int = option(2, "words that occur less often than this become <unk>", low=1)
    glove: str = option(None, "a GloVe text file of word vectors to start from")
    freeze_words: bool = option(False, "keep the word vectors fixed", on_resume="fixed")
    freeze_encoder: bool = option(None, "keep the encoder fixed and cache its output (with --init)", on_resume="fixed")
    layers: str = option(None, "give the decoder statistics of these layers of --init, such as 1-6")
    frame_seconds: float = option(1.0, "with --layers: the stretch of audio that each mean is taken over", low=0.02)
    chunk_seconds: float = option(12.0, "encode long audio in chunks of at most this length", low=1)
    shift: float = option(0.1, "augmentation: the most seconds dropped from a clip's start")
    channel_mask: float = option(0.1, "SpecAugment: the share of channels to mask", high=1)
    beam: int = option(1, "the beam's width in validation; 1 is greedy", low=1)


# ---- Decoders: start(mean of the audio) gives a State, and a call takes word vectors (B, L, E)


class Decoded(NamedTuple):
    outputs: Tensor  # (B, L, D) from a decoder, and logits (B, L, V) from the Captioner
    attention: Tensor  # (B, T), of the last word
    state: State


class FusionLstm(nn.Module):
    """MusCaps' LSTM sees only the mean of the audio: beside each word (early), or between its two layers (late)."""

    def __init__(self, word_dim: int, dim: int, early: bool) -> None:
        super().__init__()
        self.early = early
        self.first = nn.LSTM(word_dim + dim if early else word_dim, dim, batch_first=True)
        self.second = nn.LSTM(dim if early else 2 * dim, dim, batch_first=True)

    def start(self, mean: Tensor) -> State:
        zeros = torch.zeros_like(mean)
        return [zeros, zeros, mean, mean, mean]

    def forward(self, words: Tensor, state: State, audio: Tensor, valid: Tensor) -> Decoded:
        *memories, mean = state
        h1, c1, h2, c2 = (memory[None].float().contiguous() for memory in memories)
        summary = mean[:, None].float().expand(-1, words.shape[1], -1)  # (B, L, D)
        with torch.autocast(words.device.type, enabled=False):  # many CPUs have no half-precision LSTM
            x = torch.cat([summary, words], 2) if self.early else words
            x, (h1, c1) = self.first(x, (h1, c1))
            x = x if self.early else torch.cat([x, summary], 2)
            x, (h2, c2) = self.second(x, (h2, c2))
        evenly = valid / valid.sum(1, keepdim=True)
        return Decoded(x, evenly, [h1[0], c1[0], h2[0], c2[0], mean])


class AttentionLstm(nn.Module):
    """MusCaps' attention captioner: one LSTM decides where to listen, and another what to say."""

    def __init__(self, word_dim: int, dim: int) -> None:
        super().__init__()
        self.first = nn.LSTMCell(word_dim + 2 * dim, dim)
        self.second = nn.LSTMCell(2 * dim, dim)
        self.key = nn.Linear(dim, dim)
        self.query = nn.Linear(dim, dim)
        self.energy = nn.Linear(dim, 1)

    def start(self, mean: Tensor) -> State:
        return [mean] * 5

    def forward(self, words: Tensor, state: State, audio: Tensor, valid: Tensor) -> Decoded:
        h1, c1, h2, c2, mean = state
        keys = self.key(audio)  # (B, T, D)
        outputs = []
        for word in words.unbind(1):
            h1, c1 = self.first(torch.cat([word, mean, h2], 1), (h1, c1))
            query = self.query(h1)[:, None]
            energies = self.energy((keys + query).tanh())[..., 0]  # (B, T)
            attention = energies.masked_fill(~valid, -math.inf).softmax(1)
            heard = (attention[:, None] @ audio)[:, 0]  # (B, D)
            h2, c2 = self.second(torch.cat([heard, h1], 1), (h2, c2))
            outputs.append(h2)
        return Decoded(torch.stack(outputs, 1), attention, [h1, c1, h2, c2, mean])


class Transformer(nn.Module):
    """Pre-norm layers that read the words so far, then listen. Those words are its State: captions need no cache."""

    N_LAYERS = 2
    LONGEST = 64  # words whose positions it tells apart

    def __init__(self, word_dim: int, dim: int) -> None:
        super().__init__()
        layers = range(self.N_LAYERS)
        self.heads = math.gcd(4, dim)
        self.project = nn.Linear(word_dim, dim)
        self.dropout = models.Dropout()
        self.reading = nn.ModuleList(models.SelfAttention(dim, self.heads) for _ in layers)
        self.listening = nn.ModuleList(nn.MultiheadAttention(dim, self.heads, batch_first=True) for _ in layers)
        self.mlps = nn.ModuleList(models.feed_forward(dim, 2 * dim, nn.GELU()) for _ in layers)
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(3 * self.N_LAYERS + 1))

    def start(self, mean: Tensor) -> State:
        return [mean[:, None]]

    def positions(self, x: Tensor) -> Tensor:
        """(1, L, D): cosines of rising frequency."""
        _, n_words, dim = x.shape
        places = torch.arange(n_words, device=x.device)[None] / self.LONGEST
        frequencies = self.LONGEST ** torch.linspace(0, 1, dim, device=x.device)
        return torch.cos(places[..., None] * math.pi * frequencies)

    def leaning(self, valid: Tensor) -> Tensor:
        """(B * H, 1, T): each head leans to its own stretch of the clip, so the order of events is plain at once."""
        places = (valid.cumsum(1) - 0.5) / valid.sum(1, keepdim=True) * self.heads  # (B, T), from 0 to H
        heads = torch.arange(self.heads, device=valid.device)
        offsets = places[:, None] - 0.5 - heads[:, None]  # (B, H, T)
        bias = (-2 * offsets.square()).masked_fill(~valid[:, None], -math.inf)
        return bias.flatten(0, 1)[:, None]

    def forward(self, words: Tensor, state: State, audio: Tensor, valid: Tensor) -> Decoded:
        so_far = torch.cat([*state, self.project(words)], 1)  # (B, L, D)
        n_words = so_far.shape[1]
        x = so_far + self.positions(so_far)
        causal = valid.new_ones(n_words, n_words).tril()
        leaning = self.leaning(valid).expand(-1, n_words, -1)
        norms = iter(self.norms)
        for read, listen, mlp in zip(self.reading, self.listening, self.mlps, strict=True):
            reading_norm, listening_norm, mlp_norm = islice(norms, 3)
            x = x + self.dropout(read(reading_norm(x), causal))
            heard, attention = listen(listening_norm(x), audio, audio, attn_mask=leaning)
            x = x + self.dropout(heard)
            x = x + self.dropout(mlp(mlp_norm(x)))
        (final_norm,) = norms
        new_words = x[:, -words.shape[1] :]
        return Decoded(final_norm(new_words), attention[:, -1], [so_far])


def build_decoder(kind: str, word_dim: int, dim: int) -> Any:
    if kind == "transformer":
        return Transformer(word_dim, dim)
    if kind == "attention":
        return AttentionLstm(word_dim, dim)
    return FusionLstm(word_dim, dim, early=kind == "early")


class Standardise(nn.Module):
    """Give each channel a mean of 0 and a deviation of 1 over a sample. A few are far larger than the rest."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("deviation", torch.ones(dim))

    @torch.no_grad()
    def calibrate(self, sample: Iterable[models.Frames]) -> None:
        frames = torch.cat([x[models.valid_mask(x, lengths)] for x, lengths in sample])
        self.mean.copy_(frames.mean(0))
        self.deviation.copy_(frames.std(0, correction=0) + 1e-4)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation


class Captioner(models.Network):
    task = "caption"
    FRAME_SECONDS = 0.125  # eight frames a second are plenty
    N_TIME_WAVES = 16
    WORDS_A_CAPTION = 20  # roughly

    def __init__(self, encoder: models.Encoder, words: list[str], options: dict[str, Any]) -> None:
        super().__init__(encoder, words=words, options=options)
        self.words = words
        self.options = options
        self.ids = {word: i for i, word in enumerate(words) if i >= len(SPECIALS)}
        frame_seconds = options.get("frame_seconds", self.FRAME_SECONDS)
        self.pool = max(1, round(frame_seconds * preprocess.SAMPLE_RATE / encoder.hop))
        self.taps = options.get("taps")
        audio_dim = 2 * len(self.taps) * encoder.dim if self.taps else encoder.dim
        dim, word_dim = options["width"], options["word_dim"]

        self.standardise: Any = Standardise(audio_dim) if self.taps else nn.Identity()
        self.project = nn.Sequential(nn.Linear(audio_dim, dim), nn.LayerNorm(dim), nn.ReLU())
        self.when = nn.Linear(self.N_TIME_WAVES, dim)
        self.tag = nn.Linear(dim, len(words))
        odds_against_a_word = max(1, len(words) / self.WORDS_A_CAPTION)
        nn.init.constant_(self.tag.bias, -math.log(odds_against_a_word))
        self.embed = nn.Embedding(len(words), word_dim)
        self.dropout = models.Dropout()
        self.decoder = build_decoder(options["decoder"], word_dim, dim)
        self.out = weight_norm(nn.Linear(dim, len(words)))

    @classmethod
    def from_spec(cls, encoder: Any, spec: models.Spec) -> Self:
        return cls(encoder, spec["words"], spec["options"])

    def summarise(self, frames: Tensor) -> Tensor:
        """One chunk's frames (T, D) as fewer: the means of short stretches and, of tapped layers, the deviations."""
        if not self.taps:
            return F.avg_pool1d(frames.T, self.pool, ceil_mode=True).T
        stretches = frames.float().tensor_split(math.ceil(len(frames) / self.pool))
        means = torch.stack([stretch.mean(0) for stretch in stretches])
        variances = torch.stack([stretch.var(0, correction=0) for stretch in stretches])
        return torch.cat([means, (variances + 1e-8).sqrt()], 1)

    def encode(self, audio: Tensor, lengths: Tensor, channel_mask: float = 0) -> models.Frames:
        """Encode each clip in equal chunks, none dropped, and join their frames."""
        chunk_samples = self.options["chunk_seconds"] * preprocess.SAMPLE_RATE
        n_chunks = (lengths / chunk_samples).ceil().long().tolist()
        chunks: list[Tensor] = []
        for clip, length, n in zip(audio, lengths, n_chunks, strict=True):
            chunks += clip[:length].tensor_split(n)

        x, lengths = self.encoder.lower(*preprocess.pad(chunks, audio.device))
        if channel_mask:  # hidden channels take the clip's level, so that its loudness stays
            level = models.masked_mean(x, models.valid_mask(x, lengths)).mean(2, keepdim=True)
            around_level, _ = self.encoder.mask(x - level, lengths, time_share=0, channel_share=channel_mask)
            x = level + around_level
        states, lengths = self.encoder.upper(x, lengths)
        x = torch.cat([states[layer] for layer in self.taps], 2) if self.taps else states[-1]

        pooled = (self.summarise(frames[:length]) for frames, length in zip(x, lengths, strict=True))
        clips = [torch.cat(list(islice(pooled, n))) for n in n_chunks]
        return preprocess.pad(clips, audio.device)

    def listen(self, frames: Tensor, lengths: Tensor) -> tuple[State, Tensor, Tensor]:
        """The decoder's first State, its audio and their mask. Each frame is told how far into the clip it lies."""
        valid = models.valid_mask(frames, lengths)
        audio = self.project(self.dropout(self.standardise(frames)))  # (B, T, D)
        mean = models.masked_mean(audio, valid)[:, 0]
        share = (torch.arange(frames.shape[1]) + 0.5) / lengths[:, None]
        harmonics = torch.arange(1, self.N_TIME_WAVES + 1)
        waves = send(torch.cos(share[..., None] * math.pi * harmonics / 2), frames.device)
        return self.decoder.start(mean), audio + self.when(waves), valid

    def forward(self, tokens: Tensor, state: State, audio: Tensor, valid: Tensor) -> Decoded:
        """Logits of the word after each token."""
        words = self.dropout(self.embed(tokens))
        outputs, attention, state = self.decoder(words, state, audio, valid)
        return Decoded(self.out(self.dropout(outputs)).float(), attention, state)


# ---- The loss


def split(text: str) -> list[str]:
    """Words; in a script with no spaces, characters."""
    return preprocess.space_out(text).split()


def tokens_of(model: Captioner, caption: str) -> Tensor:
    ids = [model.ids.get(word, UNKNOWN) for word in split(caption)]
    return torch.tensor([START, *ids, END])


def caption_loss(
    model: Captioner, encoded: models.Frames, captions: list[list[str]], tagging: float = 0
) -> tuple[dict[str, Tensor], int]:
    """The parts of the loss, summed over every word of every caption of each clip, and the number of those words."""
    frames, lengths = encoded
    rows = [tokens_of(model, caption) for of_clip in captions for caption in of_clip]
    tokens, sizes = preprocess.pad(rows, frames.device)  # (B, L)
    owners = torch.tensor([clip for clip, of_clip in enumerate(captions) for _ in of_clip])
    owners = send(owners, frames.device)

    state, audio, valid = model.listen(frames, lengths)
    state = [part[owners] for part in state]
    logits, _, _ = model(tokens[:, :-1], state, audio[owners], valid[owners])
    following = tokens[:, 1:]
    loss = F.cross_entropy(logits.flatten(0, 1), following.flatten(), ignore_index=PAD, reduction="sum")
    parts = {"loss_words": loss}

    if tagging:  # which words does the caption hold? This teaches the encoder long before the decoder asks
        by_frame = model.tag(audio).float().masked_fill(~valid[..., None], -math.inf)  # (clips, T, V)
        evidence = by_frame.logsumexp(1) - valid.sum(1, keepdim=True).log()
        present = evidence.new_zeros(len(tokens), len(model.words)).scatter(1, tokens, 1)
        parts["loss_tagging"] = tagging * F.binary_cross_entropy_with_logits(evidence[owners], present, reduction="sum")
    return parts, int((sizes - 1).sum())


# ---- Decoding


def forbid(log_p: Tensor, tokens: Tensor, done: Tensor, no_repeat: int) -> None:
    """Rule out, in place, the next words (B, V) that may not follow `tokens`."""
    log_p[:, [PAD, UNKNOWN, START]] = -math.inf
    if tokens.shape[1] == 1:  # a caption has at least one word
        log_p[:, END] = -math.inf
    if tokens.shape[1] >= no_repeat:
        ngrams = tokens.unfold(1, no_repeat, 1)
        latest = tokens[:, None, 1 - no_repeat :]
        would_repeat = (ngrams[..., :-1] == latest).all(2)
        log_p.scatter_(1, torch.where(would_repeat, ngrams[..., -1], PAD), -math.inf)
    log_p[done] = -math.inf
    log_p[done, PAD] = 0  # a finished caption only pads


@torch.no_grad()
def describe(
    model: Captioner, encoded: models.Frames, beam: int = 1, length_penalty: float = 1.0
) -> list[tuple[list[str], Tensor]]:
    """Batched beam search: each clip's words, and their attention (L, T). A beam of 1 is greedy.

    Captions rank by log-probability over length ** `length_penalty`.
    """
    frames, lengths = encoded
    n_clips, n_words, device = len(frames), len(model.words), frames.device
    state, audio, valid = model.listen(frames, lengths)
    state = [part.repeat_interleave(beam, 0) for part in state]  # from here on, B is clips * beam
    audio = audio.repeat_interleave(beam, 0)
    valid = valid.repeat_interleave(beam, 0)
    first_rows = beam * torch.arange(n_clips, device=device)

    tokens = torch.full((len(audio), 1), START, device=device)
    looks = audio.new_zeros(len(audio), 0, audio.shape[1])  # (B, L, T)
    totals = torch.full([len(audio)], -math.inf, device=device)
    totals[first_rows] = 0  # each clip starts with one caption
    sizes = torch.zeros_like(totals)
    done = torch.zeros_like(totals, dtype=torch.bool)
    for _ in range(model.options["max_words"]):
        logits, attention, state = model(tokens[:, -1:], state, audio, valid)
        log_p = logits[:, 0].log_softmax(1)
        forbid(log_p, tokens, done, model.options["no_repeat"])
        candidates = totals[:, None] + log_p  # (B, V)
        sizes = torch.where(done, sizes, sizes + 1)
        merits = candidates / sizes[:, None] ** length_penalty
        best = merits.view(n_clips, -1).topk(beam).indices  # (clips, beam), among beam * V
        parents = (first_rows[:, None] + best // n_words).flatten()
        word = best.flatten() % n_words

        totals = candidates[parents, word]
        sizes = sizes[parents]
        done = done[parents] | (word == END)
        tokens = torch.cat([tokens[parents], word[:, None]], 1)
        state = [part[parents] for part in state]
        looks = torch.cat([looks, attention[:, None]], 1)[parents]
        if (done | totals.isinf()).all():
            break

    results = []
    for row, n_frames in zip(first_rows.tolist(), lengths, strict=True):
        words = [model.words[i] for i in tokens[row].tolist() if i >= len(SPECIALS)]
        results.append((words, looks[row, : len(words), :n_frames].float().cpu()))
    return results


# ---- Validation


def score(captions: list[list[str]], references: list[list[str]]) -> dict[str, Any]:
    """The usual scores. Variety, and CIDEr on the wrong clips, expose a model that does not listen."""
    texts = [" ".join(words) for words in captions]
    wanted = [[" ".join(split(text)) for text in of_clip] for of_clip in references]
    half = len(wanted) // 2
    of_other_clips = wanted[half:] + wanted[:half]
    scores = caption_scores.score(texts, wanted)
    scores["exact"] = sum(text in of_clip for text, of_clip in zip(texts, wanted, strict=True)) / len(texts)
    scores["distinct"] = len(set(texts)) / len(texts)
    scores["cider_other_clips"] = caption_scores.score(texts, of_other_clips)["cider"]
    return scores


def validate(run: models.Run, model: Captioner, ids: list[int], encode: Encode, beam: int) -> dict[str, Any]:
    def measure(batch: preprocess.Batch) -> list[dict[str, Any]]:
        encoded = encode(batch)
        wanted = [run.data.texts[i] for i in batch.ids]
        parts, n_words = caption_loss(model, encoded, wanted)
        outputs = [" ".join(words) for words, _ in describe(model, encoded, beam)]
        texts = {"references": batch.texts, "wanted": wanted, "outputs": outputs}
        return [texts | {"loss": float(parts["loss_words"]), "count": n_words}]

    def score_all(sums: dict[str, Any]) -> dict[str, Any]:
        return {"loss": sums["loss"] / sums["count"]} | score(list(map(str.split, sums["outputs"])), sums["wanted"])

    return run.validate(ids, measure, score_all)


# ---- The model


def shortest_unrepeated(captions: list[list[str]]) -> int:
    """The length, from 3 to 20, of the shortest n-grams that hardly any caption repeats."""

    def repeats(words: list[str], n: int) -> bool:
        ngrams = [tuple(words[i : i + n]) for i in range(len(words) - n + 1)]
        return len(set(ngrams)) < len(ngrams)

    for n in range(3, 20):
        if sum(repeats(words, n) for words in captions) <= len(captions) / 1000:
            return n
    return 20


@torch.no_grad()
def start_from_vectors(model: Captioner, vectors: dict[str, Tensor]) -> None:
    """The words with no vector stay random, at the same scale."""
    known = torch.stack(list(vectors.values()))
    model.embed.weight *= known.std()
    model.embed.weight[[model.words.index(word) for word in vectors]] = known


def build(run: models.Run, cfg: Config, ids: list[int]) -> Captioner:
    """The model. Fills in the settings that depend on it."""
    captions = [split(text) for i in ids for text in run.data.texts[i]]
    counts = Counter(word for words in captions for word in words if word not in SPECIALS)
    common = sorted(word for word, count in counts.items() if count >= cfg.min_count)
    if not common:
        raise preprocess.InputError(f"--data: no word occurs {cfg.min_count} times; lower --min-count")
    words = SPECIALS + common
    vectors = glove.read_glove(cfg.glove, words) if cfg.glove else {}

    if cfg.init:
        cfg.use_defaults({"freeze_encoder": True})
        encoder, saved = models.pretrained_encoder(cfg.init, cfg.model, cfg.layers)
        run.say_left_out(saved)
    elif cfg.layers:
        raise preprocess.InputError("--layers chooses among the layers of a pretrained encoder; give --init too")
    else:
        cfg.use_defaults({"model": "musicnn-tiny", "freeze_encoder": False})
        encoder = models.fresh_encoder(cfg)
    encoder.requires_grad_(not cfg.freeze_encoder)

    options: dict[str, Any] = {
        "decoder": cfg.decoder,
        "width": cfg.width,
        "chunk_seconds": cfg.chunk_seconds,
        "rules": run.data.rules,
        "word_dim": max(map(len, vectors.values()), default=cfg.width),
        "max_words": max(map(len, captions)) + 5,
        "no_repeat": shortest_unrepeated(captions),
    }
    if cfg.layers:
        options |= {"taps": saved["taps"], "frame_seconds": cfg.frame_seconds}
    model = Captioner(encoder, words, options)
    if vectors:
        run.say(f"{cfg.glove}: vectors for {len(vectors)} of {len(common)} words; the others start at random")
        start_from_vectors(model, vectors)
    model.embed.requires_grad_(not cfg.freeze_words)

    models.fill_defaults(cfg, DEFAULTS, encoder, {"frozen": cfg.freeze_encoder, "learning": not cfg.freeze_encoder})
    cfg.only_with("--layers", cfg.layers, "frame_seconds")
    cfg.only_with("--freeze-encoder false", not cfg.freeze_encoder, "shift", "channel_mask")
    cfg.only_with("--freeze-encoder", cfg.freeze_encoder, "cache_gb", "cache_precision")
    return model


def encoding(run: models.Run, model: Captioner, cfg: Config, ids: list[int]) -> Encode:
    """How batches reach the decoder. Gain, tempo, pitch and crops could each make a caption false, so none changes."""

    def afresh(batch: preprocess.Batch) -> models.Frames:
        if cfg.overfit or not model.training:
            return model.encode(batch.audio, batch.lengths)
        largest_shift = min(cfg.shift * preprocess.SAMPLE_RATE, int(batch.lengths.min()) / 20)
        shift = int(torch.rand(()) * largest_shift)
        return model.encode(batch.audio[:, shift:], batch.lengths - shift, cfg.channel_mask)

    if cfg.freeze_encoder:
        unseen = f"chunks of {cfg.chunk_seconds} s, stretches of {model.pool} frames"
        return models.frozen_features(run, model, Captioner.encode, ids, settings=unseen)
    return afresh


# ---- Training


def train(run: models.Run, cfg: Config) -> None:
    train_ids = run.data.split("train", "captions")
    val_ids = run.validation_ids("captions")
    model = build(run, cfg, train_ids)
    run.plan(train_ids, epochs=20, min_steps=1500)

    def batch_loss(model: Captioner, batch: preprocess.Batch) -> tuple[dict[str, Tensor], int]:
        captions = [run.data.texts[i] for i in batch.ids]
        return caption_loss(model, encode(batch), captions, cfg.tagging)

    run.place(model)
    optimizer = models.build_optimizer(model, cfg)
    run.resume(optimizer)
    encode = encoding(run, model, cfg, train_ids + val_ids)
    if model.taps and run.first_step == 0:
        sample = train_ids[:: math.ceil(len(train_ids) / CALIBRATION_CLIPS)]
        model.standardise.calibrate(encode(run.data.batch([i], run.device)) for i in sample)
    schedule = models.Schedule(optimizer, cfg, run.history)
    objective = run.across_ranks(batch_loss, unused=not cfg.tagging)

    for step in run.steps():
        optimizer.zero_grad()
        for batch in run.batches(step):
            with run.autocast():
                parts, n_words = objective(batch)
            run.backward(sum(parts.values()), n_words, **parts)
        run.average_gradients()
        grad_norm = clip_grad_norm_(model.parameters(), cfg.clip or math.inf)
        if run.may_step(grad_norm):
            optimizer.step()

        if run.due(step, cfg.val_every):
            scores = validate(run, model, val_ids, encode, cfg.beam)
            # Not CIDEr, which rewards rare wording, and can peak before the truth does.
            run.report(scores, scores["loss"] if cfg.best_by == "loss" else -scores["rouge_l"])
        run.end_step(grad_norm)
        schedule.step()
        if run.save_due:
            run.save()


def main(argv: list[str] | None = None) -> None:
    models.launch(train, Config, __doc__, argv)


if __name__ == "__main__":
    main()
