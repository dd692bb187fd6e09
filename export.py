"""Write a model in another tool's format.

python export.py MODEL --to onnx --out model.onnx           # any CTC model: waveform in, log-probabilities out
python export.py MODEL --to hf --out folder [--push REPO]   # wav2vec 2.0, HuBERT and WavLM, for transformers
"""

import argparse
import copy
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from nanoaudio import huggingface, models, preprocess, storage
from nanoaudio.console import InputError, command, needs, say


class _ConvSpectrogram(nn.Module):
    """The same power spectrogram as a convolution, which every ONNX runtime has."""

    kernel: Tensor

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.n_fft, self.hop = original.n_fft, original.hop_length
        window = F.pad(original.window, [(self.n_fft - original.win_length) // 2] * 2)
        basis = torch.fft.rfft(torch.diag(window.double())).T
        self.register_buffer("kernel", torch.cat([basis.real, basis.imag]).float()[:, None])

    def forward(self, audio: Tensor) -> Tensor:
        real, imaginary = F.conv1d(audio[:, None], self.kernel, stride=self.hop, padding=self.n_fft // 2).chunk(2, 1)
        return real.square() + imaginary.square()


class _Deployed(nn.Module):
    def __init__(self, model: models.CTC) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)
        for module in list(self.model.modules()):
            if isinstance(getattr(module, "spectrogram", None), torchaudio.transforms.Spectrogram):
                module.spectrogram = _ConvSpectrogram(module.spectrogram)

    def forward(self, audio: Tensor, lengths: Tensor) -> models.Frames:
        lengths = lengths[torch.arange(audio.shape[0]).clamp(max=lengths.shape[0] - 1)]  # the default is one for all
        return self.model(audio, lengths.clamp(max=audio.shape[1]))


def _to_onnx(saved: dict[str, Any], out: Path) -> None:
    with needs("onnx onnxruntime onnxscript", "--to onnx"):
        import onnx
        import onnxruntime
        import onnxscript  # noqa: F401
    vocab = preprocess.Vocab(**saved["spec"]["vocab"])
    model = models.CTC(models.build_encoder(saved["spec"]["encoder"]), vocab).eval().requires_grad_(False)
    model.load_state_dict(saved["weights"])
    example, free = (torch.zeros(2, 24_000), torch.tensor([24_000, 16_000, 8_000])), torch.export.Dim.DYNAMIC
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            _Deployed(model).eval(), example, input_names=["audio", "lengths"], output_names=["log_probs", "frames"],
            dynamic_shapes=({0: free, 1: free}, {0: free}), dynamo=True, verbose=False,
        )  # fmt: skip
    proto = program.model_proto
    # An input with a default is optional: with no lengths, every clip fills its row.
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array([2**31]), "lengths"))
    proto.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "batch_or_1"
    content, options = proto.SerializeToString(), onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session, noise = onnxruntime.InferenceSession(content, options), torch.Generator().manual_seed(0)
    for sizes in [7_001], [40_000, 33_333, 5_000]:
        audio, lengths = preprocess.pad([0.1 * torch.randn(size, generator=noise) for size in sizes])
        theirs, n_frames = session.run(None, {"audio": audio.numpy(), "lengths": lengths.numpy()})
        ours, expected = model(audio, lengths)
        same_shape = theirs.shape == ours.shape and n_frames.tolist() == expected.tolist()
        valid = models.valid_mask(ours, expected)
        if not (same_shape and (ours.exp() - torch.tensor(theirs).exp())[valid].abs().max() < 0.01):
            raise InputError(f"{out}: not written, for onnxruntime disagrees with torch; upgrade both and try again")
    about = {"symbols": vocab.symbols, "blank": 0, "sample_rate": preprocess.SAMPLE_RATE, "hop": model.encoder.hop}
    out.parent.mkdir(parents=True, exist_ok=True)
    with storage.replacing(out) as file, storage.replacing(out.with_suffix(".vocab.json")) as beside:
        file.write(content)
        beside.write(json.dumps(about, ensure_ascii=False).encode())


def _push(folder: Path, files: list[str], repo: str) -> None:
    from huggingface_hub import HfApi

    try:
        api = HfApi()
        url = api.create_repo(repo, private=True, exist_ok=True)
        api.upload_folder(repo_id=url.repo_id, folder_path=folder, allow_patterns=files)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{repo}: the upload failed ({cause}), but {folder} is written; try hf auth login") from error
    say(f"uploaded to {url}")


def export(model: str | Path, to: str, out: str | Path, push: str | None = None) -> Path:
    """Write `model` as "onnx" or "hf", and return the path written."""
    saved, out = models.load_checkpoint(model), Path(out)
    task, kind = saved["spec"]["task"], saved["spec"]["encoder"]["kind"]
    if out.suffix == ".pt" or out.resolve() == Path(model).resolve():
        raise InputError(f"{out}: that could overwrite a model; choose another --out")
    if to == "onnx":
        if task != "ctc" or push:
            raise InputError(f"{model}: --to onnx takes a CTC model (this is {task}) and no --push; try --to hf")
        if sum(weight.nbytes for weight in saved["weights"].values()) > 2e9:
            raise InputError(f"{model}: its weights are over ONNX's 2 GB for one file; use --to hf")
        out = out / "model.onnx" if out.is_dir() else out
        _to_onnx(saved, out)
        return out
    subwords = saved["spec"].get("vocab", {}).get("sentencepiece")
    if to != "hf" or kind != "wav2vec2" or task not in ("ctc", "ssl") or subwords:
        raise InputError(
            f"{model}: --to hf takes a wav2vec 2.0-family encoder or character CTC model, and this is a {kind} {task} "
            "one; any CTC model exports with --to onnx"
        )
    files = huggingface.write(saved, out)
    if push:
        _push(out, files, push)
    return out


@command
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--to", required=True, choices=["hf", "onnx"])
    parser.add_argument("--out", required=True, metavar="PATH")
    parser.add_argument("--push", metavar="REPO", help="upload to Hugging Face; a new repository is private")
    print(export(**vars(parser.parse_args(argv))))


if __name__ == "__main__":
    main()
