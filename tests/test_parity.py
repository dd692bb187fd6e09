"""From the same weights, batches and masks, our scripts' loss follows that of a peer in a plain torch loop."""

import pytest
import torch
import torch.nn.functional as F
import torchaudio
from foreign import TOKENS, theirs
from helpers import ROOT, metrics, train
from torch import nn

from nanoaudio import models, pretrain_ssl, train_ctc

pytestmark = pytest.mark.slow

STEPS = 20
EXACT = f"--steps {STEPS} --log-every 1 --val-every {STEPS} --precision fp32 --dropout 0"
NO_DROPOUT = dict.fromkeys(
    "hidden_dropout activation_dropout attention_dropout feat_proj_dropout final_dropout layerdrop".split(), 0.0
)


def record(monkeypatch, owner, name, keep):
    """A list that gets keep(arguments, result) from each call in training."""
    real, calls = getattr(owner, name), []

    def recording(*args, **named):
        result = real(*args, **named)
        if torch.is_grad_enabled():
            calls.append(keep(args, result))
        return result

    monkeypatch.setattr(owner, name, recording)
    return calls


def assert_follows(run, losses, optimizer, schedule=None, clip=None):
    """`losses` computes the peer's loss for one step after another."""
    peer = []
    for loss in losses:
        optimizer.zero_grad()
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_([weight for group in optimizer.param_groups for weight in group["params"]], clip)
        optimizer.step()
        if schedule:
            schedule.step()
        peer.append(loss.item())
    ours = [row["loss"] for row in metrics(run)]
    print(f"the largest difference is {max(abs(a - b) for a, b in zip(ours, peer, strict=True)):.1e}")
    assert len(ours) == STEPS and ours == pytest.approx(peer, abs=1e-3)


def test_wav2letter_follows_torchaudio(blobs, tmp_path, monkeypatch):
    def keep(args, _):
        model, batch = args[:2]
        layers = [*model.encoder.convs, model.head]
        first_weights = [(layer.weight.detach().clone(), layer.bias.detach().clone()) for layer in layers]
        return batch, list(map(model.vocab.encode, batch.texts)), first_weights

    steps = record(monkeypatch, train_ctc, "ctc_loss", keep)
    flags = f"--config {ROOT}/configs/paper/wav2letter.yaml --sizes width=16,dim=32 --language-model false"
    flags += " --lr 0.06 --batch-seconds 8"  # at the full rate so small a network is chaotic, and rounding grows
    run = train("train_ctc", blobs, tmp_path, f"{flags} {EXACT}")

    peer = torchaudio.models.Wav2Letter(6, "mfcc", 13)
    del peer.acoustic_model[-1]  # the ReLU on the logits
    for conv, (weight, bias) in zip(peer.acoustic_model[::2], steps[0][2], strict=True):  # only the widths change
        conv.weight = nn.Parameter(weight.view(*weight.shape[:2], *conv.kernel_size))
        conv.bias = nn.Parameter(bias)
    mfcc = torchaudio.transforms.MFCC(
        n_mfcc=13, melkwargs=dict(n_fft=400, hop_length=160, n_mels=13, pad_mode="constant")
    )

    def log_probs(audio):
        features = mfcc(audio)
        features = (features - features.mean(1, keepdim=True)) / features.std(1, keepdim=True, correction=0)
        return peer(features[None])[0].T

    def loss(batch, labels, _):
        clips = [log_probs(audio[:length]) for audio, length in zip(batch.audio, batch.lengths, strict=True)]
        targets = torch.tensor(sum(labels, []))
        return F.ctc_loss(nn.utils.rnn.pad_sequence(clips), targets, list(map(len, clips)), list(map(len, labels)))

    optimizer = torch.optim.Adadelta(peer.parameters(), lr=0.06, rho=0.95, eps=1e-8, weight_decay=1e-5)
    assert_follows(run, (loss(*step) for step in steps), optimizer)


def test_fine_tuning_follows_transformers(blobs, tmp_path, monkeypatch):
    stable = dict(feat_extract_norm="layer", do_stable_layer_norm=True, conv_bias=True)  # it can ignore padding
    peer = theirs("Wav2Vec2", "ForCTC", tmp_path / "in", TOKENS, vocab_size=6, **stable, **NO_DROPOUT).train()
    peer.config.ctc_loss_reduction = "mean"
    peer.freeze_feature_encoder()
    batches = record(monkeypatch, train_ctc, "ctc_loss", lambda args, _: args[1])
    masks = record(monkeypatch, models.Encoder, "mask", lambda _, result: result[1])
    flags = (
        "--optimizer adam --beta2 0.999 --eps 1e-8 --lr 2e-3 --weight-decay 0 --warmup 0.2 --cycle-momentum --clip 0"
    )
    flags += " --average clips --speed 0 --join 0 --channel-mask 0 --time-mask 0.3 --language-model false"
    run = train("train_ctc", blobs, tmp_path / "run", f"--init {tmp_path}/in {flags} {EXACT}")
    assert all(masked.any() for masked in masks)

    def loss(batch, masked):
        labels = [torch.tensor([TOKENS[letter] for letter in text.replace(" ", "|")]) for text in batch.texts]
        padded = nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)
        with peer.wav2vec2.register_forward_pre_hook(
            lambda _, args, named: (args, named | {"mask_time_indices": masked}), with_kwargs=True
        ):
            return peer(batch.audio, models.valid_mask(batch.audio, batch.lengths).long(), labels=padded).loss

    optimizer = torch.optim.Adam(peer.parameters())
    cycle = STEPS + 1  # so that the last step learns too
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 2e-3, cycle, pct_start=4 / cycle, anneal_strategy="linear"
    )
    assert_follows(run, map(loss, batches, masks), optimizer, schedule)


def test_pretraining_follows_transformers(blobs, tmp_path, monkeypatch):
    sizes = dict(num_codevectors_per_group=20, codevector_dim=8, proj_codevector_dim=8)
    peer = theirs("Wav2Vec2", "ForPreTraining", tmp_path / "in", **sizes, **NO_DROPOUT).train()
    noises, gumbel_softmax = [], F.gumbel_softmax

    def with_noise(logits, noise, tau):
        soft = ((logits + noise) / tau).softmax(-1)
        return F.one_hot(soft.argmax(-1), soft.shape[-1]) - soft.detach() + soft

    def noting_its_noise(logits, tau, hard):
        with torch.random.fork_rng():
            noises.append(-torch.empty_like(logits).exponential_().log())
        return gumbel_softmax(logits, tau, hard)

    monkeypatch.setattr(F, "gumbel_softmax", noting_its_noise)
    batches = record(monkeypatch, pretrain_ssl, "ssl_loss", lambda args, _: args[1])
    drawn = record(monkeypatch, pretrain_ssl.Contrastive, "forward", lambda args, _: args[3:5])
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text((ROOT / "configs/paper/wav2vec2.yaml").read_text().replace("model: wav2vec2-base", ""))
    flags = f"--config {recipe} --init {tmp_path}/in --codes 20 --negatives 7 --warmup 0.2 --temperature-decay 0.95"
    flags += " --crop-seconds 0.4 --layer-drop 0 --feature-penalty 0 --feature-gradient 1"  # such crops need no padding
    run = train("pretrain_ssl", blobs, tmp_path / "run", f"{flags} {EXACT}")

    def loss(step):
        masked, negatives = drawn[step]
        n_clips, n_frames = masked.shape
        places, noise = torch.zeros(n_clips, n_frames, 7, dtype=torch.long), torch.zeros(n_clips, n_frames, 2, 20)
        for i, row in enumerate(masked):
            places[i, row] = row.nonzero()[:, 0][negatives[i, : row.sum()]] + n_frames * i
            noise[i, row] = noises[step][i, : row.sum()]
        monkeypatch.setattr(F, "gumbel_softmax", lambda x, tau, hard: with_noise(x, noise.view_as(x), tau))
        peer.set_gumbel_temperature(2 * 0.95**step)
        return peer(batches[step].audio, mask_time_indices=masked, sampled_negative_indices=places).loss / masked.sum()

    optimizer = torch.optim.AdamW(peer.parameters(), 5e-4, (0.9, 0.98), eps=1e-6, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 4, (STEPS - step) / 16, 1))
    assert_follows(run, map(loss, range(STEPS)), optimizer, schedule, clip=1)
