"""Decoding, language models, alignment, subtitles, scores and ONNX."""

import gzip
import itertools
import json
import math
import shutil
from collections import defaultdict

import numpy as np
import pytest
import soundfile
import torch
import torchaudio
from helpers import WORDS, beeps, train
from hypothesis import given, settings
from hypothesis import strategies as st

from nanoaudio import analysis, export, infer, int8, models, preprocess, timing
from nanoaudio.beam import BeamSearch, Emissions
from nanoaudio.console import InputError
from nanoaudio.corpora import Corpus
from nanoaudio.ngram import END, START, UNKNOWN, NGram

SYMBOLS = ["", " ", "a", "b"]
LM = NGram.build([["a", "ab"], ["ab", "b", "a"], ["a", "a"]])
seeds = st.integers(0, 10_000)


def emissions_of(log_p):
    return Emissions(-np.sort(-log_p, 1), np.argsort(-log_p, 1))


def random_log_p(seed, n_frames):
    return np.log(np.random.default_rng(seed).dirichlet([0.7] * 4, n_frames))


@pytest.fixture(scope="module")
def model(ctc_run):
    return infer.load(ctc_run)


@settings(max_examples=60)
@given(seeds, st.integers(1, 5), st.booleans())
def test_beam_search_equals_exhaustive_search(seed, n_frames, with_lm):
    log_p, totals = random_log_p(seed, n_frames), defaultdict(float)
    for path in itertools.product(range(4), repeat=n_frames):
        totals[tuple(k for k, _ in itertools.groupby(path) if k)] += math.exp(log_p[range(n_frames), path].sum())

    def score(labels):
        words = "".join(SYMBOLS[i] for i in labels).split()
        total, history = math.log(totals[labels]) + 1.5 * words.count("b"), (START,)
        for word in [*words, END] if with_lm else []:
            value, history = LM.score(history, word)
            total += 0.7 * (value - (6 + len(word)) * (word not in {*LM.words, END})) + 2 * (word != END)
        return total

    search = BeamSearch(SYMBOLS, LM if with_lm else None, 10**6, 0.7, 2, ["b"], 1.5, -math.inf, math.inf)
    assert score(tuple(search(emissions_of(log_p)))) == pytest.approx(max(map(score, totals)))


def test_hotwords_raise_whole_words_only():
    a_or_b, b = [0.01, 0.01, 0.38, 0.6], [1e-6, 1e-6, 1e-6, 1]
    search = BeamSearch(SYMBOLS, hotwords=["a"])
    assert search(emissions_of(np.log([a_or_b]))) == [2]
    assert search(emissions_of(np.log([a_or_b, b[::-1], b]))) == [3, 3]
    for symbols, frames in (SYMBOLS, [a_or_b, [1e-6, 1, 1e-6, 1e-6], b]), (["", "x", "北", "京"], [a_or_b, b[::-1], b]):
        search = BeamSearch(symbols, hotwords=[f"{symbols[2]} {symbols[3]}"])
        assert search(emissions_of(np.log(frames)))[0] == 2 and search(emissions_of(np.log(frames[:1]))) == [3]


@given(st.lists(st.lists(st.sampled_from("abcd"), max_size=5), min_size=1, max_size=8), st.integers(1, 4))
def test_ngram_probabilities_sum_to_one(sentences, order):
    lm = NGram.build(sentences, order)
    for context in [(START,), (START, "a"), ("a", "b", "c"), (UNKNOWN,)]:
        assert sum(math.exp(lm.score(context, word)[0]) for word in [*lm.words, END, "zebra"]) == pytest.approx(1)


def test_arpa_files(model, tmp_path, capsys):
    (tmp_path / "lm.gz").write_bytes(gzip.compress(LM.arpa().replace("ab", "AB").encode()))
    lm = infer._language_model(tmp_path / "lm.gz", model.network.vocab, 3, Corpus())
    assert lm.log_p == pytest.approx(LM.log_p, abs=1e-5) and lm.backoff == pytest.approx(LM.backoff, abs=1e-5)
    assert "AB to ab" in capsys.readouterr().err
    for name, content, message in ("cut.arpa", LM.arpa()[:-30], r"cut.arpa:\d+"), ("ru.txt", "да нет", "alphabet"):
        (tmp_path / name).write_bytes(content.encode())
        with pytest.raises(InputError, match=message):
            infer._language_model(tmp_path / name, model.network.vocab, 3, Corpus())


@given(seeds, st.lists(st.integers(1, 3), min_size=1, max_size=5))
def test_alignment_equals_torchaudio(seed, labels):
    log_p = random_log_p(seed, 12)
    path, scores = torchaudio.functional.forced_align(torch.tensor(log_p)[None], torch.tensor([labels]))
    spans = torchaudio.functional.merge_tokens(path[0], scores[0])
    assert [t[:3] for t in timing.align(emissions_of(log_p), labels).values()] == [
        (s.token, s.start, s.end) for s in spans
    ]


def test_alignment_keeps_the_marks_and_spaces_of_unspaced_text():
    vocab = preprocess.Vocab.build([text := "ที่นี่ ครับ"], {})
    path = np.array([[label, 0] for label in vocab.encode(text)]).flatten()
    (row,) = timing.sentences(emissions_of(np.log(1e-4 + np.eye(len(vocab))[path])), text, vocab, 0.1, 2.2, 30)
    assert row["text"] == text and row["score"] > 0.99


def test_alignment_follows_its_band(monkeypatch):
    monkeypatch.setattr(timing, "_BAND", 40)
    labels = np.random.default_rng(0).integers(1, 4, 300)
    path = np.stack([labels, 0 * labels, 0 * labels], 1).flatten()
    tokens = timing.align(emissions_of(np.log(0.01 + 0.96 * np.eye(4)[path])), labels.tolist())
    assert [token.start for token in tokens.values()] == list(range(0, 900, 3))


@settings(max_examples=40)
@given(st.integers(1_600, 400_000) | st.sampled_from([n * 64_000 + d for n in (2, 3) for d in (-1, 0, 1, 640)]))
def test_windows_give_each_frame_once(model, n_samples):
    def numbered(audio, lengths):  # the audio is a ramp, so a window knows where it starts
        counts = model.network.encoder.n_frames(lengths)
        frames = [
            round(float(row[0]) / 640) + np.arange(n)[:, None] for row, n in zip(audio, counts.tolist(), strict=True)
        ]
        return [Emissions(ids, ids) for ids in frames]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "_top_symbols", numbered)
        (joined,) = model._emissions([np.arange(n_samples, dtype=np.float32)])
    assert joined.ids[:, 0].tolist() == list(range(model.network.encoder.n_frames(torch.tensor(n_samples))))


def test_long_recordings_silence_and_word_times(model):
    text = " ".join(np.random.default_rng(1).choice(WORDS, 80))
    long, *empty = model.apply([beeps(text), np.zeros(300_000), np.ones(3), np.zeros(0)])
    assert long["text"] == text and [(result["text"], result["words"]) for result in empty] == [("", [])] * 3
    starts = 0.1 * np.cumsum([1] + [len(word) + 1 for word in text.split()[:-1]])
    assert np.abs([word["start"] for word in long["words"]] - starts).max() < 0.2
    assert all(word["start"] < word["end"] <= long["seconds"] and 0 < word["confidence"] <= 1 for word in long["words"])


def test_files_are_answered_in_order_and_a_bad_one_stops_nothing(ctc_run, corpus, tmp_path, capsys):
    files, alone = (
        [str(corpus / name) for name in ("3.wav", "none.wav", "1.wav", "2.wav")],
        shutil.copy(ctc_run / "best.pt", tmp_path),
    )
    with pytest.raises(SystemExit, match="could not be read"):
        infer.main([alone, *files, "--format", "jsonl"])
    out, err = capsys.readouterr()
    texts = {clip.audio: clip.texts[0] for clip in Corpus().add(corpus / "speech.csv")}
    assert [(row["audio"], row["text"]) for row in map(json.loads, out.splitlines())] == [
        (f, texts[f]) for f in files if f in texts
    ]
    assert "none.wav: no such file" in err
    with pytest.raises(SystemExit, match="--steps does not apply"):
        infer.main([alone, files[0], "--steps", "3"])


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_subtitles_are_readable_and_read_back(kind, ctc_run, tmp_path):
    soundfile.write(tmp_path / "talk.wav", beeps(text := " ".join(WORDS * 10)), 16_000)
    infer.main([str(ctc_run), str(tmp_path), "--format", kind, "--out", str(tmp_path), "--beam", "4"])
    with pytest.raises(SystemExit, match="--overwrite"):
        infer.main([str(ctc_run), str(tmp_path), "--format", kind, "--out", str(tmp_path)])
    cues = Corpus().add(tmp_path)
    times = [time for cue in cues for time in (cue.start, cue.end)]
    assert (
        " ".join(cue.texts[0] for cue in cues) == text and times == sorted(times) and times[-1] <= len(text) / 10 + 0.2
    )
    assert len(cues) > 1 and max(map(len, (tmp_path / f"talk.{kind}").read_text().splitlines())) <= 42


def test_align_writes_a_manifest_despite_an_imperfect_transcript(ctc_run, tmp_path, capsys):
    spoken = ["cd cd cd", "ab bad dac", "dac ab", "bad bad ab dac"]
    soundfile.write(tmp_path / "book.wav", np.concatenate([beeps(f" {text} ") for text in spoken]), 16_000)
    (tmp_path / "book.txt").write_text("Ab bad\ndac. Dac, ab! Cd ab cd ab cd ab cd. Bad bad ab dac.")
    infer.main([str(ctc_run), str(tmp_path / "book.wav"), "--align", str(tmp_path / "book.txt")])
    out, err = capsys.readouterr()
    assert "not found" in err and all(json.loads(line)["score"] > 0.8 for line in out.splitlines())
    (tmp_path / "clips.jsonl").write_text(out)
    preprocess.main([str(tmp_path / "clips.jsonl"), "--out", str(tmp_path / "blob")])
    blob = preprocess.load(tmp_path / "blob")
    assert [blob.text(i) for i in range(3)] == spoken[1:]
    assert [json.loads(line)["start"] for line in out.splitlines()][1:] == pytest.approx([2.6, 3.6], abs=0.2)


def test_score_with_a_tuned_language_model(ctc_run, blobs, capsys):
    blob = str(blobs / "speech")
    infer.main([str(ctc_run), "--score", blob, "--lm", blob, "--tune", blob, "--details"])
    out, err = capsys.readouterr()
    assert json.loads(out)["wer"] == 0 and "train split" in err and "tuned on" in err


@pytest.mark.parametrize(("lost", "split", "skipped"), [("train", None, 0), ("test", None, 1), ("train", "all", 1)])
def test_only_the_scored_split_must_be_whole(lost, split, skipped, ctc_run, corpus, tmp_path):
    table = tmp_path / "t.csv"
    table.write_text(f"audio,text,split\n{corpus}/0.wav,ab,train\n{corpus}/1.wav,ab,test\ngone.wav,ab,{lost}")
    assert infer.load(ctc_run).score(table, split)["skipped"] == skipped


def test_a_table_named_txt_gives_a_language_model_of_its_transcripts(ctc_run, corpus, tmp_path):
    (tmp_path / "list.txt").write_text(f"{corpus}/0.wav|ab cd\n{corpus}/1.wav|bad\n")
    model = infer.load(ctc_run)
    model.use_search(tmp_path / "list.txt")
    assert model.search.lm.words == {"ab", "cd", "bad"}


def test_error_analysis():
    report = analysis.report(["a b c", "", "d e"], ["a x c", "oh", "d"], list("123"), ["p", "p", "q"], details=5)
    assert [report[key] for key in ("substitutions", "deletions", "insertions", "wer")] == [1, 1, 1, 0.6]
    assert report["speakers"] == {"p": 2 / 3, "q": 0.5} and report["wer_interval"][0] < 0.6 < report["wer_interval"][1]
    assert {"reference": "b", "hypothesis": "x", "count": 1} in report["confusions"]
    assert report["worst"][2]["hyp"] == "d *"


@pytest.mark.parametrize("preset", ["conformer-tiny", "wav2letter-tiny", "wav2vec2-tiny"])
def test_onnx_runs_at_other_shapes(preset, blobs, tmp_path):
    import onnxruntime

    run = train("train_ctc", blobs, tmp_path, f"--model {preset} --steps 1")
    session = onnxruntime.InferenceSession(export.export(run, "onnx", tmp_path / "m.onnx"))
    audio, network = np.stack([beeps("ab cd bad", seed) for seed in range(5)]), infer.load(run).network
    expected = network(torch.tensor(audio), torch.full([5], audio.shape[1]))[0]
    np.testing.assert_allclose(session.run(None, {"audio": audio})[0], expected, atol=2e-3)
    assert json.loads((tmp_path / "m.vocab.json").read_text())["symbols"] == network.vocab.symbols


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_lower_precision_gives_the_same_words(precision, ctc_run, corpus, capsys, monkeypatch):
    outputs, log_ps, greedy = [], [], timing.greedy
    monkeypatch.setattr(timing, "greedy", lambda emissions: log_ps.append(emissions.log_p) or greedy(emissions))
    for name in "fp32", precision:
        infer.main([str(ctc_run), *(str(corpus / f"{i}.wav") for i in range(3)), "--format=jsonl", "--precision", name])
        outputs.append([json.loads(line) for line in capsys.readouterr().out.splitlines()])
    assert [row["text"] for row in outputs[0]] == [row["text"] for row in outputs[1]]
    assert 1e-4 < np.abs(log_ps[0] - log_ps[3]).max() < 1  # the flag took effect


@torch.no_grad()
def test_int8_stays_close_in_any_batch():
    torch.manual_seed(0)
    encoder = models.build_encoder("wav2vec2-small", layers=1).eval()
    clips = [torch.randn(8_000), 30 * torch.randn(12_000)]
    exact = encoder(*preprocess.pad(clips[:1]))[0][0]
    int8.quantise(encoder)
    assert encoder.front.convs[1].weight.numel() == encoder.blocks[0].mlp[0].weight.numel() == 0
    for batch in clips[:1], clips:
        assert (encoder(*preprocess.pad(batch))[0][0, : len(exact)] - exact).norm() < 0.1 * exact.norm()
    with pytest.raises(preprocess.InputError, match="for a CPU"):
        infer.load("runs/any", "cuda", precision="int8")


def test_devices_may_have_a_number(ctc_run):
    assert infer.load(ctc_run, torch.device("cpu", 0)).transcribe(beeps("ab")) == "ab"
    for device, message in ("cuda:7", "no such device number 7"), ("gpu", "unknown"), ("cuda:x", "unknown"):
        with pytest.raises(InputError, match=message):
            infer.load(ctc_run, device)


def test_one_string_of_hotwords_is_words_and_not_letters(ctc_run):
    model = infer.load(ctc_run)
    model.use_search(hotwords="bad,ab cd")
    assert list(model.search.hotwords) == ["bad", "ab cd"]
