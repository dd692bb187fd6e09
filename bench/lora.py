"""The speed of --lora, beside transformers with PEFT on the same batches, each in a process of its own.

    pip install -e ".[bench]"
    python -m bench.lora data/mine runs/mine [--device cuda]

The run is a head on w2v-BERT. The peer has the same 16 layers and adapters under one linear layer, and no augmentation.
Its filterbanks are not timed. It is tried in fp32 and, where the hardware has it, in bf16.
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest.mock import patch

import torch

from bench.meter import Finished, wait_for
from nanoaudio import models, preprocess, train_ctc
from nanoaudio.nn import hardware
from nanoaudio.training.trackers import peak_memory_mb

RANK = 16
Figures = tuple[float, float]  # audio-seconds a second, and peak gigabytes


def figures(batches: list[preprocess.Batch], seconds: list[float]) -> Figures:
    """The first half of the steps warms up."""
    half = len(batches) // 2
    audio_seconds = sum(int(batch.lengths.sum()) for batch in batches[half:]) / preprocess.SAMPLE_RATE
    return audio_seconds / sum(seconds[half:]), peak_memory_mb() / 1024


def ours(args: argparse.Namespace, kept: str) -> Figures:
    """Through the script's own command. Its batches are kept for the peer."""
    their_batches = models.Run.batches
    batches: list[preprocess.Batch] = []
    times = []

    def timed(run: models.Run, step: int) -> Iterator[preprocess.Batch]:
        times.append(wait_for(args.device))
        if step == args.steps:
            raise Finished
        batches.extend(their_batches(run, step))
        yield batches[-1]

    flags = f"--data {args.data} --init {args.run} --lora {RANK} --device {args.device} --nprocs 1 --val-every 9999"
    with patch.object(models.Run, "batches", timed), tempfile.TemporaryDirectory() as out:
        try:
            train_ctc.main([*flags.split(), "--out", out])
        except Finished:
            torch.save([vars(batch) for batch in batches], kept)
    return figures(batches, torch.tensor(times, dtype=torch.float64).diff().tolist())


def peer(args: argparse.Namespace, kept: str, precision: str) -> Figures:
    import peft
    import transformers

    hardware.tune_process()
    device = torch.device(args.device)
    batches = [preprocess.Batch(**batch) for batch in torch.load(kept, "cpu")]
    vocab = preprocess.Vocab.build([text for batch in batches for text in batch.texts], {})
    plain = dict(num_hidden_layers=16, layerdrop=0, conformer_conv_dropout=0, apply_spec_augment=False)
    encoder = transformers.Wav2Vec2BertModel.from_pretrained(args.release, **plain)
    layers = r".*layers.*\.(linear_\w+|\w+_dense|pointwise_conv\d)"
    encoder = peft.get_peft_model(encoder, peft.LoraConfig(r=RANK, target_modules=layers)).to(device).train()
    head = torch.nn.Linear(encoder.config.hidden_size, len(vocab), device=device)
    weights = [weight for weight in [*encoder.parameters(), *head.parameters()] if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-4, fused=True)
    filterbanks = transformers.SeamlessM4TFeatureExtractor()
    seconds = []
    for batch in batches:
        clips = [clip[:length].numpy() for clip, length in zip(batch.audio, batch.lengths, strict=True)]
        inputs: Any = filterbanks(clips, sampling_rate=preprocess.SAMPLE_RATE, return_tensors="pt")
        lengths = inputs.attention_mask.sum(1)
        started = wait_for(args.device)
        with hardware.autocast(device, precision):
            log_probs = head(encoder(**inputs.to(device)).last_hidden_state).float().log_softmax(2)
        models.summed_ctc(log_probs, lengths, list(map(vocab.encode, batch.texts))).backward()
        torch.nn.utils.clip_grad_norm_(weights, 5)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(wait_for(args.device) - started)
    return figures(batches, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("run")
    parser.add_argument("--release", default="facebook/w2v-bert-2.0", help="the peer's weights")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--steps", type=int, default=12, help="of which the second half is timed (12)")
    args = parser.parse_args()
    has_bf16 = args.device == "cuda" or hardware.cpu_has_bf16()
    with tempfile.NamedTemporaryFile() as kept:
        sides: dict[str, Any] = {"ours": (ours, args, kept.name)}
        for precision in ["fp32", "bf16"] if has_bf16 else ["fp32"]:
            sides[f"transformers with PEFT, {precision}"] = (peer, args, kept.name, precision)
        for name, call in sides.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                speed, gigabytes = process.submit(*call).result()
            print(f"{name}: {speed:.2f} audio-s/s, {gigabytes:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
