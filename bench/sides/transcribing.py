"""Sides that transcribe files with wav2vec 2.0."""

from collections.abc import Callable
from typing import Any

from bench.sides import SAMPLE_RATE, Job, Result, timed


def ours(job: Job) -> Result:
    from nanoaudio import infer
    from nanoaudio.nn import hardware

    hardware.tune_process()
    model = infer.load(job.weights, precision=job.precision)
    if job.device == "cuda":
        model.transcribe(job.files[0])  # loads the kernels
    return timed(job, lambda: [result["text"] for result in model.apply(job.files)])


def _clip_by_clip(job: Job, logits_of: Callable[[Any], Any]) -> Result:
    """Unbatched, because padding changes what transformers makes of base's weights."""
    import soundfile
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(job.weights)

    def transcribe(file: str) -> Any:
        samples, _ = soundfile.read(file)
        audio = processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="np").input_values
        return processor.batch_decode(logits_of(audio).argmax(-1))[0]

    if job.device == "cuda":
        transcribe(job.files[0])  # loads the kernels
    return timed(job, lambda: list(map(transcribe, job.files)))


def transformers(job: Job) -> Result:
    import torch
    from transformers import AutoModelForCTC

    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[job.precision]
    model = AutoModelForCTC.from_pretrained(job.weights, dtype=dtype).to(job.device)
    with torch.inference_mode():
        return _clip_by_clip(job, lambda audio: model(torch.tensor(audio).to(job.device, dtype)).logits)


def convert_to_onnx(job: Job) -> Result:
    """Only the matrix products become int8: onnxruntime's int8 convolutions are slower than its exact ones."""
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoModelForCTC

    model = AutoModelForCTC.from_pretrained(job.weights)
    exact = f"{job.folder}/fp32.onnx"
    free = {"audio": {1: "samples"}}
    example = torch.zeros(1, SAMPLE_RATE)
    torch.onnx.export(model, (example,), exact, input_names=["audio"], dynamic_axes=free, dynamo=False)
    quantize_dynamic(exact, f"{job.folder}/int8.onnx", ["MatMul"], per_channel=True, reduce_range=True)
    return {}


def onnxruntime(job: Job) -> Result:
    from onnxruntime import InferenceSession

    session = InferenceSession(f"{job.folder}/{job.precision}.onnx")
    return _clip_by_clip(job, lambda audio: session.run(None, {"audio": audio})[0])
