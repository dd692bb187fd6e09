"""The caches of frozen networks' output."""

import json
import shutil
from functools import partialmethod
from unittest.mock import MagicMock

import pytest
import torch
from foreign import theirs
from helpers import ROOT, assert_same_run, beeps, lay_out, metrics, talk, train

from nanoaudio import cache_folder, export, infer, models, preprocess, train_ctc
from nanoaudio.nn import hardware
from nanoaudio.training import feature_cache, feature_store
from nanoaudio.training.feature_store import TEST_SOUND, FeatureStore

pytestmark = pytest.mark.slow


QUICK = "--nonspeech-seconds 0"  # the usual amount is more than the whole corpus
CLIPS_ONLY = f"{QUICK} --language-model false"  # fitting that would also cache the frames of the test sound


def test_the_memory_cache_is_bounded_and_gives_what_the_network_gives(blobs):
    encoder, batch = models.build_encoder("wav2vec2-tiny"), preprocess.load(blobs / "speech").batch(range(6))
    expected, lengths = encoder.lower(batch.audio, batch.lengths)
    valid, calls = models.valid_mask(expected, lengths), []

    def compute(audio, lengths, key):
        calls.append(key)
        return encoder.lower(audio, lengths)

    for n_bytes in 1e9, 2e4:
        cache = feature_cache.FeatureCache(compute, torch.device("cpu"), "fp32", n_bytes, identity="")
        first = cache(batch.audio, batch.lengths, batch.ids)
        calls.clear()
        assert cache(batch.audio, batch.lengths, batch.ids)[0].equal(first[0]) and first[1].equal(lengths)
        torch.testing.assert_close(first[0][valid], expected[valid], atol=2e-3, rtol=2e-3)
        assert len(calls) == 6 - len(cache.kept) and (len(calls) == 0) == (n_bytes == 1e9)
    assert 0 < sum(row.nbytes for row in cache.kept.values()) <= 2e4


def test_a_crop_is_not_given_the_features_of_another(ctc_run, blobs, tmp_path, monkeypatch):
    monkeypatch.setattr(models.Run, "plan", partialmethod(models.Run.plan, max_seconds=0.45))
    with pytest.raises(SystemExit, match="cropped"):
        train("train_ctc", blobs, tmp_path, f"--init {ctc_run} --freeze-layers 1 --steps 2")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    theirs("Wav2Vec2Bert", "Model", folder := tmp_path_factory.mktemp("release"))
    return folder


@pytest.fixture
def computed(tmp_path, monkeypatch):
    """Even a tiny encoder's features go to disk. Returns the digests of the clips that are computed."""
    monkeypatch.setenv("NANOAUDIO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(feature_cache, "ON_DISK_FROM_PARAMETERS", 0)
    write, written = FeatureStore.write, []
    monkeypatch.setattr(FeatureStore, "write", lambda *args: written.extend({args[1]} - {TEST_SOUND}) or write(*args))
    return written


def test_a_head_learns_and_its_folder_works_anywhere(release, computed, blobs, tmp_path, capsys):
    unvaried = "--speed 0 --time-mask 0 --channel-mask 0 --dropout 0"
    flags = f"--init {release} {QUICK} --head-blocks 1 --precision fp32 {unvaried}"
    run = train("train_ctc", blobs, tmp_path / "run", f"{flags} --steps 100")
    assert min(row.get("val_cer", 1) for row in metrics(run)) < 0.4  # by seed it is 0.07 to 0.2, and about 1 untrained
    assert len(computed) == len(set(computed)) == 40
    assert f"GB in {tmp_path / 'cache'}" in capsys.readouterr().err
    assert not any(".base.blocks." in key for key in torch.load(run / "last.pt")["weights"])
    (frozen,) = run.glob("frozen-*.pt")
    written = frozen.stat().st_mtime_ns
    train("train_ctc", blobs, run, f"{flags} --steps 101")
    assert frozen.stat().st_mtime_ns == written

    heard = infer.load(run).transcribe(beeps("ab cd"))
    moved = run.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "cache")
    assert infer.load(moved).transcribe(beeps("ab cd")) == heard and "ab" in heard
    exported = export.export(moved, "onnx", tmp_path / "m.onnx")  # which checks it against torch
    assert str(ROOT).encode() not in exported.read_bytes()
    assert b"site-packages" not in exported.read_bytes()
    with pytest.raises(preprocess.InputError, match="copy the whole run folder"):
        infer.load(shutil.copy(moved / "best.pt", tmp_path))


def test_the_cache_is_keyed_by_audio_and_encoder_and_a_fill_goes_on(release, computed, blobs, corpus, tmp_path):
    flags = f"--init {release} {CLIPS_ONLY} --steps 2"
    train("train_ctc", blobs, tmp_path / "whole", flags)
    files = sorted(tmp_path.glob("cache/features/*/*.npz"))
    files[0].unlink()
    computed.clear()
    assert_same_run(train("train_ctc", blobs, tmp_path / "again", flags), tmp_path / "whole")
    assert len(computed) == 1

    (corpus / "corrected.csv").write_text((corpus / "speech.csv").read_text().replace("bad", "dab"))
    preprocess.main([str(corpus / "corrected.csv"), "--out", str(tmp_path / "speech")])
    train("train_ctc", tmp_path, tmp_path / "corrected", f"{flags} --head-blocks 1")
    assert len(computed) == 1

    other = theirs("Wav2Vec2Bert", "Model", tmp_path / "other")
    other.encoder.layers[1].ffn1.output_dense.bias.data[0] += 1
    other.save_pretrained(tmp_path / "other")
    train("train_ctc", blobs, tmp_path / "b", f"--init {tmp_path}/other {CLIPS_ONLY} --steps 1")
    assert len(list(tmp_path.glob("cache/features/*"))) == 2
    with pytest.raises(SystemExit, match="other frozen weights"):
        train("train_ctc", blobs, tmp_path / "whole", f"--init {tmp_path}/other {QUICK} --steps 3")


def test_damage_and_deletion_are_mended_within_the_run(release, computed, blobs, tmp_path, monkeypatch):
    flags = f"--init {release} {CLIPS_ONLY} --steps 4 --val-every 2 --cache-gb 0"
    whole = train("train_ctc", blobs, tmp_path / "whole", flags)
    emptied, cut, zeroed, *_ = tmp_path.glob("cache/features/*/*.npz")
    emptied.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:200])
    zeroed.write_bytes(zeroed.read_bytes()[:128].ljust(zeroed.stat().st_size, b"\0"))
    computed.clear()
    assert_same_run(train("train_ctc", blobs, tmp_path / "damaged", flags), whole)
    assert len(computed) == 3

    validate = train_ctc.validate
    monkeypatch.setattr(train_ctc, "validate", lambda *args: shutil.rmtree(tmp_path / "cache") or validate(*args))
    assert_same_run(train("train_ctc", blobs, tmp_path / "deleted", flags), whole)


@pytest.mark.parametrize("from_frame", [0, 275])
def test_an_edit_of_the_code_is_noticed(from_frame, release, computed, blobs, tmp_path, monkeypatch):
    train("train_ctc", blobs, tmp_path / "before", f"--init {release} {QUICK} --steps 1")
    tapped = models.Head.tapped

    def edited(*args):
        x, lengths = tapped(*args)
        return torch.cat([x[:, :from_frame], x[:, from_frame:].relu()], 1), lengths

    monkeypatch.setattr(models.Head, "tapped", edited)
    train("train_ctc", blobs, tmp_path / "after", f"--init {release} {QUICK} --steps 1")
    assert len(computed) == 80


def test_the_oldest_features_make_room(release, computed, blobs, tmp_path, monkeypatch):
    def n_bytes():
        return sum(file.stat().st_size for file in tmp_path.glob("cache/features/*/*"))

    train("train_ctc", blobs, tmp_path / "a", f"--init {release} {CLIPS_ONLY} --steps 1 --layers 1")
    bound = 1.5 * n_bytes()
    monkeypatch.setenv("NANOAUDIO_CACHE_GB", str(bound / 1e9))
    train("train_ctc", blobs, tmp_path / "b", f"--init {release} {CLIPS_ONLY} --steps 1 --layers 2")
    assert 0.9 * bound < n_bytes() <= bound
    train("train_ctc", blobs, tmp_path / "c", f"--init {release} {CLIPS_ONLY} --steps 1 --layers 2")
    assert len(computed) == 80


def test_trimming_leaves_the_users_own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOAUDIO_CACHE", str(tmp_path))
    monkeypatch.setenv("NANOAUDIO_CACHE_GB", "0")
    own = ["features/mfcc/a.npy", f"features/{'0' * 16}/a.npy", "int8/model.pt"]
    lay_out(tmp_path, dict.fromkeys([*own, f"features/{'0' * 16}/{'a' * 40}.npy", f"int8/{'f' * 16}.pt"], "content"))
    cache_folder.trim(in_use=[])
    assert set(tmp_path.glob("**/*.*")) == {tmp_path / name for name in own}


def test_scoring_and_auditing_use_the_cache(release, computed, blobs, corpus, tmp_path):
    run = train("train_ctc", blobs, tmp_path / "run", f"--init {release} {QUICK} --steps 1")
    model = infer.load(run)
    model.keep_features()
    heard, features_of = [], model.network.encoder.features
    model.network.encoder.features = lambda *clips: heard.append(1) or features_of(*clips)
    cached = model.score(corpus / "speech.csv", "train")
    assert not heard
    infer.main([str(run), "--audit", str(blobs / "speech")])
    assert len(computed) == 40
    shutil.rmtree(tmp_path / "cache")
    assert model.score(corpus / "speech.csv", "train") == cached


def test_drafting_again_runs_no_encoder_and_stays_within_the_bound(
    release, computed, blobs, tmp_path, monkeypatch, capsys
):
    def draft(run, *recordings):
        infer.main([str(run), *map(str, recordings), "--format", "jsonl"])
        return json.loads(capsys.readouterr().out.splitlines()[0])

    flags = f"--init {release} {CLIPS_ONLY} --steps 1"
    runs = [train("train_ctc", blobs, tmp_path / str(seed), f"{flags} --seed {seed}") for seed in (0, 1)]
    recordings = [talk(tmp_path / f"{seed}.wav", seed) for seed in range(6)]
    first = draft(runs[0], recordings[0])
    assert first["words"] == next(infer.load(runs[0]).apply(recordings[:1]))["words"]
    with monkeypatch.context() as patch:
        patch.delattr(models.Head, "tapped")
        assert draft(runs[0], recordings[0]) == first != draft(runs[1], recordings[0])

    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setenv("NANOAUDIO_CACHE_GB", "0")
    monkeypatch.setattr(feature_store, "_TRIM_EVERY_BYTES", 0)
    draft(runs[0], *recordings)
    assert len(list(tmp_path.glob("cache/features/*/*"))) == 1  # the last


def test_a_command_hears_the_test_sound_again_when_the_code_has_changed(
    release, computed, blobs, tmp_path, monkeypatch
):
    run = train("train_ctc", blobs, tmp_path / "run", f"--init {release} {CLIPS_ONLY} --steps 1")
    before = infer.load(run)._making()
    assert infer.load(run)._making() == before != infer.load(run, precision="bf16")._making()
    (edited := tmp_path / "models.py").write_text((ROOT / "models.py").read_text() + "# an edit")
    monkeypatch.setattr(models, "__file__", str(edited))
    assert infer.load(run)._making() != before


def cut_short(file):
    file.write_bytes(file.read_bytes()[:999])


def flip_a_bit_of_a_weight(file):
    data = bytearray(file.read_bytes())
    largest = max(torch.load(file)["weights"].values(), key=torch.numel)
    data[data.index(largest.numpy().tobytes())] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("damage", [lambda file: file.unlink(), cut_short, flip_a_bit_of_a_weight])
def test_frozen_weights_are_restored(damage, release, computed, blobs, tmp_path):
    run = train("train_ctc", blobs, tmp_path / "run", f"--init {release} {QUICK} --steps 1")
    damage(next(run.glob("frozen-*.pt")))
    with pytest.raises(preprocess.InputError, match="repeat its training command"):
        infer.load(run)
    infer.load(train("train_ctc", blobs, run, f"--init {release} {QUICK} --steps 1"))


@pytest.mark.parametrize("family, flags", [("Whisper", ""), ("Wav2Vec2", "--freeze-layers 1")])
def test_what_is_frozen_has_no_dropout(family, flags, blobs, tmp_path, monkeypatch):
    def loss(model, batch, *others, ours=train_ctc.ctc_loss):
        passes.extend(model.encoder.lower(batch.audio, batch.lengths)[0] for _ in range(2))
        return ours(model, batch, *others)

    passes = []
    monkeypatch.setattr(train_ctc, "ctc_loss", loss)
    theirs(family, "Model", tmp_path / "release")
    train(
        "train_ctc", blobs, tmp_path / "run", f"--init {tmp_path}/release {QUICK} --steps 1 --noise generated {flags}"
    )
    assert torch.equal(*passes)


@pytest.mark.parametrize("script", ["train_diffusion", "train_caption"])
@pytest.mark.parametrize("family", ["Wav2Vec2Bert", "Whisper"])
def test_releases_serve_the_other_scripts(script, family, computed, blobs, tmp_path):
    theirs(family, "Model", tmp_path / "release")
    flags = f"--init {tmp_path}/release --steps 2" + " --variants 1" * (script == "train_diffusion")
    model = infer.load(train(script, blobs, tmp_path / "run", flags))
    assert computed and len(model.network.encoder.blocks) == 3 and isinstance(model.transcribe(beeps("ab")), str)


def test_the_wait_is_counted_in_audio_since_the_longest_clips_come_first(
    release, computed, blobs, tmp_path, monkeypatch
):
    monkeypatch.setattr(feature_cache, "progress_bar", new_bar := MagicMock())
    train("train_ctc", blobs, tmp_path / "run", f"--init {release} {CLIPS_ONLY} --steps 1")
    done = [call.args[0] for call in new_bar.return_value.__enter__.return_value.update.call_args_list]
    assert done[0] > done[-1] and sum(done) == new_bar.call_args.args[1]


def test_lack_of_room_is_told_before_the_long_work(release, computed, blobs, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    for full, message in ("run", "the model needs"), ("cache", "the features need"):
        with monkeypatch.context() as patch, pytest.raises(SystemExit, match=message):
            patch.setattr(
                shutil, "disk_usage", lambda path, full=full: usage._replace(free=9) if full in path.parts else usage
            )
            train("train_ctc", blobs, tmp_path / "run", f"--init {release} {QUICK}")
    monkeypatch.setattr(hardware, "memory_bytes", lambda: 1e8)
    with pytest.raises(SystemExit, match="GB of memory"):
        train("train_ctc", blobs, tmp_path / "run", f"--init {release} {QUICK}")
    assert len(computed) == 1
