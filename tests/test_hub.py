"""Fetching a released model, from a mock of the hub that serves files by name and lists none."""

import hashlib
import http.server
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
from foreign import TOKENS, theirs
from helpers import train
from huggingface_hub import hf_hub_download

from nanoaudio import checkpoints, infer
from nanoaudio.console import InputError


@pytest.fixture(params=[True, False], ids=["the hub", "a mirror with plain 404s"])
def hub(request, tmp_path, monkeypatch):
    folder = tmp_path / "served"
    folder.mkdir()
    asked = []
    failing = set()
    revisions = []

    class Files(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            asked.append(file.name)
            revisions.append(self.path.split("/")[-2])
            if file.name in failing:
                self.send_error(403)
                return b""
            found = "/resolve/" in self.path and file.is_file()
            body = file.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            if found or request.param:
                self.send_header("X-Repo-Commit", "a" * 40)
            if not found and request.param:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.HTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield SimpleNamespace(
            folder=folder, asked=asked, failing=failing, revisions=revisions, cache=tmp_path / "cache"
        )
        server.shutdown()


@pytest.mark.slow
def test_a_model_is_fetched_and_then_opens_offline(hub, monkeypatch):
    theirs("Wav2Vec2", "ForCTC", hub.folder, TOKENS, vocab_size=6)
    expected = checkpoints.load_checkpoint(hub.folder)
    for offline in False, True:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
        fetched = checkpoints.load_checkpoint("someone/model")
        assert fetched["spec"] == expected["spec"]
        torch.testing.assert_close(fetched["weights"], expected["weights"])


def test_the_kind_is_checked_before_any_weights_are_fetched(hub):
    (hub.folder / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(InputError, match="a llama model"):
        infer.load("someone/model")
    assert "config.json" in hub.asked
    assert not any("model" in name for name in hub.asked)


def test_an_unknown_name_and_absent_weights_are_named(hub):
    with pytest.raises(InputError, match="did not supply it"):
        infer.load("someone/unknown")
    (hub.folder / "config.json").write_text('{"model_type": "wav2vec2"}')
    with pytest.raises(InputError, match="no model.safetensors"):
        infer.load("someone/model")


@pytest.mark.slow
def test_a_file_that_fails_to_arrive_is_not_taken_for_one_that_the_model_lacks(hub):
    theirs("Wav2Vec2", "ForCTC", hub.folder, TOKENS, vocab_size=6)
    hub.failing |= {"processor_config.json", "preprocessor_config.json"}
    with pytest.raises(InputError, match="did not supply it"):
        infer.load("someone/model")
    hub.failing.clear()
    assert checkpoints.load_checkpoint("someone/model")["spec"] == checkpoints.load_checkpoint(hub.folder)["spec"]


def test_all_files_come_from_one_commit_and_the_cache_is_asked_first(hub):
    theirs("Wav2Vec2", "ForCTC", hub.folder, TOKENS, vocab_size=6)
    checkpoints.load_checkpoint("someone/model@v2")
    assert hub.revisions[0] == "v2"
    assert set(hub.revisions[2:]) == {"a" * 40}
    hub.asked.clear()
    checkpoints.load_checkpoint("someone/model@v2")
    assert "config.json" not in hub.asked


def test_a_model_that_another_tool_has_fetched_needs_no_network(hub):
    theirs("Wav2Vec2", "ForCTC", hub.folder, TOKENS, vocab_size=6)
    (hub.folder / ".gitattributes").write_text("*.bin filter=lfs")
    for file in hub.folder.iterdir():
        hf_hub_download("someone/model", file.name)
    hub.asked.clear()
    assert checkpoints.load_checkpoint("someone/model")["spec"]["task"] == "ctc"
    assert not hub.asked


def test_a_pull_request_is_a_revision(hub):
    theirs("Wav2Vec2", "ForCTC", hub.folder, TOKENS, vocab_size=6)
    checkpoints.load_checkpoint("someone/model@refs/pr/1")
    assert hub.revisions[0] == "refs%2Fpr%2F1"


def test_an_adapter_alone_is_refused_with_its_base(hub):
    (hub.folder / "adapter_config.json").write_text('{"base_model_name_or_path": "someone/base"}')
    with pytest.raises(InputError, match="only an adapter for someone/base; merge"):
        infer.load(hub.folder)


def test_a_download_says_why_it_failed(hub):
    hub.failing.add("config.json")
    with pytest.raises(InputError, match="403"):
        infer.load("someone/model")


def test_a_language_is_refused_by_a_model_that_has_none(hub):
    theirs("Wav2Vec2", "ForCTC", hub.folder, TOKENS, vocab_size=6)
    with pytest.raises(InputError, match="leave out :ces"):
        infer.load("someone/model:ces")


@pytest.mark.slow
def test_a_head_works_alone_wherever_its_encoder_can_be_had(hub, blobs, tmp_path):
    released = theirs("Wav2Vec2Bert", "Model", hub.folder)
    run = train("train_ctc", blobs, tmp_path / "run", "--init someone/model --steps 2")
    whole = checkpoints.load_checkpoint(run)["weights"]
    mailed = shutil.copy(run / "best.pt", tmp_path)
    shutil.rmtree(hub.cache)
    torch.testing.assert_close(checkpoints.load_checkpoint(mailed)["weights"], whole, rtol=0, atol=0)

    released.feature_projection.projection.weight.data += 1
    released.save_pretrained(hub.folder, max_shard_size="100KB")
    shutil.rmtree(hub.cache)
    with pytest.raises(InputError, match="not those under this model"):
        infer.load(mailed)
