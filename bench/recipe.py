"""The usual way to fine-tune for a new language with transformers, cut to a time or a number of steps.

    python -m bench.recipe data/czech facebook/wav2vec2-base-960h --minutes 12

A new CTC head over the characters, the waveform convolutions frozen, all else learning with AdamW on a linear
schedule, and batches of like length. It prints the steps taken and the error rates on the blob's test split.
"""

import argparse
import json
import time
from itertools import count
from typing import Any

import torch
from transformers import AutoFeatureExtractor, AutoModelForCTC

from nanoaudio import preprocess, train_ctc
from nanoaudio.nn import hardware, precisions

WARM_UP = 0.1  # of the run
IGNORED_LABEL = -100


class Recogniser:
    def __init__(self, weights: str, data: preprocess.Blob) -> None:
        self.data = data
        self.vocab = preprocess.Vocab.build([data.text(i) for i in data.split("train")], data.rules, 0)
        self.device = hardware.pick_device()
        self.precision = precisions.for_training(self.device, width=1024)
        self.extractor = AutoFeatureExtractor.from_pretrained(weights)
        head = {"vocab_size": len(self.vocab), "pad_token_id": 0, "ignore_mismatched_sizes": True}
        loss = {"ctc_loss_reduction": "mean", "ctc_zero_infinity": True}
        self.model = AutoModelForCTC.from_pretrained(weights, layerdrop=0.0, **head, **loss).to(self.device)
        if self.model.config.model_type == "wav2vec2":
            self.model.freeze_feature_encoder()
            self.model.wav2vec2.masked_spec_embed.data.uniform_()  # base-960h has none

    def run(self, ids: list[int], **labels: torch.Tensor) -> Any:
        clips = [self.data.audio(i).numpy() for i in ids]
        inputs = self.extractor(clips, sampling_rate=preprocess.SAMPLE_RATE, padding=True, return_tensors="pt")
        with hardware.autocast(self.device, self.precision):
            return self.model(**inputs.to(self.device), **labels)

    def loss(self, ids: list[int]) -> torch.Tensor:
        rows = [torch.tensor(self.vocab.encode(self.data.text(i))) for i in ids]
        labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED_LABEL)
        return self.run(ids, labels=labels.to(self.device)).loss

    @torch.inference_mode()
    def score(self, split: str) -> dict[str, float]:
        self.model.eval()
        ids = self.data.split(split)
        paths = [self.run([i]).logits[0].argmax(1) for i in ids]
        texts = [train_ctc.greedy(path, self.vocab) for path in paths]
        return preprocess.error_rates([self.data.text(i) for i in ids], texts)


def train(recogniser: Recogniser, args: argparse.Namespace) -> dict[str, float]:
    data, model = recogniser.data, recogniser.model.train()
    ids = data.split("train")
    plan = preprocess.Plan(ids, data.lengths[ids], args.batch_seconds * preprocess.SAMPLE_RATE, seed=0)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    started = time.monotonic()
    for step in count():
        minutes = (time.monotonic() - started) / 60
        done = step / args.steps if args.steps else minutes / args.minutes
        if done >= 1:
            break
        optimizer.param_groups[0]["lr"] = args.lr * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        optimizer.zero_grad()
        recogniser.loss(plan[step]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return {"steps": step, "minutes": round(minutes, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a blob with a test split")
    parser.add_argument("weights", help="a Hugging Face name or folder")
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--minutes", type=float)
    length.add_argument("--steps", type=int)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--batch-seconds", type=float, default=16)
    args = parser.parse_args()
    hardware.tune_process()
    torch.manual_seed(0)
    recogniser = Recogniser(args.weights, preprocess.load(args.data))
    print(json.dumps(train(recogniser, args)), flush=True)
    print(json.dumps(recogniser.score("test")))


if __name__ == "__main__":
    main()
