"""Fuzz what we parse or search by hand, guided by coverage. It needs `pip install atheris`, on Linux or macOS.

    python -m bench.fuzz tables [--minutes 10] [--out runs/fuzz]

An input may be read or refused. Anything else is a finding: another exception, a broken promise, or a hang. The first
input for each is kept under --out, as are the inputs that reached new code, so a second run goes on from the first.
"""

import argparse
import copy
import json
import math
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import atheris
import numpy as np
import soundfile
import torch

with atheris.instrument_imports(include=["nanoaudio"]):
    from nanoaudio import infer
    from nanoaudio.alphabet import Vocab, normalise
    from nanoaudio.console import InputError
    from nanoaudio.corpora import Corpus
    from nanoaudio.search import arpa, forced
    from nanoaudio.search.beam import Emissions
    from nanoaudio.search.ngram import NGram
    from nanoaudio.timing import editors
    from nanoaudio.timing.sentences import find_sentences

RELEASED = Path(__file__).resolve().parent.parent / "tests/released/v1"
HANG_SECONDS = 10  # of the CPU's time, for one input
MAX_BYTES = 4096
MAX_MEMORY_MB = 8192  # instrumented, and only then, the aligner grows by half a gigabyte a minute


class Target(NamedTuple):
    run: Callable[[bytes], None]  # in a folder that holds talk.wav
    seeds: list[bytes]
    words: list[str]  # for the fuzzer to splice in


# ---- Sources: the first byte chooses the file's name


def read_source(names: list[str], data: bytes) -> None:
    path = Path(names[data[0] % len(names)])
    path.write_bytes(data[1:])
    try:
        for clip in Corpus().add(path):
            assert 0 <= clip.start < (math.inf if clip.end is None else clip.end), "the times are out of order"
            assert clip.end is None or math.isfinite(clip.end), "a time is not finite"
            for text in clip.texts:
                normalise(text, version=2).encode()
    finally:
        path.unlink()


def source_target(samples: dict[str, str], words: str) -> Target:
    seeds = [bytes([number]) + text.encode() for number, text in enumerate(samples.values())]
    return Target(lambda data: read_source(list(samples), data), seeds, words.split())


_ROW = {"audio": "talk.wav", "start": 0.5, "end": 1, "text": "a b", "speaker": "s", "split": "train", "channel": 0}
_RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0], "source": "talk.wav"}], "sampling_rate": 16000}
_SUPERVISION = {"id": "s", "recording_id": "r", "start": 0, "duration": 1, "channel": 0, "text": "a"}
_CUT = {"id": "c", "start": 0, "duration": 1, "supervisions": [_SUPERVISION], "recording": _RECORDING}
TABLES = {
    "t.csv": 'audio,start,end,text,split\ntalk.wav,0,"1,5","a ""b""\nc",train\ntalk,00:01.5,2 s,d,dev\n',
    "bare.csv": "talk|Dr A|doctor a\ntalk.wav|b|\n",
    "talk.tsv": "Start (ms)\tEnd (ms)\ttext\ttier\n0\t1500\ta\tx\n1500\t2000\tb\tx\n",
    "train.tsv": ".\ntalk.wav\t32000\n",
    "t.jsonl": json.dumps(_ROW)
    + "\n"
    + json.dumps({"audio_filepath": "talk", "offset": 1, "duration": 1, "text": "c"}),
    "t.json": json.dumps({"train": {"u": _ROW}, "test": [{"audio": "talk.wav", "segments": [_ROW]}]}, indent=1),
    "cuts.jsonl": json.dumps(_CUT | {"type": "MonoCut"}),
}
TABLE_WORDS = "caption_1 ytid start_sample model_labelled file stop null [] {} true 1e999 -1 nan \\ud800 \\u0000 .txt"
SUBTITLES = {
    "talk.srt": "1\n00:00:00,000 --> 00:00:01,000\nANN: <i>a</i> (b)\nc\n\n2\n00:00:01,000 --> 00:00:02,000\nc\nd\n",
    "talk.vtt": "WEBVTT\n\nNOTE x\n\n00:00.000 --> 00:01.500 line:0\n<v Ann>a<00:00:01.000><c> b</c><rt>c</rt>&amp;\n",
    "talk.sbv": "0:00:00.000,0:00:01.000\n>> a [b]\n\n0:00:00.500,0:00:02.000\n- c\n",
    "talk.ass": "[Events]\nDialogue: 0,0:00:00.00,0:00:01.00,Default,Ann,0,0,0,,{\\an8}a\\Nb\n",
    "talk.txt": "[00:00.000 --> 00:01.000] a\n1.0\t2.0\tb\nx\tAnn\t0.5\t1.5\tc\n",
}
_WORD = {"word": "a", "start": 0.5, "end": 1.0, "score": 1.0, "confidence": 1.0}
_UTTERANCE = {"text": "a", "start": 0.5, "end": 1.0, "score": 1.0, "words": [_WORD]}
_DRAFT = editors.Transcript([_UTTERANCE])
TIERS = {
    "talk.eaf": editors.eaf(_DRAFT, Path("talk.wav"), Path()),
    "talk.TextGrid": editors.textgrid(_DRAFT, 2),
}
TIER_WORDS = 'REF_ANNOTATION ANNOTATION_REF="a1" PREVIOUS_ANNOTATION="a2" TIME_ORIGIN="9" PARTICIPANT="b" TextTier'


# ---- ARPA files


def read_arpa(data: bytes) -> None:
    path = Path("lm.arpa")
    path.write_bytes(data)
    lm = arpa.read(path)
    context = lm.start
    for word in [*sorted(lm.words)[:5], "never heard"]:
        log_p, context = lm.score(context, lm.id_of(word))
        assert math.isfinite(log_p), "a score is not finite"
    path.write_text("\n".join(arpa.lines_of(lm)), "utf-8")
    assert arpa.read(path).words == lm.words, "it does not read back"


# ---- The aligner: a transcript, a NUL, and a byte for each frame

_VOCAB = Vocab(["", " ", "a", "b", "北"])
_FRAME_SECONDS = 0.1


def align(data: bytes) -> None:
    written, _, heard = data.partition(b"\0")
    transcript = written.decode(errors="ignore")
    frames = np.frombuffer(heard or b"\0", np.uint8)
    sureness, likeliest = np.divmod(frames, len(_VOCAB))
    logits = torch.tensor(np.eye(len(_VOCAB))[likeliest] * sureness[:, None] / 2, dtype=torch.float32)
    log_p, ids = logits.log_softmax(1).sort(descending=True)
    forced.BAND = 24 + len(data) % 64  # so that short inputs leave it too
    seconds = len(frames) * _FRAME_SECONDS
    emissions = Emissions(log_p.numpy(), ids.numpy())
    audio = np.ones(round(seconds * 16_000), np.float32)
    rows = find_sentences(emissions, [("", transcript)], _VOCAB, _FRAME_SECONDS, audio, 3)
    edges = [0, *(row[edge] for row in rows if "start" in row for edge in ("start", "end")), seconds + 1e-9]
    assert edges == sorted(edges), "the clips overlap"
    assert "".join("".join(row["text"] for row in rows).split()) == "".join(transcript.split()), "text is lost"


# ---- Checkpoints' headers: a byte to choose a model, then three for each change to it

_MODELS = [torch.load(path) for path in sorted(RELEASED.glob("*.pt")) if not path.name.startswith("ssl")]
_ODD_VALUES: list[Any] = [None, True, -1, 0, 1, 2, 3, 7, 99, 10**12, 0.5, math.nan, "", "x", "ctc", [], [0], [""], {}]


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each container within a header, with each of its keys."""
    if isinstance(value, (dict, list)):
        for key in list(value) if isinstance(value, dict) else range(min(3, len(value))):
            yield value, key
            if key not in ("weights", "optimizer", "settings", "state"):
                yield from _places(value[key])


def open_checkpoint(data: bytes) -> None:
    model = _MODELS[data[0] % len(_MODELS)]
    saved = model | {"spec": copy.deepcopy(model["spec"]), "optimizer": {}}
    for place, action, choice in zip(data[1:10:3], data[2::3], data[3::3], strict=False):
        places = list(_places(saved))
        container, key = places[place % len(places)]
        if action % 4:
            container[key] = copy.deepcopy(_ODD_VALUES[choice % len(_ODD_VALUES)])
        else:
            del container[key]
    torch.save(saved, "model.pt")
    infer.load("model.pt", "cpu", precision="fp32")


TARGETS = {
    "tables": source_target(TABLES, TABLE_WORDS),
    "subtitles": source_target(SUBTITLES, "--> <br> STYLE 99:99:99,999 &#xD800; ： 【 】 （ ） 1e999"),
    "tiers": source_target(TIERS, TIER_WORDS),
    "arpa": Target(
        read_arpa,
        ["\n".join(arpa.lines_of(NGram.build([["a", "b"], ["b"]]))).encode()],
        ["inf", "nan", "<UNK>", "\\4-grams:"],
    ),
    "aligner": Target(align, ["a b. 北b! ab\0".encode() + bytes([52, 50, 51, 53, 50, 54, 53, 50] * 3)], ["Dr.", "。"]),
    "checkpoints": Target(open_checkpoint, [bytes([number, 9, 1, 4]) for number in range(len(_MODELS))], []),
}


class Session:
    """Runs inputs until the time is up, and goes on past each finding."""

    def __init__(self, target: Target, folder: Path, seconds: float) -> None:
        self.target = target
        self.folder = folder
        self.seconds = seconds
        self.started = time.process_time()
        self.n_inputs = 0
        self.findings: set[str] = set()

    def __call__(self, data: bytes) -> None:
        if time.process_time() - self.started > self.seconds:
            self.end()
        self.n_inputs += 1
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        try:
            with suppress(InputError), open(os.devnull, "w", errors="replace") as nowhere, redirect_stderr(nowhere):
                self.target.run(data or b"\0")
        except Exception as error:
            self.note(error, data)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def note(self, error: Exception, data: bytes) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        ours = [
            frame for frame in frames if "site-packages" not in frame.filename and sys.base_prefix not in frame.filename
        ]
        name = f"{type(error).__name__}-{Path(ours[-1].filename).stem}-{ours[-1].lineno}"
        if name not in self.findings:
            self.findings.add(name)
            (self.folder / name).write_bytes(data)
            print(f"{self.folder / name}: {error!r:.200}", flush=True)

    def end(self, *_: object) -> NoReturn:
        minutes = round((time.process_time() - self.started) / 60, 1)
        print(
            json.dumps({"cpu_minutes": minutes, "inputs": self.n_inputs, "findings": sorted(self.findings)}), flush=True
        )
        os._exit(bool(self.findings))  # libFuzzer would take an exception for a crash


class Hang(Exception):
    """One input took too long."""


def raise_hang(*_: object) -> NoReturn:
    raise Hang


def write_dictionary(path: Path, words: list[str]) -> None:
    quoted = ('"' + "".join(f"\\x{byte:02x}" for byte in word.encode()) + '"' for word in ["\n", *words])
    path.write_text("\n".join(quoted))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=list(TARGETS))
    parser.add_argument("--minutes", type=float, default=10, help="of the CPU's time")
    parser.add_argument("--out", type=Path, default=Path("runs/fuzz"))
    args = parser.parse_args()
    target = TARGETS[args.target]

    folder = (args.out / args.target).absolute()
    for name in "inputs", "work":
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds):
        (folder / f"inputs/seed-{number}").write_bytes(seed)
    write_dictionary(folder / "words", target.words)
    os.chdir(folder / "work")
    soundfile.write("talk.wav", np.zeros((32_000, 2)), 16_000)

    session = Session(target, folder, 60 * args.minutes)
    signal.signal(signal.SIGPROF, raise_hang)
    signal.signal(signal.SIGTERM, session.end)
    limits = f"-max_len={MAX_BYTES} -rss_limit_mb={MAX_MEMORY_MB} -timeout=100000"
    flags = f"{limits} -seed=1 -handle_term=0 -verbosity=0".split()
    atheris.Setup([sys.argv[0], str(folder / "inputs"), f"-dict={folder / 'words'}", *flags], session)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
