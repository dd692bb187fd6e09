"""Agreement with transformers, on tiny random models."""

import http.server
import json
import threading

import pytest
import torch
import transformers
from foreign import theirs
from helpers import beeps, train

from nanoaudio import (
    export,
    infer,
    models,
    preprocess,
)
from nanoaudio.console import InputError

STABLE = dict(feat_extract_norm="layer", do_stable_layer_norm=True, conv_bias=True)


FAMILIES = {
    "base": ("Wav2Vec2", {}),
    "stable": ("Wav2Vec2", STABLE),
    "hubert": ("Hubert", {"feat_proj_layer_norm": False}),
    "wavlm": ("WavLM", {"num_buckets": 16, "max_bucket_distance": 20}),
    "wavlm-large": ("WavLM", STABLE),
}


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_hidden_states_in_and_out(name, tmp_path):
    family, settings = FAMILIES[name]
    peer, clips = theirs(family, "Model", tmp_path / "in", **settings), [torch.randn(12_000), torch.randn(7_000)]
    frames, lengths = models.pretrained_encoder(str(tmp_path / "in"))[0].eval()(*preprocess.pad(clips))
    again = transformers.AutoModel.from_pretrained(export.export(tmp_path / "in", "hf", tmp_path / "out"))
    for clip, row, n in zip(clips, frames, lengths, strict=True):
        for model in peer, again:
            torch.testing.assert_close(row[:n], model(clip[None]).last_hidden_state[0], atol=1e-4, rtol=0)


def test_old_bin_files_load_and_never_run_code(tmp_path):
    peer = theirs("Wav2Vec2", "Model", tmp_path)
    expected = models.load_checkpoint(tmp_path)["weights"]
    for file in tmp_path.glob("model*"):
        file.unlink()
    old = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    state = {next((k.replace(a, b) for a, b in old.items() if a in k), k): w for k, w in peer.state_dict().items()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(models.load_checkpoint(tmp_path)["weights"], expected)
    torch.save({"a": print}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="not plain weights"):
        models.load_checkpoint(tmp_path)


def test_our_checkpoints_open_in_transformers(blobs, tmp_path, ctc_run):
    train("pretrain_ssl", blobs, tmp_path / "ssl", "--steps 2")
    folder = export.export(tmp_path / "ssl", "hf", tmp_path / "a")
    assert not any(transformers.Wav2Vec2ForPreTraining.from_pretrained(folder, output_loading_info=True)[1].values())
    train("train_ctc", blobs, tmp_path / "ctc", f"--init {folder} --steps 1 --lr 1e-9")
    folder, audio = export.export(tmp_path / "ctc", "hf", tmp_path / "b"), beeps("ab cd bad")
    text = infer.load(tmp_path / "ctc").transcribe(audio)
    piped = transformers.pipeline("automatic-speech-recognition", str(folder))(audio)["text"]
    assert len(text) > 3 and piped.split() == text.split() == infer.load(folder).transcribe(audio).split()
    with pytest.raises(InputError, match="--to onnx"):
        export.export(ctc_run, "hf", tmp_path / "c")


def test_push_uploads_the_model_and_nothing_else(tmp_path, monkeypatch):
    requests = {}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = requests[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
            files = json.loads(body)["files"] if "preupload" in self.path else []
            reply = {"url": f"{url}/me/model", "commitUrl": f"{url}/me/model/commit/1", "commitOid": "1"}
            reply["files"] = [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]
            self.send_response(200 if self.headers["Authorization"] == "Bearer hf_mock" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    theirs("Wav2Vec2", "Model", tmp_path / "in")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/private.txt").write_text("not for upload")
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_mock")
        export.main([str(tmp_path / "in"), "--to", "hf", "--out", str(tmp_path / "out"), "--push", "me/model"])
        server.shutdown()
    commit = requests["/api/models/me/model/commit/main"]
    assert b"model.safetensors" in commit and b"config.json" in commit and b"private.txt" not in commit
