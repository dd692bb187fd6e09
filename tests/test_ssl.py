"""Pretraining, and agreement with transformers on tiny random models."""

import http.server
import json
import threading

import pytest
import torch
import transformers
from helpers import beeps, metrics, train
from hypothesis import given
from hypothesis import strategies as st

from nanoaudio import export, infer, models, preprocess, pretrain_ssl
from nanoaudio.console import InputError

TINY = dict(
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=48,
    conv_dim=[16] * 7,
    num_conv_pos_embeddings=16,
    num_conv_pos_embedding_groups=4,
)
STABLE = dict(feat_extract_norm="layer", do_stable_layer_norm=True, conv_bias=True)
FAMILIES = {
    "base": ("Wav2Vec2", {}),
    "stable": ("Wav2Vec2", STABLE),
    "hubert": ("Hubert", {"feat_proj_layer_norm": False}),
    "wavlm": ("WavLM", {"num_buckets": 16, "max_bucket_distance": 20}),
    "wavlm-large": ("WavLM", STABLE),
}


def theirs(family, head, folder, **settings):
    torch.manual_seed(0)
    model = getattr(transformers, family + head)(getattr(transformers, family + "Config")(**TINY, **settings)).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, max_shard_size="40KB")
    (folder / "preprocessor_config.json").write_text('{"do_normalize": false}')
    return model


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


@torch.no_grad()
def test_losses_equal_transformers(tmp_path):
    peer = theirs(
        "Wav2Vec2", "ForPreTraining", tmp_path, num_codevectors_per_group=6, codevector_dim=8, proj_codevector_dim=8
    )
    encoder, saved = models.pretrained_encoder(str(tmp_path))
    model = pretrain_ssl.Contrastive(encoder, **saved["spec"]["quantiser"]).eval()
    model.load_state_dict(saved["weights"])
    batch = preprocess.Batch([], *preprocess.pad([torch.randn(16_000), torch.randn(16_000)]), [])
    masked = pretrain_ssl.span_mask(torch.tensor([49, 49]), 49, 0.65, 5)
    negatives, flat = pretrain_ssl.sample_negatives(masked.sum(1), 7), torch.zeros(2, 49, 7, dtype=torch.long)
    for i, row in enumerate(masked):
        flat[i, row] = row.nonzero()[:, 0][negatives[i, : row.sum()]] + 49 * i
    ours = model(batch, masked, negatives, pretrain_ssl.Config(diversity=0.1, feature_penalty=10), 1)
    run = dict(input_values=batch.audio, mask_time_indices=masked, sampled_negative_indices=flat)
    torch.testing.assert_close(ours["contrastive"], peer(**run).contrastive_loss, rtol=1e-4, atol=0)
    peer.quantizer.train()  # only then does it use soft probabilities
    torch.testing.assert_close(ours["diversity"], peer(**run).diversity_loss, rtol=1e-4, atol=0)


@given(st.lists(st.integers(4, 300), min_size=1, max_size=4))
def test_masks_and_negatives_stay_inside_their_clip(lengths):
    lengths = torch.tensor(lengths)
    masked = pretrain_ssl.span_mask(lengths, 300, 0.65, 10)
    negatives = pretrain_ssl.sample_negatives(masked.sum(1), 20)
    for row, n, drawn in zip(masked, lengths, negatives, strict=True):
        count = int(row.sum())
        assert count >= 2 and not row[n:].any()
        assert (drawn[:count] < count).all() and (drawn[:count] != torch.arange(count)[:, None]).all()


def test_about_half_is_masked():
    torch.manual_seed(0)
    assert pretrain_ssl.span_mask(torch.full([50], 700), 700, 0.65, 10).float().mean() == pytest.approx(0.49, abs=0.01)


def test_wav2vec2_learns_at_its_defaults_without_collapse(blobs, tmp_path):
    last = metrics(train("pretrain_ssl", blobs, tmp_path, "--steps 150 --val-every 150"))[-1]
    assert not last["val_collapsed"] and last["val_accuracy"] > 10 * last["val_chance"]


def test_bestrq_learns_and_fine_tunes(blobs, tmp_path, capsys):
    last = metrics(train("pretrain_ssl", blobs, tmp_path / "a", "--objective bestrq --steps 60 --overfit"))[-1]
    assert last["val_accuracy"] > 1.5 * last["val_chance"] and not last["val_collapsed"]
    train("train_ctc", blobs, tmp_path / "b", f"--init {tmp_path}/a --steps 1")
    assert "loaded the encoder and 0 of 6 output rows" in capsys.readouterr().err


def test_a_collapsed_model_is_never_best(blobs, tmp_path, capsys):
    peer = theirs("Wav2Vec2", "ForPreTraining", tmp_path / "hf")
    peer.quantizer.weight_proj.bias.data[::320] = 1e4
    peer.save_pretrained(tmp_path / "hf")
    train("pretrain_ssl", blobs, tmp_path / "run", f"--init {tmp_path}/hf --steps 2")
    messages = capsys.readouterr().err
    assert "made new: nothing" in messages and "collapsed" in messages and not (tmp_path / "run/best.pt").exists()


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
