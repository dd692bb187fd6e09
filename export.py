"""Write a model in another tool's format.

python export.py MODEL --to onnx --out model.onnx           # any CTC model or pretrained encoder, with its features
python export.py MODEL --to hf --out folder [--push REPO]   # wav2vec 2.0, HuBERT and WavLM, for transformers
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError

from nanoaudio import checkpoints, huggingface, models, storage
from nanoaudio.console import InputError, as_a_command, new_parser, say
from nanoaudio.inference import loading, onnx_file
from nanoaudio.inference.model import window_samples


@contextmanager
def _staged(folder: Path, overwrite: bool) -> Iterator[Path]:
    """A scratch folder, whose files move to `folder` once all are whole and none would replace the user's."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".export-", dir=folder) as name:
        scratch = Path(name)
        try:
            yield scratch
        except (OSError, SafetensorError) as error:
            raise storage.write_error(folder, error) from error
        files = sorted(scratch.iterdir())
        storage.guard_outputs([folder / file.name for file in files], overwrite)
        probe = scratch / ".usual"
        probe.touch()
        for file in files:
            file.chmod(probe.stat().st_mode)  # safetensors lets only the owner read its file
            os.replace(file, folder / file.name)
            storage.record_outputs([folder / file.name])


def _to_onnx(saved: dict[str, Any], model: str | Path, out: Path, overwrite: bool) -> Path:
    task = saved["spec"]["task"]
    if task not in ("ctc", "ssl"):
        raise InputError(f"{model}: a {task} model has no export; apply it with infer.py, or from Python")
    if out.is_dir():
        out /= "model.onnx"
    storage.guard_named_output(out, onnx_file.FIRST_BYTES, overwrite)  # before the slow part too
    storage.guard_outputs([out.with_suffix(".vocab.json")], overwrite)
    with checkpoints.interpreting_spec(model):
        network = loading.restore_model(saved) if task == "ctc" else models.pretrained_encoder(str(model))[0]
    if hasattr(network, "transcribe"):
        raise InputError(f"{model}: it decodes in its own way, which ONNX would leave out; export a plain CTC model")
    del saved["weights"]
    with _staged(out.parent, overwrite) as scratch:
        onnx_file.write(network.eval().requires_grad_(False), window_samples(saved["clip_seconds"]), scratch / out.name)
    return out


def _to_hf(saved: dict[str, Any], model: str | Path, out: Path, overwrite: bool) -> list[str]:
    """Returns the names of the files written."""
    spec = saved["spec"]
    task = spec["task"]
    kind = spec["encoder"]["kind"]
    is_theirs_too = spec.get("network", "CTC") in ("CTC", "Contrastive")
    has_subwords = spec.get("vocab", {}).get("sentencepiece")
    if kind != "wav2vec2" or not is_theirs_too or has_subwords:
        raise InputError(
            f"{model}: --to hf takes a wav2vec 2.0-family encoder or character CTC model, and this is a {kind} {task} "
            "one; any CTC model or pretrained encoder exports with --to onnx"
        )
    if (out / "best.pt").exists() or (out / "last.pt").exists():
        raise InputError(f"{out} is a run folder, where an export would be mistaken for the model; try {out / 'hf'}")
    with _staged(out, overwrite) as scratch:
        return huggingface.write(saved, scratch)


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


def export(model: str | Path, to: str, out: str | Path, push: str | None = None, overwrite: bool = False) -> Path:
    """Write `model` as "onnx" or "hf", and return the path written."""
    out = Path(out)
    if to not in ("onnx", "hf"):
        raise InputError(f"--to {to} is unknown; choose onnx or hf")
    if push and to != "hf":
        raise InputError("--push goes with --to hf; leave it out")
    if out.suffix == ".pt" or out.resolve() == Path(model).resolve():
        raise InputError(f"{out}: that could overwrite a model; choose another --out")
    saved = checkpoints.load_checkpoint(model)
    if to == "onnx":
        return _to_onnx(saved, model, out, overwrite)
    files = _to_hf(saved, model, out, overwrite)
    if push:
        _push(out, files, push)
    return out


@as_a_command()
def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint, or a Hugging Face name")
    parser.add_argument("--to", required=True, choices=["hf", "onnx"], help="the format: Hugging Face's or ONNX")
    parser.add_argument("--out", required=True, metavar="PATH", help="the file or folder to write")
    parser.add_argument("--push", metavar="REPO", help="upload to Hugging Face; a new repository is private")
    parser.add_argument("--overwrite", action="store_true", help="replace files that are not an earlier export's")
    print(export(**vars(parser.parse_args(argv))))


if __name__ == "__main__":
    main()
