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

from bench import peers
from bench.sides import SAMPLE_RATE, Job, Result
from nanoaudio import preprocess

Loss = Callable[[list[Tensor], list[str]], Tensor]  # of waveforms and their texts

# ---- nanoaudio, through its commands


def _our_training(main: Callable[[list[str]], None], job: Job, flags: str, *more: str) -> Result:
    flags += " --log-every 1 --val-every 99999 --nprocs 1"
    main(["--data", job.data, "--out", job.out, *flags.split(), *more])
    rows = [json.loads(line) for line in Path(job.out, "metrics.jsonl").read_text().splitlines()]
    rows.pop()  # the last step's time holds a validation
    audio = sum(b["audio_seconds_per_second"] * (b["seconds"] - a["seconds"]) for a, b in pairwise(rows))
    return {"rate": audio / (rows[-1]["seconds"] - rows[0]["seconds"])}


_LIKE_THE_PEERS = "--distort 0 --shuffle 0 --language-model false"


def our_ctc(job: Job) -> Result:
    from nanoaudio.train_ctc import main

    flags = f"--model conformer-small --dropout 0 --steps {job.steps + 1} --batch-seconds {job.batch_seconds}"
    return _our_training(main, job, f"{flags} {_LIKE_THE_PEERS}")


def our_pretraining(job: Job) -> Result:
    from nanoaudio.pretrain_ssl import main

    flags = f"--model {job.model} --steps {job.steps + 1} --batch-seconds {job.clips * 6.601} --crop-seconds 6 "
    flags += "--optimizer adamw --dropout 0.1 --layer-drop 0 --codes 320 --mask-prob 0.65 --mask-length 10"
    return _our_training(main, job, flags)


def our_finetuning(job: Job) -> Result:
    from nanoaudio.train_ctc import main

    flags = f"--freeze-layers 0 --optimizer adamw --epochs {job.epochs} --batch-seconds {job.batch_seconds}"
    return _our_training(main, job, f"{flags} {_LIKE_THE_PEERS}", "--init", job.weights)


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


def _on_our_batches(job: Job, peer: peers.Peer) -> Result:
    def loss_of(clips: list[Tensor], texts: list[str]) -> Tensor:
        return peer.loss(preprocess.Batch([], *preprocess.pad(clips, job.device), texts))

    return _peer_training(job, peer.network, loss_of)


def torchaudio_ctc(job: Job) -> Result:
    return _on_our_batches(job, peers.torchaudio_conformer("conformer-small"))


def transformers_pretraining(job: Job) -> Result:
    return _on_our_batches(job, peers.transformers_wav2vec2(job.model, job.attention))


def transformers_finetuning(job: Job) -> Result:
    from transformers import AutoModelForCTC, AutoProcessor

    processor = AutoProcessor.from_pretrained(job.weights)
    settings = {"ctc_loss_reduction": "mean", "attn_implementation": job.attention, **peers.LIKE_OURS}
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
