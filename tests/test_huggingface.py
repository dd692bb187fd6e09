"""Agreement with transformers, on tiny random models."""

import http.server
import json
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from foreign import TOKENS, theirs
from helpers import beeps, train

from nanoaudio import (
    checkpoints,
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


@pytest.mark.slow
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
    expected = checkpoints.load_checkpoint(tmp_path)["weights"]
    for file in tmp_path.glob("model*"):
        file.unlink()
    old = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    state = {next((k.replace(a, b) for a, b in old.items() if a in k), k): w for k, w in peer.state_dict().items()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(checkpoints.load_checkpoint(tmp_path)["weights"], expected)
    torch.save({"a": print}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="not plain weights"):
        checkpoints.load_checkpoint(tmp_path)


@pytest.mark.slow
def test_our_checkpoints_open_in_transformers(blobs, tmp_path, ctc_run):
    train("pretrain_ssl", blobs, tmp_path / "ssl", "--model wav2vec2-tiny --steps 2")
    folder = export.export(tmp_path / "ssl", "hf", tmp_path / "a")
    assert not any(transformers.Wav2Vec2ForPreTraining.from_pretrained(folder, output_loading_info=True)[1].values())
    train("train_ctc", blobs, tmp_path / "ctc", f"--init {folder} --steps 1 --lr 1e-9")
    folder, audio = export.export(tmp_path / "ctc", "hf", tmp_path / "b"), beeps("ab cd bad")
    text = infer.load(tmp_path / "ctc").transcribe(audio)
    piped = transformers.pipeline("automatic-speech-recognition", str(folder))(audio)["text"]
    assert len(text) > 3 and piped.split() == text.split() == infer.load(folder).transcribe(audio).split()
    with pytest.raises(InputError, match="--to onnx"):
        export.export(ctc_run, "hf", tmp_path / "c")


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("adapters", [0, 2])
@torch.no_grad()
def test_w2v_bert_with_its_features_and_a_ctc_head(adapters, tmp_path):
    settings = dict(vocab_size=6, add_adapter=adapters > 0, num_adapter_layers=adapters)
    peer = theirs("Wav2Vec2Bert", "ForCTC", tmp_path, TOKENS, **settings)
    clips = [beeps("ab cd bad dac cd ab ab", 1), beeps("dac")]  # further apart than attention tells
    log_probs, lengths = infer.load(tmp_path).network(*preprocess.pad(list(map(torch.tensor, clips))))
    for clip, row, n in zip(clips, log_probs, lengths, strict=True):
        inputs = transformers.SeamlessM4TFeatureExtractor()(clip, sampling_rate=16_000, return_tensors="pt")
        torch.testing.assert_close(row[:n], peer(**inputs).logits[0].log_softmax(1), atol=2e-3, rtol=0)


@torch.no_grad()
def test_whisper_with_its_features(tmp_path):
    peer = theirs("Whisper", "Model", tmp_path, max_source_positions=100).encoder
    audio = np.pad(beeps("ab cd bad dac")[1_000:], (0, 9_000))  # two seconds, which is all that this one takes
    features = transformers.WhisperFeatureExtractor(chunk_length=2)(audio, sampling_rate=16_000, return_tensors="pt")
    expected = peer(features.input_features, output_hidden_states=True)
    for layers, state in ("last", expected.last_hidden_state), ("2", expected.hidden_states[2]):
        encoder = models.pretrained_encoder(str(tmp_path), layers=layers)[0].eval()
        torch.testing.assert_close(encoder(*preprocess.pad([torch.tensor(audio)]))[0], state, atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", ["Wav2Vec2Bert", "Whisper"])
@torch.no_grad()
def test_layers_above_those_used_are_not_loaded_and_padding_changes_nothing(family, tmp_path):
    theirs(family, "Model", tmp_path)
    encoder, saved = models.pretrained_encoder(str(tmp_path), layers=None)
    assert len(encoder.blocks) == 3 and not any(".blocks.3." in key for key in saved["weights"])
    probe, clips = models.Probe.over(encoder, [2, 3], 1).eval(), [0.1 * torch.randn(n) for n in (9_000, 5_361, 1_600)]
    frames, lengths = probe(*preprocess.pad(clips))
    assert lengths.equal(probe.n_frames(torch.tensor([9_000, 5_361, 1_600])))
    probe.add_lora(2)  # which moves the border between `lower` and `upper`, and nothing else
    for clip, row, n in zip(clips, frames, lengths, strict=True):
        torch.testing.assert_close(probe(*preprocess.pad([clip]))[0][0], row[:n], atol=2e-4, rtol=0)


@torch.no_grad()
def test_mms_takes_the_adapters_and_the_alphabet_of_a_language(tmp_path):
    tokens = {"eng": TOKENS, "ces": {"<pad>": 0, "|": 1, "č": 2}}
    peer = theirs("Wav2Vec2", "ForCTC", tmp_path, tokens, vocab_size=6, adapter_attn_dim=4, **STABLE)
    (tmp_path / "tokenizer_config.json").write_text('{"target_lang": "eng"}')
    czech = {key: torch.randn_like(weight) for key, weight in peer._get_adapters().items()}
    czech |= {"lm_head.weight": torch.randn(3, 32), "lm_head.bias": torch.randn(3)}
    safetensors.torch.save_file(czech, tmp_path / "adapter.ces.safetensors")
    audio = torch.randn(1, 8_000)
    for suffix, last_symbol in ("", "d"), (":ces", "č"):
        if suffix:
            peer = transformers.Wav2Vec2ForCTC.from_pretrained(
                tmp_path, target_lang="ces", ignore_mismatched_sizes=True
            )
        network = infer.load(f"{tmp_path}{suffix}").network
        assert network.vocab.symbols[-1] == last_symbol
        ours = network(audio, torch.tensor([8_000]))[0]
        torch.testing.assert_close(ours, peer(audio).logits.log_softmax(2), atol=1e-3, rtol=0)
    with pytest.raises(InputError, match="no adapter.xyz.safetensors"):
        infer.load(f"{tmp_path}:xyz")


@pytest.mark.parametrize("blank", ["<s>", "<pad>"])
def test_the_blank_is_the_special_token_that_was_trained(blank, tmp_path):
    tokens = {"<s>": 0, "<pad>": 1, "</s>": 2, "|": 3, "a": 4}
    peer = theirs("Wav2Vec2", "ForCTC", tmp_path, tokens, vocab_size=5, pad_token_id=1)
    untrained = [row for token, row in tokens.items() if token.startswith("<") and token != blank]
    peer.lm_head.weight.data[untrained] -= 1
    peer.save_pretrained(tmp_path)
    assert infer.load(tmp_path).network.head.weight[0].equal(peer.lm_head.weight[tokens[blank]])


@pytest.mark.parametrize("name, pad_token_id", [("<blank>", 0), ("[PAD]", None), ("_", 3)])
def test_a_blank_may_have_any_name_and_place(name, pad_token_id, tmp_path):
    tokens = {"<unk>": 0, "|": 1, "a": 2, name: 3}
    peer = theirs("Wav2Vec2", "ForCTC", tmp_path, tokens, vocab_size=4, pad_token_id=pad_token_id)
    network = infer.load(tmp_path).network
    assert network.vocab.symbols == ["", " ", "a"] and network.head.weight.equal(peer.lm_head.weight[[3, 1, 2]])


def test_phones_stay_apart(tmp_path):
    theirs("Wav2Vec2", "ForCTC", tmp_path, {"<pad>": 0, "t": 1, "ʃ": 2, "tʃ": 3}, vocab_size=4)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Wav2Vec2PhonemeCTCTokenizer"}')
    assert infer.load(tmp_path).network.vocab.decode([1, 2, 3]) == "t ʃ tʃ"


def test_a_head_with_no_vocabulary_is_named(tmp_path):
    theirs("Wav2Vec2", "ForCTC", tmp_path)
    with pytest.raises(InputError, match="no vocab.json"):
        infer.load(tmp_path)


def test_a_release_is_scored_by_todays_rules(tmp_path):
    theirs("Wav2Vec2", "ForCTC", tmp_path, TOKENS, vocab_size=len(TOKENS))
    normalise = infer.load(tmp_path).network.vocab.normalise
    assert normalise("go [noise] on <unk> I met Erdoğan") == "go on i met erdoğan"


@pytest.mark.parametrize("signs, expected", [("…ᎣᏏ", "ᎣᏏ Ꭳ"), (".Ꭳx", "ᎣᏏ Ꭳ"), (".,x", "ꭳꮟ, ꭳ."), ("。，x", "ꭳꮟ, ꭳ.")])
def test_punctuation_counts_only_for_a_release_that_writes_it(signs, expected, tmp_path):
    tokens = {token: row for row, token in enumerate(["<pad>", "|", *signs])}
    theirs("Wav2Vec2", "ForCTC", tmp_path, tokens, vocab_size=len(tokens))
    assert infer.load(tmp_path).network.vocab.normalise("ᎣᏏ, Ꭳ.") == expected
