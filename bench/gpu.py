"""How fast each method trains on a GPU, and how fast a model transcribes, beside the peers. It downloads nothing.

    pip install -e ".[bench]"
    python -m bench.gpu --out runs/gpu                  # every work; each takes under five minutes
    python -m bench.gpu --out runs/gpu --only ctc,ssl   # or only some, or single rows: --only ctc-compiled
    python -m bench.gpu --out runs/gpu --rehearse       # tiny sizes, on a CPU

The audio is the demo's synthetic speech, cut to LibriSpeech's lengths, with random text. Each row has a process of its
own. They compile at the same time, and then take turns with the GPU. Rows are added to rows.jsonl as they end, and each
has a log with its slowest kernels.
"""

import argparse
import json
import multiprocessing
import os
import signal
import string
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import soundfile
import torch
from torch import Tensor

from bench import peers
from bench.meter import Finished, Meter, counting_flops, peak_flops
from nanoaudio import infer, models, preprocess
from nanoaudio.nn import hardware

SAMPLE_RATE = preprocess.SAMPLE_RATE
DEMO_SPEECH = Path(preprocess.__file__).parent / "data/embedded/speech/train.opus"
CROP_SECONDS = 15.6  # wav2vec 2.0's
LETTERS_A_SECOND = 14
COUNTED_STEPS = 3
RELEASE = "w2v-bert"  # with random weights, beside the blobs
HOURS = {"speech": 6, "hour": 1, "crops": 1, "captions": 1}


@dataclass
class Work:
    title: str
    script: str
    data: str  # a key of HOURS
    model: str
    tiny_model: str
    batch_seconds: float
    flags: str = ""
    peer: str = ""
    warm_steps: int = 100
    timed_steps: int = 60


WORKS = {
    "ctc": Work("CTC, 100M", "train_ctc", "speech", "conformer-large", "conformer-tiny", 640, peer="torchaudio"),
    "small": Work("CTC, 8M", "train_ctc", "speech", "conformer-small", "conformer-tiny", 320, peer="torchaudio"),
    "ssl": Work(
        "wav2vec 2.0, 95M", "pretrain_ssl", "crops", "wav2vec2-base", "wav2vec2-tiny", 280, "--layer-drop 0",
        peer="transformers", warm_steps=10, timed_steps=30,
    ),
    "diffusion": Work(
        "Diffusion, 36M", "train_diffusion", "speech", "conformer-medium", "conformer-tiny", 640, "--denoiser small",
        warm_steps=60, timed_steps=40,
    ),
    "caption": Work(
        "Captioning", "train_caption", "captions", "musicnn", "musicnn-tiny", 640, "--width 256",
        warm_steps=10, timed_steps=30,
    ),
    "head": Work("A head on w2v-BERT", "train_ctc", "hour", RELEASE, RELEASE, 30),
    "lora": Work("LoRA on w2v-BERT", "train_ctc", "hour", RELEASE, RELEASE, 14, "--lora 16", peer="transformers"),
    "transcribe": Work(
        "Transcribing, 100M", "infer", "speech", "conformer-large", "conformer-tiny", 0, warm_steps=4, timed_steps=4
    ),
}  # fmt: skip


@dataclass
class Row:
    work: Work
    side: str  # plain, compiled, peer or peer-compiled
    data: Path
    device: str
    figures: dict[str, Any] = field(default_factory=dict)

    @property
    def compiles(self) -> bool:
        return self.side.endswith("compiled")

    @property
    def model(self) -> str:
        return self.work.model if self.device == "cuda" else self.work.tiny_model

    @property
    def batch_seconds(self) -> float:
        return self.work.batch_seconds if self.device == "cuda" else 36


def sides_of(work: Work) -> list[str]:
    if work.script in ("train_caption", "infer"):  # --compile is for training blocks
        return ["plain"]
    ours = ["plain", "compiled"]
    return ours + ["peer", "peer-compiled"] if work.peer else ours


# ---- The data


def make_blob(kind: str, folder: Path, hours: float) -> None:
    """Clips from anywhere in one long recording. Most of LibriSpeech's last 12 to 16.5 seconds."""
    rng = np.random.default_rng(0)
    speech = preprocess.read_audio(DEMO_SPEECH)
    soundfile.write(folder / "train.wav", speech, SAMPLE_RATE)
    soundfile.write(folder / "val.wav", rng.normal(0, 0.1, 20 * SAMPLE_RATE), SAMPLE_RATE)
    words = ["".join(rng.choice(list(string.ascii_lowercase), rng.integers(2, 8))) for _ in range(2000)]
    rows = []
    for i in range(int(hours * 300)):
        spoken = rng.uniform(12, 16.5) if rng.random() < 0.7 else rng.uniform(2, 12)
        seconds = {"crops": CROP_SECONDS, "captions": 10}.get(kind, spoken)
        split = "train" if i else "val"
        start = int(rng.integers(len(speech) // SAMPLE_RATE - 17)) if i else 0
        text = " ".join(words[k] for k in rng.integers(len(words), size=1 + int(seconds * LETTERS_A_SECOND / 5.5)))
        rows.append({"audio": f"{split}.wav", "start": start, "end": start + seconds, "text": text, "split": split})
    (folder / "clips.jsonl").write_text("\n".join(map(json.dumps, rows)))
    text_kind = "captions" if kind == "captions" else "speech"
    with redirect_stdout(sys.stderr):
        preprocess.main([str(folder / "clips.jsonl"), "--out", str(folder / kind), "--kind", text_kind])


def make_release(folder: Path, is_tiny: bool) -> None:
    from transformers import Wav2Vec2BertConfig, Wav2Vec2BertModel

    tiny: Any = dict(hidden_size=32, num_hidden_layers=4, num_attention_heads=4, intermediate_size=48)
    Wav2Vec2BertModel(Wav2Vec2BertConfig(**tiny if is_tiny else {})).save_pretrained(folder / RELEASE)
    (folder / RELEASE / "preprocessor_config.json").write_text("{}")


# ---- The loops. Each goes on until its meter ends it.


def our_training(row: Row, meter: Any) -> None:
    """Through the script's own command."""
    their_batches = models.Run.batches

    def batches(run: models.Run, step: int) -> Any:
        for batch in their_batches(run, step):
            yield batch
            meter.step(int(batch.lengths.sum()) / SAMPLE_RATE)

    start = f"--init {row.data.with_name(RELEASE)}" if row.model == RELEASE else f"--model {row.model} --dropout 0.1"
    flags = f"--data {row.data} {start} --batch-seconds {row.batch_seconds} --device {row.device} "
    flags += f"--compile {row.compiles} --nprocs 1 {row.work.flags} "
    flags += "--steps 100000"
    if row.work.script == "train_ctc" and row.model != RELEASE:  # so many steps would turn on what the peer lacks
        flags += " --distort 0 --shuffle 0"
    with patch.object(models.Run, "batches", batches), tempfile.TemporaryDirectory() as out:
        import_module(f"nanoaudio.{row.work.script}").main([*flags.split(), "--out", out])


def peer_training(row: Row, meter: Any) -> None:
    """On our batches, read ahead as ours are, in bf16 with a fused Adam, and with no wait for a loss's value."""
    if row.work.peer == "torchaudio":
        peer = peers.torchaudio_conformer(row.model, dropout=0.1)
    elif row.model == RELEASE:
        peer = peers.transformers_w2v_bert(row.data.with_name(RELEASE))
    else:
        peer = peers.transformers_wav2vec2(row.model)
    weights = list(peer.network.to(row.device).train().parameters())
    optimizer = torch.optim.AdamW(weights, 1e-5, fused=True)
    for module in peer.repeated if row.compiles else ():
        module.compile(dynamic=row.work.data != "crops")
    if row.device == "cuda" and row.work.data == "crops":  # with one shape, the peer gains from cuDNN's plans
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.enable_cudnn_sdp(True)
    data = preprocess.load(row.data)
    ids = data.split("train")
    plan = preprocess.Plan(ids, data.lengths[ids], row.batch_seconds * SAMPLE_RATE, seed=0)
    for step in range(10**6):
        batch = data.batch(plan[step], row.device)
        data.prefetch(plan[step + 1], pinned=row.device == "cuda")
        if row.work.data != "crops":  # whole half seconds, so that its shapes recur too
            batch.audio = torch.nn.functional.pad(batch.audio, (0, -batch.audio.shape[1] % (SAMPLE_RATE // 2)))
        with torch.autocast(row.device, torch.bfloat16, enabled=row.device == "cuda"):
            loss = peer.loss(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 5)
        optimizer.step()
        optimizer.zero_grad()
        meter.count_frames(int(batch.lengths.sum()), len(batch.ids) * int(batch.lengths.max()))
        meter.step(int(batch.lengths.sum()) / SAMPLE_RATE)


@torch.no_grad()
def talkative_checkpoint(preset: str, audio: Tensor, path: Path) -> None:
    """Random weights, with a head that is set to write about as many letters and words a second as speech has."""
    from nanoaudio import checkpoints

    torch.manual_seed(0)
    vocab = preprocess.Vocab(["", " ", *string.ascii_lowercase])
    model = models.CTC(models.build_encoder(preset), vocab).eval()
    logits = model.head(model.encoder(audio[None], torch.tensor([len(audio)]))[0][0])
    model.head.weight /= logits.std(0)[:, None]
    model.head.bias.copy_((model.head.bias - logits.mean(0)) / logits.std(0))
    model.head.bias[:2] += torch.tensor([1.0, 1.2])
    checkpoints.write(path, {"spec": model.spec, "weights": model.state_dict(), "clip_seconds": 16.0})


def transcribing(row: Row, meter: Any) -> None:
    """From samples in memory to text with word times, through infer.load."""
    data = preprocess.load(row.data)
    recordings = [data.audio(i).numpy() for i in range(min(len(data), 600))]
    with tempfile.TemporaryDirectory() as folder:
        talkative_checkpoint(row.model, data.audio(1), Path(folder, "best.pt"))
        model = infer.load(folder, row.device)
    seconds = sum(map(len, recordings)) / SAMPLE_RATE
    while True:
        texts = [result["text"] for result in model.apply(recordings)]
        row.figures["letters_a_second"] = sum(map(len, texts)) / seconds
        row.figures["words_a_second"] = sum(len(text.split()) for text in texts) / seconds
        meter.step(seconds)


# ---- One row, in a process of its own


def loop_of(row: Row) -> Callable[[Row, Any], None]:
    if row.work.script == "infer":
        return transcribing
    return peer_training if row.side.startswith("peer") else our_training


def until_finished(row: Row, meter: Any) -> dict[str, float]:
    through = models.Encoder.through

    def counted(encoder: models.Encoder, blocks: Any, x: Tensor, lengths: Tensor, *more: Any) -> list[Tensor]:
        meter.count_frames(int(lengths.sum()), x.shape[0] * x.shape[1])
        return through(encoder, blocks, x, lengths, *more)

    try:
        with patch.object(models.Encoder, "through", counted):
            loop_of(row)(row, meter)
    except Finished as finished:
        return finished.args[0]
    raise RuntimeError("the loop ended before it was measured")


class FlopMeter(Meter):
    """Counts the operations for each second of audio in a few steps, with its padding."""

    def __init__(self, counter: Any, n_steps: int) -> None:
        super().__init__("cpu", 0, 0, lambda: None)
        self.counter = counter
        self.steps_left = n_steps

    def step(self, audio_seconds: float) -> None:
        self.audio_seconds += audio_seconds
        self.steps_left -= 1
        if not self.steps_left:
            raise Finished({"flops": self.counter.get_total_flops() / self.audio_seconds})


def measure(row: Row, log: Path, all_compiled: Any, turn: Any, results: Any) -> None:
    """Rows that compile do so while the others wait. From then on, only the row whose turn it is uses the device."""
    with open(log, "w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    has_turn = threading.Event()

    def take_turn() -> None:
        if has_turn.is_set():
            return
        if row.compiles and row.device == "cuda":
            torch.cuda.empty_cache()
        all_compiled.wait()
        turn.acquire()
        has_turn.set()

    try:
        hardware.tune_process()
        if not row.compiles:
            take_turn()
        steps = (row.work.warm_steps, row.work.timed_steps) if row.device == "cuda" else (2, 1)
        row.figures |= until_finished(row, Meter(row.device, *steps, take_turn))
        if row.side in ("plain", "peer"):
            with counting_flops() as counter:
                n_steps = 1 if row.work.script == "infer" else COUNTED_STEPS
                row.figures |= until_finished(row, FlopMeter(counter, n_steps))
    finally:
        take_turn()  # a row that fails must not keep the others waiting
        results.put(row)


# ---- The table


def cells(row: Row, flops: float | None, peak: float) -> list[str]:
    figures = row.figures
    side = row.side.replace("peer", row.work.peer) if row.side.startswith("peer") else f"ours-{row.side}"
    if "rate" not in figures:
        return [row.work.title, side, "failed: see its log"]
    return [
        row.work.title,
        side.replace("-", ", "),
        f"{figures['rate']:,.0f}",
        f"{figures['gigabytes']:.1f} GB" if "gigabytes" in figures else "",
        f"{flops * figures['rate'] / peak:.0%}" if flops else "",
        f"{figures['padding']:.0%}",
        f"{figures['waiting']:.0%}" if "waiting" in figures else "",
        f"{figures['first_step_seconds']:.0f} s",
    ]


def run_together(rows: dict[str, Row], out: Path, machine: dict[str, Any]) -> Iterator[Row]:
    context = multiprocessing.get_context("spawn")
    all_compiled, turn, results = context.Barrier(len(rows)), context.Lock(), context.Queue()
    processes = {}
    for name, row in rows.items():
        arguments = row, out / f"{name}.log", all_compiled, turn, results
        processes[name] = context.Process(target=measure, args=arguments)
        processes[name].start()
    for _ in rows:
        row = results.get()
        (name,) = (name for name, given in rows.items() if (given.work, given.side) == (row.work, row.side))
        processes[name].join()  # its memory is free before the next row begins
        turn.release()
        line = json.dumps({"row": name} | machine | row.figures)
        with open(out / "rows.jsonl", "a") as file:
            print(line, file=file)
        print(line, file=sys.stderr)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the rows and their logs")
    parser.add_argument("--only", default=",".join(WORKS), help="works, or rows of them (%(default)s)")
    parser.add_argument("--together", type=int, default=5, help="rows that wait in memory at the same time (5)")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, on a CPU")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no GPU; give --rehearse to try the command on a CPU")
    device = "cpu" if args.rehearse else "cuda"
    args.out.mkdir(parents=True, exist_ok=True)
    wanted = args.only.split(",")

    with tempfile.TemporaryDirectory() as folder:
        rows = {
            f"{name}-{side}": Row(work, side, Path(folder, work.data), device)
            for name, work in WORKS.items()
            for side in sides_of(work)
            if name in wanted or f"{name}-{side}" in wanted
        }
        if unknown := set(wanted) - set(WORKS) - set(rows):
            parser.error(f"--only {unknown.pop()} is unknown; choose from {', '.join(WORKS)}")
        for kind in {row.work.data for row in rows.values()}:
            make_blob(kind, Path(folder), hours=0.05 if args.rehearse else HOURS[kind])
        if any(row.model == RELEASE for row in rows.values()):
            make_release(Path(folder), is_tiny=args.rehearse)
        os.environ["NANOAUDIO_CACHE"] = folder  # a head's first step then includes its features
        peak = peak_flops(device, torch.float32, 512) if args.rehearse else peak_flops(device, torch.bfloat16, 8192)
        machine = {"device": device if args.rehearse else torch.cuda.get_device_name(), "peak_flops": peak}
        machine["torch"] = torch.__version__
        names = list(rows)
        measured = []
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            for first in range(0, len(names), args.together):
                group = {name: rows[name] for name in names[first : first + args.together]}
                for row in run_together(group, args.out, machine):
                    measured.append(row)
        except KeyboardInterrupt:  # the table then has the rows that are done
            for process in multiprocessing.active_children():
                process.kill()

    print(f"{machine['device']}, torch {torch.__version__}: {peak / 1e12:.3g} TFLOP/s in a large matrix product")
    print("| Work | Side | Audio-s/s | Memory | Of peak | Padding | GPU waits | First step |")
    print("|---" * 8 + "|")
    flops = {(row.work.title, "peer" in row.side): row.figures["flops"] for row in measured if "flops" in row.figures}
    for row in sorted(measured, key=lambda row: (row.work.title, sides_of(row.work).index(row.side))):
        print(f"| {' | '.join(cells(row, flops.get((row.work.title, 'peer' in row.side)), peak))} |")


if __name__ == "__main__":
    main()
