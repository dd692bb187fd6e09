"""Synthesise the two embedded demo sets. Only needed to change them: the results are committed.

python data/embedded/make.py speech    # needs espeak-ng and flite
python data/embedded/make.py music
"""

import csv
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import soundfile
import soxr

HERE = Path(__file__).parent
RATE = 16_000
COUNTS = {"speech": {"train": 1000, "val": 80, "test": 80}, "music": {"train": 480, "val": 80, "test": 80}}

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
NOTE_SECONDS = {"slow": (0.45, 0.6), "fast": (0.2, 0.27)}
PEAKS = {"soft": 0.07, "loud": 0.5}
MELODY_SECONDS = 2
FADE_SECONDS = 0.03
TEMPLATES = [
    "A {loudness} {instrument} plays a {tempo} {direction} melody.",
    "A {tempo} {direction} tune on a {loudness} {instrument}.",
]


class Clip(NamedTuple):
    audio: np.ndarray
    labels: dict[str, str]  # its columns in the table; the first is its text


def synthesise(text: str, voice: str, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        if voice.startswith("flite:"):
            pace = f"duration_stretch={rng.uniform(0.95, 1.25):.2f}"
            command = ["flite", "-voice", voice.removeprefix("flite:"), "--setf", pace, "-t", text, "-o", file.name]
        else:
            words_a_minute = rng.integers(125, 170)
            pitch = rng.integers(30, 70)
            accent = rng.choice(ACCENTS)
            style = ["-v", f"{accent}+{voice}", "-s", str(words_a_minute), "-p", str(pitch)]
            command = ["espeak-ng", *style, "-w", file.name, text]
        subprocess.run(command, check=True)
        return soundfile.read(file.name)


def speak(text: str, voice: str, rng: np.random.Generator) -> np.ndarray:
    """The words, at some volume, with short pauses around them and faint hiss."""
    audio, rate = synthesise(text, voice, rng)
    audio = soxr.resample(audio / np.abs(audio).max(), rate, RATE)
    loud = np.flatnonzero(np.abs(audio) > 0.01)
    pauses = rng.integers(RATE // 20, RATE // 4, 2)
    audio = np.pad(audio[loud[0] : loud[-1]], pauses)
    volume = rng.uniform(0.2, 0.8)
    hiss = 10 ** rng.uniform(-3.5, -2.5)
    return audio * volume + rng.normal(0, hiss, len(audio))


def new_sentence(rng: np.random.Generator, said: set[str]) -> str:
    while True:
        n_words = rng.integers(3, 6)
        text = " ".join(rng.choice(WORDS, n_words))
        if text not in said:
            said.add(text)
            return text


def speech(split: str, count: int, rng: np.random.Generator, said: set[str]) -> Iterator[Clip]:
    for voice in islice(cycle(VOICES[split]), count):
        text = new_sentence(rng, said)
        yield Clip(speak(text, voice, rng), {"text": text, "speaker": voice})


def note(hz: float, seconds: float, instrument: str, rng: np.random.Generator) -> np.ndarray:
    harmonics, decay = INSTRUMENTS[instrument]
    t = np.arange(int(seconds * RATE)) / RATE
    fade = np.minimum(1, np.minimum(t, t[::-1]) / FADE_SECONDS)
    tone = np.zeros(len(t))
    for k, strength in enumerate(harmonics, 1):
        strength *= rng.uniform(0.8, 1.2)
        if hz * k < RATE / 2:
            tone += strength * np.sin(2 * np.pi * hz * k * t)
    return fade * np.exp(-decay * t) * tone


def melody(facts: dict[str, str], rng: np.random.Generator) -> np.ndarray:
    seconds = rng.uniform(*NOTE_SECONDS[facts["tempo"]])
    lowest = rng.uniform(52, 64)  # as a MIDI number, where 69 is 440 Hz
    semitones = rng.integers(1, 4, round(MELODY_SECONDS / seconds))
    pitches = lowest + np.cumsum(semitones)
    if facts["direction"] == "falling":
        pitches = pitches[::-1]
    notes = [note(hz, seconds, facts["instrument"], rng) for hz in 440 * 2 ** ((pitches - 69) / 12)]
    audio = np.pad(np.concatenate(notes), RATE // 10)
    peak = rng.uniform(0.7, 1.3) * PEAKS[facts["loudness"]]
    audio *= peak / np.abs(audio).max()
    return audio + rng.normal(0, 5e-4, len(audio))


def music(count: int, rng: np.random.Generator) -> Iterator[Clip]:
    choices = {
        "instrument": list(INSTRUMENTS),
        "loudness": list(PEAKS),
        "tempo": list(NOTE_SECONDS),
        "direction": ["rising", "falling"],
    }
    for _ in range(count):
        facts = {name: str(rng.choice(values)) for name, values in choices.items()}
        captions = {f"caption_{i}": template.format(**facts) for i, template in enumerate(TEMPLATES, 1)}
        yield Clip(melody(facts, rng), captions)


def write_opus(path: Path, audio: np.ndarray) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libopus", rate=RATE, layout="mono", bit_rate=16_000)
        samples = (audio * 32767).astype(np.int16)
        frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
        frame.sample_rate = RATE
        container.mux(stream.encode(frame) + stream.encode(None))


def main(name: str) -> None:
    folder = HERE / name
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    said: set[str] = set()
    rows = []
    for split, count in COUNTS[name].items():
        clips = list(speech(split, count, rng, said) if name == "speech" else music(count, rng))
        write_opus(folder / f"{split}.opus", np.concatenate([clip.audio for clip in clips]))
        start = 0
        for audio, labels in clips:
            end = start + len(audio)
            times = {"start": f"{start / RATE:.3f}", "end": f"{end / RATE:.3f}"}
            rows.append({"audio": f"{split}.opus", **times, "split": split, **labels})
            start = end
    for audio, labels in clips[:3]:  # three test clips as files of their own, named after what they hold
        text = next(iter(labels.values()))
        stem = text.lower().strip(".").replace(" ", "-")
        write_opus(folder / f"{stem}.ogg", audio)
    with open(folder / "manifest.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main(sys.argv[1])
