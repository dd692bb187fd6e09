"""Train a captioner for music or other sound: MusCaps' two LSTMs, or a Transformer.

python train_caption.py                                     # the demo
python train_caption.py --data data/songs --out runs/songs
python train_caption.py --data data/songs --init runs/encoder --decoder attention --glove glove.6B.300d.txt
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from nanoaudio.models import option
from nanoaudio.preprocess import send
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from nanoaudio import caption_scores, models, preprocess

PAD, UNKNOWN, START, END = range(4)
SPECIALS = ["<pad>", "<unk>", "<sos>", "<eos>"]
State = list[Tensor]  # what a decoder carries from word to word; batch first, so that beams can be reordered


@dataclass
class Config(models.RunConfig):
    data: str = option("data/demo-music", "a folder of captions written by preprocess.py")
    decoder: str = option(
        "transformer", "early and late are the LSTM's fusions", "transformer", "attention", "early", "late"
    )
    width: int = option(128, "of the decoder; MusCaps has 256", low=4)
    tagging: float = option(1.0, "the weight of a second loss, on naming a caption's words in any order")
    min_count: int = option(2, "rarer training words become <unk>", low=1)
    glove: str = option(None, "a GloVe text file of word vectors to start from")
    freeze_words: bool = option(False, "keep the word vectors fixed")
    freeze_encoder: bool = option(None, "keep the encoder fixed and cache its output (with --init)")
    chunk_seconds: float = option(12.0, "longer audio is encoded in chunks of at most this", low=1)
    shift: float = option(0.1, "augmentation: the most seconds dropped from a clip's start")
    channel_mask: float = option(0.1, "augmentation: the share of channels hidden", high=1)
    cache_gb: float = option(4.0, "each rank's memory for a frozen encoder's output")
    beam: int = option(1, "the beam's width in validation; 1 is greedy", low=1)


# ---- Decoders: start(audio, valid) gives a State; a call takes words (B, L, E) and gives outputs, attention and State


class FusionLstm(nn.Module):
    """MusCaps' LSTM sees only the mean of the audio: beside each word (early), or between its two layers (late)."""

    def __init__(self, word_dim: int, dim: int, early: bool) -> None:
        super().__init__()
        self.early = early
        self.first = nn.LSTM(word_dim + dim * early, dim, batch_first=True)
        self.second = nn.LSTM(dim + dim * (not early), dim, batch_first=True)

    def start(self, mean: Tensor) -> State:
        return [torch.zeros_like(mean), torch.zeros_like(mean), mean, mean, mean]

    def forward(self, words: Tensor, state: State, audio: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, State]:
        h1, c1, h2, c2 = (part[None].float().contiguous() for part in state[:4])
        mean = state[4][:, None].float().expand(-1, words.shape[1], -1)
        with torch.autocast(words.device.type, enabled=False):  # many CPUs have no half-precision LSTM
            x, (h1, c1) = self.first(torch.cat([mean, words], 2) if self.early else words, (h1, c1))
            x, (h2, c2) = self.second(x if self.early else torch.cat([x, mean], 2), (h2, c2))
        return x, valid / valid.sum(1, keepdim=True), [h1[0], c1[0], h2[0], c2[0], state[4]]


class AttentionLstm(nn.Module):
    """MusCaps' attention captioner: one LSTM decides where to listen, and another what to say."""

    def __init__(self, word_dim: int, dim: int) -> None:
        super().__init__()
        self.first, self.second = nn.LSTMCell(word_dim + 2 * dim, dim), nn.LSTMCell(2 * dim, dim)
        self.key, self.query, self.energy = nn.Linear(dim, dim), nn.Linear(dim, dim), nn.Linear(dim, 1)

    def start(self, mean: Tensor) -> State:
        return [mean] * 5

    def forward(self, words: Tensor, state: State, audio: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, State]:
        (h1, c1, h2, c2, mean), keys, outputs = state, self.key(audio), []
        for word in words.unbind(1):
            h1, c1 = self.first(torch.cat([word, mean, h2], 1), (h1, c1))
            energies = self.energy((keys + self.query(h1)[:, None]).tanh())[..., 0]
            weights = energies.masked_fill(~valid, -math.inf).softmax(1)
            h2, c2 = self.second(torch.cat([(weights[:, None] @ audio)[:, 0], h1], 1), (h2, c2))
            outputs.append(h2)
        return torch.stack(outputs, 1), weights, [h1, c1, h2, c2, mean]


class Transformer(nn.Module):
    """Two pre-norm layers. Its State is the words so far: captions are too short to need a cache.

    Each head leans to its own stretch of the clip, so the order of events is plain from the first step.
    """

    def __init__(self, word_dim: int, dim: int) -> None:
        super().__init__()
        self.project, self.dropout = nn.Linear(word_dim, dim), models.Dropout()
        self.heads = heads = math.gcd(4, dim)
        self.reading = nn.ModuleList(models.SelfAttention(dim, heads) for _ in range(2))
        self.listening = nn.ModuleList(nn.MultiheadAttention(dim, heads, batch_first=True) for _ in range(2))
        self.mlps = nn.ModuleList(models.feed_forward(dim, 2 * dim, nn.GELU()) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(7))

    def start(self, mean: Tensor) -> State:
        return [mean[:, None]]

    def forward(self, words: Tensor, state: State, audio: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, State]:
        so_far = torch.cat([state[0], self.project(words)], 1)
        n = so_far.shape[1]
        x = so_far + waves(torch.arange(n, device=audio.device)[None] / 64, so_far.shape[2])
        causal = valid.new_ones(n, n).tril()
        places = (valid.cumsum(1) - 0.5) / valid.sum(1, keepdim=True) * self.heads  # (B, T), from 0 to heads
        leaning = -2 * (places[:, None] - 0.5 - torch.arange(self.heads, device=x.device)[:, None]).square()
        leaning = leaning.masked_fill(~valid[:, None], -math.inf).flatten(0, 1)[:, None].expand(-1, n, -1)
        for i in range(2):
            x = x + self.dropout(self.reading[i](self.norms[3 * i](x), causal))
            heard, weights = self.listening[i](self.norms[3 * i + 1](x), audio, audio, attn_mask=leaning)
            x = x + self.dropout(heard)
            x = x + self.dropout(self.mlps[i](self.norms[3 * i + 2](x)))
        return self.norms[6](x[:, -words.shape[1] :]), weights[:, -1], [so_far]


def waves(positions: Tensor, dim: int) -> Tensor:
    """Encode positions of about 0 to 1 as cosines of rising frequency."""
    return torch.cos(positions[..., None] * math.pi * 64 ** torch.linspace(0, 1, dim, device=positions.device))


class Captioner(nn.Module):
    def __init__(self, encoder: models.Encoder, words: list[str], options: dict[str, Any]) -> None:
        super().__init__()
        self.encoder, self.words, self.options = encoder, words, options
        self.spec = {"task": "caption", "encoder": encoder.config, "words": words, "options": options}
        self.ids = {word: i for i, word in enumerate(words) if i >= len(SPECIALS)}
        dim, word_dim, kind = options["width"], options["word_dim"], options["decoder"]
        self.pool = max(1, round(0.125 * preprocess.SAMPLE_RATE / encoder.hop))  # eight frames a second are plenty
        self.project = nn.Sequential(nn.Linear(encoder.dim, dim), nn.LayerNorm(dim), nn.ReLU())
        self.when, self.tag = nn.Linear(16, dim), nn.Linear(dim, len(words))
        nn.init.constant_(self.tag.bias, -math.log(max(1, len(words) / 20)))  # most words are absent
        self.embed, self.dropout = nn.Embedding(len(words), word_dim), models.Dropout()
        attending = {"attention": AttentionLstm, "transformer": Transformer}
        self.decoder: Any = (
            attending[kind](word_dim, dim) if kind in attending else FusionLstm(word_dim, dim, kind == "early")
        )
        self.out = weight_norm(nn.Linear(dim, len(words)))

    def encode(self, audio: Tensor, lengths: Tensor, channel_mask: float = 0) -> models.Frames:
        """Encode each clip in equal chunks, none dropped, and join their frames."""
        n_chunks = (lengths / (self.options["chunk_seconds"] * preprocess.SAMPLE_RATE)).ceil().long().tolist()
        chunks = [part for x, n, k in zip(audio, lengths, n_chunks, strict=True) for part in x[:n].tensor_split(k)]
        x, lengths = self.encoder.lower(*preprocess.pad(chunks, audio.device))
        if channel_mask:
            level = models.masked_mean(x, models.valid_mask(x, lengths)).mean(2, keepdim=True)  # keeps the loudness
            x = level + models.augment(self.encoder, x - level, lengths, 0, channel_mask)[0]
        states, lengths = self.encoder.upper(x, lengths)
        rows = (F.avg_pool1d(x[:n].T, self.pool, ceil_mode=True).T for x, n in zip(states[-1], lengths, strict=True))
        return preprocess.pad([torch.cat([next(rows) for _ in range(k)]) for k in n_chunks], audio.device)

    def listen(self, frames: Tensor, lengths: Tensor) -> tuple[State, Tensor, Tensor]:
        """The decoder's first State, its audio and their mask. Each frame is told how far into the clip it lies."""
        valid, audio = models.valid_mask(frames, lengths), self.project(self.dropout(frames))
        mean = models.masked_mean(audio, valid)[:, 0]
        share = (torch.arange(frames.shape[1]) + 0.5) / lengths[:, None]
        when = send(torch.cos(share[..., None] * math.pi * torch.arange(1, 17) / 2), frames.device)
        return self.decoder.start(mean), audio + self.when(when), valid

    def forward(self, tokens: Tensor, state: State, audio: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, State]:
        """Logits of the word after each token, the last token's attention over the audio, and the new State."""
        outputs, weights, state = self.decoder(self.dropout(self.embed(tokens)), state, audio, valid)
        return self.out(self.dropout(outputs)).float(), weights, state


def caption_loss(
    model: Captioner, frames: models.Frames, captions: list[list[str]], tagging: float = 0
) -> tuple[Tensor, int]:
    """Cross-entropy summed over every word of every caption of each clip, and the number of those words."""
    owners = send(torch.tensor([i for i, texts in enumerate(captions) for _ in texts]), frames[0].device)
    rows = [[START, *(model.ids.get(w, UNKNOWN) for w in split(text)), END] for texts in captions for text in texts]
    tokens, sizes = preprocess.pad([torch.tensor(row) for row in rows], frames[0].device)
    state, audio, valid = model.listen(*frames)
    logits = model(tokens[:, :-1], [part[owners] for part in state], audio[owners], valid[owners])[0]
    loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=PAD, reduction="sum")
    if tagging:  # which words does the caption hold? This teaches the encoder long before the decoder asks
        evidence = model.tag(audio).float().masked_fill(~valid[..., None], -math.inf)
        evidence = evidence.logsumexp(1) - valid.sum(1, True).log()
        present = evidence.new_zeros(len(tokens), len(model.words)).scatter(1, tokens, 1)
        loss = loss + tagging * F.binary_cross_entropy_with_logits(evidence[owners], present, reduction="sum")
    return loss, int((sizes - 1).sum())


def split(text: str) -> list[str]:
    """Words; in a script with no spaces, characters."""
    return preprocess.UNSPACED.sub(r" \g<0> ", text).split()


@torch.no_grad()
def describe(
    model: Captioner, encoded: models.Frames, beam: int = 1, length_penalty: float = 1.0
) -> list[tuple[list[str], Tensor]]:
    """Batched beam search: each clip's words, and their attention (words, frames). A beam of 1 is greedy.

    Captions rank by log-probability over length ** `length_penalty`. None repeats an n-gram of a length that the
    training captions hardly ever repeat.
    """
    frames, lengths = encoded
    n_clips, n_words, device, n = len(frames), len(model.words), frames.device, model.options["no_repeat"]
    state, audio, valid = model.listen(frames, lengths)
    *state, audio, valid = (part.repeat_interleave(beam, 0) for part in (*state, audio, valid))
    tokens = torch.full((n_clips * beam, 1), START, device=device)
    looks = audio.new_zeros(len(audio), 0, audio.shape[1])
    totals = F.pad(torch.zeros(n_clips, 1, device=device), (0, beam - 1), value=-math.inf).flatten()
    sizes, done = torch.zeros_like(totals), torch.zeros_like(totals, dtype=torch.bool)
    for step in range(model.options["max_words"]):
        logits, weights, state = model(tokens[:, -1:], state, audio, valid)
        log_p = logits[:, 0].log_softmax(1)
        log_p[:, : END + (step == 0)] = -math.inf  # no special token, and at least one word
        if tokens.shape[1] >= n:
            grams = tokens.unfold(1, n, 1)
            repeats = (grams[..., :-1] == tokens[:, None, 1 - n :]).all(2)
            log_p.scatter_(1, grams[..., -1] * repeats, -math.inf)
        log_p[done] = F.pad(log_p.new_zeros(1), (0, n_words - 1), value=-math.inf)  # a finished caption only pads
        candidates, sizes = totals[:, None] + log_p, sizes + ~done
        best = (candidates / sizes[:, None] ** length_penalty).view(n_clips, -1).topk(beam).indices
        parents = (best // n_words + beam * torch.arange(n_clips, device=device)[:, None]).flatten()
        word = best.flatten() % n_words
        totals, sizes, done = candidates[parents, word], sizes[parents], done[parents] | (word == END)
        tokens, state = torch.cat([tokens[parents], word[:, None]], 1), [part[parents] for part in state]
        looks = torch.cat([looks, weights[:, None]], 1)[parents]
        if (done | totals.isinf()).all():
            break
    captions = [[model.words[i] for i in row if i > END] for row in tokens[::beam].tolist()]
    return [(words, looks[i * beam, : len(words), : lengths[i]].float().cpu()) for i, words in enumerate(captions)]


def score(captions: list[list[str]], references: list[list[str]]) -> dict[str, Any]:
    """The usual scores, and two that expose a model that does not listen: variety, and CIDEr on the wrong clips."""
    texts, wanted = [" ".join(words) for words in captions], [[" ".join(split(r)) for r in rs] for rs in references]
    wrong = caption_scores.score(texts, wanted[len(wanted) // 2 :] + wanted[: len(wanted) // 2])["cider"]
    return caption_scores.score(texts, wanted) | {"distinct": len(set(texts)) / len(texts), "cider_other_clips": wrong}


def validate(
    run: models.Run, model: Captioner, ids: list[int], encode: Callable[..., Any], beam: int
) -> dict[str, Any]:
    def measure(batch: preprocess.Batch) -> list[Any]:
        frames, references = encode(batch), [run.data.texts[i] for i in batch.ids]
        loss, count = caption_loss(model, frames, references)
        return [([words for words, _ in describe(model, frames, beam)], references, float(loss), count)]

    captions, references, losses, counts = zip(*run.evaluate(ids, measure), strict=True)
    said, wanted = list(chain(*captions)), list(chain(*references))
    run.show([texts[0] for texts in wanted], [" ".join(words) for words in said])
    return {"loss": sum(losses) / sum(counts)} | score(said, wanted)


def read_glove(path: str, words: list[str]) -> dict[str, Tensor]:
    vectors, wanted, size = {}, set(words), 0
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            word, _, rest = line.strip().partition(" ")
            try:
                if word in wanted and " " in rest and not rest.startswith((". ", "name@")):  # some keys hold spaces
                    vectors[word] = torch.tensor([float(x) for x in rest.split()])
                    if len(vectors[word]) != (size := size or len(vectors[word])):
                        raise ValueError
            except ValueError:
                raise preprocess.InputError(f"{path}:{number}: not a word and its vector; give GloVe text") from None
    if not vectors:
        raise preprocess.InputError(f"{path}: it has none of the captions' words; check its language and format")
    return vectors


def build(run: models.Run, cfg: Config, ids: list[int]) -> Captioner:
    captions = [split(text) for i in ids for text in run.data.texts[i]]
    counts = Counter(word for words in captions for word in words)
    words = SPECIALS + sorted(word for word, count in counts.items() if count >= cfg.min_count and word not in SPECIALS)
    if words == SPECIALS:
        raise preprocess.InputError(f"{cfg.data}: no word occurs {cfg.min_count} times; lower --min-count")

    def repeating(n: int) -> int:
        return sum(len({tuple(c[i : i + n]) for i in range(len(c) - n + 1)}) < len(c) - n + 1 for c in captions)

    cfg.fill(model=None if cfg.init else "musicnn-tiny", freeze_encoder=bool(cfg.init))
    encoder = models.pretrained_encoder(cfg.init, cfg.model)[0] if cfg.init else models.build_encoder(cfg.model)
    encoder.requires_grad_(not cfg.freeze_encoder)
    vectors = read_glove(cfg.glove, words) if cfg.glove else {}
    options = {
        "decoder": cfg.decoder, "width": cfg.width, "chunk_seconds": cfg.chunk_seconds, "rules": run.data.rules,
        "word_dim": max(map(len, vectors.values()), default=cfg.width), "max_words": max(map(len, captions)) + 5,
        "no_repeat": next((n for n in range(3, 20) if repeating(n) <= len(captions) / 1000), 20),
    }  # fmt: skip
    model = Captioner(encoder, words, options)
    if vectors:
        run.say(f"{cfg.glove}: vectors for {len(vectors)} of {len(model.ids)} words; the others start at random")
        model.embed.weight.data *= torch.stack(list(vectors.values())).std()
        model.embed.weight.data[[words.index(word) for word in vectors]] = torch.stack(list(vectors.values()))
    model.embed.requires_grad_(not cfg.freeze_words)
    return model


def train(run: models.Run, cfg: Config) -> None:
    train_ids, val_ids = run.data.split("train", "captions"), run.validation_ids("captions")
    model = build(run, cfg, train_ids)
    large = sum(p.numel() for p in model.encoder.parameters() if p.requires_grad) > 2e7
    cfg.fill(lr=cfg.rate(1e-4 if large else 3e-3), dropout=0.0 if cfg.overfit else 0.1)
    run.plan(train_ids, epochs=20, min_steps=1500)
    cache = models.FrozenCache(model, model.encode, cfg.cache_gb)

    def encode(batch: preprocess.Batch) -> models.Frames:
        """Gain, tempo, pitch and crops could each make a caption false, so none of them is changed."""
        if cfg.freeze_encoder:
            return cache(batch)
        if cfg.overfit or not model.training:
            return model.encode(batch.audio, batch.lengths)
        shift = int(torch.rand(()) * min(cfg.shift * preprocess.SAMPLE_RATE, int(batch.lengths.min()) / 20))
        return model.encode(batch.audio[:, shift:], batch.lengths - shift, cfg.channel_mask)

    def batch_loss(model: Captioner, batch: preprocess.Batch) -> tuple[Tensor, int]:
        return caption_loss(model, encode(batch), [run.data.texts[i] for i in batch.ids], cfg.tagging)

    objective, optimizer = run.prepare(model, batch_loss, unused=not cfg.tagging)

    for _ in run.steps():
        for batch in run.batches():
            with run.autocast():
                loss, n_words = objective(batch)
            run.scaled(loss, n_words).backward()
        parameters = run.averaged()
        if run.may_step(nn.utils.clip_grad_norm_(parameters, cfg.clip)):
            optimizer.step()
        if run.validation_due():
            scores = validate(run, model, val_ids, encode, cfg.beam)
            run.report(scores, scores["loss"] if scores["cider"] is None else -scores["cider"])


@models.command
def main(argv: list[str] | None = None) -> None:
    models.launch(train, Config, __doc__, argv)


if __name__ == "__main__":
    main()
