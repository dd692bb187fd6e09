"""The sides that speed.py compares: python -m bench.sides NAME JOB_AS_JSON prints a side's audio-seconds a second.

A side imports only what it needs, because its whole process is timed too. Its rate leaves out imports, loading and
the first training step. Peers get a fused Adam and, on a GPU, bf16 for training, as we do. Linux only.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import Pool
from pathlib import Path
from types import SimpleNamespace as Job
from typing import Any

Result = dict[str, Any]

# ---- nanoaudio, through its commands


def _our_training(main: Callable[[list[str]], None], job: Job, flags: str, *more: str) -> Result:
    flags += " --log-every 1 --val-every 99999 --nprocs 1"
    main(["--data", job.data, "--out", job.out, *flags.split(), *more])
    rows = [json.loads(line) for line in Path(job.out, "metrics.jsonl").read_text().splitlines()]
    rows.pop()  # the last step's time holds a validation
    pairs = zip(rows, rows[1:], strict=False)
    audio = sum(b["audio_seconds_per_second"] * (b["seconds"] - a["seconds"]) for a, b in pairs)
    return {"rate": audio / (rows[-1]["seconds"] - rows[0]["seconds"])}


def our_ctc(job: Job) -> Result:
    from nanoaudio.train_ctc import main

    flags = f"--model conformer-small --dropout 0 --steps {job.steps + 1} --batch-seconds {job.batch_seconds}"
    return _our_training(main, job, flags)


def our_pretrain(job: Job) -> Result:
    from nanoaudio.pretrain_ssl import main

    flags = f"--model {job.model} --steps {job.steps + 1} --batch-seconds {job.clips * 6.601} --crop-seconds 6 "
    flags += "--optimizer adamw --dropout 0.1 --layer-drop 0 --codes 320 --mask-prob 0.65 --mask-length 10"
    return _our_training(main, job, flags)


def our_finetune(job: Job) -> Result:
    from nanoaudio.train_ctc import main

    flags = f"--freeze-layers 0 --optimizer adamw --epochs {job.epochs} --batch-seconds {job.batch_seconds}"
    return _our_training(main, job, flags, "--init", job.weights)


def _timed(job: Job, work: Callable[[], Any]) -> Result:
    start = time.perf_counter()
    texts = work() or []
    return {"rate": job.audio / (time.perf_counter() - start), "texts": texts}


def our_transcribe(job: Job, precision: str = "fp32") -> Result:
    from nanoaudio import devices, infer

    devices.tune_process()
    model = infer.load(job.weights, precision=precision)
    if job.device == "cuda":
        model.transcribe(job.files[0])  # loads the kernels
    return _timed(job, lambda: [result["text"] for result in model.apply(job.files)])


def our_preprocess(job: Job) -> Result:
    import av  # noqa: F401
    import matplotlib.backends.backend_agg  # noqa: F401
    import matplotlib.figure  # noqa: F401
    from nanoaudio.preprocess import main

    return _timed(job, lambda: main([job.table, "--out", job.out]))


# ---- Peers that train


def _batches(job: Job, ours: bool) -> Iterator[tuple[list[Any], list[str]]]:
    """Waveforms and texts: shuffled, or grouped by length as we do it."""
    import numpy as np

    from nanoaudio import preprocess

    data, rng = preprocess.load(job.data), np.random.default_rng(0)
    ids = data.split("train")
    plan: Any = [batch for _ in range(99) for batch in np.array_split(rng.permutation(ids), len(ids) // job.clips)]
    per_epoch = len(ids) // job.clips
    if ours:
        plan = preprocess.Plan(ids, data.lengths[ids], job.batch_seconds * 16_000, 0)
        per_epoch = len(plan)
    for step in range(getattr(job, "steps", 0) or job.epochs * per_epoch):
        yield [data.audio(i) for i in plan[step]], [data.text(i) for i in plan[step]]


def _peer_training(job: Job, model: Any, loss: Callable[..., Any], ours: bool = False) -> Result:
    import torch

    model.to(job.device).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)
    ends, seconds = [], []
    for clips, texts in _batches(job, ours):
        with torch.autocast(job.device, torch.bfloat16, enabled=job.device == "cuda"):
            value = loss(clips, texts)
        value.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        optimizer.zero_grad()
        print(value.item(), norm.item(), file=sys.stderr)
        ends.append(time.perf_counter())
        seconds.append(sum(map(len, clips)) / 16_000)
    return {"rate": sum(seconds[1:]) / (ends[-1] - ends[0])}


def torchaudio_ctc(job: Job, ours: bool = False) -> Result:
    """The model and masks of tinyvoice's recipe."""
    import torch
    from torch import nn
    from torchaudio import models, transforms

    masks = transforms.FrequencyMasking(15), transforms.TimeMasking(35)
    features = nn.Sequential(transforms.MelSpectrogram(16_000, 400, hop_length=160, n_mels=80), *masks)
    convs = nn.Sequential(nn.Conv2d(1, 64, 3, 2), nn.ReLU(), nn.Conv2d(64, 64, 3, 2), nn.ReLU())
    project = nn.Sequential(nn.Linear(64 * 19, 144), nn.Dropout(0.1))
    blocks, head = models.Conformer(144, 4, 576, 16, 31), nn.Sequential(nn.Dropout(0.5), nn.Linear(144, 32))

    def loss(clips: list[Any], texts: list[str]) -> Any:
        with torch.autocast(job.device, enabled=False):
            x = features(nn.utils.rnn.pad_sequence(clips, batch_first=True).to(job.device))
        x = project(convs(x.mT[:, None]).transpose(1, 2).flatten(2))
        lengths = torch.tensor([(len(clip) // 160 - 2) // 4 for clip in clips])
        log_probs = head(blocks(x, lengths.to(job.device))[0]).log_softmax(2).transpose(0, 1)
        labels = torch.tensor([ord(letter) % 31 + 1 for letter in "".join(texts)], device=job.device)
        return nn.functional.ctc_loss(log_probs, labels, lengths, torch.tensor(list(map(len, texts))), 0, "mean", True)

    return _peer_training(job, nn.ModuleList([features, convs, project, blocks, head]), loss, ours)


_LIKE_OURS = {"layerdrop": 0.0, "attention_dropout": 0.0, "activation_dropout": 0.0}  # no work that we do not do


def transformers_pretrain(job: Job) -> Result:
    import torch
    from nanoaudio.models import PRESETS
    from transformers import Wav2Vec2Config, Wav2Vec2ForPreTraining
    from transformers.models.wav2vec2.modeling_wav2vec2 import _compute_mask_indices, _sample_negative_indices

    preset = PRESETS[job.model]
    config = Wav2Vec2Config(
        hidden_size=preset["dim"], num_hidden_layers=preset["layers"], num_attention_heads=preset["heads"],
        intermediate_size=preset["hidden"], conv_dim=preset.get("conv_dims", [512] * 7),
        conv_bias=preset.get("conv_bias", False), feat_extract_norm=preset.get("conv_norm", "group"),
        do_stable_layer_norm=preset.get("pre_norm", False), **_LIKE_OURS,
    )  # fmt: skip
    model = Wav2Vec2ForPreTraining(config)

    def loss(clips: list[Any], texts: list[str]) -> Any:
        shape = len(clips), int(model._get_feat_extract_output_lengths(len(clips[0])))
        masked = _compute_mask_indices(shape, 0.65, 10, min_masks=2)
        negatives = torch.tensor(_sample_negative_indices(shape, 100, masked), device=job.device).long()
        masked, audio = torch.tensor(masked, device=job.device), torch.stack(clips).to(job.device)
        return model(audio, mask_time_indices=masked, sampled_negative_indices=negatives).loss / masked.sum()

    return _peer_training(job, model, loss)


def _transformers(job: Job, **options: Any) -> tuple[Any, Any]:
    from transformers import AutoModelForCTC, AutoProcessor

    return AutoProcessor.from_pretrained(job.weights), AutoModelForCTC.from_pretrained(job.weights, **options)


def transformers_finetune(job: Job, ours: bool = False) -> Result:
    processor, model = _transformers(job, ctc_loss_reduction="mean", **_LIKE_OURS)
    model.freeze_feature_encoder()
    model.wav2vec2.masked_spec_embed.data.zero_()  # base-960h has none

    def loss(clips: list[Any], texts: list[str]) -> Any:
        inputs = processor([clip.numpy() for clip in clips], sampling_rate=16_000, padding=True, return_tensors="pt")
        labels = processor.tokenizer([text.upper() for text in texts], padding=True, return_tensors="pt")
        inputs["labels"] = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
        return model(**inputs.to(job.device)).loss

    return _peer_training(job, model, loss, ours)


# ---- Peers that transcribe


def _clip_by_clip(job: Job, processor: Any, logits: Callable[[Any], Any]) -> Result:
    """Unbatched, because padding changes what transformers makes of base's weights."""
    import soundfile

    def transcribe(file: str) -> Any:
        audio = processor(soundfile.read(file)[0], sampling_rate=16_000, return_tensors="np").input_values
        return processor.batch_decode(logits(audio).argmax(-1))[0]

    if job.device == "cuda":
        transcribe(job.files[0])  # loads the kernels
    return _timed(job, lambda: list(map(transcribe, job.files)))


def transformers_transcribe(job: Job) -> Result:
    import torch

    processor, model = _transformers(job)
    model.to(job.device)
    with torch.inference_mode():
        return _clip_by_clip(job, processor, lambda audio: model(torch.tensor(audio, device=job.device)).logits)


def onnx_prepare(job: Job) -> Result:
    import torch
    from onnxruntime.quantization import quantize_dynamic

    model, path = _transformers(job)[1], f"{job.folder}/fp32.onnx"
    free = {"audio": {1: "samples"}}
    torch.onnx.export(model, (torch.zeros(1, 16_000),), path, input_names=["audio"], dynamic_axes=free, dynamo=False)
    quantize_dynamic(path, f"{job.folder}/int8.onnx", ["MatMul"], per_channel=True, reduce_range=True)
    return {}


def onnxruntime_transcribe_int8(job: Job) -> Result:
    import onnxruntime
    from transformers import AutoProcessor

    session = onnxruntime.InferenceSession(f"{job.folder}/int8.onnx")
    processor = AutoProcessor.from_pretrained(job.weights)
    return _clip_by_clip(job, processor, lambda audio: session.run(None, {"audio": audio})[0])


# ---- Peers that preprocess


def _rows(job: Job) -> list[dict[str, str]]:
    rows = map(json.loads, Path(job.table).read_text().splitlines())
    return [row | {"audio": f"{job.folder}/{row['audio']}"} for row in rows]


def _decode(row: dict[str, str]) -> None:
    import soundfile

    soundfile.read(row["audio"], dtype="float32")


def soundfile_decode(job: Job) -> Result:
    """The floor: decode every file, a process a core, and keep nothing."""
    import soundfile  # noqa: F401

    with Pool() as pool:
        return _timed(job, lambda: list(filter(None, pool.map(_decode, _rows(job)))))


def lhotse_preprocess(job: Job) -> Result:
    """Manifests, then shards of 16-bit samples: lhotse's counterpart of a blob."""
    from lhotse import CutSet, RecordingSet, SupervisionSegment, SupervisionSet

    def work() -> None:
        rows, jobs = {Path(row["audio"]).stem: row for row in _rows(job)}, os.cpu_count()
        recordings = RecordingSet.from_dir(job.folder, "*.flac", num_jobs=jobs)
        texts = (SupervisionSegment(r.id, r.id, 0, r.duration, text=rows[r.id]["text"]) for r in recordings)
        os.mkdir(job.out)
        cuts = CutSet.from_manifests(recordings, SupervisionSet.from_segments(texts))
        cuts.to_shar(job.out, {"recording": "wav"}, shard_size=250, num_jobs=jobs)

    return _timed(job, work)


our_transcribe_int8 = partial(our_transcribe, precision="int8")
torchaudio_ctc_on_our_batches = partial(torchaudio_ctc, ours=True)
transformers_finetune_on_our_batches = partial(transformers_finetune, ours=True)

if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[2]))
    if on_gpu := getattr(job, "device", "") == "cuda" and not hasattr(job, "table"):
        import torch

        torch.set_float32_matmul_precision("high")
    result = globals()[sys.argv[1]](job)
    status = Path("/proc/self/status").read_text()  # getrusage would count the process that started this one
    peak = torch.cuda.max_memory_allocated() >> 20 if on_gpu else int(status.split("VmHWM:")[1].split()[0]) >> 10
    print(json.dumps(result | {"peak_mb": peak}))
