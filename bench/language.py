"""Build a run's language model from a large text, and open it: the time and the memory of each.

    python preprocess.py dev-speakers --ignore-splits --val-fraction 0 --out data/books
    python -m bench.language data/books lm-text.txt --megabytes 100

The large text is synthetic: the sample's words, and new ones spliced from them, are drawn by Zipf's law. It has more
distinct n-grams than real text does.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from bench.measure import python
from nanoaudio import textfiles

WORDS_A_LINE = 12
NEW_WORDS = 1_000_000
ROOT = Path(__file__).parent.parent


def write_text(sample: Path, path: Path, n_bytes: float) -> None:
    rng = np.random.default_rng(0)
    words = list(dict.fromkeys(word for line in textfiles.read_lines(sample) for word in line.split()))
    pairs = rng.integers(len(words), size=(NEW_WORDS, 2)).tolist()
    words += [words[a][: 1 + len(words[a]) // 2] + words[b][len(words[b]) // 2 :] for a, b in pairs]
    shares = np.cumsum(1 / np.arange(1, len(words) + 1))
    with open(path, "wb") as file:
        while file.tell() < n_bytes:
            lines = shares.searchsorted(rng.uniform(0, shares[-1], (10_000, WORDS_A_LINE))).tolist()
            file.write("".join(" ".join(words[i] for i in line) + "\n" for line in lines).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a blob in the text's language, with no validation, so that the model is kept")
    parser.add_argument("sample", type=Path)
    parser.add_argument("--megabytes", type=float, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text, run = Path(folder, "text.txt"), Path(folder, "run")
        write_text(args.sample, text, 1e6 * args.megabytes)
        building = python(ROOT / "train_ctc.py", "--data", args.data, "--steps", 1, "--lm-text", text, "--out", run)
        opening = python("-c", "import sys; from nanoaudio import infer; assert infer.load(sys.argv[1]).search", run)
        print(json.dumps({"building": building, "opening": opening, "file_mb": (run / "lm.pt").stat().st_size / 1e6}))


if __name__ == "__main__":
    main()
