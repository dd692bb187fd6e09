"""Test sets for robustness: a noisy, reverberant copy of a source, the same for the same seed.

    python -m bench.rooms gather esc50/train.csv data/noise-train     # a table's audio as a folder of noises
    python -m bench.rooms gather esc50/test.csv data/noise-test
    python -m bench.rooms copy an4/test.csv data/an4-rooms --noise data/noise-test --rooms rooms/test
    python infer.py runs/an4 --score data/an4-rooms/test.csv

Every clip gets one room, as it was measured, and then one noise. Use none of these in training.
"""

import argparse
import csv
from pathlib import Path

import soundfile
import torch

from nanoaudio import SAMPLE_RATE, acoustics, blobs
from nanoaudio.blobs.decoding import ClipReader
from nanoaudio.console import InputError, as_a_command
from nanoaudio.corpora import Corpus


def gather(args: argparse.Namespace) -> None:
    read = ClipReader()
    for i, clip in enumerate(Corpus().add(args.source)):
        soundfile.write(args.out / f"{i:05}.flac", read(clip), SAMPLE_RATE)


def copy(args: argparse.Namespace) -> None:
    noises = acoustics.load_noises(args.noise) if args.noise else []
    rooms = acoustics.load_rooms(args.rooms) if args.rooms else []
    read = ClipReader()
    torch.manual_seed(args.seed)
    rows = [["audio", "text", "speaker", "split"]]
    for i, clip in enumerate(Corpus().add(args.source)):
        audio, lengths = blobs.pad([torch.from_numpy(read(clip))])
        if rooms:
            audio = acoustics.reverberate(audio, lengths, acoustics.draw(rooms, 1))
        if noises:
            snr_db = torch.empty(1).uniform_(*args.snr)
            audio = acoustics.add_noise(audio, lengths, acoustics.draw(noises, 1), snr_db)
        name = f"{i:05}.flac"
        soundfile.write(args.out / name, audio[0].numpy(), SAMPLE_RATE)
        rows.append([name, "".join(clip.texts[:1]), clip.speaker, clip.split])
    with open(args.out / "test.csv", "w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerows(rows)


@as_a_command()
def main(argv: list[str] | None = None) -> None:
    jobs = {"gather": gather, "copy": copy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("source", help="a table or a folder")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--noise", help='a folder of noises, or "generated"')
    parser.add_argument("--rooms", help='a folder of impulse responses, or "generated"')
    parser.add_argument("--snr", type=float, nargs=2, default=[5, 20], metavar="DB", help="its range (5 20)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.out.exists() and any(args.out.iterdir()):
        raise InputError(f"{args.out} is not empty; give a new folder")
    args.out.mkdir(parents=True, exist_ok=True)
    jobs[args.job](args)


if __name__ == "__main__":
    main()
