"""Sides that train. Peers get a fused Adam, as we do."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.sides import SAMPLE_RATE, Job, Result
from nanoaudio import preprocess

Loss = Callable[[list[Tensor], list[str]], Tensor]  # of waveforms and their texts
_LIKE_OURS = {"layerdrop": 0.0, "attention_dropout": 0.0, "activation_dropout": 0.0}  # no work that we do not do

# ---- nanoaudio, through its commands


def _our_training(main: Callable[[list[str]], None], job: Job, flags: str, *more: str) -> Result:
    flags += " --log-every 1 --val-every 99999 --nprocs 1"
    main(["--data", job.data, "--out", job.out, *flags.split(), *more])
    rows = [json.loads(line) for line in Path(job.out, "metrics.jsonl").read_text().splitlines()]
    rows.pop()  # the last step's time holds a validation
    audio = sum(b["audio_seconds_per_second"] * (b["seconds"] - a["seconds"]) for a, b in pairwise(rows))
    return {"rate": audio / (rows[-1]["seconds"] - rows[0]["seconds"])}


def our_ctc(job: Job) -> Result:
    from nanoaudio.train_ctc import main

    flags = f"--model conformer-small --dropout 0 --steps {job.steps + 1} --batch-seconds {job.batch_seconds}"
    return _our_training(main, job, flags)


def our_pretraining(job: Job) -> Result:
    from nanoaudio.pretrain_ssl import main

    flags = f"--model {job.model} --steps {job.steps + 1} --batch-seconds {job.clips * 6.601} --crop-seconds 6 "
    flags += "--optimizer adamw --dropout 0.1 --layer-drop 0 --codes 320 --mask-prob 0.65 --mask-length 10"
    return _our_training(main, job, flags)


def our_finetuning(job: Job) -> Result:
    from nanoaudio.train_ctc import main

    flags = f"--freeze-layers 0 --optimizer adamw --epochs {job.epochs} --batch-seconds {job.batch_seconds}"
    return _our_training(main, job, flags, "--init", job.weights)


# ---- Peers


def _batches(job: Job) -> Iterator[tuple[list[Tensor], list[str]]]:
    """Waveforms and texts: shuffled, or the very batches that we train on."""
    data = preprocess.load(job.data)
    ids = data.split("train")
    plan: Any
    if job.shuffled:
        rng = np.random.default_rng(0)
        per_epoch = len(ids) // job.clips
        plan = [batch for _ in range(99) for batch in np.array_split(rng.permutation(ids), per_epoch)]
    else:
        plan = preprocess.Plan(ids, data.lengths[ids], job.batch_seconds * SAMPLE_RATE, 0)
        per_epoch = len(plan)
    n_steps = getattr(job, "steps", 0) or job.epochs * per_epoch - 1  # ours times all but its last
    for step in range(n_steps):
        yield [data.audio(i) for i in plan[step]], [data.text(i) for i in plan[step]]


def _peer_training(job: Job, model: nn.Module, loss_of: Loss) -> Result:
    model.to(job.device).train()
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(learning, 1e-4, fused=True)
    ends = []
    seconds = []
    for clips, texts in _batches(job):
        with torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16"):
            loss = loss_of(clips, texts)
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(learning, 5)
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item(), grad_norm.item(), file=sys.stderr)
        ends.append(time.perf_counter())
        seconds.append(sum(map(len, clips)) / SAMPLE_RATE)
    return {"rate": sum(seconds[1:]) / (ends[-1] - ends[0])}


def torchaudio_ctc(job: Job) -> Result:
    """The model and masks of tinyvoice's recipe."""
    from torchaudio import models, transforms

    mel = transforms.MelSpectrogram(SAMPLE_RATE, 400, hop_length=160, n_mels=80)
    features = nn.Sequential(mel, transforms.FrequencyMasking(15), transforms.TimeMasking(35))
    convs = nn.Sequential(nn.Conv2d(1, 64, 3, 2), nn.ReLU(), nn.Conv2d(64, 64, 3, 2), nn.ReLU())
    project = nn.Sequential(nn.Linear(64 * 19, 144), nn.Dropout(0.1))
    blocks = models.Conformer(144, 4, 576, 16, 31)
    head = nn.Sequential(nn.Dropout(0.5), nn.Linear(144, 32))

    def loss_of(clips: list[Tensor], texts: list[str]) -> Tensor:
        audio = nn.utils.rnn.pad_sequence(clips, batch_first=True).to(job.device)
        with torch.autocast(job.device, enabled=False):
            x = features(audio)
        x = project(convs(x.mT[:, None]).transpose(1, 2).flatten(2))
        lengths = torch.tensor([(len(clip) // 160 - 2) // 4 for clip in clips])
        x, _ = blocks(x, lengths.to(job.device))
        log_probs = head(x).log_softmax(2).transpose(0, 1)
        labels = torch.tensor([ord(letter) % 31 + 1 for letter in "".join(texts)], device=job.device)
        n_labels = torch.tensor([len(text) for text in texts])
        return nn.functional.ctc_loss(log_probs, labels, lengths, n_labels, zero_infinity=True)

    return _peer_training(job, nn.ModuleList([features, convs, project, blocks, head]), loss_of)


def transformers_pretraining(job: Job) -> Result:
    from transformers import Wav2Vec2Config, Wav2Vec2ForPreTraining
    from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices, _sample_negative_indices

    from nanoaudio import models

    preset = models.PRESETS[job.model]
    config = Wav2Vec2Config(
        hidden_size=preset["dim"],
        num_hidden_layers=preset["layers"],
        num_attention_heads=preset["heads"],
        intermediate_size=preset["hidden"],
        conv_dim=preset.get("conv_dims", [512] * 7),
        conv_bias=preset.get("conv_bias", False),
        feat_extract_norm=preset.get("conv_norm", "group"),
        do_stable_layer_norm=preset.get("pre_norm", False),
        attn_implementation=job.attention,
        **_LIKE_OURS,
    )
    model = Wav2Vec2ForPreTraining(config)

    def loss_of(clips: list[Tensor], texts: list[str]) -> Tensor:
        n_frames = int(model._get_feat_extract_output_lengths(len(clips[0])))
        shape = len(clips), n_frames
        masked = _compute_mask_indices(shape, 0.65, 10, min_masks=2)
        negatives = _sample_negative_indices(shape, 100, masked)
        outputs = model(
            torch.stack(clips).to(job.device),
            mask_time_indices=torch.tensor(masked, device=job.device),
            sampled_negative_indices=torch.tensor(negatives, device=job.device).long(),
        )
        return outputs.loss / masked.sum()

    return _peer_training(job, model, loss_of)


def transformers_finetuning(job: Job) -> Result:
    from transformers import AutoModelForCTC, AutoProcessor

    processor = AutoProcessor.from_pretrained(job.weights)
    settings = {"ctc_loss_reduction": "mean", "attn_implementation": job.attention, **_LIKE_OURS}
    model = AutoModelForCTC.from_pretrained(job.weights, **settings)
    model.freeze_feature_encoder()
    model.wav2vec2.masked_spec_embed.data.zero_()  # base-960h has none

    def loss_of(clips: list[Tensor], texts: list[str]) -> Tensor:
        arrays = [clip.numpy() for clip in clips]
        inputs = processor(arrays, sampling_rate=SAMPLE_RATE, padding=True, return_tensors="pt")
        labels = processor.tokenizer([text.upper() for text in texts], padding=True, return_tensors="pt")
        inputs["labels"] = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
        return model(**inputs.to(job.device)).loss

    return _peer_training(job, model, loss_of)
