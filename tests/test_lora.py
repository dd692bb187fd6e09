"""--lora: the encoder learns through adapters, and the result is as easy to use as a head."""

import re
import shlex
import shutil

import pytest
import soundfile
import torch
from foreign import theirs
from helpers import assert_same_run, beeps, metrics, needs_int8, prepare, stop_at, train, weights

from nanoaudio import checkpoints, export, infer, models, preprocess, train_ctc
from nanoaudio.inference import finishing
from nanoaudio.nn import int8

pytestmark = pytest.mark.slow
QUICK = "--nonspeech-seconds 0 --precision fp32"


@pytest.fixture(scope="module")
def head(blobs, tmp_path_factory):
    theirs("Wav2Vec2Bert", "Model", release := tmp_path_factory.mktemp("release"))
    return train("train_ctc", blobs, tmp_path_factory.mktemp("head"), f"--init {release} {QUICK} --steps 30")


@pytest.fixture(scope="module")
def adapted(head, blobs, tmp_path_factory):
    flags = f"--init {head} {QUICK} --lora 4 --steps 100 --lora-lr 0.01"
    return train("train_ctc", blobs, tmp_path_factory.mktemp("adapted"), flags)


def test_it_beats_its_head_and_only_the_blocks_linear_layers_change(head, adapted, blobs):
    before, after = (infer.load(run).score(blobs / "speech")["cer"] for run in (head, adapted))
    assert after < before
    old, new = weights(head, "best.pt"), weights(adapted, "best.pt")
    changed = {key for key in old if ".base." in key and not torch.equal(old[key], new[key])}
    base = infer.load(adapted).network.encoder.base
    linear = [name for name, layer in base.blocks.named_modules() if isinstance(layer, torch.nn.Linear)]
    assert changed == {f"encoder.base.blocks.{name}.weight" for name in linear}
    assert all(torch.linalg.matrix_rank(new[key] - old[key], atol=1e-4) <= 4 for key in changed)


def test_merged_weights_give_what_the_adapters_gave(adapted):
    encoder, saved = models.pretrained_encoder(str(adapted), merge_lora=False)
    train_ctc.add_lora(encoder, train_ctc.Config(lora=4), saved["adapters"])
    batch = preprocess.pad([torch.tensor(beeps("ab cd")), torch.tensor(beeps("a"))])
    frames, lengths = encoder.eval()(*batch)
    valid = models.valid_mask(frames, lengths)
    merged = infer.load(adapted).network.encoder
    assert not any(isinstance(layer, models.Lora) for layer in merged.modules())
    torch.testing.assert_close(merged(*batch)[0][valid], frames[valid], atol=1e-3, rtol=1e-3)


def test_merging_changes_neither_the_file_nor_a_model_that_is_open(head, adapted):
    (frozen,) = adapted.glob("frozen-*.pt")
    content = frozen.read_bytes()
    opened = weights(head, "best.pt")
    as_opened = checkpoints.digest(opened)
    first, second = (weights(adapted, "best.pt") for _ in range(2))
    assert checkpoints.digest(first) == checkpoints.digest(second)
    assert checkpoints.digest(opened) == as_opened
    assert frozen.read_bytes() == content


def test_the_frozen_weights_are_shared_and_either_folder_stands_alone(head, blobs, tmp_path):
    first = shutil.copytree(head, tmp_path / "first")
    second = train("train_ctc", blobs, tmp_path / "second", f"--init {first} {QUICK} --lora 4 --steps 1")
    (frozen,) = second.glob("frozen-*.pt")
    assert frozen.samefile(first / frozen.name)
    stored = torch.load(second / "best.pt")["weights"]
    assert {weight.dtype for key, weight in stored.items() if ".base.blocks." in key} == {torch.float16}
    assert all(checkpoints.is_adapter(key) for key in stored if ".base.blocks." in key)
    shutil.rmtree(first)
    assert infer.load(second).transcribe(beeps("ab cd")) == infer.load(head).transcribe(beeps("ab cd"))


def test_it_is_never_worse_even_with_new_letters(adapted, blobs, tmp_path, capsys):
    soundfile.write(tmp_path / "e.wav", beeps("ae", seed=99), 16_000)
    rows = (blobs / "speech/manifest.jsonl").read_text() + f'{{"audio": "{tmp_path}/e.wav", "text": "ae"}}\n'
    (tmp_path / "grown.jsonl").write_text(rows)
    prepare(tmp_path / "grown.jsonl", out=tmp_path / "speech")
    flags = f"--init {adapted} {QUICK} --lora 4 --steps 5 --lr 3 --lora-lr 3"
    run = train("train_ctc", tmp_path, tmp_path / "run", flags)
    messages = capsys.readouterr().err
    assert "keep using that one" in messages
    before, after = re.findall(r"([\d.]+% of characters and [\d.]+% of words) (?:were|are) wrong", messages)
    assert before == after
    assert "e" in infer.load(run).network.vocab.symbols
    assert metrics(run)[-1]["val_cer"] > 0.5 > infer.load(run).score(tmp_path / "speech")["cer"]
    with pytest.raises(SystemExit, match="give --lora 4"):
        train("train_ctc", blobs, tmp_path / "other", f"--init {adapted} --lora 8")


@pytest.mark.parametrize(
    "mended, spoilt, verdict",
    [(0, 0, "keep using"), (0, 15, "keep using"), (4, 5, "too few"), (5, 4, "too few"), (15, 0, None)],
)
def test_only_a_clear_loss_or_no_change_sends_the_user_back_to_the_head(mended, spoilt, verdict):
    before = ["x"] * mended + ["a"] * (30 - mended)
    after = ["a"] * (30 - spoilt) + ["x"] * spoilt
    said = finishing._verdict(["a"] * 30, before, after)
    assert verdict in said if verdict else not said


def test_it_compares_only_on_clips_that_its_start_did_not_learn(head, blobs, tmp_path, capsys):
    prepare(blobs / "speech/manifest.jsonl", "--ignore-splits", "--val-fraction", "0.6", out=tmp_path / "speech")
    train("train_ctc", tmp_path, tmp_path / "run", f"--init {head} {QUICK} --lora 4 --steps 1 --lr 1e-9 --lora-lr 1e-9")
    messages = capsys.readouterr().err
    assert f"{head} was trained on" in messages and "were wrong" in messages


def test_it_keeps_the_subwords_of_its_start(head, blobs, tmp_path):
    first = train("train_ctc", blobs, tmp_path / "a", f"--init {head} {QUICK} --subwords 12 --steps 1")
    second = train("train_ctc", blobs, tmp_path / "b", f"--init {first} {QUICK} --lora 4 --steps 1")
    assert infer.load(second).network.vocab == infer.load(first).network.vocab


def test_only_the_same_frozen_weights_pass_their_release_on(adapted, blobs, tmp_path):
    first = shutil.copytree(adapted, tmp_path / "first")
    torch.save(torch.load(first / "best.pt") | {"release": "a/b@c"}, first / "best.pt")
    for rank, release in (4, "a/b@c"), (0, None):  # with no --lora, the adapters are merged into what is frozen
        run = train("train_ctc", blobs, tmp_path / str(rank), f"--init {first} {QUICK} --lora {rank} --steps 1")
        assert torch.load(run / "best.pt")["release"] == release


def test_it_resumes_exactly(head, blobs, tmp_path, monkeypatch):
    flags = f"--init {head} {QUICK} --lora 4 --steps 6"
    whole = train("train_ctc", blobs, tmp_path / "whole", flags)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        stop_at(patch, 3)
        train("train_ctc", blobs, tmp_path / "broken", flags)
    assert_same_run(train("train_ctc", blobs, tmp_path / "broken", flags), whole)


def test_it_exports_audits_and_compares(head, adapted, blobs, tmp_path, capsys):
    export.export(adapted, "onnx", tmp_path / "m.onnx")  # which checks it against torch
    infer.main([str(adapted), "--audit", str(blobs / "speech")])
    assert len(capsys.readouterr().out.splitlines()) == 40
    infer.main([str(head), "--score", str(blobs / "speech"), "--compare", str(adapted)])
    assert '"difference": -' in capsys.readouterr().out


@pytest.mark.parametrize("family", ["Wav2Vec2Bert", "Whisper", "Wav2Vec2", "Hubert", "WavLM"])
def test_it_starts_straight_from_any_release(family, blobs, tmp_path):
    theirs(family, "Model", tmp_path / "release")
    flags = f"--init {tmp_path}/release {QUICK} --lora 2 --steps 3 --freeze-steps 0 --precision bf16"
    run = train("train_ctc", blobs, tmp_path / "run", flags)
    stored = torch.load(run / "last.pt")["weights"]
    assert all(weight.any() for key, weight in stored.items() if key.endswith("lora_b"))
    assert not any("attention.qkv.weight" in checkpoints.plain_key(key) for key in stored)
    assert isinstance(infer.load(run).transcribe(beeps("ab")), str)


def test_a_heads_last_line_is_the_command_that_adapts_it(blobs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("nanoaudio.inference.finishing._USELESS_CER", float("inf"))  # it trains for one step
    theirs("Whisper", "Model", tmp_path / "release")
    train("train_ctc", blobs, tmp_path / "my run", f"--init {tmp_path}/release {QUICK} --steps 1")
    advice, _, command = capsys.readouterr().err.splitlines()[-1].partition(": python train_ctc.py ")
    assert re.search(r"\d+ minutes", advice)
    train_ctc.main([*shlex.split(command), "--steps", "1", *QUICK.split()])
    assert any(map(checkpoints.is_adapter, torch.load(tmp_path / "my run-lora/best.pt")["weights"]))


@needs_int8
@pytest.mark.parametrize("scale", [1, 1e-9])
@pytest.mark.parametrize("has_bf16", [False, True])
def test_gradients_through_int8_are_close_to_those_through_floats(scale, has_bf16, monkeypatch):
    monkeypatch.setattr("nanoaudio.nn.hardware.cpu_has_bf16", lambda: has_bf16)

    def gradients(in_bf16=False):
        encoder.zero_grad()
        with torch.autocast("cpu", enabled=in_bf16):
            frames, _ = encoder(*batch)
        (scale * frames.sin().sum()).backward()
        return torch.cat([weight.grad.flatten() for weight in encoder.parameters() if weight.requires_grad]) / scale

    encoder = models.build_encoder("conformer-medium", layers=2, hidden=256)
    encoder.add_lora(4)
    batch = preprocess.pad([torch.tensor(beeps("ab cd bad"))])
    exact = gradients()
    assert int8.quantise(encoder) == (16, 16)
    assert not any(weight.shape == (256, 256) for weight in encoder.parameters())  # no copy in floats is left
    assert (gradients(has_bf16) - exact).norm() < 0.2 * exact.norm()


def test_the_precision_suits_the_frozen_layers_and_not_the_narrow_adapters(blobs, tmp_path, monkeypatch):
    monkeypatch.setattr("nanoaudio.nn.hardware.cpu_has_bf16", lambda: True)
    flags = "--steps 1 --language-model false"
    start = train("train_ctc", blobs, tmp_path / "start", f"--model conformer-medium --sizes layers=1 {flags}")
    run = train("train_ctc", blobs, tmp_path / "run", f"--init {start} --lora 2 --precision auto {flags}")
    assert torch.load(run / "last.pt")["settings"]["precision"] == "bf16"
