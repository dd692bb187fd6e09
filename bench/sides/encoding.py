"""Sides that run the first layers of w2v-BERT 2.0, from samples in memory to frames, a clip at a time."""

from collections.abc import Callable
from typing import Any

import soundfile

from bench.sides import SAMPLE_RATE, Job, Result, timed


def _clip_by_clip(job: Job, encode: Callable[[Any], Any]) -> Result:
    clips = [soundfile.read(file, dtype="float32")[0] for file in job.files]

    def work(clips: list[Any]) -> None:
        for samples in clips:
            encode(samples)
        if job.device == "cuda":
            import torch

            torch.cuda.synchronize()

    work([clips[0][:SAMPLE_RATE]])  # brings the weights into memory
    return timed(job, lambda: work(clips))


def ours(job: Job) -> Result:
    import torch

    from nanoaudio import models, preprocess
    from nanoaudio.nn import hardware, precisions

    hardware.tune_process()
    network: Any = torch.nn.Module()
    network.encoder, _ = models.pretrained_encoder(job.encoder, layers=str(job.layers))
    device = torch.device(job.device)
    precision = precisions.prepare(network.eval(), device, job.precision)
    with torch.inference_mode(), hardware.autocast(device, precision):
        return _clip_by_clip(job, lambda samples: network.encoder(*preprocess.pad([torch.tensor(samples)], device)))


def _filterbank(job: Job) -> Callable[[Any], Any]:
    from transformers import AutoFeatureExtractor

    extractor = AutoFeatureExtractor.from_pretrained(job.encoder)
    return lambda samples: extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="np").input_features


def transformers(job: Job) -> Result:
    import torch
    from transformers import AutoModel

    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[job.precision]
    model = AutoModel.from_pretrained(job.encoder, num_hidden_layers=job.layers, dtype=dtype).to(job.device)
    filterbank = _filterbank(job)
    with torch.inference_mode():
        return _clip_by_clip(job, lambda samples: model(torch.tensor(filterbank(samples)).to(job.device, dtype)))


def convert_to_ctranslate2(job: Job) -> Result:
    """It runs only models that end in an adapter. One replaces the last layer, at about half of that layer's cost."""
    import os
    from types import SimpleNamespace

    from ctranslate2.converters.transformers import Wav2Vec2BertLoader
    from transformers import AutoModelForCTC

    sizes = {"num_hidden_layers": job.layers - 1, "add_adapter": True, "num_adapter_layers": 1, "vocab_size": 2}
    model = AutoModelForCTC.from_pretrained(job.encoder, **sizes)
    model.config.return_hidden = True
    spec = Wav2Vec2BertLoader()(model, SimpleNamespace(get_vocab=lambda: {"<pad>": 0, "a": 1}))
    spec.validate()
    spec.optimize(quantization="int8")
    os.mkdir(f"{job.folder}/ctranslate2")
    spec.save(f"{job.folder}/ctranslate2")
    return {}


def ctranslate2(job: Job) -> Result:
    from ctranslate2 import StorageView, models

    model = models.Wav2Vec2Bert(f"{job.folder}/ctranslate2", compute_type=job.precision, intra_threads=job.threads)
    filterbank = _filterbank(job)

    def encode(samples: Any) -> Any:
        features = filterbank(samples).copy()  # contiguous, and alive for as long as the view of it
        return model.encode(StorageView.from_array(features))

    return _clip_by_clip(job, encode)
