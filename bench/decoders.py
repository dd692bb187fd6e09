"""Greedy decoding, our beam search and pyctcdecode's, on the same emissions, language model, weights and beam.

    python -m venv /tmp/peer && /tmp/peer/bin/pip install pyctcdecode kenlm     # it needs an older NumPy
    python -m bench.decoders MODEL SOURCE LM /tmp/peer/bin/python [SOURCE_TO_TUNE_ON]

Times are the best of three, and leave out loading the language model.
"""

import json
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

from nanoaudio import analysis, infer, preprocess
from nanoaudio.corpora import Corpus
from nanoaudio.timing import viterbi

PEER = """
import json, sys, timeit, numpy, pyctcdecode
folder, (symbols, weight, bonus, width) = sys.argv[1], json.load(sys.stdin)
decoder = pyctcdecode.build_ctcdecoder(symbols, folder + "/lm.arpa", alpha=weight, beta=bonus)
clips = list(numpy.load(folder + "/emissions.npz").values())
decode = lambda: [decoder.decode(clip, beam_width=width) for clip in clips]
print(json.dumps([decode(), min(timeit.repeat(decode, number=1, repeat=3))]))
"""


def main(name: str, source: str, lm: str, peer_python: str, tune: str = "") -> None:
    model, clips = infer.load(name), Corpus().add(source)
    model.use_search(lm)
    if tune:
        model.tune(tune)
    search, vocab = model.search, model.network.vocab
    emissions = model.emissions([preprocess.read_audio(clip.audio) for clip in clips])
    decoders = {
        "greedy": lambda: [vocab.decode(token.label for token in viterbi.greedy(frames)) for frames in emissions],
        "nanoaudio": lambda: [vocab.decode(search(frames)) for frames in emissions],
    }
    results = {key: [decode(), min(timeit.repeat(decode, number=1, repeat=3))] for key, decode in decoders.items()}
    with tempfile.TemporaryDirectory() as folder:
        dense = [np.full((len(frames.ids), len(vocab)), -100, np.float32) for frames in emissions]
        for matrix, frames in zip(dense, emissions, strict=True):
            np.put_along_axis(matrix, frames.ids, frames.log_p, 1)
        np.savez(Path(folder, "emissions.npz"), *dense)
        Path(folder, "lm.arpa").write_text(search.lm.arpa())
        settings = json.dumps([vocab.symbols, search.weight, search.word_bonus, search.width]).encode()
        results["pyctcdecode"] = json.loads(subprocess.check_output([peer_python, "-c", PEER, folder], input=settings))
    references = [vocab.normalise(clip.texts[0]) for clip in clips]
    for key, (texts, seconds) in results.items():
        report = analysis.report(references, texts, [], [])  # type: ignore[arg-type]
        print(json.dumps({"decoder": key, "errors": report["errors"], "wer": report["wer"], "seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
