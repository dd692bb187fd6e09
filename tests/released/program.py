"""A user's program, written against the first release: every documented name, argument and flag.

    python program.py FOLDER [PACKAGE]

FOLDER is a copy of v1. With no PACKAGE it says `import infer`, as in a checkout. Never edit this to suit new code.
"""

import contextlib
import importlib
import io
import json
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import torch

os.chdir(sys.argv[1])
PREFIX = f"{sys.argv[2]}." if len(sys.argv) > 2 else ""
FLAGS = json.loads(Path("expected.json").read_text())["flags"]
export, infer, models, preprocess = (
    importlib.import_module(PREFIX + name) for name in ("export", "infer", "models", "preprocess")
)

# ---- docs/python.md

audio = preprocess.read_audio(path="0.wav")
blob = preprocess.load(folder="speech")
assert audio.dtype == np.float32 and np.array_equal(blob.audio(i=0), audio)
assert len(blob) == 6 and blob.text(i=1) == "b a"
assert sorted(blob.split(name="train") + blob.split("val")) == list(range(6))
try:
    preprocess.read_audio("missing.wav")
    raise AssertionError("no error")
except preprocess.InputError as error:
    assert "missing.wav" in str(error)

for preset in "conformer-tiny", "wav2letter-tiny", "wav2vec2-tiny", "musicnn-tiny":
    encoder = models.build_encoder(preset).eval()
    frames, lengths = encoder(torch.tensor(audio)[None], torch.tensor([len(audio)]))
    network = models.CTC(encoder, preprocess.Vocab(symbols=["", "a", "b"]))
    log_probs, _ = network(torch.tensor(audio)[None], torch.tensor([len(audio)]))
    assert log_probs.shape == (1, lengths[0], 3) and frames.shape[1] == lengths[0]
    torch.testing.assert_close(log_probs.exp().sum(2), torch.ones(1, lengths[0]))

model = infer.load(model="ctc.pt", device="auto", batch_seconds=None, precision="fp32")
from_file, from_array = model.apply(["0.wav", audio])
assert from_file["text"] == from_array["text"] == model.transcribe(audio="0.wav")
assert from_file["seconds"] == len(audio) / 16_000
assert all({"word", "start", "end", "confidence"} <= word.keys() for word in from_file["words"])
assert infer.subtitles(words=from_file["words"], seconds=from_file["seconds"], vtt=True).startswith("WEBVTT")
scores = model.score(source="speech", split="train", details=2)
assert {"wer", "cer", "wer_interval", "substitutions", "deletions", "insertions", "skipped", "worst"} <= scores.keys()
assert [row["text"] for row in model.align(audio="0.wav", transcript="ab", max_seconds=30)] == ["ab"]
model.use_search(lm="speech", hotwords=["ab"], order=2, width=4, weight=0.5, word_bonus=1, hotword_bonus=2)
assert model.tune(source="speech").keys() == {"weight", "word_bonus"}

model = infer.load("diffusion-uniform.pt")
model.use_sampler(steps=4, guidance=1.5, resample=2, jump=1, progressive=True, seed=1)
assert model.transcribe(audio) == model.transcribe(audio)
infer.load("caption.pt").draw_attention(audio="0.wav", path="looks.png")
assert Path("looks.png").read_bytes().startswith(b"\x89PNG")
assert (export.export(model="ctc-wav2vec2.pt", to="hf", out="hf", push=None) / "model.safetensors").exists()

# ---- --help

used = {name: set() for name in FLAGS}


def run(name, line):
    words = shlex.split(line)
    used[name] |= {word for word in words if word.startswith("--")}
    with contextlib.redirect_stdout(io.StringIO()) as out:
        importlib.import_module(PREFIX + name).main(words)
    return out.getvalue()


Path("t.csv").write_text("f;said;who\n0.wav;Ab!;x\n")
Path("text.txt").write_text("ab")
Path("glove.txt").write_text("it 1 2 3\n")
Path("c.yaml").write_text("seed: 1")
COLUMNS = "--audio-column f --text-column said --speaker-column who --encoding cp1251"
run(
    "preprocess",
    f"t.csv --out blob --val t.csv --val-fraction 0.2 --kind speech --keep-case --keep-punctuation --max-seconds 5 "
    f"--min-kept 1 --workers 1 {COLUMNS}",
)
assert preprocess.load("blob").text(0) == "Ab!"

SHARED = """--config c.yaml --seed 2 --batch-seconds 1 --accumulate 2 --optimizer adam --lr 1e-3 --schedule linear
    --warmup 0.1 --lr-decay 0.5 --plateau-patience 2 --patience 9 --weight-decay 0 --clip 1 --dropout 0.1
    --overfit false --val-every 50 --log-every 1 --save-minutes 5 --keep 1 --tensorboard false --nprocs 1 --device cpu
    --precision fp32 --compile false --recompute --shard-optimizer"""
OWN = {
    "train_ctc": """--data speech --init ctc.pt --subwords 0 --speed 0.1 --warp 0 --time-mask 0.1 --channel-mask 0.1
        --join 0.5 --intermediate 0.1 --consistency 0.1 --freeze-convs false --freeze-layers 1 --freeze-steps 1
        --cache-gb 1""",
    "pretrain_ssl": """--data speech --init ssl.pt --objective wav2vec2 --crop-seconds 1 --mask-prob 0.5 --mask-length 2
        --codes 4 --groups 2 --negatives 5 --diversity 1 --feature-penalty 1 --feature-gradient 1 --temperature 1
        --min-temperature 0.1 --temperature-decay 0.9 --layer-drop 0""",
    "train_diffusion": """--data speech --init ctc.pt --denoiser tiny --noise uniform --layers 1-2 --align true
        --cross-entropy 1 --drop-audio 0.1 --augment 1 --join 0.1 --variants 2 --cache-gb 1 --sample-steps 1
        --val-clips 1""",
    "train_caption": """--data captions --init caption.pt --decoder late --width 8 --tagging 0.5 --min-count 1
        --glove glove.txt --freeze-words --freeze-encoder --chunk-seconds 2 --shift 0 --channel-mask 0 --cache-gb 1
        --beam 2""",
}
for script, own in OWN.items():
    run(script, f"{SHARED} {own} --out {script} --steps 1")
    run(script, f"{SHARED} {own} --out {script} --epochs 1 --resume {script}/last.pt")
    assert len(Path(script, "metrics.jsonl").read_text().splitlines()) > 1
    try:
        run(script, f"{own} --model conformer-tiny")
        raise AssertionError("--model beside --init was not refused")
    except SystemExit as error:
        assert "brings its own encoder" in str(error)

run("infer", "ctc.pt 0.wav --format srt --out subtitles --overwrite --batch-seconds 5 --device cpu --precision int8")
assert Path("subtitles/0.srt").exists()
assert json.loads(run("infer", f"ctc.pt --score t.csv --split all --details 2 {COLUMNS}"))["words"] == 1
line = "--lm speech --lm-order 2 --lm-weight 1 --word-bonus 0 --tune speech --save-lm lm.arpa --beam 2"
assert "text" in json.loads(run("infer", f"ctc.pt 0.wav --format jsonl {line} --hotwords a,ab --hotword-bonus 1"))
assert "\\data\\" in Path("lm.arpa").read_text()
assert json.loads(run("infer", "ctc.pt 0.wav --align text.txt --min-score 0 --max-seconds 9"))["text"] == "ab"
line = "--steps 3 --guidance 2 --resample 2 --jump 1 --progressive --seed 1 --show-steps"
assert run("infer", f"diffusion-uniform.pt 0.wav {line}").endswith("\n")
assert run("infer", "caption.pt 0.wav --length-penalty 2 --attention heard.png").strip()
assert run("export", "ssl.pt --to hf --out ssl-hf").strip() == "ssl-hf"
try:
    run("export", "ctc.pt --to onnx --out m.onnx --push me/model")  # test_export.py uploads, to a mock
    raise AssertionError("--push of ONNX was not refused")
except SystemExit as error:
    assert "--push" in str(error)

assert {name: set(flags) for name, flags in FLAGS.items()} == used
print("kept")
