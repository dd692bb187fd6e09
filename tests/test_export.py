import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import soundfile
import soxr
import torch
from helpers import ROOT, WORDS, beeps, train

from nanoaudio import checkpoints, export, models
from nanoaudio.console import InputError
from nanoaudio.inference import loading, onnx_file

pytestmark = pytest.mark.slow


def assert_same_outputs(path, run):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    audio, network = (
        np.stack([beeps("ab cd bad", seed) for seed in range(5)]),
        loading.restore_model(checkpoints.load_checkpoint(run)),
    )
    expected = network(torch.tensor(audio), torch.full([5], audio.shape[1]))[0]
    np.testing.assert_allclose(session.run(None, {"audio": audio})[0], expected, atol=2e-3)
    assert json.loads(path.with_suffix(".vocab.json").read_text())["symbols"] == network.vocab.symbols


@pytest.mark.parametrize("preset", ["wav2letter-tiny", "wav2vec2-tiny"])
def test_onnx_runs_at_other_shapes(preset, blobs, tmp_path):
    run = train("train_ctc", blobs, tmp_path, f"--model {preset} --steps 1")
    assert_same_outputs(export.export(run, "onnx", tmp_path / "m.onnx"), run)


@pytest.fixture(scope="module")
def in_parts(ctc_run, tmp_path_factory):
    """An export with its weights in a file of their own, as a large model has them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_file, "_ONE_FILE_BYTES", 0)
        return export.export(ctc_run, "onnx", tmp_path_factory.mktemp("onnx") / "m.onnx")


def test_a_trained_conformer_in_parts_runs_at_other_shapes(in_parts, ctc_run):
    assert_same_outputs(in_parts, ctc_run)
    assert in_parts.stat().st_size < in_parts.with_name("m.onnx.data").stat().st_size


def test_the_manuals_way_to_quantise_spares_the_mel_filters(ctc_run, tmp_path, monkeypatch):
    import onnx
    import onnxruntime

    monkeypatch.chdir(tmp_path)
    whole = export.export(ctc_run, "onnx", "model.onnx")
    exec((ROOT / "docs/inference.md").read_text().split("```python")[1].split("```")[0])
    assert "mel_filters" in [node.name for node in onnx.load("small.onnx").graph.node if node.op_type == "MatMul"]
    assert (tmp_path / "small.onnx").stat().st_size < whole.stat().st_size / 2
    audio = {"audio": beeps("ab cd bad")[None]}
    paths = [onnxruntime.InferenceSession(name).run(None, audio)[0].argmax(2) for name in (whole, "small.onnx")]
    assert (paths[0] == paths[1]).mean() > 0.9


def test_the_example_windows_long_audio_without_torch(in_parts, tmp_path):
    text = " ".join(np.random.default_rng(1).choice(WORDS, 60))
    hiss = np.random.default_rng(0).normal(0, 1e-3, 20 * 16_000)
    talk = soxr.resample(np.concatenate([beeps(text), hiss]), 16_000, 22_050)
    soundfile.write(tmp_path / "talk.wav", np.stack([talk, -talk], 1), 22_050)  # one channel is wired the other way
    program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", program, ROOT / "nanoaudio/without_torch.py", in_parts, tmp_path / "talk.wav"]
    assert subprocess.check_output(command, text=True).strip() == text


def test_an_export_replaces_only_an_export(tmp_path):
    model, out = ROOT / "tests/released/v1/ctc-wav2vec2.pt", tmp_path / "hf"
    for _ in range(2):
        export.export(model, "hf", out)
    (tmp_path / "usual").touch()
    assert {path.stat().st_mode for path in out.iterdir()} == {(tmp_path / "usual").stat().st_mode}
    for to, target, mine in ("hf", out, out / "vocab.json"), ("onnx", out / "m.onnx", out / "m.vocab.json"):
        mine.write_text("mine")
        with pytest.raises(InputError, match=f"{mine.name}.*--overwrite"):
            export.export(model, to, target)
        assert mine.read_text() == "mine"
    export.main([str(model), "--to", "hf", "--out", str(out), "--overwrite"])
    assert "<pad>" in (out / "vocab.json").read_text()
    shutil.copy(model, tmp_path / "best.pt")
    with pytest.raises(InputError, match="is a run folder"):
        export.export(tmp_path / "best.pt", "hf", tmp_path, overwrite=True)


def test_a_full_disk_leaves_nothing_half_written(tmp_path, monkeypatch):
    def fail(*arguments):
        raise safetensors.SafetensorError("No space left on device")

    monkeypatch.setattr("safetensors.torch.save_file", fail)
    with pytest.raises(InputError, match="could not be written"):
        export.export(ROOT / "tests/released/v1/ctc-wav2vec2.pt", "hf", tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_default_pretrained_encoder_exports(blobs, tmp_path):
    import onnxruntime

    run = train("pretrain_ssl", blobs, tmp_path / "run", "--steps 1 --sizes layers=1")
    session = onnxruntime.InferenceSession(export.export(run, "onnx", tmp_path / "encoder.onnx"))
    audio = torch.tensor(beeps("ab cd"))[None]
    (features,) = session.run(["features"], {"audio": audio.numpy()})
    ours, _ = models.pretrained_encoder(str(run))[0].eval()(audio, torch.tensor([audio.shape[1]]))
    torch.testing.assert_close(torch.tensor(features), ours.detach(), atol=1e-3, rtol=0)
