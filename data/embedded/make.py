"""Synthesise the two embedded demo sets. Only needed to change them: the results are committed.

python data/embedded/make.py speech    # needs espeak-ng and flite
python data/embedded/make.py music
"""

import csv
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import soundfile
import soxr

HERE = Path(__file__).parent
RATE = 16_000
Clips = Iterator[tuple[np.ndarray, dict[str, str]]]

WORDS = """zero one two three four five six seven eight nine red green blue yellow black white left right up down
start stop open close play music window garden river table morning coffee""".split()
ACCENTS = ["en-us", "en", "en-gb-x-rp"]  # espeak-ng ignores a variant on "en-gb"
VOICES = {  # espeak-ng variants and flite voices; none is in two splits, and none swallows its vowels
    "train": """m1 m2 m4 m5 m7 m8 f1 f3 f5 klatt klatt2 klatt4 Alex Alicia Andy Annie Denis Gene Henrique Hugo Jacky
        Lee Mario Michael adam aunty belinda benjamin boris caleb david ed edward grandma grandpa iven john
        max norbert paul quincy rob travis zac flite:awb flite:rms flite:slt flite:kal16""".split(),
    "val": "m3 f2 michel robert steph2".split(),
    "test": "m6 f4 linda victor Diogo".split(),
}
INSTRUMENTS = {  # strengths of the harmonics, and the decay of a note per second
    "flute": ([1, 0.2, 0.05], 0),
    "clarinet": ([1, 0.02, 0.7, 0.02, 0.5, 0.02, 0.3], 0),
    "trumpet": ([0.5, 0.8, 1, 0.9, 0.8, 0.6, 0.5, 0.4, 0.3], 0),
    "guitar": ([1, 0.7, 0.4, 0.3, 0.2, 0.1], 9),
}
TEMPLATES = [
    "A {loudness} {instrument} plays a {tempo} {direction} melody.",
    "A {tempo} {direction} tune on a {loudness} {instrument}.",
]


def speak(text: str, voice: str, rng: np.random.Generator) -> np.ndarray:
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        if voice.startswith("flite:"):
            pace = f"duration_stretch={rng.uniform(0.95, 1.25):.2f}"
            command = ["flite", "-voice", voice.removeprefix("flite:"), "--setf", pace, "-t", text, "-o", file.name]
        else:
            style = ["-s", str(rng.integers(125, 170)), "-p", str(rng.integers(30, 70))]
            command = ["espeak-ng", "-v", f"{rng.choice(ACCENTS)}+{voice}", *style, "-w", file.name, text]
        subprocess.run(command, check=True)
        audio, rate = soundfile.read(file.name)
    audio = soxr.resample(audio / np.abs(audio).max(), rate, RATE)
    loud = np.flatnonzero(np.abs(audio) > 0.01)
    audio = np.pad(audio[loud[0] : loud[-1]], rng.integers(RATE // 20, RATE // 4, 2))
    return audio * rng.uniform(0.2, 0.8) + rng.normal(0, 10 ** rng.uniform(-3.5, -2.5), len(audio))


def speech(split: str, count: int, rng: np.random.Generator, said: set[str]) -> Clips:
    for i in range(count):
        while (text := " ".join(rng.choice(WORDS, rng.integers(3, 6)))) in said:
            pass
        said.add(text)
        voice = VOICES[split][i % len(VOICES[split])]
        yield speak(text, voice, rng), {"text": text, "speaker": voice}


def music(count: int, rng: np.random.Generator) -> Clips:
    for _ in range(count):
        choices = {"instrument": list(INSTRUMENTS), "loudness": ["soft", "loud"], "tempo": ["slow", "fast"]}
        facts = {name: str(rng.choice(values)) for name, values in choices.items()}
        facts["direction"] = str(rng.choice(["rising", "falling"]))
        harmonics, decay = INSTRUMENTS[facts["instrument"]]
        seconds = rng.uniform(0.45, 0.6) if facts["tempo"] == "slow" else rng.uniform(0.2, 0.27)
        pitches = rng.uniform(52, 64) + np.cumsum(rng.integers(1, 4, round(2 / seconds)))  # MIDI numbers
        t = np.arange(int(seconds * RATE)) / RATE
        envelope = np.minimum(1, np.minimum(t, t[::-1]) / 0.03) * np.exp(-decay * t)
        notes = []
        for hz in 440 * 2 ** ((pitches[:: 1 if facts["direction"] == "rising" else -1] - 69) / 12):
            partials = [a * rng.uniform(0.8, 1.2) * np.sin(2 * np.pi * hz * k * t) for k, a in enumerate(harmonics, 1)]
            notes.append(envelope * sum(partial for k, partial in enumerate(partials, 1) if hz * k < RATE / 2))
        audio = np.pad(np.concatenate(notes), RATE // 10)
        audio *= rng.uniform(0.7, 1.3) * (0.5 if facts["loudness"] == "loud" else 0.07) / np.abs(audio).max()
        captions = {f"caption_{i}": template.format(**facts) for i, template in enumerate(TEMPLATES, 1)}
        yield audio + rng.normal(0, 5e-4, len(audio)), captions


def write_opus(path: Path, audio: np.ndarray) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libopus", rate=RATE, layout="mono", bit_rate=16_000)
        frame = av.AudioFrame.from_ndarray((audio * 32767).astype(np.int16)[None], format="s16", layout="mono")
        frame.sample_rate = RATE
        container.mux(stream.encode(frame) + stream.encode(None))


def main(name: str) -> None:
    folder = HERE / name
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    said: set[str] = set()
    rows = []
    for split, count in {"train": 1000 if name == "speech" else 480, "val": 80, "test": 80}.items():
        clips = list(speech(split, count, rng, said) if name == "speech" else music(count, rng))
        write_opus(folder / f"{split}.opus", np.concatenate([audio for audio, _ in clips]))
        start = 0
        for audio, labels in clips:
            times = {"start": f"{start / RATE:.3f}", "end": f"{(start + len(audio)) / RATE:.3f}"}
            rows.append({"audio": f"{split}.opus", **times, "split": split, **labels})
            start += len(audio)
    for audio, labels in clips[:3]:  # three test clips as files of their own, named after what they hold
        write_opus(folder / f"{next(iter(labels.values())).lower().strip('.').replace(' ', '-')}.ogg", audio)
    with open(folder / "manifest.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main(sys.argv[1])
