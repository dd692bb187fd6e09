import itertools
import json

import numpy as np
import pytest
import torch
from helpers import ROOT, beeps, metrics, train, weights
from nanoaudio.train_caption import END, START

from nanoaudio import checkpoints, infer, models, preprocess, train_caption

DECODERS = ["transformer", "attention", "early", "late"]


def random_captioner(decoder, max_words=3):
    torch.manual_seed(0)
    options = dict(decoder=decoder, width=8, word_dim=8, chunk_seconds=1, max_words=max_words, no_repeat=3)
    model = train_caption.Captioner(models.build_encoder("musicnn-tiny"), [*train_caption.SPECIALS, *"abc"], options)
    model.out.parametrizations.weight.original0.data *= 5
    return model.eval().requires_grad_(False), torch.randn(2, 6, model.encoder.dim), torch.tensor([6, 3])


@pytest.mark.slow
@pytest.mark.parametrize("decoder", DECODERS)
def test_a_wide_beam_is_exhaustive_search_whatever_the_padding(decoder):
    model, frames, lengths = random_captioner(decoder)
    options = [[*words, END][:3] for n in (1, 2, 3) for words in itertools.product((4, 5, 6), repeat=n)]
    for i, (words, looks) in enumerate(train_caption.describe(model, (frames, lengths), beam=50)):
        heard = model.listen(frames[i : i + 1, : lengths[i]], lengths[i : i + 1])
        scores = [
            model(torch.tensor([[START, *o[:-1]]]), *heard)[0][0].log_softmax(1)[range(len(o)), o].mean()
            for o in options
        ]
        assert words == [model.words[w] for w in options[np.argmax(scores)] if w != END]
        torch.testing.assert_close(looks.sum(1), torch.ones(len(words)))


def test_always_a_caption_with_no_special_token_or_loop():
    model, frames, lengths = random_captioner("attention", max_words=12)
    model.out.bias[:4] = torch.tensor([90.0, 90, 90, 50])
    assert [len(words) for words, _ in train_caption.describe(model, (frames, lengths), beam=2)] == [1, 1]
    model.out.bias[3:5] = torch.tensor([-50.0, 50])
    words = train_caption.describe(model, (frames, lengths))[0][0]
    assert words.count("a") > 5 and len({tuple(words[i : i + 3]) for i in range(len(words) - 2)}) == len(words) - 2


def test_whole_songs_are_encoded_in_chunks():
    model, song = random_captioner("late")[0], 0.1 * torch.randn(1, 45_000)
    frames, lengths = model.encode(song, torch.tensor([45_000]))
    last = model.encode(song[:, 30_000:], torch.tensor([15_000]))[0]
    assert lengths == 3 * last.shape[1]
    torch.testing.assert_close(frames[:, -last.shape[1] :], last, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_learns_to_listen_then_lends_its_frozen_encoder(blobs, corpus, tmp_path, capsys):
    run = train("train_caption", blobs, tmp_path / "a", "--steps 200 --val-every 200")
    assert metrics(run)[-1]["val_cider"] > metrics(run)[-1]["val_cider_other_clips"]
    assert [infer.load(run).transcribe(beeps(text)).split()[-1] for text in ("cd ab", "ab cd")] == ["cd", "ab"]
    infer.main([str(run), str(corpus / "0.wav"), "--attention", str(tmp_path / "a.png")])
    infer.main([str(run), "--score", str(corpus / "captions.csv")])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["bleu1"] > 0.9
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "glove.txt").write_text("zebra 9 9 9\nfirst 1 2 3\nab 4 5 6\n")
    train(
        "train_caption",
        blobs,
        tmp_path / "b",
        f"--init {run} --steps 3 --decoder early --precision bf16 --glove {tmp_path}/glove.txt --freeze-words",
    )
    saved = checkpoints.load_checkpoint(tmp_path / "b")
    assert all(w.equal(saved["weights"][key]) for key, w in weights(run).items() if key.startswith("encoder."))
    assert saved["weights"]["embed.weight"][saved["spec"]["words"].index("first")].tolist() == [1, 2, 3]


@pytest.mark.slow
def test_tapped_layers_are_heard_as_standardised_means_and_deviations(blobs, ctc_run, tmp_path):
    flags = f"--init {ctc_run} --layers 1,3 --frame-seconds 9 --steps 60 --val-every 60"
    model = infer.load(train("train_caption", blobs, tmp_path, flags)).network
    data = preprocess.load(blobs / "captions")
    batch = data.batch(data.split("train"))
    frames, lengths = model.encode(batch.audio, batch.lengths)
    states, n_frames = model.encoder.upper(*model.encoder.lower(batch.audio, batch.lengths))
    tapped = torch.cat([states[1], states[3]], 2)[0, : n_frames[0]]
    torch.testing.assert_close(frames[0, 0], torch.cat([tapped.mean(0), tapped.std(0, correction=0)]))
    assert (lengths == 1).all() and model.standardise(frames).mean(0).abs().max() < 0.05
    assert metrics(tmp_path)[-1]["val_exact"] > 0.5


def test_parts_of_one_recording_are_scored_apart(corpus, tmp_path):
    rows = "".join(f"\n{corpus}/0.wav,{start},{start + 0.15},a beep" for start in (0, 0.1, 0.2))
    (tmp_path / "t.csv").write_text("audio,start,end,caption" + rows)
    preprocess.main([str(tmp_path / "t.csv"), "--out", str(tmp_path / "blob")])
    model = infer.load(ROOT / "tests/released/v1/caption.pt")
    assert [model.score(tmp_path / source, "all")["clips"] for source in ("t.csv", "blob")] == [3, 3]


@pytest.mark.slow
def test_the_truest_captions_are_kept_and_not_the_rarest(blobs, tmp_path, monkeypatch):
    validations = iter([{"rouge_l": 0.9, "cider": 7.0}, {"rouge_l": 1.0, "cider": 6.0}])
    monkeypatch.setattr(train_caption, "validate", lambda *_: next(validations) | {"loss": 1.0})
    run = train("train_caption", blobs, tmp_path, "--steps 2 --val-every 1")
    assert all(weight.equal(weights(run)[key]) for key, weight in weights(run, "best.pt").items())
