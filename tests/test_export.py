import json

import numpy as np
import pytest
import torch
from helpers import beeps, train

from nanoaudio import export, infer


@pytest.mark.parametrize("preset", ["conformer-tiny", "wav2letter-tiny", "wav2vec2-tiny"])
def test_onnx_runs_at_other_shapes(preset, blobs, tmp_path):
    import onnxruntime

    run = train("train_ctc", blobs, tmp_path, f"--model {preset} --steps 1")
    session = onnxruntime.InferenceSession(export.export(run, "onnx", tmp_path / "m.onnx"))
    audio, network = np.stack([beeps("ab cd bad", seed) for seed in range(5)]), infer.load(run).network
    expected = network(torch.tensor(audio), torch.full([5], audio.shape[1]))[0]
    np.testing.assert_allclose(session.run(None, {"audio": audio})[0], expected, atol=2e-3)
    assert json.loads((tmp_path / "m.vocab.json").read_text())["symbols"] == network.vocab.symbols
